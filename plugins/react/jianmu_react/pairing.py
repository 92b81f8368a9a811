"""Keeping each tool call next to its result, which every provider demands."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from jianmu_core import Message, ToolCall

_LOST = "The result of this call is missing from the conversation. The call may have run."


def tool_result(call: ToolCall, content: Any) -> Message:
    """The message that answers *call*."""
    return Message(content, None, "tool", {}, [], call.id)


def tool_error(call: ToolCall, text: str) -> Message:
    """The message that says why *call* has no result."""
    return Message(f"Error: {text}", None, "tool", {"is_error": True}, [], call.id)


class Pairing:
    """Passes messages on so that calls are followed at once by all their results, in order.

    Mail that arrived in between comes after the results, and a result with no call is dropped.
    The steps of `Parallel` branches may overlap, and are told apart by their `branch` marks.
    """

    __slots__ = ("_emit", "_waiting")

    def __init__(self, emit: Callable[[Message], None]) -> None:
        self._emit = emit
        self._waiting: deque[tuple[Message, dict[str | None, Message]]] = deque()
        """From the oldest unanswered call on, each message with the results that it has."""

    @property
    def caller(self) -> Message | None:
        """The oldest message whose calls are still waiting for results."""
        return self._waiting[0][0] if self._waiting else None

    def add(self, message: Message) -> None:
        """Take the next message of a transcript."""
        waiting = self._waiting
        if message.role == "tool":
            self._add_result(message)
        elif not waiting:
            if message.tool_calls:
                waiting.append((message, {}))
            else:
                self._emit(message)
        else:
            for earlier, results in waiting if message.role == "assistant" else ():
                if _branch(earlier) == _branch(message) or not _branch(message):
                    _give_up(earlier, results)
            waiting.append((message, {}))
            self._release()

    def _add_result(self, result: Message) -> None:
        if len(self._waiting) == 1:
            caller = self._waiting[0][0]
            if len(caller.tool_calls) == 1 and caller.tool_calls[0].id == result.tool_call_id:
                # The usual step, in which there is nothing to sort.
                self._waiting.clear()
                self._emit(caller)
                self._emit(result)
                return
        for caller, results in self._waiting:
            if result.metadata and _branch(result) not in (None, _branch(caller)):
                continue
            for call in caller.tool_calls:
                if call.id == result.tool_call_id and call.id not in results:
                    results[call.id] = result
                    self._release()
                    return

    def _release(self) -> None:
        waiting = self._waiting
        while waiting:
            message, results = waiting[0]
            for call in message.tool_calls:
                if call.id not in results:
                    return
            waiting.popleft()
            self._emit(message)
            for call in message.tool_calls:
                self._emit(results[call.id])

    def unanswered(self) -> list[ToolCall]:
        """The calls that have no result yet."""
        return [
            call
            for caller, results in self._waiting
            for call in caller.tool_calls
            if call.id not in results
        ]

    def close(self) -> None:
        """Pass the waiting calls on, with an error for each result that never came."""
        for caller, results in self._waiting:
            _give_up(caller, results)
        self._release()


def _branch(message: Message) -> Any:
    return message.metadata.get("branch")


def _give_up(caller: Message, results: dict[str | None, Message]) -> None:
    for call in caller.tool_calls:
        results.setdefault(call.id, tool_error(call, _LOST))


def paired(messages: Iterable[Message]) -> list[Message]:
    """*messages* in an order that providers accept."""
    result: list[Message] = []
    pairing = Pairing(result.append)
    for message in messages:
        pairing.add(message)
    pairing.close()
    return result
