"""`ctx.effect`: a recorded call of the user's own function."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from jianmu_core.contracts.checks import check_timeout
from jianmu_core.contracts.errors import JianmuError
from jianmu_core.extensions.tools import call_in_thread
from jianmu_core.runtime.calls.acts import Acts
from jianmu_core.runtime.calls.functions import FunctionCall
from jianmu_core.tree.protocols import EffectOptions, Invocation, Key, Pending
from jianmu_core.tree.replay.call import Call
from jianmu_core.tree.task_frame import TaskFrame


class Effect(FunctionCall):
    """One effect. If its function is sync, `thread` has what becomes of that."""

    def __init__(self, frame: TaskFrame, invocation: Invocation, options: EffectOptions) -> None:
        super().__init__(frame, "effect", invocation)
        self.options = options
        self.as_called = self.arguments()
        self.thread: concurrent.futures.Future[Any] | None = None

    def begin(self, idempotency_key: str) -> Any:
        """Call the function, and give what to await."""
        function, args, keywords = self.function, self.args, self.keywords
        if "idempotency_key" not in keywords and _takes_key(function, len(args)):
            keywords = {**keywords, "idempotency_key": idempotency_key}
        if _is_async(function):
            return function(*args, **keywords)
        thread = self.thread = concurrent.futures.Future()

        def run_and_report() -> Any:
            if not thread.set_running_or_notify_cancel():
                return None
            try:
                thread.set_result(function(*args, **keywords))
            except BaseException as error:
                thread.set_exception(error)
            return thread.result()

        return call_in_thread(run_and_report)


class Effects(Acts[Effect]):
    """Runs each effect once."""

    def call(
        self, frame: TaskFrame, key: Key, invocation: Invocation, options: EffectOptions
    ) -> Pending[Any]:
        """Record an effect, and give the coroutine of its result."""
        check_timeout(options.timeout)
        effect = Effect(frame, invocation, options)
        call = frame.begin("effect", effect.name, key or effect.as_called.signature())
        if frame.replay is not None:
            effect.check_replayable(frame, call)
        if options.needs_approval:
            self._check_parameters(frame, call, _parameters_of(effect.callee.function))
        return self._outcome(frame, call, effect)

    def _result_of(self, call: Call, given: Effect) -> Any:
        return given.load(call.value)

    async def _run(self, frame: TaskFrame, call: Call, given: Effect) -> Any:
        retry_safe, needs_approval, timeout = given.options
        while True:
            # Another task of the node may edit an argument while a decision is awaited.
            arguments = given.arguments() if needs_approval else given.as_called
            shown, terms = arguments.for_a_decision(needs_approval)
            if self._admit(frame, call, shown, needs_approval, terms=terms):
                break
            await self._await_admission(frame, call)
            if call.settled:
                return call.value
        logged = arguments.for_the_log()
        return given.store(
            await self._act(
                frame, call, lambda: given.begin(call.token), logged, retry_safe, timeout
            )
        )

    def _cut_short(self, frame: TaskFrame, call: Call, given: Effect) -> None:
        """A thread cannot be stopped. Its result is kept, for a retry of the node to use."""
        thread = None if self._lifetime.stopped else given.thread
        if given.thread is not None and given.thread.cancel() and thread is not None:
            self._never_ran(frame, call)
            return
        super()._cut_short(frame, call, given)
        if thread is not None:
            call.leave_running(asyncio.wrap_future(thread), functools.partial(self._landed, given))

    def _landed(self, given: Effect, call: Call, thread: asyncio.Future[Any]) -> None:
        if not (thread.cancelled() or thread.exception() or self._lifetime.stopped):
            if inspect.iscoroutine(result := thread.result()):
                result.close()
            else:
                with contextlib.suppress(JianmuError):
                    call.succeed(given.store(result))
        self._tasks.wake_all(call.waiters)


def _parameters_of(function: Callable[..., Any]) -> str:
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
