"""The part of a conversation that fits a token budget."""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence, Sequence
from itertools import chain
from typing import Any, overload

from jianmu_core import USER, Message
from jianmu_react.text import estimate_tokens, is_ask, is_task

# Cutting deep and seldom leaves the prompt's prefix unchanged for many steps, so it stays cached.
_SHARE_KEPT = 0.6


def is_request(message: Message) -> bool:
    """Whether somebody waits for the answer to *message*: it is a task or an ask."""
    return is_ask(message) or is_task(message)


class Window:
    """Follows paired messages as they are added, at a cost that does not grow with their number.

    Cuts depend only on the messages, so a restarted agent sends the same prefix as before.
    """

    __slots__ = ("_costs", "_limit", "_pins", "_tokens", "kept", "messages", "start", "unread")

    def __init__(self, max_tokens: int) -> None:
        self._limit = max_tokens
        self.messages: list[Message] = []
        self.start = 0
        """The index of the first message that is not cut."""
        self.kept: list[Message] = []
        """Messages before `start` that stay anyway: the task, and the request being served."""
        self.unread = 0
        """The index from which the model has yet to react. Nothing from there on is cut."""
        self._costs: list[int] = []
        self._tokens = 0
        self._pins: dict[bool, int] = {}

    def add(self, message: Message) -> None:
        """Take the next message."""
        if message.role == "assistant":
            self.mark_read()
            if not message.tool_calls:
                self.unread += 1
        elif message.role == "user" and (message.sender_id == USER or is_request(message)):
            self._pins[is_task(message)] = len(self.messages)
        cost = estimate_tokens(message)
        self.messages.append(message)
        self._costs.append(cost)
        self._tokens += cost

    def mark_read(self) -> None:
        """The model has answered a prompt that ended here."""
        if self._tokens > self._limit:
            self.fit()
        self.unread = len(self.messages)

    @property
    def tokens(self) -> int:
        """The estimated size of what is not cut."""
        return self._tokens

    def fit(self) -> None:
        """If the budget is passed, cut the oldest messages. A call goes with its results."""
        if self._tokens <= self._limit:
            return
        pins = sorted(self._pins.values())
        start, costs = self.start, self._costs
        tokens = sum(costs[start:]) + sum(costs[pin] for pin in pins if pin < start)
        target = self._limit * _SHARE_KEPT
        while start < self.unread and (tokens > target or self.messages[start].role == "tool"):
            if start not in pins:
                tokens -= costs[start]
            start += 1
        self.start, self._tokens = start, tokens
        self.kept = [self.messages[pin] for pin in pins if pin < start]


class Prompt(MutableSequence[Message]):
    """The messages of a long request. It acts as a list, and copies none until it is changed."""

    __slots__ = ("_body", "_head", "_indexes")

    def __init__(self, head: list[Message], body: list[Message], start: int) -> None:
        self._head = head
        self._body = body
        self._indexes = range(start, len(body))

    def __len__(self) -> int:
        return len(self._head) + len(self._indexes)

    @overload
    def __getitem__(self, index: int) -> Message: ...

    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...

    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        place = range(len(self))[index] - len(self._head)
        return self._head[place] if place < 0 else self._body[self._indexes[place]]

    def __iter__(self) -> Iterator[Message]:
        return chain(self._head, self._body[self._indexes.start : self._indexes.stop])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._own()[index] = value

    def __delitem__(self, index: int | slice) -> None:
        del self._own()[index]

    def insert(self, index: int, value: Message) -> None:
        """As for a list."""
        self._own().insert(index, value)

    def copy(self) -> list[Message]:
        """The messages as a plain list."""
        return list(self)

    def _own(self) -> list[Message]:
        """Stop sharing the conversation's lists."""
        if self._body:
            self._head, self._body, self._indexes = list(self), [], range(0)
        return self._head

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __add__(self, other: Sequence[Message]) -> list[Message]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Message]) -> list[Message]:
        return [*other, *self]

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
