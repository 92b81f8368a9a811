"""The tasks of async nodes: which are working, and which only wait for someone else."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Container
from typing import Any

from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.replay.call import Call, Waiters
from jianmu_core.tree.replay.pacer import timers_by_frame
from jianmu_core.tree.task_frame import TaskFrame


class Tasks:
    """The scheduler's count of them, by which it knows when a session is idle."""

    def __init__(
        self, journal: Journal, lifetime: Lifetime, request_slice: Callable[[], None]
    ) -> None:
        self._journal, self._lifetime, self._request_slice = journal, lifetime, request_slice
        self.working: set[TaskFrame] = set()
        self.calls_in_flight: set[Call] = set()
        """The effects, tools and model calls that are running."""
        self.cancelled: set[asyncio.Task[None]] = set()
        """Tasks that have been stopped, and have yet to unwind."""
        self._deadlines: dict[TaskFrame, list[float]] = {}
        self._at_gate: dict[Agent, Waiters] = {}
        self._wakes_due = 0

    def task_changed(self, frame: TaskFrame) -> None:
        """A node's task has started or ended, or waits for something else now."""
        if not frame.over and (frame.active or not frame.blocked):
            self.working.add(frame)
            return
        self.working.discard(frame)
        if not frame.over:
            self._request_slice()
            return
        for future in list(frame.blocked):
            future.cancel()
        if frame.done:
            frame.agent.signal()
        elif type(frame) is TaskFrame and not frame.task.done():
            self.cancelled.add(frame.task)
            frame.task.add_done_callback(self.cancelled.discard)

    async def park(self, frame: TaskFrame, waiters: Waiters) -> None:
        """Suspend a node's call until `wake_all(waiters)`. Meanwhile it can count as idle."""
        if frame.over:
            raise asyncio.CancelledError
        future = frame.loop.create_future()
        waiters.append((future, frame))
        frame.blocked.add(future)
        self.task_changed(frame)
        try:
            await future
        finally:
            self._unblock(frame, future)

    async def park_until(
        self, frame: TaskFrame, waiters: Waiters, deadline: float, on_time: Callable[[], None]
    ) -> None:
        """`park`, and call *on_time* at the Unix time *deadline* unless it was woken before."""
        timer = frame.loop.call_later(deadline - time.time(), on_time)
        self.add_deadline(frame, deadline)
        try:
            await self.park(frame, waiters)
        finally:
            timer.cancel()
            self.remove_deadline(frame, deadline)

    def _unblock(self, frame: TaskFrame, future: asyncio.Future[None]) -> None:
        if future in frame.blocked:
            frame.blocked.remove(future)
            if not frame.over:
                self.task_changed(frame)

    def wake_all(self, waiters: Waiters | None) -> None:
        """Resume the calls that are parked on *waiters*."""
        if not waiters:
            return
        for future, frame in waiters:
            if not future.done():
                future.set_result(None)
                self._unblock(frame, future)
        waiters.clear()

    def wake_after_commit(self, waiters: Waiters) -> None:
        """`wake_all`, once what they wait for is committed."""
        self._wakes_due += 1
        self._journal.after_commit(self._wake_now, waiters)

    def _wake_now(self, waiters: Waiters) -> None:
        self._wakes_due -= 1
        self.wake_all(waiters)

    @property
    def is_waking(self) -> bool:
        """Whether a call is waiting for a commit, after which it may make more work."""
        return self._wakes_due > 0

    def is_working(self, agent: Agent) -> bool:
        """Whether a task of the agent does more than wait for someone else."""
        runner = agent.runner
        has_calls = not self.calls_in_flight.isdisjoint(runner.records.calls())
        return has_calls or not self.working.isdisjoint(runner.tasks.values())

    def must_wait(self, frame: TaskFrame) -> bool:
        """Whether `pass_gate` would wait."""
        return bool(frame.agent.gated or self._lifetime.closing or frame.over)

    async def pass_gate(self, frame: TaskFrame) -> None:
        """Wait while the agent is paused or waits for room, or the session is closing."""
        while self.must_wait(frame):
            await self.park(frame, [] if frame.over else self._at_gate.setdefault(frame.agent, []))

    def open_gate(self, agent: Agent) -> None:
        """Let the agent's tasks look at the gate again."""
        if self._at_gate:
            self.wake_all(self._at_gate.pop(agent, None))

    def add_deadline(self, frame: TaskFrame, at: float) -> None:
        """A call of the task waits until *at*, so the session is not idle."""
        self._deadlines.setdefault(frame, []).append(at)
        frame.set_busy(True)

    def remove_deadline(self, frame: TaskFrame, at: float) -> None:
        """That wait is over."""
        self._deadlines[frame].remove(at)
        if not self._deadlines[frame]:
            del self._deadlines[frame]
        frame.set_busy(False)

    def quiet_until(self) -> float | None:
        """0 if a task is working, or else the first deadline for which they all wait."""
        times: list[float] = []
        for frame in self.working:
            deadlines = self._deadlines.get(frame, ())
            if not (frame.blocked and 0 < frame.active == len(deadlines)):
                return 0
            times += deadlines
        return min(times, default=None)


def has_own_timers(agents: Container[Any]) -> bool:
    """Whether a node of one of *agents* has an asyncio timer."""
    if asyncio._get_running_loop() is None:
        return False
    frames = (frame for frame in timers_by_frame() or () if isinstance(frame, TaskFrame))
    return any(not frame.over and frame.agent in agents for frame in frames)
