"""From a stored transcript to the messages of a request."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jianmu_core import Message, ToolCall, check_count
from jianmu_react.builders import DEFAULT_MAX_TOKENS, Summarise, TokenBudget
from jianmu_react.pairing import Pairing, paired
from jianmu_react.text import (
    as_text,
    estimate_tokens,
    is_blank,
    is_task,
    note,
    shown_mail,
    shown_result,
)
from jianmu_react.window import Prompt, Window

Branch = Sequence[tuple[int, int]]

# Up to here a plain list is no dearer than a view. Past it, a step's cost must not grow.
_MOST_COPIED = 200
_SMALLEST_BUDGET = 200
_SHARE_AFTER_OVERFLOW = 0.6


@dataclass(frozen=True, slots=True)
class PromptRuntime:
    """How a team's prompts are assembled. It is every node's `ctx.prompt_runtime`."""

    context_builder: Any = None
    """Shapes the prompts of nodes that have no builder of their own."""
    max_tokens: int = DEFAULT_MAX_TOKENS
    """The estimated size of a prompt's messages, unless the builder is a `TokenBudget`."""
    max_result_tokens: int = 10_000
    """The estimated size beyond which one tool result is cut."""
    runtime: Any = field(default=None, kw_only=True, repr=False, compare=False)
    """The runtime whose current builder `assemble` uses if there is no `context_builder`."""

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens)
        check_count("max_result_tokens", self.max_result_tokens)

    async def assemble(self, messages: Sequence[Any], system_prompt: str = "") -> Sequence[Message]:
        """A transcript as a prompt, for a node that calls `ctx.call_model` itself."""
        builder = self.context_builder
        if builder is None and self.runtime is not None:
            builder = self.runtime.context_builder
        conversation = Conversation(self, builder)
        conversation.set_system_prompt(system_prompt)
        conversation.follow(messages)
        conversation.pairing.close()
        prompt = conversation.prompt()
        return prompt if conversation.shaper is None else await conversation.shaped(prompt)


