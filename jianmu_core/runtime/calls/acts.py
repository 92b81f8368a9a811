"""What effects and tools share: they may wait for a decision, and must not run twice."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from jianmu_core.contracts.failures import Failure
from jianmu_core.runtime.calls.approvals import Approvals
from jianmu_core.runtime.calls.base import Given
from jianmu_core.runtime.calls.external import ExternalCalls
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.ids import Ids
from jianmu_core.runtime.engine.mail.asks import Asks
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.replay.arguments import describe
from jianmu_core.tree.replay.call import NEW, WAITING, Call
from jianmu_core.tree.task_frame import TaskFrame


class Acts(ExternalCalls[Given]):
    """An act's start is committed before it runs, so that a restart knows that it may have."""

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        scheduler: Scheduler,
        approvals: Approvals,
        asks: Asks,
        ids: Ids,
    ) -> None:
        super().__init__(journal, lifetime, scheduler)
        self._approvals, self._asks, self._ids = approvals, asks, ids

    def _check_parameters(
        self, frame: TaskFrame, call: Call, parameters: str, tool_call_id: str | None = None
    ) -> None:
        """A decision is about the tool as it was, which a deploy may have changed or removed."""
        is_at_stake = call.approval_id is not None and not call.settled and not call.cancelled
        if is_at_stake and call.parameters not in (None, parameters):
            raise frame.stop_at(
                call,
                "parameters",
                f"The call {call} was put to a person as {call.approval_id}, but {call.target} has "
                "since been removed or given other parameters. Restore it, or go on with it as it "
                "is now, which voids that approval.",
            )
        call.note_parameters(parameters, tool_call_id)

    def _admit(
        self,
        frame: TaskFrame,
        call: Call,
        shown: Any,
        needs_approval: bool,
        defaults: Any = None,
        terms: list[str] | None = None,
    ) -> bool:
        """Queue the call for approval if it needs that, and say whether it may run at once."""
        is_void = call.approval_id is not None and not call.is_decided_for(shown, terms)
        call.prepare(shown, terms)
        if is_void or (needs_approval and call.state == NEW):
            self._approvals.withdraw(call)
            self._approvals.request(frame.agent, call, defaults)
        return call.state != WAITING and not self._tasks.must_wait(frame)

    async def _await_admission(self, frame: TaskFrame, call: Call) -> None:
        """Wait for a decision, and for the agent to be free to act."""
        while call.state == WAITING:
            await self._tasks.park(frame, call.wait_list())
        await self._tasks.pass_gate(frame)

    def _start(self, frame: TaskFrame, call: Call, retry_safe: bool, logged: Any) -> None:
        """Put the call's start, and an event about it, into the next commit."""
        agent: Agent = frame.agent
        call.start(call.token or self._ids.unique(), retry_safe=retry_safe, at=time.time())
        if agent.owed and not retry_safe:
            self._asks.note_unsafe_act(agent)
        self._tasks.calls_in_flight.add(call)
        call_id = call.tool_call_id or call.token
        self._journal.emit(
            "tool_started", agent, (_started, call.target, call.kind, call_id, logged)
        )

    async def _act(
        self,
        frame: TaskFrame,
        call: Call,
        begin: Callable[[], Awaitable[Any]],
        logged: Any,
        retry_safe: bool,
        timeout: float | None,
    ) -> Any:
        """Commit the call's start, and then await `begin()`."""
        had_begun = call.began
        self._start(frame, call, retry_safe, logged)
        if frame.is_concurrent or not self._journal.commit_now():
            await self._commit_start(frame, call, had_begun)
        if timeout is None:
            return await begin()
        return await _within(timeout, call.target, begin())

    async def _commit_start(self, frame: TaskFrame, call: Call, had_begun: bool) -> None:
        try:
            await self._commit(frame)
        except asyncio.CancelledError:
            if not (had_begun or self._lifetime.stopped):
                self._never_ran(frame, call)
            raise

    def _never_ran(self, frame: TaskFrame, call: Call) -> None:
        """The call was cancelled after its start was recorded, but before it could act."""
        call.fail(Failure("EffectError", f"{call.target} was cancelled before it ran"))
        self._report_end(frame, call, None, call.started_at or time.time())
        call.note_start(None)
        call.reopen(began=False)

    def _report_end(
        self, frame: TaskFrame, call: Call, given: Given | None, started_at: float
    ) -> None:
        call_id, duration = call.tool_call_id or call.token, time.time() - started_at
        detail = (_finished, call.target, call.kind, call_id, call.value, duration)
        self._journal.emit("tool_finished", frame.agent, detail)

    def _fail(self, frame: TaskFrame, call: Call, error: BaseException) -> None:
        if call.state == WAITING:
            self._approvals.withdraw(call)
        super()._fail(frame, call, error)

    def _abandon(self, call: Call) -> None:
        if call.state == WAITING:
            self._approvals.withdraw(call)
            if call.began:
                call.fail(_cancelled(call))
            else:
                call.reopen(approved=False)

    def _cut_short(self, frame: TaskFrame, call: Call, given: Given) -> None:
        if call.started_at is not None and not call.settled and self._lifetime.stopped is None:
            call.fail(_cancelled(call))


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
