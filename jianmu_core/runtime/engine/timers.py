"""The agents' deadlines. A timer holds no task, and its agent need not be loaded."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections.abc import Callable
from typing import NamedTuple

# Stock nodes fire only once their time has been passed, not merely reached.
_MARGIN = 0.0005
# The loop's clock stops while a machine sleeps, so the wall clock is consulted this often.
_LONGEST_SLEEP = 60.0


class Timer(NamedTuple):
    """A deadline in Unix time, and the work on whose behalf the agent waits for it."""

    agent_id: str
    at: float
    request_id: str | None
    ask_seq: int
    attached_to: str | None


class Timers:
    """At most one timer for each agent, all served by one callback of the event loop."""

    def __init__(self, on_due: Callable[[str], None]) -> None:
        self.by_agent: dict[str, Timer] = {}
        self._heap: list[tuple[float, str]] = []
        self._on_due = on_due
        self._handle: asyncio.TimerHandle | None = None
        self._armed_for = 0.0

    def set(self, timer: Timer) -> None:
        """Set or move an agent's timer."""
        self.by_agent[timer.agent_id] = timer
        heapq.heappush(self._heap, (timer.at, timer.agent_id))
        if len(self._heap) > 2 * len(self.by_agent) + 64:
            self._heap = sorted((each.at, each.agent_id) for each in self.by_agent.values())

    def time_of(self, agent_id: str) -> float | None:
        """When the agent's timer fires."""
        timer = self.by_agent.get(agent_id)
        return None if timer is None else timer.at

    def earliest(self) -> float | None:
        """When the next timer fires."""
        heap = self._heap
        while heap and self.time_of(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def arm(self) -> None:
        """Make sure that the loop calls back in time for the next timer."""
        at = self.earliest()
        if at is None or (self._handle is not None and self._armed_for <= at):
            return
        self.disarm()
        delay = min(at - time.time() + _MARGIN, _LONGEST_SLEEP)
        self._handle = asyncio.get_running_loop().call_later(delay, self._fire)
        self._armed_for = at

    def disarm(self) -> None:
        """Cancel the loop's callback."""
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def _fire(self) -> None:
        self._handle = None
        now = time.time()
        while (at := self.earliest()) is not None and at <= now:
            agent_id = heapq.heappop(self._heap)[1]
            del self.by_agent[agent_id]
            self._on_due(agent_id)
        self.arm()
