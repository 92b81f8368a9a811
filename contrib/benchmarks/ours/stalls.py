"""How long other work on the event loop waits while 50 pairs of agents keep it busy."""

import sqlite3
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from contrib.benchmarks.harness import PAIRS, Meter, Workload, expect
from contrib.benchmarks.ours.parts import Rally, sqlite_team
from jianmu_core import AgentTeam

SLOW_SYNC = 0.05


async def busy(n: int, meter: Meter, durable: bool = False) -> int:
    rally = Rally(n, PAIRS)
    async with sqlite_team(rally.role) if durable else AgentTeam([rally.role]) as team:
        await rally.line_up(team)
        with meter.with_stalls():
            return await rally.play(team)


async def slow_disk(is_slow: Callable[[float], bool], n: int, meter: Meter) -> int:
    """Each commit blocks its thread, as `fsync` does, while `is_slow(share of work done)`."""
    rally, delayed = Rally(n, PAIRS), []

    class SlowConnection(sqlite3.Connection):
        def execute(self, sql: str, *parameters: Any) -> sqlite3.Cursor:
            if sql == "COMMIT" and is_slow(rally.tallies[0].count / (2 * n)):
                delayed.append(sql)
                time.sleep(SLOW_SYNC)
            return super().execute(sql, *parameters)

    with mock.patch("sqlite3.connect", partial(sqlite3.connect, factory=SlowConnection)):
        async with sqlite_team(rally.role) as team:
            await rally.line_up(team)
            delayed.clear()
            with meter.with_stalls():
                hops = await rally.play(team)
    expect("some commits were slowed", bool(delayed), True)
    return hops


WORKLOADS: dict[str, Workload] = {
    "busy": busy,
    "busy_sqlite": partial(busy, durable=True),
    "slow_disk": partial(slow_disk, lambda done: True),
    "slowing_disk": partial(slow_disk, lambda done: done > 0.9),
}
