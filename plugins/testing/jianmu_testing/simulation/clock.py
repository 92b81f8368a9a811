"""Virtual time, and an event loop that jumps over every wait."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import math
import selectors
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

START = 1_893_456_000
"""The Unix time at which every trial begins: the first moment of 2030."""

MAX_LOOP_PASSES = 1_000_000
THREAD_PATIENCE = 60.0

_NANOSECONDS = 10**9
# Lazy imports and logging read the clock too. If each read moved it, the first trial in a process
# would differ from its replay. So only a busy wait moves it.
_READS_IN_A_BUSY_WAIT = 1000


class HangError(AssertionError):
    """The simulated program would never end."""


class Clock:
    """What the `time` module tells the simulation's threads. Other threads keep the real time."""

    def __init__(self) -> None:
        self.threads = {threading.get_ident()}
        self.real_monotonic = time.monotonic
        self.nanoseconds = 0
        self._reads = 0

    @property
    def elapsed(self) -> float:
        """The seconds since the start."""
        return self.nanoseconds / _NANOSECONDS

    def advance(self, seconds: float) -> None:
        """Let time pass."""
        self.nanoseconds += math.ceil(seconds * _NANOSECONDS)
        self._reads = 0

    def _monotonic_ns(self) -> int:
        self._reads += 1
        if self._reads == _READS_IN_A_BUSY_WAIT:
            self.advance(0.01)
        return self.nanoseconds

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the clocks of the `time` module, and its `sleep`."""
        virtual: dict[str, Callable[..., Any]] = {
            "monotonic_ns": self._monotonic_ns,
            "monotonic": lambda: self._monotonic_ns() / _NANOSECONDS,
            "time_ns": lambda: START * _NANOSECONDS + self._monotonic_ns(),
            "time": lambda: START + self._monotonic_ns() / _NANOSECONDS,
            "sleep": self.advance,
        }
        real = {name: getattr(time, name) for name in virtual}
        for name in virtual:
            setattr(time, name, _ByThread(self.threads, virtual[name], real[name]))
        try:
            yield
        finally:
            # A module that was first imported meanwhile may have kept one of the replacements.
            self.threads.clear()
            for name, function in real.items():
                setattr(time, name, function)


class _ByThread:
    """Not a function, because one would become a method if a class kept it as an attribute."""

    def __init__(
        self, threads: set[int], virtual: Callable[..., Any], real: Callable[..., Any]
    ) -> None:
        self._threads, self._virtual, self._real = threads, virtual, real

    def __call__(self, *arguments: Any) -> Any:
        return (self._virtual if threading.get_ident() in self._threads else self._real)(*arguments)


class _JumpingSelector(selectors.DefaultSelector):
    """Moves the clock instead of waiting, unless something real may be about to answer."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self._earlier_threads = set(threading.enumerate())
        self.passes = 0

    def _reaches_outside(self) -> bool:
        # The loop always watches one file of its own, through which threads wake it.
        return len(self.get_map()) > 1 or not self._earlier_threads.issuperset(
            threading.enumerate()
        )

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.passes += 1
        if self.passes > MAX_LOOP_PASSES:
            self.passes = 0
            raise HangError(f"The program was still going after {MAX_LOOP_PASSES:,} loop passes.")
        if (ready := super().select(0)) or timeout == 0:
            return ready
        if self._reaches_outside():
            before = self._clock.real_monotonic()
            ready = super().select(THREAD_PATIENCE if timeout is None else timeout)
            self._clock.advance(self._clock.real_monotonic() - before)
        elif timeout is not None:
            self._clock.advance(timeout)
        if timeout is None and not ready:
            raise HangError("The program waits for something that will never come.")
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    """Never waits for a timer, and runs the work meant for threads one piece at a time."""

    def __init__(self, clock: Clock, delay: Callable[[], float]) -> None:
        super().__init__(_JumpingSelector(clock))
        self._virtual_clock = clock
        self._delay = delay

    def run_in_executor(
        self, executor: Any, func: Callable[[*Arguments], T], *args: *Arguments
    ) -> asyncio.Future[T]:
        """Start *func* after a seeded delay, and finish it once its `time.sleep` calls would."""
        future = self.create_future()

        def finish(outcome: concurrent.futures.Future[Any]) -> None:
            if future.done():
                return
            if (error := outcome.exception()) is not None:
                future.set_exception(error)
            else:
                future.set_result(outcome.result())

        def start() -> None:
            if future.done():
                return
            clock = self._virtual_clock
            began = clock.nanoseconds
            outcome = self._call_in_a_thread(func, args)
            # Its sleeping overlaps everyone else's, as it would in a real thread.
            slept, clock.nanoseconds = (clock.nanoseconds - began) / _NANOSECONDS, began
            self.call_later(slept + self._delay(), finish, outcome)

        self.call_later(self._delay(), start)
        return future

    def _call_in_a_thread(
        self, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> concurrent.futures.Future[Any]:
        """A real thread, since such code may rely on having no running loop."""
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        threads = self._virtual_clock.threads

        def work() -> None:
            threads.add(threading.get_ident())
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                with contextlib.suppress(concurrent.futures.InvalidStateError):
                    outcome.set_exception(error)
            finally:
                threads.discard(threading.get_ident())

        thread = threading.Thread(target=work, name="jianmu-simulation", daemon=True)
        thread.start()
        thread.join(THREAD_PATIENCE)
        if thread.is_alive():
            text = (
                f"A function in a thread ran for {THREAD_PATIENCE:g} real seconds. In a simulation "
                "nothing else runs meanwhile, so it cannot wait for the loop or another thread."
            )
            outcome.set_exception(HangError(text))
        return outcome
