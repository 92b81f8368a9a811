"""`ctx.effect` and `ctx.nested`: recorded calls of the user's own functions."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import JianmuError
from jianmu_core.contracts.values import state_value
from jianmu_core.runtime.calls.effects import Act
from jianmu_core.runtime.calls.outcomes import Work
from jianmu_core.tools import call_in_thread
from jianmu_core.tree.agent import EffectOptions, Invocation
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.replay import bindings, results
from jianmu_core.tree.replay.arguments import EffectArguments
from jianmu_core.tree.replay.call import DONE, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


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
        self._ctx = frame.runner.ctx
        self._result_type = results.declared_by(self.callee.function)

    def arguments(self) -> EffectArguments:
        """Its arguments as they are now."""
        return EffectArguments(self.callee, self.keywords, self._ctx.secrets())

    def check_replayable(self, frame: TaskFrame, call: Call) -> None:
        """Stop a node that would miss what the function wrote to its variables the first time."""
        if call.state != DONE or call.signature.fingerprint is None or call.position is not None:
            return
        secrets = self._ctx.secrets()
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


class Effect(Act):
    """One `ctx.effect`."""

    __slots__ = ("_arguments", "_called", "_options", "_thread")

    def __init__(
        self,
        session: Session,
        called: FunctionCall,
        arguments: EffectArguments,
        options: EffectOptions,
    ) -> None:
        self.session = session
        self._called, self._arguments, self._options = called, arguments, options
        self._thread: concurrent.futures.Future[Any] | None = None

    def result_of(self, call: Call) -> Any:
        return self._called.load(call.value)

    async def run(self, frame: TaskFrame, call: Call) -> Any:
        retry_safe, needs_approval, timeout = self._options
        while True:
            if needs_approval:
                # Another task of the node may have edited an argument during the wait.
                self._arguments = self._called.arguments()
            shown, terms = self._arguments.for_a_decision(needs_approval)
            if self.admit(frame, call, shown, needs_approval, terms=terms):
                break
            await self.await_admission(frame, call)
            if call.settled:
                return call.value
        begin = functools.partial(self._begin, call)
        logged = self._arguments.for_the_log()
        return self._called.store(await self.act(frame, call, begin, (retry_safe, timeout), logged))

    def _begin(self, call: Call) -> Any:
        function, args, keywords = self._called.function, self._called.args, self._called.keywords
        if "idempotency_key" not in keywords and _takes_key(function, len(args)):
            keywords = {**keywords, "idempotency_key": call.token}
        if _is_async(function):
            return function(*args, **keywords)
        thread = self._thread = concurrent.futures.Future()

        def run_and_report() -> Any:
            if not thread.set_running_or_notify_cancel():
                return None
            try:
                thread.set_result(function(*args, **keywords))
            except BaseException as error:
                thread.set_exception(error)
            return thread.result()

        return call_in_thread(run_and_report)

    def cut_short(self, frame: TaskFrame, call: Call) -> None:
        """A thread cannot be stopped. Its result is kept, for a retry of the node to use."""
        thread = self._thread
        if thread is not None and thread.cancel() and not self.session.stopped:
            self.never_ran(frame, call)
            return
        super().cut_short(frame, call)
        if thread is not None and not self.session.stopped:
            call.leave_running(asyncio.wrap_future(thread), self._landed)

    def _landed(self, call: Call, thread: asyncio.Future[Any]) -> None:
        if not (thread.cancelled() or thread.exception() or self.session.stopped):
            if inspect.iscoroutine(result := thread.result()):
                result.close()
            else:
                with contextlib.suppress(JianmuError):
                    call.succeed(self._called.store(result))
        self.session.scheduler.wake_all(call.waiters)


class Nested(Work):
    """One `ctx.nested`. Its function runs in the task that awaits it."""

    __slots__ = ("_called",)

    def __init__(self, called: FunctionCall) -> None:
        self._called = called

    def result_of(self, call: Call) -> Any:
        return self._called.load(call.value)

    async def carry_out(self, frame: TaskFrame, call: Call) -> None:
        called = self._called
        call.start()
        with frame.nest(call) as inner:
            CURRENT.set(inner)
            try:
                result = called.store(await called.function(*called.args, **called.keywords))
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
            frame.runner.agent.forget(call.inner)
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


def parameters_of(function: Callable[..., Any]) -> str:
    """The names of a function's parameters, for which an approval holds."""
    try:
        return " ".join(inspect.signature(function).parameters)
    except ValueError:
        return ""


def _is_async(function: Callable[..., Any]) -> bool:
    is_async = inspect.iscoroutinefunction
    return is_async(function) or is_async(type(function).__call__)


def _takes_key(function: Callable[..., Any], given: int) -> bool:
    code = getattr(function, "__code__", None)
    is_plain = code is not None and not hasattr(function, "__wrapped__")
    if is_plain and "idempotency_key" not in code.co_varnames:  # type: ignore[union-attr]
        return False
    try:
        return "idempotency_key" in list(inspect.signature(function).parameters)[given:]
    except ValueError:
        return False
