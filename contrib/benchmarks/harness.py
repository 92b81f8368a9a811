"""What every measured process shares, Jianmu's and the peers' alike. It needs no package.

A workload is a sync or async `function(n, meter)` that checks its own result and returns how many
units of work it did. Only its `with meter:` block is timed.
"""

import argparse
import asyncio
import contextlib
import cProfile
import gc
import inspect
import json
import os
import pstats
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PAYLOAD = "x" * 100
SUBSCRIBERS = 100
PAIRS = 50

POSTGRES = "BENCH_POSTGRES"
MODEL_SERVER = "BENCH_MODEL_SERVER"

_WARM_UP_SIZE = 2
_HEARTBEAT = 0.001

Figures = dict[str, float]
Workload = Callable[[int, "Meter"], Any]


class WorkNotDoneError(Exception):
    """A workload's result is wrong, so its time means nothing."""


@dataclass
class Tally:
    """Counts work outside the agents, so that counting costs every side the same."""

    count: int = 0
    limit: float = float("inf")


def expect(what: str, found: object, wanted: object) -> None:
    """Check a result. Unlike `assert`, no interpreter flag turns this off."""
    if found != wanted:
        raise WorkNotDoneError(f"{what}: expected {wanted!r:.200}, found {found!r:.200}")


def memory_kb(field: str = "VmRSS") -> int:
    """This process's resident memory, or with `VmHWM` its peak, in units of 1,024 bytes."""
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0])


def _cpu_time() -> float:
    ended_children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + ended_children.ru_utime + ended_children.ru_stime


class _Heartbeat:
    """A timer that keeps the longest gap between its beats, in wall time and in CPU time."""

    def __init__(self) -> None:
        self.wall = self.cpu = 0.0
        self._arm()

    def _arm(self) -> None:
        self._due, self._computed = time.perf_counter() + _HEARTBEAT, time.thread_time()
        self._timer = asyncio.get_running_loop().call_later(_HEARTBEAT, self._beat)

    def _beat(self) -> None:
        self.stop()
        self._arm()

    def stop(self) -> None:
        self._timer.cancel()
        self.wall = max(self.wall, time.perf_counter() - self._due)
        self.cpu = max(self.cpu, time.thread_time() - self._computed)


class Meter:
    """Times one block, and holds any other figures that the workload adds."""

    def __init__(self, profile: cProfile.Profile | None = None) -> None:
        self.figures: Figures = {}
        self._profile = profile

    def __enter__(self) -> None:
        gc.collect()
        if self._profile:
            self._profile.enable()
        self._cpu, self._wall = _cpu_time(), time.perf_counter()

    def __exit__(self, *_: object) -> None:
        wall, cpu = time.perf_counter() - self._wall, _cpu_time() - self._cpu
        if self._profile:
            self._profile.disable()
        self.figures.update(wall_s=wall, cpu_s=cpu)

    @contextlib.contextmanager
    def with_stalls(self) -> Iterator[None]:
        """Time the block, and note the longest that a 1 ms timer had to wait for the loop.

        `stall_cpu_ms` counts only the time for which the loop's own thread was computing.
        """
        with self:
            heartbeat = _Heartbeat()
            try:
                yield
            finally:
                heartbeat.stop()
        self.figures.update(stall_ms=heartbeat.wall * 1e3, stall_cpu_ms=heartbeat.cpu * 1e3)

    @contextlib.contextmanager
    def with_memory(self, agents: int) -> Iterator[None]:
        """Time the block, and note by how much each agent made the process grow."""
        before = memory_kb()
        with self:
            yield
        self.figures["kb_each"] = (memory_kb() - before) * 1.024 / agents


@contextlib.contextmanager
def scratch_file(name: str = "bench.db") -> Iterator[Path]:
    """A path in a new temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)


def start_up(script: str) -> Workload:
    """A workload that runs *script*, which prints `ready`, in `n` new interpreters."""

    def workload(n: int, meter: Meter) -> int:
        with meter:
            printed = [subprocess.check_output([sys.executable, "-c", script]) for _ in range(n)]
        expect("output", [each.strip() for each in printed], [b"ready"] * n)
        return n

    return workload


def service(name: str) -> str:
    """The address of a server that `python -m contrib.benchmarks` starts for the workload."""
    return os.environ.get(name) or sys.exit(f"This workload needs a server: set {name}.")


def measure(workload: Workload, n: int, profile: cProfile.Profile | None = None) -> Figures:
    """Run a workload once, and give its figures."""
    meter = Meter(profile)
    outcome = workload(n, meter)
    units = asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome
    figures = meter.figures
    each = {"us": figures["wall_s"] * 1e6 / units, "cpu_us": figures["cpu_s"] * 1e6 / units}
    return {"units": units, **each, **figures}


def main(find: Callable[[str], Workload | None]) -> None:
    """The command line of one side: run one workload, and print its figures as JSON."""
    parser = argparse.ArgumentParser(description="Run one workload in this process.")
    parser.add_argument("workload")
    parser.add_argument("n", type=int, help="its size")
    parser.add_argument("--profile", action="store_true", help="profile the timed block")
    given = parser.parse_args()
    if (workload := find(given.workload)) is None:
        parser.error(f"there is no workload named {given.workload!r}")
    if given.n < 1:
        parser.error("n must be 1 or more")
    # Lazy imports and caches are paid once in a process's life, so they are kept out.
    measure(workload, _WARM_UP_SIZE)
    profile = cProfile.Profile() if given.profile else None
    figures = measure(workload, given.n, profile)
    if profile:
        pstats.Stats(profile, stream=sys.stderr).sort_stats("tottime").print_stats(30)
    print(json.dumps({name: float(f"{value:.6g}") for name, value in figures.items()}))
