"""Watching the calls that leave the team, so as to settle those that a crash cuts off.

A call that is not `retry_safe` and was cut off waits for a person to find out whether it ran. The
simulation is that person: it saw the call, and so gives its real result or lets it run.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine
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
            try:
                return await outcome
            finally:
                if not self.crashed:
                    self.calls.remove(call)

        return listed()

    def after_a_while(self, outcome: Pending[Any]) -> Pending[Any]:
        """Await *outcome* after a seeded delay."""
        self._unawaited.add(outcome)

        async def delayed() -> Any:
            await asyncio.sleep(self.delay())
            self._unawaited.discard(outcome)
            return await outcome

        return delayed()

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
            if not self.crashed:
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
            call = max(calls, key=lambda each: each.likeness(approval))
            self.calls.remove(call)
            task = call.task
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

    def _open_call(self, name: str, arguments: dict[Any, Any]) -> OpenCall:
        return OpenCall(self.runtime.session_id, self.agent_id, name, arguments)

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

    def effect(self, function: Callable[..., Any], *args: Any, **options: Any) -> Pending[Any]:
        if not callable(function):
            return super().effect(function, *args, **options)
        named: Any = getattr(function, "func", function)
        name = getattr(named, "__name__", type(named).__name__)
        call = self._open_call(name, dict(enumerate(args)))

        async def witnessed(*given: Any, **key: Any) -> Any:
            start = functools.partial(_call, function, *given, **key)
            retry_safe = options.get("retry_safe", False)
            return await self._leave(call, start, retry_safe, options.get("timeout"))

        # The kernel records the function's name, and looks for `idempotency_key` in its signature.
        functools.update_wrapper(witnessed, function, assigned=(), updated=())
        witnessed.__name__ = name
        return self._witness.until_returned(call, super().effect(witnessed, *args, **options))

    def call_tool(self, tool: Tool, arguments: dict[str, Any], **options: Any) -> Pending[Any]:
        if tool.inline or not isinstance(arguments, dict):
            return super().call_tool(tool, arguments, **options)
        call = self._open_call(tool.name, arguments)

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
        return self._witness.after_a_while(super().call_model(request, client, **options))


async def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await asyncio.to_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result
