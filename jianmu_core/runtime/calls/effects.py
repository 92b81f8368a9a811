"""Calls that leave the runtime: recorded before they run, and again after."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import EffectError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.middleware import CallOrigin
from jianmu_core.runtime.calls.outcomes import Work
from jianmu_core.tree.replay.arguments import describe
from jianmu_core.tree.replay.call import NEW, SETTLED, WAITING, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


def through(layers: list[Callable[..., Any]], innermost: Callable[[Any], Any]) -> Any:
    """Wrap *innermost* in the methods of middleware, the first of them outermost."""
    for layer in reversed(layers):
        innermost = _layered(layer, innermost)
    return innermost


def _layered(layer: Callable[..., Any], proceed: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda invocation: layer(invocation, proceed)


def origin_of(frame: TaskFrame) -> CallOrigin:
    """Who makes a call, for middleware."""
    host: Any = frame.runner.agent
    return CallOrigin(host.profile, host.run, host.request_id, frame.runner.ctx.conceal)


class OutsideWork(Work):
    """What effects, tools and model calls share: whatever `run` gives or raises is recorded."""

    __slots__ = ("session",)

    session: Session

    def run(self, frame: TaskFrame, call: Call) -> Awaitable[Any]:
        """Do the work, and give the result in its stored form."""
        raise NotImplementedError

    def ended(self, frame: TaskFrame, call: Call, started_at: float) -> None:
        """Tell of a call that had started, and is now settled."""

    def cut_short(self, frame: TaskFrame, call: Call) -> None:
        """The call was cancelled while it was being carried out."""

    async def carry_out(self, frame: TaskFrame, call: Call) -> None:
        if call.task is not None:
            await self._wait_for_earlier_attempt(frame, call)
            if call.settled:
                return
        session, task = self.session, frame.awaited[call]
        call.take_up(task)
        cancellations = task.cancelling()
        try:
            try:
                result = await self.run(frame, call)
            except asyncio.CancelledError as cancellation:
                if task.cancelling() > cancellations or frame.over:
                    self.cut_short(frame, call)
                    raise
                # It awaited something that another party had cancelled.
                raise EffectError(f"{call.target or call.kind} was cancelled.") from cancellation
            if call.state not in SETTLED and session.stopped is None:
                call.succeed(result)
        except (Exception, SystemExit) as error:
            # After a stop, the call stays as it is, as it would after a crash.
            if session.stopped is not None:
                raise
            self._fail(frame, call, error)
        finally:
            started_at = call.put_down()
            session.in_flight.discard(call)
            if started_at is not None and call.state in SETTLED and session.stopped is None:
                self.ended(frame, call, started_at)
            if frame.over and call.can_be_retried:
                # No attempt has seen its error, so the next one tries it again.
                call.reopen()
            if call.waiters or frame.over or session.closing:
                session.scheduler.wake_all(call.waiters)
                session.scheduler.kick()
        if task.cancelling() > cancellations:
            # The work swallowed a cancellation, which a replay could not do.
            raise asyncio.CancelledError
        # Whatever acts on a model's response waits for a commit, which then covers both.
        if call.kind != "model" and (frame.is_concurrent or not session.journal.commit_now()):
            await session.outcomes.commit(frame)

    def _fail(self, frame: TaskFrame, call: Call, error: BaseException) -> None:
        if call.state == WAITING:
            self.session.approvals.withdraw(call)
        if not call.settled:
            frame.fail(call, error)

    async def _wait_for_earlier_attempt(self, frame: TaskFrame, call: Call) -> None:
        frame.set_busy(True)
        try:
            while call.task is not None:
                await self.session.scheduler.park(frame, call.wait_list())
        finally:
            frame.set_busy(False)


class Act(OutsideWork):
    """An effect or a tool: it may wait for a decision, and must not run twice."""

    __slots__ = ()

    def abandon(self, call: Call) -> None:
        if call.state == WAITING:
            self.session.approvals.withdraw(call)
            if call.began:
                call.fail(_cancelled(call))
            else:
                call.reopen(approved=False)

    def cut_short(self, frame: TaskFrame, call: Call) -> None:
        if call.started_at is not None and not call.settled and self.session.stopped is None:
            call.fail(_cancelled(call))

    def admit(
        self,
        frame: TaskFrame,
        call: Call,
        shown: Any,
        needs_approval: bool,
        defaults: Any = None,
        terms: list[str] | None = None,
    ) -> bool:
        """Queue the call for approval if it needs that, and say whether it may run at once."""
        session = self.session
        host: Any = frame.runner.agent
        # A decision holds only for the arguments that were shown.
        is_void = call.approval_id is not None and not call.is_decided_for(shown, terms)
        call.prepare(shown, terms)
        if is_void or (needs_approval and call.state == NEW):
            session.approvals.withdraw(call)
            session.approvals.request(host, call, defaults)
        return call.state != WAITING and not (host.gated or session.closing or frame.over)

    async def await_admission(self, frame: TaskFrame, call: Call) -> None:
        """Wait for a decision, and for the agent to be free to act."""
        while call.state == WAITING:
            await self.session.scheduler.park(frame, call.wait_list())
        await self.session.calls.pass_gate(frame)

    def start(self, frame: TaskFrame, call: Call, retry_safe: bool, logged: Any) -> None:
        """Put the call's start, and an event about it, into the next commit."""
        session = self.session
        host: Any = frame.runner.agent
        call.start(call.token or session.unique_id(), retry_safe=retry_safe)
        if host.owed and not retry_safe:
            session.asks.note_unsafe_act(host)
        now = call.note_start(time.time())
        session.in_flight.add(call)
        detail = (_started, call.target, call.kind, call.detail or call.token, logged)
        session.journal.notes.append(
            ("tool_started", host.id, now, host.request_id, host.run, detail)
        )

    async def act(
        self,
        frame: TaskFrame,
        call: Call,
        begin: Callable[[], Awaitable[Any]],
        settings: tuple[bool, float | None],
        logged: Any,
    ) -> Any:
        """Commit the call's start, and then await `begin()`. *settings* are retry_safe, timeout."""
        session, (retry_safe, timeout), had_begun = self.session, settings, call.began
        self.start(frame, call, retry_safe, logged)
        frame.active += 1
        if frame.blocked:
            session.scheduler.recount(frame)
        try:
            if frame.is_concurrent or not session.journal.commit_now():
                await self._commit_start(frame, call, had_begun)
            if timeout is None:
                return await begin()
            return await _within(timeout, call.target, begin())
        finally:
            frame.active -= 1
            if frame.blocked:
                session.scheduler.recount(frame)

    async def _commit_start(self, frame: TaskFrame, call: Call, had_begun: bool) -> None:
        try:
            await self.session.outcomes.commit(frame)
        except asyncio.CancelledError:
            if not (had_begun or self.session.stopped):
                self.never_ran(frame, call)
            raise

    def never_ran(self, frame: TaskFrame, call: Call) -> None:
        """The call was cancelled after its start was recorded, but before it could act."""
        call.fail(Failure("EffectError", f"{call.target} was cancelled before it ran"))
        self.ended(frame, call, call.started_at or time.time())
        call.note_start(None)
        call.reopen(began=False)

    def ended(self, frame: TaskFrame, call: Call, started_at: float) -> None:
        host: Any = frame.runner.agent
        now = time.time()
        about = (call.target, call.kind, call.detail or call.token)
        detail = (_finished, *about, call.value, now - started_at)
        self.session.journal.notes.append(
            ("tool_finished", host.id, now, host.request_id, host.run, detail)
        )
        if call.record.dropped:
            self.session.journal.changed()


def _cancelled(call: Call) -> Failure:
    return Failure("TimeoutError", f"{call.target} was cancelled, and may have run in part")


async def _within(timeout: float, name: str, work: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            return await work
    except TimeoutError:
        if not limit.expired():
            raise
        raise TimeoutError(
            f"{name} timed out after {timeout:g} s, and may have run in part"
        ) from None


def _started(name: str, kind: str, call_id: str, arguments: Any) -> dict[str, Any]:
    return {"name": name, "kind": kind, "call_id": call_id, "arguments": arguments}


def _finished(name: str, kind: str, call_id: str, value: Any, duration: float) -> dict[str, Any]:
    failed = type(value) is Failure
    return {
        "name": name,
        "kind": kind,
        "call_id": call_id,
        "result": None if failed else value if kind == "tool" else describe(value),
        "error": value.text if failed else None,
        "duration": round(duration, 6),
    }
