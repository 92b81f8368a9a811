"""What every awaited call goes through: its work if it has no outcome, and then its turn."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ReplayError
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.replay.call import FAILED, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


class Work:
    """One kind of call's part in that."""

    __slots__ = ()

    def carry_out(self, frame: TaskFrame, call: Call) -> Awaitable[None]:
        """Settle the call."""
        raise NotImplementedError

    def abandon(self, call: Call) -> None:
        """The node has cancelled the call. A retry of the node may yet take it up again."""

    def result_of(self, call: Call) -> Any:
        """What the node is given for a call that is DONE."""
        return call.value


class Outcomes:
    """Gives a node the outcome of a call: recorded or new, and in its turn."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._scheduler = session.scheduler

    async def of(self, frame: TaskFrame, call: Call, work: Work) -> Any:
        """The call's result. It raises the call's error."""
        task: Any = asyncio.current_task()
        frame.enter(call, task)
        was_recorded = call.turn is not None
        try:
            if was_recorded:
                if self._scheduler.overdue():
                    await asyncio.sleep(0)
            elif frame.is_replaying and call.has_work_left:
                await frame.turns.until_live(call)
            if not was_recorded and call.has_work_left:
                token = CURRENT.set(frame.inside)
                try:
                    await work.carry_out(frame, call)
                finally:
                    CURRENT.reset(token)
            if not frame.hands_over_at_once(call):
                await frame.turns.expect(call)
        except asyncio.CancelledError as cancellation:
            await self._cancelled(frame, call, work, cancellation, was_recorded)
            raise
        finally:
            frame.leave(call)
        if call.state == FAILED:
            raise frame.error_of(call)
        try:
            return work.result_of(call)
        except ReplayError as problem:
            raise frame.cannot_replay(problem) from None

    async def _cancelled(
        self,
        frame: TaskFrame,
        call: Call,
        work: Work,
        cancellation: BaseException,
        was_recorded: bool,
    ) -> None:
        session = self._session
        host: Any = frame.runner.agent
        # A wait that only a pause or closing has made too long is not the node's to hear of yet.
        while (host.paused or session.closing) and not (frame.over or was_recorded):
            with contextlib.suppress(asyncio.CancelledError):
                await session.calls.pass_gate(frame)
        if frame.over or frame.has_returned:
            return
        if not was_recorded:
            work.abandon(call)
        await frame.turns.cancelled(call, cancellation, was_recorded)

    async def commit(self, frame: TaskFrame) -> None:
        """Return once all that has changed is committed."""
        journal = self._session.journal
        # The node's other tasks may be about to make calls, which belong in the same commit.
        await (journal.next_commit() if frame.is_concurrent else journal.flush())
