"""Keeping each tool call next to its result, which every provider demands."""

from __future__ import annotations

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
    """

    __slots__ = ("_deferred", "_emit", "_results", "caller")

    def __init__(self, emit: Callable[[Message], None]) -> None:
        self._emit = emit
        self.caller: Message | None = None
        """The message whose calls are still waiting for results."""
        self._results: dict[str | None, Message] = {}
        self._deferred: list[Message] = []

    def add(self, message: Message) -> None:
        """Take the next message of a transcript."""
        if message.role == "tool":
            if self.caller is not None:
                self._results.setdefault(message.tool_call_id, message)
                calls = self.caller.tool_calls
                if len(self._results) >= len(calls) and not self.unanswered():
                    self.close()
        elif message.role == "assistant":
            if self.caller is not None:
                self.close()
            if message.tool_calls:
                self.caller = message
            else:
                self._emit(message)
        elif self.caller is None:
            self._emit(message)
        else:
            self._deferred.append(message)

    def unanswered(self) -> list[ToolCall]:
        """The calls that have no result yet."""
        if self.caller is None:
            return []
        return [call for call in self.caller.tool_calls if call.id not in self._results]

    def close(self) -> None:
        """Pass the waiting calls on, with an error for each result that never came."""
        caller, self.caller = self.caller, None
        if caller is None:
            return
        self._emit(caller)
        for call in caller.tool_calls:
            self._emit(self._results.get(call.id) or tool_error(call, _LOST))
        self._results.clear()
        for message in self._deferred:
            self._emit(message)
        self._deferred.clear()


def paired(messages: Iterable[Message]) -> list[Message]:
    """*messages* in an order that providers accept."""
    result: list[Message] = []
    pairing = Pairing(result.append)
    for message in messages:
        pairing.add(message)
    pairing.close()
    return result
