"""Calls that leave the runtime: effects, tools and model calls."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from jianmu_core.contracts.errors import EffectError
from jianmu_core.contracts.middleware import CallOrigin
from jianmu_core.runtime.calls.base import CallKind, Given
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.tree.replay.call import SETTLED, Call
from jianmu_core.tree.task_frame import TaskFrame


def through(layers: list[Callable[..., Any]], innermost: Callable[[Any], Any]) -> Any:
    """Wrap *innermost* in the methods of middleware, the first of them outermost."""
    for layer in reversed(layers):
        innermost = _layered(layer, innermost)
    return innermost


def _layered(layer: Callable[..., Any], proceed: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda invocation: layer(invocation, proceed)


def origin_of(agent: Agent) -> CallOrigin:
    """Who makes a call, for middleware."""
    return CallOrigin(agent.profile, agent.run, agent.request_id, agent.runner.conceal)


class ExternalCalls(CallKind[Given]):
    """Whatever `_run` gives or raises is recorded as the call's outcome."""

    _commits_outcome: ClassVar[bool] = True
    """Whether the outcome is committed before the node gets it."""

    def _run(self, frame: TaskFrame, call: Call, given: Given) -> Awaitable[Any]:
        """Do the work, and give the result in its stored form."""
        raise NotImplementedError

    def _report_end(self, frame: TaskFrame, call: Call, given: Given, started_at: float) -> None:
        """Emit the event for a call that had started, and is now settled."""

    def _cut_short(self, frame: TaskFrame, call: Call, given: Given) -> None:
        """The call was cancelled while it was being carried out."""

    def _fail(self, frame: TaskFrame, call: Call, error: BaseException) -> None:
        if not call.settled:
            frame.fail(call, error)

    async def _carry_out(self, frame: TaskFrame, call: Call, given: Given) -> None:
        if call.task is not None:
            await self._wait_for_earlier_attempt(frame, call)
            if call.settled:
                return
        lifetime, task = self._lifetime, frame.awaited[call]
        call.attach_task(task)
        cancellations = task.cancelling()
        try:
            try:
                result = await self._run(frame, call, given)
            except asyncio.CancelledError as cancellation:
                if task.cancelling() > cancellations or frame.over:
                    self._cut_short(frame, call, given)
                    raise
                # It awaited something that another party had cancelled.
                raise EffectError(f"{call.target or call.kind} was cancelled.") from cancellation
            if call.state not in SETTLED and lifetime.stopped is None:
                call.succeed(result)
        except (Exception, SystemExit) as error:
            # After a stop, the call stays as it is, as it would after a crash.
            if lifetime.stopped is not None:
                raise
            self._fail(frame, call, error)
        finally:
            started_at = call.detach_task()
            self._tasks.calls_in_flight.discard(call)
            if started_at is not None and call.state in SETTLED and lifetime.stopped is None:
                self._report_end(frame, call, given, started_at)
            if frame.over and call.can_be_retried:
                # No attempt has seen its error, so the next one tries it again.
                call.reopen()
            if call.waiters or frame.over or lifetime.closing:
                self._tasks.wake_all(call.waiters)
                self._scheduler.request_slice()
        if task.cancelling() > cancellations:
            # The work swallowed a cancellation, which a replay could not do.
            raise asyncio.CancelledError
        if self._commits_outcome and (frame.is_concurrent or not self._journal.commit_now()):
            await self._commit(frame)

    def _commit(self, frame: TaskFrame) -> Awaitable[None]:
        # The node's other tasks may be about to make calls, which belong in the same commit.
        return self._journal.next_commit() if frame.is_concurrent else self._journal.flush()

    async def _wait_for_earlier_attempt(self, frame: TaskFrame, call: Call) -> None:
        frame.set_busy(True)
        try:
            while call.task is not None:
                await self._tasks.park(frame, call.wait_list())
        finally:
            frame.set_busy(False)
