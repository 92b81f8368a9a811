"""`ctx.ask`, `ctx.sleep` and `ctx.timeout`: calls that wait inside the runtime."""

from __future__ import annotations

import asyncio
import contextvars
import time
from types import TracebackType
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.values import copy_value
from jianmu_core.runtime.calls.outcomes import Work
from jianmu_core.tree.replay.arguments import Signature
from jianmu_core.tree.replay.call import NEW, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


class Ask(Work):
    """One `ctx.ask`."""

    __slots__ = ("_content", "_session", "_timeout")

    def __init__(self, session: Session, content: Any, timeout: float | None) -> None:
        self._session, self._content, self._timeout = session, content, timeout

    def send(self, frame: TaskFrame, call: Call) -> None:
        """Send the request, unless an earlier attempt did."""
        if call.state == NEW:
            try:
                self._session.asks.start(frame, call, self._content, self._timeout)
            except Exception as error:
                frame.fail(call, error)

    async def carry_out(self, frame: TaskFrame, call: Call) -> None:
        self.send(frame, call)
        await self._session.asks.wait(frame, call)

    def abandon(self, call: Call) -> None:
        self._session.asks.stop_waiting(call)

    def result_of(self, call: Call) -> Any:
        return copy_value(call.value)


class Sleep(Work):
    """Any `ctx.sleep`."""

    __slots__ = ("_session",)

    def __init__(self, session: Session) -> None:
        self._session = session

    async def carry_out(self, frame: TaskFrame, call: Call) -> None:
        scheduler, deadline = self._session.scheduler, call.deadline or 0.0
        loop = asyncio.get_running_loop()
        timer = loop.call_later(deadline - time.time(), scheduler.wake_all, call.wait_list())
        scheduler.add_deadline(frame, deadline)
        try:
            await scheduler.park(frame, call.wait_list())
        finally:
            timer.cancel()
            scheduler.remove_deadline(frame, deadline)
        call.succeed(None)
        await self._session.calls.pass_gate(frame)


class Timeout:
    """One `ctx.timeout` block. Running out is an outcome, and takes its turn like any other."""

    def __init__(
        self, session: Session, frame: TaskFrame, key: Signature | None, seconds: float
    ) -> None:
        self._session, self._frame = session, frame
        # Its length only says which of several blocks it is most likely to be.
        self._signature = key or Signature(f"{seconds:g}", "any length")
        self._seconds = seconds
        self._is_carried_over = False
        self._limit = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        self._is_open = False

    async def __aenter__(self) -> None:
        frame = self._frame
        self._call = call = frame.begin("timeout", "", self._signature)
        await self._limit.__aenter__()
        self._context, self._is_open = contextvars.copy_context(), True
        if call.state == NEW:
            call.start(deadline=time.time() + self._seconds)
        self._deadline = call.deadline or 0.0
        frame.watch_timeout(self, True)
        if call.settled or self._deadline <= time.time():
            self._run_out()
            return
        self._session.scheduler.add_deadline(frame, self._deadline)
        # Outside the node's context, since it is not one of the node's own timers.
        self._timer = asyncio.get_running_loop().call_later(
            self._deadline - time.time(), self._run_out, context=contextvars.Context()
        )

    def carry_over(self) -> None:
        """The node has saved its progress inside the block, which keeps its deadline."""
        has_run_out, was_told = self._call.settled, self._call.turn is not None
        # A node that goes on from that progress may enter the next block, and not this one.
        self._call = self._frame.begin("timeout", "", Signature(self._signature.fingerprint))
        self._is_carried_over = True
        self._call.start(deadline=self._deadline)
        if has_run_out and not was_told:
            self._run_out()

    def _run_out(self) -> None:
        self._stop_timer()
        if self._frame.over or (self._session.closing and self._call.turn is None):
            return
        if not self._call.settled:
            self._call.succeed(None)
        turn = self._frame.turns.expect(self._call)
        turn.add_done_callback(self._interrupt, context=self._context)

    def _interrupt(self, turn: asyncio.Future[None]) -> None:
        if self._is_open and not turn.cancelled():
            self._limit.reschedule(-1)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            self._session.scheduler.remove_deadline(self._frame, self._deadline)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_open = False
        self._stop_timer()
        self._frame.watch_timeout(self, False)
        call = self._call
        if (
            self._is_carried_over
            and not call.settled
            and not self._frame.over
            and all(other.kind == "timeout" for other in call.record.calls)
        ):
            # Nothing more happened in the block, so its deadline must not pass to another.
            call.reopen()
            call.make_optional()
        self._frame.withdraw(call)
        try:
            await self._limit.__aexit__(kind, error, traceback)
        except TimeoutError as expiry:
            expiry.args = (f"ctx.timeout({self._seconds:g}) ran out",)
            self._call.note_error(expiry)
            raise
