"""Watching the calls that leave the team, so as to settle those that a crash cuts off.

A call that is not `retry_safe` and was cut off waits for a person to find out whether it ran. The
simulation is that person: it saw the call, and so gives its real result or lets it run.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jianmu_core import (
    AgentRuntime,
    Approval,
    JianmuError,
    ModelClient,
    ModelRequest,
    ModelResponse,
    RunContext,
    Tool,
    ToolContext,
    UnknownNameError,
    json_value,
)

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]


@dataclass(eq=False)
class OpenCall:
    """A call whose result has not yet reached its node."""

    session_id: str
    agent_id: str
    name: str
    arguments: dict[Any, Any]
    in_thread: bool
    """Cancelling it does not stop it."""
    task: asyncio.Future[Any] | None = None

    def likeness(self, approval: Approval) -> int:
        """How many arguments agree. They need not all: the queue shows an object as its type."""
        shown = approval.arguments
        pairs = shown.items() if isinstance(shown, dict) else enumerate(shown)
        return sum(_as_json(self.arguments.get(key)) == value for key, value in pairs)


def _as_json(value: Any) -> Any:
    try:
        return json_value(value)
    except JianmuError:
        return None


@dataclass
class Witness:
    """What one simulated process asked of the outside world."""

    delay: Callable[[], float]
    crashed: bool = False
    calls: list[OpenCall] = field(default_factory=list)
    _unawaited: set[Pending[Any]] = field(default_factory=set)

    def until_returned(self, call: OpenCall, outcome: Pending[Any]) -> Pending[Any]:
        """Keep *call* on the list until its node has the committed result."""
        self._unawaited.add(outcome)

        async def listed() -> Any:
            self._unawaited.discard(outcome)
            self.calls.append(call)
            # A cancellation reaches the node before it is committed, so such a call stays.
            try:
                result = await outcome
            except Exception:
                self._strike(call)
                raise
            self._strike(call)
            return result

        return listed()

    def _strike(self, call: OpenCall) -> None:
        if not self.crashed:
            self.calls.remove(call)

    def close(self) -> None:
        """Drop the calls that were cancelled before they began, of which Python would warn."""
        while self._unawaited:
            self._unawaited.pop().close()

    async def carry_out(
        self, call: OpenCall, start: Callable[[], Awaitable[Any]], timeout: float | None
    ) -> Any:
        """Run a call that, once begun, ends even if the process dies, as a request would."""

        async def to_the_end() -> Any:
            # Later than the kernel's own time-out, which is the one that a living node sees.
            async with asyncio.timeout(None if timeout is None else timeout + 1):
                return await start()

        call.task = task = asyncio.ensure_future(to_the_end())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not (self.crashed or call.in_thread):
                task.cancel()
                await asyncio.wait([task])
            raise

    async def settle(self, runtime: AgentRuntime, agent_id: str) -> None:
        """Decide the calls of one agent that this process left with an unknown outcome."""
        for approval in await runtime.approvals():
            place = (runtime.session_id, agent_id, approval.name)
            calls = [c for c in self.calls if (c.session_id, c.agent_id, c.name) == place]
            if approval.reason != "outcome_unknown" or approval.agent_id != agent_id or not calls:
                continue
            call = max(reversed(calls), key=lambda c: (c.likeness(approval), c.task is not None))
            self.calls.remove(call)
            task = call.task
            # Its node may have cancelled it since.
            with contextlib.suppress(UnknownNameError):
                if task is None or task.cancelled() or task.exception() is not None:
                    await runtime.approve(approval.id)
                else:
                    await runtime.resolve(approval.id, task.result())


class WitnessedContext(RunContext):
    """A `ctx` whose outside calls take a seeded time, and are seen by a `Witness`."""

    def __init__(self, original: RunContext, witness: Witness) -> None:
        for name in RunContext.__slots__:
            if hasattr(original, name):
                setattr(self, name, getattr(original, name))
        self._witness = witness

    def _open_call(self, name: str, arguments: dict[Any, Any], function: Any) -> OpenCall:
        in_thread = inspect.isroutine(function) and not inspect.iscoroutinefunction(function)
        return OpenCall(self.runtime.session_id, self.agent_id, name, arguments, in_thread)

    async def _leave(
        self,
        call: OpenCall,
        start: Callable[[], Awaitable[Any]],
        retry_safe: bool,
        timeout: float | None,
    ) -> Any:
        witness = self._witness
        # The simulation's own delays must not be what makes a call time out.
        longest = math.inf if timeout is None else timeout / 10
        await asyncio.sleep(min(witness.delay(), longest))
        result = await (start() if retry_safe else witness.carry_out(call, start, timeout))
        await asyncio.sleep(min(witness.delay(), longest))
        return result

    def effect(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Pending[Any]:  # type: ignore[override]
        if not callable(function):
            return super().effect(function, *args, **options)
        named: Any = function
        while isinstance(named, functools.partial):
            named = named.func
        name = getattr(named, "__name__", type(named).__name__)
        call = self._open_call(name, dict(enumerate(args)), named)
        settings = {
            "retry_safe": options.get("retry_safe", False),
            "timeout": options.get("timeout"),
        }
        witnessed = _Witnessed(function, functools.partial(self._leave, call, **settings))
        return self._witness.until_returned(call, super().effect(witnessed, *args, **options))

    def call_tool(self, tool: Tool, arguments: dict[str, Any], **options: Any) -> Pending[Any]:
        if tool.inline or not isinstance(arguments, dict):
            return super().call_tool(tool, arguments, **options)
        call = self._open_call(tool.name, arguments, tool.function)

        async def run(parsed: dict[str, Any], context: ToolContext) -> Any:
            start = functools.partial(tool.run, parsed, context)
            return await self._leave(call, start, tool.retry_safe, tool.timeout)

        witnessed = dataclasses.replace(tool, run=run)
        return self._witness.until_returned(
            call, super().call_tool(witnessed, arguments, **options)
        )

    def call_model(
        self, request: ModelRequest, client: ModelClient | None = None, **options: Any
    ) -> Pending[ModelResponse]:
        chosen = client or self.model_client
        slowed: Any = chosen and _SlowModel(chosen, self._witness.delay)
        return super().call_model(request, slowed, **options)


class _Witnessed:
    """An effect's function. The kernel finds its name, signature and values in `__wrapped__`."""

    def __init__(self, function: Callable[..., Any], leave: Callable[..., Pending[Any]]) -> None:
        self.__wrapped__ = function
        self._leave = leave

    async def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return await self._leave(functools.partial(_call, self.__wrapped__, *args, **keywords))


class _SlowModel:
    """A model client that takes a seeded time to begin."""

    def __init__(self, client: Any, delay: Callable[[], float]) -> None:
        self._client, self._delay = client, delay
        self.model = getattr(client, "model", None) or type(client).__name__
        self.stream = self._stream if getattr(client, "stream", None) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def complete(self, request: ModelRequest) -> Any:
        await asyncio.sleep(self._delay())
        return await self._client.complete(request)

    async def _stream(self, request: ModelRequest) -> AsyncIterator[Any]:
        await asyncio.sleep(self._delay())
        async with contextlib.aclosing(self._client.stream(request)) as items:
            async for item in items:
                yield item


async def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await asyncio.to_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result
