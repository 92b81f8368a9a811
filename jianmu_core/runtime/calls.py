"""The awaited `ctx` calls. Each is numbered when it is made, and carried out when awaited."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse
from jianmu_core.contracts.tools import Tool
from jianmu_core.runtime import mapping, model_calls
from jianmu_core.runtime.asks import timed_out
from jianmu_core.runtime.options import check_seconds
from jianmu_core.tree.calls import DONE, NEW, STARTED, WAITING, Call, CallRecord
from jianmu_core.tree.frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session


class SessionCalls:
    """What `RunContext` delegates to."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def ask(
        self, frame: TaskFrame, content: Any, target: str, timeout: float | None
    ) -> Coroutine[Any, Any, Message]:
        check_seconds("timeout", timeout)
        call = frame.begin("ask", target)
        self._session.asks.start(frame, call, content, timeout)
        return self._session.asks.reply_of(frame, call)

    def sleep(self, frame: TaskFrame, seconds: float) -> Coroutine[Any, Any, None]:
        check_seconds("A sleep", max(seconds, 0))
        call = frame.begin("sleep", "")
        if call.state == NEW:
            call.state, call.deadline = STARTED, time.time() + seconds
            frame.save(call)
        return self._sleep(frame, call)

    async def _sleep(self, frame: TaskFrame, call: Call) -> None:
        if call.state == DONE or call.deadline is None:
            return
        scheduler = self._session.scheduler
        delay = call.deadline - time.time()
        timer = asyncio.get_running_loop().call_later(delay, scheduler.wake_all, call.wait_list())
        scheduler.add_deadline(frame, deadline := call.deadline)
        try:
            await scheduler.park(frame, call.wait_list())
        finally:
            timer.cancel()
            scheduler.remove_deadline(frame, deadline)
            scheduler.recount(frame)
        call.state = DONE
        frame.save(call)
        await self.pass_gate(frame)

    def map(
        self, frame: TaskFrame, role: Any, items: Iterable[Any], size: int, timeout: float | None
    ) -> Coroutine[Any, Any, list[Any]]:
        check_seconds("timeout", timeout)
        return mapping.Pool(self._session, frame, role, items, size, timeout).run()

    def effect(
        self,
        frame: TaskFrame,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        retry_safe: bool,
        needs_approval: bool,
        timeout: float | None,
    ) -> Coroutine[Any, Any, Any]:
        check_seconds("timeout", timeout)
        effects = self._session.effects
        return effects.effect(frame, function, args, retry_safe, needs_approval, timeout)

    def call_tool(
        self, frame: TaskFrame, tool: Tool, arguments: dict[str, Any], call_id: str | None
    ) -> Coroutine[Any, Any, Any]:
        return self._session.effects.tool(frame, tool, arguments, call_id)

    def call_model(
        self, frame: TaskFrame, client: ModelClient, request: ModelRequest, stream: bool
    ) -> Coroutine[Any, Any, ModelResponse]:
        return model_calls.call_model(self._session, frame, client, request, stream)

    async def pass_gate(self, frame: TaskFrame) -> None:
        """Wait while the agent is paused or waits for room, or the session is closing."""
        host: Any = frame.runner.agent
        while host.gated or self._session.closing or frame.over:
            if host.gate_waiters is None:
                host.gate_waiters = []
            await self._session.scheduler.park(frame, host.gate_waiters)

    def adopt(self, host: Host) -> None:
        """Take up the open calls of an agent that has just been loaded."""
        for record in host.runner.records.values():
            for call in list(record.open.values()):
                if call.state != STARTED:
                    continue
                if call.kind == "ask":
                    self._session.asks.track(host, record, call)
                elif call.kind in ("effect", "tool") and not call.retry_safe:
                    self._session.approvals.request(host, record, call, "outcome_unknown")

    def forget(self, host: Host, record: CallRecord) -> None:
        """Withdraw the open calls of a node that has returned or was stopped."""
        session = self._session
        for call in list(record.open.values()):
            if call.state == WAITING:
                session.approvals.withdraw(call)
            if call.task is not None:
                call.task.cancel()
            elif call.state == STARTED and call.kind == "ask":
                session.asks.give_up(call.token, timed_out(call.target))
        for call in list(record.open.values()):
            if call.state == STARTED and call.kind == "map":
                mapping.dismiss(session, call, at_once=True)
