"""What every awaited `ctx` call goes through.

It is recorded when it is made, carried out when it is awaited, and its outcome is then handed to
the node in its turn. A call that an earlier attempt settled skips the middle step.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any, Generic, TypeVar

from jianmu_core.contracts.errors import ReplayError
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.replay.call import FAILED, NEW, Call
from jianmu_core.tree.task_frame import TaskFrame

Given = TypeVar("Given")
"""What one call was given, in whatever form its kind needs."""


class CallKind(Generic[Given]):
    """One kind of awaited call. A session has one object for each."""

    def __init__(self, journal: Journal, lifetime: Lifetime, scheduler: Scheduler) -> None:
        self._journal, self._lifetime = journal, lifetime
        self._scheduler, self._tasks = scheduler, scheduler.tasks

    def _carry_out(self, frame: TaskFrame, call: Call, given: Given) -> Awaitable[None]:
        """Do the work, and settle the call."""
        raise NotImplementedError

    def _abandon(self, call: Call) -> None:
        """The node has cancelled the call. A retry of the node may yet take it up again."""

    def _result_of(self, call: Call, given: Given) -> Any:
        """What the node is given for a call that has succeeded."""
        return call.value

    async def _outcome(self, frame: TaskFrame, call: Call, given: Given) -> Any:
        """The call's result, recorded or new. It raises the call's error."""
        frame.enter(call, asyncio.current_task(frame.loop))  # type: ignore[arg-type]
        was_recorded = call.turn is not None
        try:
            if was_recorded:
                if self._scheduler.overdue():
                    await asyncio.sleep(0)
            elif frame.replay is not None and frame.is_replaying and call.has_work_left:
                await frame.turns.until_live(call)
            if not was_recorded and (call.state == NEW or call.has_work_left):
                token = CURRENT.set(frame.inside)
                try:
                    await self._carry_out(frame, call, given)
                finally:
                    CURRENT.reset(token)
            if not frame.hands_over_at_once(call):
                await frame.turns.expect(call)
        except asyncio.CancelledError as cancellation:
            await self._cancelled(frame, call, cancellation, was_recorded)
            raise
        finally:
            frame.leave(call)
        if call.state == FAILED:
            raise frame.error_of(call)
        try:
            return self._result_of(call, given)
        except ReplayError as problem:
            raise frame.cannot_replay(problem) from None

    async def _cancelled(
        self, frame: TaskFrame, call: Call, cancellation: BaseException, was_recorded: bool
    ) -> None:
        # A wait that only a pause or closing has made too long is not the node's to hear of yet.
        while (frame.agent.paused or self._lifetime.closing) and not (frame.over or was_recorded):
            with contextlib.suppress(asyncio.CancelledError):
                await self._tasks.pass_gate(frame)
        if frame.over or frame.has_returned:
            return
        if not was_recorded:
            self._abandon(call)
        await frame.turns.cancelled(call, cancellation, was_recorded)
