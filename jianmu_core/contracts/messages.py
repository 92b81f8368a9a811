"""Messages, between agents and in a model's transcript."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NoReturn

USER = "user"
"""The address of the calling program."""

RUNTIME = "runtime"
"""The sender of notices and internal messages."""


def _refuse_change(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("A message is read-only. Make a changed one with dataclasses.replace.")


class _NoFields(dict[str, Any]):
    __setitem__ = __ior__ = update = setdefault = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class CheckedCalls(list[Any]):
    """Tool calls that are in their stored form, and so need not be checked or copied again."""

    __slots__ = ()
    __iadd__ = __setitem__ = append = extend = insert = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain list, which its owner may change."""
        return list, (list(self),)


# Most messages have none of these. Sharing them spares the collector three objects for each.
NO_FIELDS: dict[str, Any] = _NoFields()
NO_CALLS: list[Any] = CheckedCalls()


@dataclass(slots=True)
class ToolCall:
    """A model's request to call a tool. `extra` holds the provider's opaque fields."""

    id: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Message:
    """One message. Treat it as read-only, and make a changed one with `dataclasses.replace`.

    The runtime fills in the fields from `seq` on when the message is sent.
    """

    content: Any = ""
    sender_id: str | None = None
    role: str = "user"
    metadata: dict[str, Any] = field(default_factory=dict)
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    seq: int = 0
    """Its number in the session, rising in send order."""
    to_agent_id: str | None = None
    group_id: str | None = None
    topic: str | None = None
    request_id: str | None = None
    """The outside request that caused it."""
    hops: int = 0
    """The length of the chain of messages since the last one from outside."""
    ask_seq: int = 0
    """The innermost `ask` that caused it. Equal to `seq` if it is one."""
    sender_run: int = 0
    reply_to: int = 0
    """The `seq` of the `ask` that it answers."""


@dataclass(slots=True)
class MessageEnvelope:
    """A message with its routing, as `ctx.incoming_envelopes` gives it."""

    message: Message
    seq: int
    sender_id: str | None
    to_agent_id: str | None
    group_id: str | None
    topic: str | None
    metadata: dict[str, Any]

    @classmethod
    def of(cls, message: Message) -> MessageEnvelope:
        """Wrap a message that has been sent."""
        return cls(
            message,
            message.seq,
            message.sender_id,
            message.to_agent_id,
            message.group_id,
            message.topic,
            message.metadata,
        )

    @property
    def content(self) -> Any:
        """The message's content."""
        return self.message.content


@dataclass(slots=True)
class DeadLetter:
    """A message that `agent_id` could not handle, and why."""

    id: str
    agent_id: str
    message: Message
    reason: str
    created_at: float

    @property
    def content(self) -> Any:
        """The message's content."""
        return self.message.content
