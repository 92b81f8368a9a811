"""Outside effects and tools: recorded before they run, and again after."""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Container, Coroutine
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import JianmuError, ToolArgumentError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.middleware import CallOrigin, ToolInvocation
from jianmu_core.contracts.models import ModelResponse
from jianmu_core.contracts.tools import Tool, ToolContext
from jianmu_core.contracts.values import MUTABLE_TYPES, copy_value, json_value, state_value
from jianmu_core.runtime.access import TeamAccess
from jianmu_core.tools import call_in_thread
from jianmu_core.tree.calls import DONE, FAILED, NEW, SETTLED, STARTED, WAITING, Call
from jianmu_core.tree.frame import CURRENT, TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


def through(layers: list[Callable[..., Any]], innermost: Callable[[Any], Any]) -> Any:
    """Wrap *innermost* in the methods of middleware, the first of them outermost."""
    for layer in reversed(layers):
        innermost = _layered(layer, innermost)
    return innermost


def _layered(layer: Callable[..., Any], proceed: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda invocation: layer(invocation, proceed)


class Effects:
    """Runs recorded calls that leave the runtime."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._journal = session.journal
        self._tool_layers = session.extensions.overriding("on_tool_call")
        self.model_layers = session.extensions.overriding("on_model_call")
        self.in_flight: set[Call] = set()

    def effect(
        self,
        frame: TaskFrame,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        retry_safe: bool,
        needs_approval: bool,
        timeout: float | None,
    ) -> Coroutine[Any, Any, Any]:
        """Begin a `ctx.effect`."""
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise TypeError("ctx.effect takes a function and its arguments: ctx.effect(f, x).")
        named: Any = getattr(function, "func", function)
        call = frame.begin("effect", getattr(named, "__name__", type(named).__name__))

        settings = (retry_safe, needs_approval, timeout)
        return self.perform(frame, call, self._have_effect, function, args, *settings)

    async def _have_effect(
        self,
        frame: TaskFrame,
        call: Call,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        retry_safe: bool,
        needs_approval: bool,
        timeout: float | None,
    ) -> Any:
        secret = _parts_of(frame.runner.ctx.deps) if args else ()
        shown = [
            f"<{type(each).__name__}>" if id(each) in secret else _shown(each) for each in args
        ]
        if not self._admit(frame, call, shown, needs_approval):
            await self._await_admission(frame, call)
            if call.settled:
                return call.value
        call.token = call.token or self._session.unique_id()
        name = call.target
        if _takes_key(function, len(args)):
            function = functools.partial(function, idempotency_key=call.token)
        if not inspect.iscoroutinefunction(function):
            function, args = call_in_thread, (function, *args)
        result = await self._run(frame, call, function, args, retry_safe, timeout)
        return state_value(result, f"The result of effect {name!r}")

    def tool(
        self, frame: TaskFrame, tool: Tool, arguments: dict[str, Any], call_id: str | None
    ) -> Coroutine[Any, Any, Any]:
        """Begin a `ctx.call_tool`."""
        call = frame.begin("tool", tool.name)
        call.detail = call_id
        use = self._use_through_middleware if self._tool_layers else self._use
        return self.perform(frame, call, use, tool, arguments)

    async def _use_through_middleware(
        self, frame: TaskFrame, call: Call, tool: Tool, arguments: dict[str, Any]
    ) -> Any:
        host: Any = frame.runner.agent
        origin = CallOrigin(host.profile, host.run, host.request_id)
        chain = through(
            self._tool_layers, lambda last: self._use(frame, call, last.tool, last.arguments)
        )
        result = await chain(ToolInvocation(origin, tool, copy_value(arguments), call.detail))
        return json_value(result, "The tool's result from middleware")

    async def _use(
        self, frame: TaskFrame, call: Call, tool: Tool, arguments: dict[str, Any]
    ) -> Any:
        session = self._session
        host: Any = frame.runner.agent
        if not isinstance(arguments, dict):
            raise ToolArgumentError(f"The arguments of {tool.name} must be an object.")
        shown = json_value(arguments, "The tool's arguments")
        # The tool gets a copy, so that it cannot edit what the transcript and the record hold.
        parsed = copy_value(shown)
        if tool.parse is not None:
            parsed = tool.parse(parsed)
        asks = tool.needs_approval
        needs_approval = bool(asks and call.state == NEW and (not callable(asks) or asks(parsed)))
        if not self._admit(frame, call, shown, needs_approval):
            await self._await_admission(frame, call)
            if call.settled:
                return call.value
        if call.token is None:
            session.budgets.spend_tool_call(host)
            call.token = session.unique_id()
        ctx = host.runner.ctx
        context = ToolContext(host.id, call.token, ctx.deps, ctx.sandbox)
        if not tool.inline:
            given = (parsed, context)
            result = await self._run(frame, call, tool.run, given, tool.retry_safe, tool.timeout)
            return json_value(result, "The tool's result")
        if call.value is None:
            # Middleware may suspend before the result is recorded, so it is kept with the act.
            context.team = TeamAccess(session, host)
            self._note_start(frame, call, retry_safe=True)
            call.value = [json_value(tool.run(parsed, context), "The tool's result")]
            frame.save(call)
        return call.value[0]

    def _admit(self, frame: TaskFrame, call: Call, arguments: Any, needs_approval: bool) -> bool:
        """Queue the call for approval if it needs that, and say whether it may run at once."""
        session = self._session
        host: Any = frame.runner.agent
        if call.approval_id is not None and call.arguments != arguments and not call.settled:
            # A decision holds only for the arguments that were shown.
            session.approvals.withdraw(call)
            call.state, needs_approval = NEW, True
        call.arguments = arguments
        if needs_approval and call.state == NEW:
            session.approvals.request(host, frame.record, call, "needs_approval")
        return call.state == NEW and not (host.gated or session.closing or frame.over)

    async def _await_admission(self, frame: TaskFrame, call: Call) -> None:
        while call.state == WAITING:
            await self._session.scheduler.park(frame, call.wait_list())
        await self._session.calls.pass_gate(frame)

    def _note_start(self, frame: TaskFrame, call: Call, retry_safe: bool) -> None:
        call.state, call.retry_safe = STARTED, retry_safe
        call.started_at = now = time.time()
        self.in_flight.add(call)
        detail = (_started, call.target, call.kind, call.detail or call.token, call.arguments)
        self._commit_with(frame, call, "tool_started", now, detail)

    def _commit_with(
        self, frame: TaskFrame, call: Call, event_type: str, now: float, detail: Any
    ) -> None:
        """Put the call as it is now, and an event about it, into the next commit."""
        host: Any = frame.runner.agent
        self._journal.notes.append((event_type, host.id, now, host.request_id, host.run, detail))
        frame.record.save(call)
        host.touch()

    async def _run(
        self,
        frame: TaskFrame,
        call: Call,
        function: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        retry_safe: bool,
        timeout: float | None,
    ) -> Any:
        self._note_start(frame, call, retry_safe)
        frame.active += 1
        if frame.blocked:
            self._session.scheduler.recount(frame)
        try:
            if not self._journal.commit_now():
                await self._journal.flush()
            if timeout is None:
                return await function(*args)
            return await _within(timeout, call.target, function(*args))
        finally:
            frame.active -= 1
            if frame.blocked:
                self._session.scheduler.recount(frame)

    async def perform(
        self, frame: TaskFrame, call: Call, work: Callable[..., Awaitable[Any]], *args: Any
    ) -> Any:
        """Give the call's recorded outcome, doing `work(frame, call, *args)` if it has none."""
        session = self._session
        while call.task is not None:
            # An attempt that raised has left it running.
            await session.scheduler.park(frame, call.wait_list())
        if call.state not in SETTLED:
            call.task = frame.task if frame.coroutine.cr_running else asyncio.current_task()
            token = CURRENT.set(frame.inside or frame.make_inside())
            try:
                self._record(frame, call, DONE, await work(frame, call, *args), None)
            except asyncio.CancelledError as cancellation:
                if call.state == STARTED or (call.state == WAITING and not frame.over):
                    text = f"{call.target} was cancelled, and may have run in part"
                    self._record(frame, call, FAILED, Failure("TimeoutError", text), cancellation)
                    call.raised_at = frame.count
                raise
            except (Exception, SystemExit) as error:
                if call.state != STARTED:
                    raise
                self._record(frame, call, FAILED, Failure.of(error), error)
            finally:
                CURRENT.reset(token)
                call.task = None
                self.in_flight.discard(call)
                if call.waiters or frame.over or session.closing:
                    session.scheduler.wake_all(call.waiters)
                    session.scheduler.kick()
            # Whatever acts on a model's response waits for a commit, which then covers both.
            if call.kind != "model" and not self._journal.commit_now():
                await self._journal.flush()
        if call.state == FAILED:
            raise call.recorded_error(frame)
        is_shared = call.kind == "model" or type(call.value) not in MUTABLE_TYPES
        return call.value if is_shared else copy_value(call.value)

    def _record(
        self, frame: TaskFrame, call: Call, state: str, value: Any, error: BaseException | None
    ) -> None:
        # After a stop, the call stays STARTED, as it would after a crash.
        if self._session.stopped is not None or call.state in SETTLED:
            return
        if call.state == WAITING:
            self._session.approvals.withdraw(call)
        call.state, call.value, call.error = state, value, error
        started, call.started_at, now = call.started_at, None, time.time()
        if started is None or (call.kind == "model" and state != DONE):
            frame.save(call)
        elif call.kind == "model":
            detail = (_completed, call.detail, value, now - started)
            self._commit_with(frame, call, "model_completed", now, detail)
        else:
            about = (call.target, call.kind, call.detail or call.token)
            self._commit_with(
                frame, call, "tool_finished", now, (_finished, *about, value, now - started)
            )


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
        "result": None if failed else _shown(value),
        "error": value.text if failed else None,
        "duration": round(duration, 6),
    }


