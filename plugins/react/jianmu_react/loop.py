"""One turn of the ReAct loop: ask the model, run its calls, and repeat until it answers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jianmu_core import (
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    SetupError,
    ToolArgumentError,
    ToolCall,
    ToolSet,
)
from jianmu_react.calls import (
    broken_arguments,
    first_halt,
    result_of,
    run_calls,
    with_distinct_ids,
)
from jianmu_react.output import FINAL_ANSWER
from jianmu_react.pairing import tool_error, tool_result
from jianmu_react.prompts import Conversation
from jianmu_react.text import as_text, is_blank, note
from jianmu_react.window import is_request

if TYPE_CHECKING:
    from jianmu_react.node import LLMNode

SUMMARY_KEY = "conversation_summary"

_TEXT_CALL = "<tool_call>"
_WRITTEN_CALL = "No tool call arrived, so nothing was run. Make the call itself, not text about it."
_OUT_OF_TOKENS = "You ran out of output tokens before you said anything. Be briefer."
_EMPTY = "Your reply was empty, and an answer is expected. Answer, or call a tool."

logger = logging.getLogger("jianmu")


@dataclass(slots=True)
class Ending:
    """How a turn ended. With neither an answer nor a failure, the model chose silence."""

    answer: Any
    failure: str | None
    messages: list[Message]
    """The turn's mail, calls and results."""


