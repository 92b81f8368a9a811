"""`ctx.ask`, `ctx.sleep` and `ctx.timeout`: calls that wait inside the runtime."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Awaitable
from types import TracebackType
from typing import Any

from jianmu_core.contracts.checks import check_seconds, check_timeout
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.values import copy_value, json_value
from jianmu_core.runtime.calls.base import CallKind
from jianmu_core.runtime.engine.mail.asks import Asks, timed_out
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.engine.tasks import Tasks
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.protocols import Key, Pending
from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, Signature
from jianmu_core.tree.replay.call import DONE, NEW, STARTED, Call
from jianmu_core.tree.task_frame import TaskFrame


class AskCalls(CallKind[tuple[Any, float | None]]):
    """`ctx.ask`. It is given the request's content and its time-out."""

    def __init__(
        self, journal: Journal, lifetime: Lifetime, scheduler: Scheduler, asks: Asks
    ) -> None:
        super().__init__(journal, lifetime, scheduler)
        self._asks = asks

    def call(
        self, frame: TaskFrame, key: Key, content: Any, target: str, timeout: float | None
    ) -> Pending[Message]:
        """Record an ask and send its request, and give the coroutine of its reply."""
        check_timeout(timeout)
        content = json_value(content, "The message")
        call = frame.begin("ask", target, key or frame.sign(content))
        if frame.replay is None or frame.replay.is_used_up:
            self._send_once(frame, call, content, timeout)
        return self._outcome(frame, call, (content, timeout))

    def send(self, frame: TaskFrame, call: Call, content: Any, timeout: float | None) -> None:
        """Send the request of a call. *content* is in its stored form."""
        deadline = None if timeout is None else time.time() + timeout
        self._asks.send(frame.agent, call, content, deadline)

    async def wait(self, frame: TaskFrame, call: Call) -> None:
        """Return once the call has its reply or its error, and that is committed."""
        # With other tasks about, their calls belong in the same commit.
        if call.state == STARTED and not frame.is_concurrent:
            self._scheduler.serve_now()
        if call.state == STARTED:
            self._asks.track(frame.agent, call)
            if call.deadline is None:
                await self._tasks.park(frame, call.wait_list())
            else:
                give_up = functools.partial(self._asks.give_up, call.token, timed_out(call.target))
                await self._tasks.park_until(frame, call.wait_list(), call.deadline, give_up)
        elif call.state == DONE and call.value.seq > self._journal.visible_seq:
            await self._journal.flush()
        if self._tasks.must_wait(frame):
            await self._tasks.pass_gate(frame)

    def _send_once(self, frame: TaskFrame, call: Call, content: Any, timeout: float | None) -> None:
        if call.state == NEW:
            try:
                self.send(frame, call, content, timeout)
            except Exception as error:
                frame.fail(call, error)

    def _carry_out(
        self, frame: TaskFrame, call: Call, given: tuple[Any, float | None]
    ) -> Awaitable[None]:
        self._send_once(frame, call, *given)
        return self.wait(frame, call)

    def _abandon(self, call: Call) -> None:
        self._asks.stop_waiting(call)

    def _result_of(self, call: Call, given: object) -> Any:
        return copy_value(call.value)


class SleepCalls(CallKind[None]):
    """`ctx.sleep` and `ctx.timeout`."""

    def sleep(self, frame: TaskFrame, key: Key, seconds: float) -> Pending[None]:
        """Record a sleep with its deadline, and give the coroutine that waits for that."""
        check_seconds("A sleep", max(seconds, 0))
        call = frame.begin("sleep", "", key or NO_ARGUMENTS)
        if call.state == NEW:
            call.start(deadline=time.time() + seconds)
        return self._outcome(frame, call, None)

    def timeout(
        self, frame: TaskFrame, key: Key, seconds: float | None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """A block that is recorded when it is entered."""
        if seconds is None:
            return contextlib.nullcontext()
        check_seconds("A timeout", max(seconds, 0))
        return Timeout(self._tasks, self._lifetime, frame, key, seconds)

    async def _carry_out(self, frame: TaskFrame, call: Call, given: None) -> None:
        tasks, waiters = self._tasks, call.wait_list()
        await tasks.park_until(
            frame, waiters, call.deadline or 0.0, lambda: tasks.wake_all(waiters)
        )
        call.succeed(None)
        await tasks.pass_gate(frame)


class Timeout:
    """One `ctx.timeout` block. Running out is an outcome, and takes its turn like any other."""

    def __init__(
        self,
        tasks: Tasks,
        lifetime: Lifetime,
        frame: TaskFrame,
        key: Signature | None,
        seconds: float,
    ) -> None:
        self._tasks, self._lifetime, self._frame = tasks, lifetime, frame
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
        self._tasks.add_deadline(frame, self._deadline)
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
        if self._frame.over or (self._lifetime.closing and self._call.turn is None):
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
            self._tasks.remove_deadline(self._frame, self._deadline)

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