def _completed(client: Any, response: ModelResponse, duration: float) -> dict[str, Any]:
    return {
        "model": str(getattr(client, "model", None) or type(client).__name__),
        "content": response.content,
        "tool_calls": [call.name for call in response.tool_calls],
        "input_tokens": response.usage.input_tokens,
        "output_tokens": response.usage.output_tokens,
        "cost": response.usage.cost,
        "duration": round(duration, 6),
    }


def _parts_of(deps: Any) -> Container[int]:
    """The identities of `deps` and its fields, which are never stored. Short scalars are shared."""
    if deps is None:
        return ()
    parts = deps.values() if isinstance(deps, dict) else getattr(deps, "__dict__", {}).values()
    return {
        id(part)
        for part in (deps, *parts)
        if not isinstance(part, int | float | None) and not (type(part) is str and len(part) < 8)
    }


def _shown(value: Any) -> Any:
    """An effect may take any object, such as a client. Only data is kept for people to see."""
    try:
        if not hasattr(value, "__dict__") or hasattr(value, "model_dump"):
            return json_value(value)
    except JianmuError:
        pass
    return f"<{type(value).__name__}>"


def _takes_key(function: Callable[..., Any], given: int) -> bool:
    code = getattr(function, "__code__", None)
    if (
        code is not None
        and "idempotency_key" not in code.co_varnames
        and not hasattr(function, "__wrapped__")
    ):
        return False
    try:
        return "idempotency_key" in list(inspect.signature(function).parameters)[given:]
    except ValueError:
        return False
