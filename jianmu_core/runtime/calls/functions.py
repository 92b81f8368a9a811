"""Recorded calls of the user's own functions, and `ctx.nested`, which is the plainest."""

from __future__ import annotations

import asyncio
import inspect
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

from jianmu_core.contracts.values import state_value
from jianmu_core.runtime.calls.base import CallKind
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.protocols import Invocation, Key, Pending
from jianmu_core.tree.replay import bindings, results
from jianmu_core.tree.replay.arguments import EffectArguments
from jianmu_core.tree.replay.call import DONE, Call
from jianmu_core.tree.task_frame import TaskFrame


class FunctionCall:
    """A function with its arguments, and the type of its result."""

    def __init__(self, frame: TaskFrame, method: str, invocation: Invocation) -> None:
        self.function, self.args, self.keywords = invocation
        if not callable(self.function):
            if inspect.iscoroutine(self.function):
                self.function.close()
            raise TypeError(f"ctx.{method} takes a function and its arguments: ctx.{method}(f, x).")
        self.callee = bindings.resolve(*invocation)
        self.name = self.callee.name
        self._runner = frame.runner
        self._result_type = results.declared_by(self.callee.function)

    def arguments(self) -> EffectArguments:
        """Its arguments as they are now."""
        return EffectArguments(self.callee, self.keywords, self._runner.secrets())

    def check_replayable(self, frame: TaskFrame, call: Call) -> None:
        """Stop a node that would miss what the function wrote to its variables the first time."""
        if call.state != DONE or call.signature.fingerprint is None or call.position is not None:
            return
        secrets = self._runner.secrets()
        name = bindings.hidden_output(
            self.callee, _running_code(frame), lambda value: secrets and secrets.path_of(value)
        )
        if name is not None:
            raise frame.stop_at(
                call,
                "output",
                f"Node {frame.node.name!r} started again, but {self.name} had changed {name!r}, "
                "and does not run twice. Have it return that value.",
            )

    def store(self, result: Any) -> Any:
        """The stored form of a result."""
        what = f"The result of {self.name!r}"
        if self._result_type is None:
            return state_value(result, what)
        return self._result_type.store(result, what)

    def load(self, stored: Any) -> Any:
        """What the node gets for a stored result."""
        return results.load(stored, self._result_type)


class NestedCalls(CallKind[FunctionCall]):
    """`ctx.nested`. Its function runs in the task that awaits it."""

    def call(self, frame: TaskFrame, key: Key, invocation: Invocation) -> Pending[Any]:
        """Record a nested call, and give the coroutine of its result."""
        called = FunctionCall(frame, "nested", invocation)
        call = frame.begin("nested", called.name, key or called.arguments().signature())
        if frame.replay is not None:
            called.check_replayable(frame, call)
        return self._outcome(frame, call, called)

    def _result_of(self, call: Call, given: FunctionCall) -> Any:
        return given.load(call.value)

    async def _carry_out(self, frame: TaskFrame, call: Call, given: FunctionCall) -> None:
        call.start()
        with frame.nest(call) as inner:
            CURRENT.set(inner)
            try:
                result = given.store(await given.function(*given.args, **given.keywords))
                await inner.wind_up()
            except BaseException as error:
                if inner.over:
                    raise asyncio.CancelledError from None
                inner.prepare_retry(error)
                if not isinstance(error, Exception):
                    raise
                frame.fail(call, error)
                return
        if call.inner is not None and call.inner.has_loose_calls:
            frame.surroundings.calls.forget(frame.agent, call.inner)
        call.record.close_inside(call)
        call.succeed(result)


def _running_code(frame: TaskFrame) -> Iterator[CodeType]:
    """The code of each coroutine that the calling task, or the node's own, is in the middle of."""
    for caller, _ in traceback.walk_stack(None):
        if caller.f_code.co_flags & inspect.CO_COROUTINE:
            yield caller.f_code
    waiting: Any = frame.task.get_coro()
    while inspect.iscoroutine(waiting):
        yield waiting.cr_code
        waiting = waiting.cr_await
