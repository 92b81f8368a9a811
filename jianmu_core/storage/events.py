"""The event buses.

The kernel notes an event as a tuple, and makes the `AgentEvent` only if someone asks for it.
"""

from __future__ import annotations

import inspect
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from jianmu_core.contracts.events import EVENT_TYPES, AgentEvent
from jianmu_core.contracts.ids import new_id
from jianmu_core.contracts.messages import NO_FIELDS, USER, Message
from jianmu_core.contracts.values import copy_value
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.nodes import Status

EVENT_BUFFER = 10_000

Note = tuple[str, str | None, float, str | None, int, Any]
"""An event's type, agent, time, request, run and detail."""

E = TypeVar("E")
Unsubscribe = Callable[[], None]

logger = logging.getLogger("jianmu")


def detail_of(detail: Any) -> dict[str, Any]:
    """The payload fields that a note's detail stands for. A tuple is a call to make now."""
    kind = type(detail)
    if kind is Message:
        return {
            "seq": detail.seq,
            "sender_id": detail.sender_id,
            "to_agent_id": detail.to_agent_id,
            "group_id": detail.group_id,
            "topic": detail.topic,
            "content": detail.content,
            "metadata": detail.metadata,
            "reply_to": detail.reply_to or None,
        }
    if kind is Status:
        return {"status": detail._name_}
    if kind is tuple:
        return detail[0](*detail[1:])  # type: ignore[no-any-return]
    return detail or {}


def event_of(note: Note, session_id: str | None) -> AgentEvent:
    """Expand a note. Its payload is a copy, so a subscriber cannot change what agents hold."""
    event_type, agent_id, created_at, request_id, run, detail = note
    payload = {
        name: dict(value) if value is NO_FIELDS else copy_value(value)
        for name, value in detail_of(detail).items()
    }
    payload.update(session_id=session_id, agent_id=agent_id, request_id=request_id, run=run)
    return AgentEvent(event_type, agent_id, payload, created_at, new_id())


def is_reply_to_user(event: AgentEvent) -> bool:
    """Whether it is the event that `reply_event` stands in for."""
    return bool(event.payload.get("reply_to")) and event.payload.get("to_agent_id") == USER


def reply_event(reply: Message, session_id: str) -> AgentEvent:
    """The event with which a stream ends, also when its reply was given before it attached."""
    note = ("message_sent", reply.sender_id, time.time(), reply.request_id, reply.sender_run, reply)
    return event_of(note, session_id)


class Broadcaster(Generic[E]):
    """A thread-safe list of subscribers, none of which can disturb the others."""

    def __init__(self) -> None:
        self.subscribers: tuple[Callable[[E], Any], ...] = ()
        self._lock = threading.Lock()

    def subscribe(self, callback: Callable[[E], Any]) -> Unsubscribe:
        """Call *callback* with each event from now on, until the returned function is called."""
        if inspect.iscoroutinefunction(callback):
            raise TypeError("An event subscriber must be synchronous. Put events on a queue.")
        subscribed = True

        def unsubscribe() -> None:
            nonlocal subscribed
            with self._lock:
                if subscribed:
                    at = self.subscribers.index(callback)
                    self.subscribers = self.subscribers[:at] + self.subscribers[at + 1 :]
                    subscribed = False

        with self._lock:
            self.subscribers += (callback,)
        return unsubscribe

    def broadcast(self, event: E) -> None:
        """Pass *event* to each subscriber."""
        # A node's own call may be what commits, yet a subscriber's calls are not that node's.
        token = CURRENT.set(None)
        for callback in self.subscribers:
            try:
                callback(event)
            except Exception:
                logger.exception("The event subscriber %r failed.", callback)
        CURRENT.reset(token)


class InMemoryEventBus(Broadcaster[AgentEvent]):
    """Passes events to subscribers, and keeps the last *max_buffer* of them."""

    def __init__(self, max_buffer: int = EVENT_BUFFER, session_id: str | None = None) -> None:
        super().__init__()
        self._buffer: deque[AgentEvent | Note] = deque(maxlen=max_buffer)
        self._expanded: dict[int, tuple[Note, AgentEvent]] = {}
        self._session_id = session_id

    def emit(self, event: AgentEvent) -> None:
        """Publish *event*, giving it an id and a time if it has none."""
        event.event_id = event.event_id or new_id()
        if event.created_at is None:
            event.created_at = time.time()
        self._buffer.append(event)
        self.broadcast(event)

    def emit_notes(self, notes: list[Note]) -> None:
        """Publish the events of one commit."""
        if not self.subscribers:
            self._buffer.extend(notes)
            return
        events = [event_of(note, self._session_id) for note in notes]
        self._buffer.extend(events)
        for event in events:
            self.broadcast(event)

    def get_all(self) -> list[AgentEvent]:
        """The buffered events, oldest first."""
        with self._lock:
            # Notes are expanded once, so that an event keeps its id from one call to the next.
            buffered, known = self._buffer.copy(), self._expanded
            self._expanded = {
                id(each): known.get(id(each)) or (each, event_of(each, self._session_id))
                for each in buffered
                if not isinstance(each, AgentEvent)
            }
            return [
                each if isinstance(each, AgentEvent) else self._expanded[id(each)][1]
                for each in buffered
            ]

    def get_since(self, since: float) -> list[AgentEvent]:
        """The buffered events made after the Unix time *since*."""
        return [event for event in self.get_all() if (event.created_at or 0) > since]


@dataclass(slots=True)
class RuntimeEvent:
    """A lifecycle event under a dotted name, such as `agent.created`."""

    event_type: str
    payload: dict[str, Any] = field(default_factory=dict)


class RuntimeEventBus(Broadcaster[RuntimeEvent]):
    """Receives the lifecycle events of any number of runtimes."""

    BRIDGED = frozenset(EVENT_TYPES[: EVENT_TYPES.index("agent_failed") + 1])

    def emit(self, event_type: str, payload: dict[str, Any] | None = None) -> None:
        """Publish one event."""
        self.broadcast(RuntimeEvent(event_type, payload or {}))


def bridge_to(bus: RuntimeEventBus) -> Callable[[AgentEvent], None]:
    """A subscriber that forwards lifecycle events to *bus*."""

    def forward(event: AgentEvent) -> None:
        if event.event_type in RuntimeEventBus.BRIDGED:
            bus.emit(event.event_type.replace("_", "."), dict(event.payload))

    return forward
