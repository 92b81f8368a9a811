"""Running one tree with no runtime around it: it has state, tasks and timers, but no mail."""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING, ClassVar

from jianmu_core.contracts.messages import Message
from jianmu_core.tree.agent import Match
from jianmu_core.tree.frame import CURRENT, Frame
from jianmu_core.tree.guards import watched_guards
from jianmu_core.tree.nodes import RUNNING, Status
from jianmu_core.tree.replay.pacer import Pacer
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.task_frame import TaskFrame
from jianmu_core.tree.wakeups import FIRST_POLL, SLOWEST_POLL, next_tick

if TYPE_CHECKING:
    from jianmu_core.tree.runner import ReactiveRunner


class Alone:
    """The owner of a runner that no runtime hosts."""

    NOBODY: ClassVar[Alone]
    """The owner of a runner that has not been ticked yet."""

    is_screened = False
    _runner: ReactiveRunner

    def __init__(self) -> None:
        self._signalled = asyncio.Event()
        self.pacer = Pacer()

    @classmethod
    def of(cls, runner: ReactiveRunner) -> Alone:
        """The runner's own owner, which is made on first use."""
        if runner.agent is cls.NOBODY or not isinstance(runner.agent, cls):
            runner.agent = cls()
            runner.agent._runner = runner
        return runner.agent

    async def step(self) -> Status:
        """Tick once, and let the tasks that it started begin."""
        frame = Frame()
        token = CURRENT.set(frame)
        self._signalled.clear()
        self._runner.progressed = False
        try:
            status = self._runner.tick(frame)
        finally:
            CURRENT.reset(token)
        await asyncio.sleep(0)
        return status

    async def run(self) -> Status:
        """Tick until the root is no longer RUNNING."""
        poll_delay = FIRST_POLL
        try:
            while (status := await self.step()) is RUNNING:
                again, poll, deadline = next_tick(self._runner.root, self._runner.progressed)
                if again:
                    continue
                delays = [] if deadline is None else [deadline - time.time()]
                if poll or watched_guards(self._runner):
                    delays.append(poll_delay)
                    poll_delay = min(poll_delay * 2, SLOWEST_POLL)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(delays, default=None)):
                        await self._signalled.wait()
        finally:
            self._runner.cancel_tasks()
            self._runner.shut_down()
        return status

    def signal(self) -> None:
        self._signalled.set()

    def task_changed(self, frame: TaskFrame) -> None:
        if frame.done:
            self._signalled.set()

    def touch(self) -> None:
        """Nothing is stored."""

    def forget(self, record: CallRecord) -> None:
        """No call can be waiting."""

    def has_mail(self) -> bool:
        return False

    def take(self, match: Match | None = None, after: int = 0) -> Message | None:
        return None

    def release(self, messages: list[Message], why_unread: str | None) -> None:
        """No message was taken."""

    def put_back(self, messages: list[Message]) -> None:
        """No message was taken."""


Alone.NOBODY = Alone()