class Turn:
    """Progress is saved after each response and each batch of results, so a turn can resume."""

    def __init__(self, node: LLMNode, conversation: Conversation, progress: str | None) -> None:
        self._node = node
        self._ctx = node.ctx
        self._config = node.config
        self._conversation = conversation
        self._steps, self._errors, self._repeats = map(int, (progress or "0 0 0").split())
        self._tools = ToolSet()
        self._offered: tuple[Any, ...] = ()
        self._last_calls: list[ToolCall] = []

    def save(self, messages: Sequence[Message] = ()) -> None:
        """Commit what was added to the transcript, and then *messages*, and read them back."""
        self._save_progress(messages)
        self._node.catch_up()

    def _save_progress(self, messages: Sequence[Message]) -> None:
        if self._node.parallel_branch:
            messages = [self._node.marked(message) for message in messages]
        # Text is the cheapest value to store, and this is stored twice in every step.
        self._ctx.save_progress(f"{self._steps} {self._errors} {self._repeats}", messages)

    async def run(self) -> Ending:
        """Carry on from wherever the transcript stands."""
        conversation, config = self._conversation, self._config
        self._refresh_tools()
        caller = conversation.pairing.caller
        calls = None if caller is None else caller.tool_calls
        while True:
            if calls:
                runnable = calls if self._node.output is None else self._node.runnable(calls)
                outcomes = await run_calls(self._ctx, runnable, self._tools)
                if (ending := self._take_results(calls, runnable, outcomes)) is not None:
                    return ending
                calls = None
                self._refresh_tools()
            if self._steps >= config.max_iterations:
                return self._failed(f"it had not answered after max_iterations={self._steps} steps")
            if self._errors >= config.max_errors:
                last = as_text(conversation.window.messages[-1].content)[:500]
                return self._failed(f"max_errors={self._errors} steps in a row failed: {last}")
            if self._repeats > config.max_repeats and not self._errors:
                limit = config.max_repeats
                return self._failed(f"it repeated its messages past max_repeats={limit}")
            self._node.read_mail()
            response = await self._ask_model()
            if response is None:
                continue
            self._steps += 1
            if response.tool_calls:
                calls = with_distinct_ids(response.tool_calls, len(conversation.window.messages))
                self._save_progress((_said(response, calls, {}),))
            elif (ending := self._judge(response)) is not None:
                return ending

    def _refresh_tools(self) -> None:
        node = self._node
        tools = node.toolbox.tools(self._ctx.runtime, self._ctx.agent_id)
        if tools is not self._tools:
            self._tools = tools
            offered = tools if node.output is None else tools.with_tools([node.output.tool])
            self._offered = tuple(offered)

    async def _ask_model(self) -> ModelResponse | None:
        """Give None if the prompt had to be made smaller, and the step must begin again."""
        conversation = self._conversation
        # A recorded response needs no prompt, and so no summary that today's prompt would.
        may_summarise = conversation.summariser is not None and not self._ctx.is_replaying
        if may_summarise and await self._summarise():
            return None
        prompt = conversation.prompt()
        messages = prompt if conversation.shaper is None else await conversation.shaped(prompt)
        request = ModelRequest(messages, [*self._offered])
        try:
            # With a key, a response that is paid for stands although the prompt has changed.
            return await self._ctx.call_model(
                request, self._node.client, stream=self._config.stream, call_key="step"
            )
        except ModelError as error:
            if not getattr(error, "context_overflow", False):
                raise
            shrunk = conversation.shrink()
            self.save()
            if not shrunk:
                raise SetupError(
                    "The model's context is too small for the system prompt, the tools and the "
                    f"newest messages: {error}"
                ) from error
            return None

    async def _summarise(self) -> bool:
        """Bring the stored summary up to the last cut, and say whether that took a model call."""
        conversation, state = self._conversation, self._node.state_manager
        window, key = conversation.window, SUMMARY_KEY + self._node.branch_suffix
        assert conversation.summariser is not None
        covered, text = state.view(key, (0, ""))
        if covered > len(window.messages):
            covered, text = 0, ""
        window.fit()
        if covered >= window.start:
            conversation.set_summary(text)
            return False
        newer = await conversation.summariser.summary(
            self._ctx,
            self._node.client,
            text,
            window.messages[covered : window.start],
            conversation.max_tokens,
        )
        state.update({key: [window.start, newer or text]})
        self.save()
        return True

    def _record(self, response: ModelResponse, marks: dict[str, Any]) -> None:
        self._node.remember(_said(response, [], marks))

    def _take_results(
        self, calls: list[ToolCall], runnable: list[ToolCall], outcomes: list[Any]
    ) -> Ending | None:
        results = list(map(result_of, runnable, outcomes))
        ending = None
        if len(runnable) < len(calls):
            ending = self._take_final_answer(calls, results)
        if ending is not None:
            for result in results:
                self._node.remember(result)
            return ending
        failures = 0
        for result in results:
            failures += "is_error" in result.metadata
        self._errors = 0 if failures < len(results) else self._errors + 1
        self._count_repeats(calls)
        self.save(results)
        if failures and (halt := first_halt(outcomes)):
            # Once the cause is fixed, the model reads the error and can call the tool again.
            raise halt
        return None

    def _count_repeats(self, calls: list[ToolCall]) -> None:
        earlier, self._last_calls = self._last_calls, calls
        for call in calls:
            called = self._tools.get(call.name)
            if called is None or "message_send" not in called.effect_tags:
                self._repeats = 0
                return
        same = [(c.name, c.arguments) for c in calls] == [(c.name, c.arguments) for c in earlier]
        self._repeats = self._repeats + 1 if same else 1

    def _take_final_answer(self, calls: list[ToolCall], results: list[Message]) -> Ending | None:
        """Add a result for each call of `final_answer`. The first valid one ends the turn."""
        assert self._node.output is not None
        ending = None
        refusal = None
        if any(result.metadata for result in results):
            refusal = "Another call failed, so this answer was not taken. Read its error first."
        for call in calls:
            if call.name != FINAL_ANSWER:
                continue
            try:
                if problem := refusal or broken_arguments(call):
                    raise ToolArgumentError(problem)
                answer = self._node.output.from_arguments(call.arguments)
            except ToolArgumentError as error:
                results.append(tool_error(call, str(error)))
                continue
            accepted = tool_result(call, "The answer was accepted.")
            accepted.metadata["final"] = True
            results.append(accepted)
            caller = Message(role="assistant", tool_calls=calls)
            ending = Ending(answer, None, [*self._conversation.turn, caller, *results])
            refusal = "Only one answer is taken."
        return ending

    def _judge(self, response: ModelResponse) -> Ending | None:
        """End the turn on a response with no calls, or tell the model why it must try again."""
        output, content = self._node.output, response.content
        answer = None if is_blank(content) else content
        if response.finish_reason == "refusal" and (answer is None or output is not None):
            self._record(response, {})
            return self._failed(f"the model refused: {as_text(answer or 'it gave no reason')}")
        complaint = self._complaint(response, answer)
        if complaint is None and answer is not None and output is not None:
            try:
                answer = output.from_text(as_text(answer))
            except ToolArgumentError as error:
                complaint = f"{error} If you are only waiting for mail, reply with no text."
        if complaint is None:
            marks = {}
            if response.finish_reason == "length":
                marks["finish_reason"] = "length"
                logger.warning("The answer of agent %r hit the output limit.", self._ctx.agent_id)
            self._record(response, marks)
            return Ending(answer, None, self._conversation.turn)
        if complaint is _EMPTY and self._was_told(_EMPTY):
            self._record(response, {})
            return self._failed("the model gave an empty reply twice, where an answer was expected")
        self._record(response, {"rejected": True})
        self._node.remember(note(complaint))
        self._errors += 1
        self.save()
        return None

    def _complaint(self, response: ModelResponse, answer: Any) -> str | None:
        if answer is not None:
            written_out = type(answer) is str and answer.lstrip().startswith(_TEXT_CALL)
            return _WRITTEN_CALL if written_out and self._offered else None
        # Some models put the call inside their reasoning, where the server does not look for it.
        if response.finish_reason == "tool_calls" or _TEXT_CALL in str(response.extra):
            return _WRITTEN_CALL
        if response.finish_reason == "length":
            return _OUT_OF_TOKENS
        return _EMPTY if self._owes_an_answer() else None

    def _owes_an_answer(self) -> bool:
        """Silence is fine, unless the turn took a request and involved nobody else in it."""
        turn = self._conversation.turn
        failed = {message.tool_call_id for message in turn if "is_error" in message.metadata}
        called = (
            self._tools.get(call.name)
            for message in turn
            for call in message.tool_calls
            if call.id not in failed
        )
        if any(each and (each.inline or "message_send" in each.effect_tags) for each in called):
            return False
        return self._node.must_answer or any(map(is_request, turn))

    def _was_told(self, text: str) -> bool:
        last = self._conversation.window.messages[-1]
        return self._errors > 0 and not last.seq and text in as_text(last.content)

    def _failed(self, reason: str) -> Ending:
        return Ending(None, reason, self._conversation.turn)


def _said(response: ModelResponse, calls: list[ToolCall], marks: dict[str, Any]) -> Message:
    content = "" if response.content is None else response.content
    return Message(content, None, "assistant", marks, calls, None, response.extra)
