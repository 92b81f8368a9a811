"""Sorting a runtime's events by request, for the streams that follow one each."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from jianmu_core.contracts.events import AgentEvent
from jianmu_core.storage.events import InMemoryEventBus, is_reply_to_user

Queue = asyncio.Queue[AgentEvent | None]


class Streams:
    """One subscription serves all streams, and there is none while no stream is open."""

    def __init__(self, bus: InMemoryEventBus) -> None:
        self._bus = bus
        self._queues: dict[str | None, list[Queue]] = {}
        self._unsubscribe: Callable[[], None] | None = None

    def open(self, request_id: str | None, queue: Queue) -> None:
        """Put the request's events on *queue*, apart from its reply."""
        self._queues.setdefault(request_id, []).append(queue)
        self._unsubscribe = self._unsubscribe or self._bus.subscribe(self._sort)

    def close(self, request_id: str | None, queue: Queue) -> None:
        """Undo `open`."""
        self._queues[request_id].remove(queue)
        if not self._queues[request_id]:
            del self._queues[request_id]
        if not self._queues and self._unsubscribe is not None:
            self._unsubscribe()
            self._unsubscribe = None

    def _sort(self, event: AgentEvent) -> None:
        queues = self._queues.get(event.payload.get("request_id"))
        if queues and not is_reply_to_user(event):
            for queue in queues:
                queue.put_nowait(event)
