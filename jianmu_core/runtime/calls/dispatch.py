"""The awaited `ctx` calls. Each is recorded when it is made, and carried out when awaited."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Coroutine, Iterable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse
from jianmu_core.contracts.tools import Tool
from jianmu_core.contracts.values import json_value
from jianmu_core.runtime.calls.functions import Effect, FunctionCall, Nested, parameters_of
from jianmu_core.runtime.calls.mapping import Pool
from jianmu_core.runtime.calls.model_calls import ModelCall
from jianmu_core.runtime.calls.tool_calls import ToolUse
from jianmu_core.runtime.calls.waits import Ask, Sleep, Timeout
from jianmu_core.runtime.options import check_seconds
from jianmu_core.tree.agent import EffectOptions, Invocation, Key
from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, describe
from jianmu_core.tree.replay.call import NEW, OUTSIDE_EFFECTS, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


class SessionCalls:
    """What `RunContext` delegates to."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._outcome = session.outcomes.of
        self._sleep = Sleep(session)

    def ask(
        self, frame: TaskFrame, key: Key, content: Any, target: str, timeout: float | None
    ) -> Coroutine[Any, Any, Message]:
        check_seconds("timeout", timeout)
        content = json_value(content, "The message")
        call = frame.begin("ask", target, key or frame.sign(content))
        ask = Ask(self._session, content, timeout)
        if frame.replay is None or frame.replay.is_used_up:
            ask.send(frame, call)
        return self._outcome(frame, call, ask)

    def sleep(self, frame: TaskFrame, key: Key, seconds: float) -> Coroutine[Any, Any, None]:
        check_seconds("A sleep", max(seconds, 0))
        call = frame.begin("sleep", "", key or NO_ARGUMENTS)
        if call.state == NEW:
            call.start(deadline=time.time() + seconds)
        return self._outcome(frame, call, self._sleep)

    def timeout(
        self, frame: TaskFrame, key: Key, seconds: float | None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        if seconds is None:
            return contextlib.nullcontext()
        check_seconds("A timeout", max(seconds, 0))
        return Timeout(self._session, frame, key, seconds)

    def map(
        self,
        frame: TaskFrame,
        key: Key,
        role: Any,
        items: Iterable[Any],
        size: int,
        timeout: float | None,
    ) -> Coroutine[Any, Any, list[Any]]:
        check_seconds("timeout", timeout)
        pool = Pool(self._session, role, items, size, timeout)
        call = frame.begin("map", pool.role_name, key or frame.sign(pool.items))
        return self._outcome(frame, call, pool)

    def effect(
        self, frame: TaskFrame, key: Key, invocation: Invocation, options: EffectOptions
    ) -> Coroutine[Any, Any, Any]:
        check_seconds("timeout", options.timeout)
        called = FunctionCall(frame, "effect", invocation)
        arguments = called.arguments()
        call = frame.begin("effect", called.name, key or arguments.signature())
        if frame.replay is not None:
            called.check_replayable(frame, call)
        if options.needs_approval:
            _check_parameters(frame, call, parameters_of(called.callee.function))
        return self._outcome(frame, call, Effect(self._session, called, arguments, options))

    def nested(
        self, frame: TaskFrame, key: Key, invocation: Invocation
    ) -> Coroutine[Any, Any, Any]:
        called = FunctionCall(frame, "nested", invocation)
        call = frame.begin("nested", called.name, key or called.arguments().signature())
        if frame.replay is not None:
            called.check_replayable(frame, call)
        return self._outcome(frame, call, Nested(called))

    def call_tool(
        self, frame: TaskFrame, key: Key, tool: Tool, arguments: dict[str, Any], call_id: str | None
    ) -> Coroutine[Any, Any, Any]:
        call = frame.begin("tool", tool.name, key or frame.sign(describe(arguments)))
        call.note_detail(call_id)
        _check_parameters(frame, call, tool.shape)
        return self._outcome(frame, call, ToolUse(self._session, tool, arguments))

    def call_model(
        self, frame: TaskFrame, key: Key, client: ModelClient, request: ModelRequest, stream: bool
    ) -> Coroutine[Any, Any, ModelResponse]:
        if key is None:
            given = [list(request.messages), list(request.tools), request.tool_choice]
            key = frame.sign(describe(given))
        # It has no target, so that changing the model is safe.
        call = frame.begin("model", "", key)
        return self._outcome(frame, call, ModelCall(self._session, client, request, stream))

    async def pass_gate(self, frame: TaskFrame) -> None:
        """Wait while the agent is paused or waits for room, or the session is closing."""
        host: Any = frame.runner.agent
        while host.gated or self._session.closing or frame.over:
            if host.gate_waiters is None:
                host.gate_waiters = []
            await self._session.scheduler.park(frame, host.gate_waiters)

    async def wind_up(self, frame: TaskFrame) -> None:
        """Wait for the effects that a node has begun, and cancel its other calls."""
        for call, task in frame.awaited.items():
            if not _has_begun(call):
                task.cancel()
        for call in list(frame.record.calls):
            while _has_begun(call) and (call in frame.awaited or call.task is not None):
                await self._session.scheduler.park(frame, call.wait_list())


def _has_begun(call: Call) -> bool:
    return call.kind in OUTSIDE_EFFECTS and call.began and not call.settled


def _check_parameters(frame: TaskFrame, call: Call, parameters: str) -> None:
    """A decision is about the tool as it was, which a deploy may have changed or removed."""
    is_at_stake = call.approval_id is not None and not call.settled and not call.cancelled
    if is_at_stake and call.parameters not in (None, parameters):
        raise frame.stop_at(
            call,
            "parameters",
            f"The call {call} was put to a person as {call.approval_id}, but {call.target} has "
            "since been removed or given other parameters. Restore it, or go on with it as it is "
            "now, which voids that approval.",
        )
    call.note_parameters(parameters)