class Conversation:
    """One node's view of its agent's transcript. It reads each message once."""

    def __init__(self, settings: PromptRuntime, builder: Any, branch: Branch = ()) -> None:
        is_budget = type(builder) in (TokenBudget, Summarise)
        budget = builder if isinstance(builder, TokenBudget) else settings
        self.max_tokens = self._given_max_tokens = budget.max_tokens
        self.summariser = builder if isinstance(builder, Summarise) else None
        self.shaper = None if is_budget else builder
        self.summary = ""
        self._max_result_tokens = settings.max_result_tokens
        self._sides = dict(branch)
        self._system: list[Message] = []
        self._start_over(())

    def _start_over(self, source: Sequence[Any]) -> None:
        self._source = source
        self._read = 0
        self._room = max(self.max_tokens - sum(map(estimate_tokens, self._system)), 1)
        self._result_room = min(self._max_result_tokens, max(self._room // 4, 50))
        self._head: list[Message] | None = None
        self._head_start = 0
        self.window = Window(self._room)
        self.pairing = Pairing(self._show)
        self.has_task = False
        self.awaits_model = False
        """Whether there is mail or a result to which the model has not yet reacted."""
        self.turn_start = 0
        """Where, among the window's messages, the model last ended a turn."""
        self._answered = False

    def set_system_prompt(self, text: str) -> None:
        """Use *text* from the next `follow` on."""
        if text != (self._system[0].content if self._system else ""):
            self._system = [Message(text, role="system")] if text else []
            self._start_over(())

    def set_summary(self, text: str) -> None:
        """Show *text* in the place of the messages that were cut."""
        if text != self.summary:
            self.summary, self._head = text, None

    def follow(self, transcript: Sequence[Any]) -> None:
        """Catch up with the stored transcript. One that was replaced is read from its start."""
        if transcript is not self._source or len(transcript) < self._read:
            self._start_over(transcript)
        for message in transcript[self._read :]:
            if type(message) is not Message:
                message = _message_from(message)
            if not (self._sides and self._is_from_another_branch(message)):
                self.pairing.add(message)
        self._read = len(transcript)

    def _is_from_another_branch(self, message: Message) -> bool:
        branch = () if message.seq else message.metadata.get("branch", ())
        return any(self._sides.get(fork, side) != side for fork, side in branch)

    def _show(self, message: Message) -> None:
        window = self.window
        if message.role == "tool":
            window.add(shown_result(message, self._result_room))
            self._answered = self._answered or "final" in message.metadata
        elif message.role != "assistant":
            window.add(shown_mail(message, max(self._room * 3 // 4, 50)))
            self.has_task = self.has_task or is_task(message)
            self._answered = False
        else:
            # Providers refuse an empty message, so silence is stored and not shown.
            if message.tool_calls or not is_blank(message.content):
                window.add(message)
            else:
                window.mark_read()
            self._answered = not (message.tool_calls or "rejected" in message.metadata)
        self.awaits_model = not self._answered
        if self._answered:
            self.turn_start = len(window.messages)

    @property
    def turn(self) -> list[Message]:
        """The messages since the model last ended a turn."""
        return self.window.messages[self.turn_start :]

    def prompt(self) -> Sequence[Message]:
        """The system prompt and as much of the conversation as fits."""
        window = self.window
        window.fit()
        if self._head is None or self._head_start != window.start:
            self._head, self._head_start = [*self._system, *window.kept], window.start
            if left_out := window.start - len(window.kept):
                text = f"{left_out} earlier messages are left out to save room."
                if self.summary:
                    text += f" Your notes on them:\n{self.summary}"
                self._head.append(shown_mail(note(text), self._room))
        if len(window.messages) - window.start <= _MOST_COPIED:
            return self._head + window.messages[window.start :]
        return Prompt(self._head, window.messages, window.start)

    async def shaped(self, prompt: Sequence[Message]) -> list[Message]:
        """Apply the context builder. Whatever it does, calls stay paired and new mail is read."""
        assert self.shaper is not None
        given = list(prompt)[len(self._system) :]
        outcome = self.shaper.transform(list(given))
        messages = list(await outcome if inspect.isawaitable(outcome) else outcome)
        unread = self.window.messages[self.window.unread :]
        if not _ends_with(messages, unread, given):
            messages = _with_restored(messages, unread)
        return [*self._system, *paired(messages)]

    def shrink(self) -> bool:
        """The model found the prompt too long. Lower the budget, if it can go any lower."""
        size = self.window.tokens + self.max_tokens - self._room
        smaller = int(min(size, self.max_tokens) * _SHARE_AFTER_OVERFLOW)
        can_shrink = smaller >= _SMALLEST_BUDGET
        # If size was not the trouble, the budget must be whole again once the model is mended.
        self.max_tokens = smaller if can_shrink else self._given_max_tokens
        self._start_over(())
        return can_shrink


def _ends_with(shaped: list[Message], unread: list[Message], given: list[Message]) -> bool:
    """Whether a builder has kept each unread message, or put its own version in its place."""
    originals = set(map(id, given))
    return len(shaped) >= len(unread) and all(
        kept is new
        or (kept.role == new.role and kept.seq in (0, new.seq) and id(kept) not in originals)
        for kept, new in zip(reversed(shaped), reversed(unread), strict=False)
    )


def _with_restored(shaped: list[Message], unread: list[Message]) -> list[Message]:
    """Put every unread message at the end: the builder's version if it has one."""
    older: dict[int, Message] = dict(enumerate(shaped))
    places = {_identity(message): place for place, message in older.items()}
    newest = [older.pop(places.get(_identity(message), -1), message) for message in unread]
    return [*older.values(), *newest]


def _identity(message: Message) -> tuple[Any, ...]:
    calls = (call.id for call in message.tool_calls)
    origin = message.seq or message.tool_call_id or (is_task(message), message.sender_id)
    return (message.role, origin, *calls)


def _message_from(item: Any) -> Message:
    """A transcript may be seeded with plain text, or with dicts of `role` and `content`."""
    if not (isinstance(item, dict) and "content" in item):
        return Message(as_text(item))
    calls = [ToolCall(**call) for call in item.get("tool_calls") or ()]
    role = item.get("role", "user")
    return Message(
        item["content"], item.get("sender_id"), role, {}, calls, item.get("tool_call_id")
    )
