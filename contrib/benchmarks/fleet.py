"""`python -m contrib.benchmarks.fleet`: how workers scale, and what one database can take.

It starts its own PostgreSQL, unless JIANMU_TEST_POSTGRES names one, and prints JSON. Linux only.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from contrib.benchmarks.harness import expect
from jianmu_core import connect, open_store
from jianmu_core.stores import Batch
from tests.support import JIANMU, postgres, until
from tests.support.proxy import Proxy

JOBS, STEPS, SPIN = 40, 10, 300_000
IDLE_SECONDS = 12

ROLES = f"""
from jianmu_core import role

@role(trigger="message")
def cruncher(profile, state, ctx):
    ctx.reply(sum(n * n % 7 for n in range({SPIN})))

@role
async def boss(profile, state, ctx):
    helper = ctx.spawn("cruncher")
    replies = [await ctx.ask(step, to_agent_id=helper) for step in range(profile.task)]
    return {{"output": sum(reply.content for reply in replies)}}

@role
async def sleeper(profile, state, ctx):
    await ctx.sleep(86400)
"""
CONFIG = "roles: {boss: 'roles:boss', cruncher: 'roles:cruncher', sleeper: 'roles:sleeper'}"

# Running each idle session would take minutes, so a real one is copied.
CLONE = """
INSERT INTO records SELECT 'idle-' || n, key, value
FROM generate_series(2, {count}) n, records WHERE session = 'idle-1';
INSERT INTO sessions SELECT 'idle-' || n, owner, updated_at, wake_at, due_at
FROM generate_series(2, {count}) n, sessions WHERE session = 'idle-1';
"""


@contextlib.asynccontextmanager
async def workers(url: str, count: int) -> AsyncIterator[list[int]]:
    """Run `jianmu worker` processes, and give their ids once they have started."""
    with contextlib.ExitStack() as stack:
        project = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (project / "roles.py").write_text(ROLES)
        (project / "jianmu.yaml").write_text(CONFIG)
        log = stack.enter_context((project / "log").open("a"))
        started = []
        for _ in range(count):
            command, environment = [JIANMU, "worker", project], {**os.environ, "JIANMU_STORE": url}
            process = stack.enter_context(subprocess.Popen(command, env=environment, stderr=log))
            stack.callback(process.terminate)
            started.append(process.pid)
        await until(lambda: (project / "log").read_text().count("is taking") == count)
        yield started


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def cpu_bound(dsn: str, count: int) -> dict[str, Any]:
    """The time from queueing the first job to the last one's result, and each worker's share."""
    url = postgres.fresh_url(dsn)
    wanted = STEPS * sum(n * n % 7 for n in range(SPIN))
    with contextlib.closing(open_store(url)) as store:
        clients = [connect(store, f"job-{number}") for number in range(JOBS)]
        async with workers(url, count) as pids:
            at_start = {pid: _cpu_seconds(pid) for pid in pids}
            began = time.perf_counter()
            for client in clients:
                await client.start("boss", STEPS, agent_id="boss")
            for client in clients:
                # One slow poller, so that watching takes no core from the workers.
                while not await client.agents() or await client.unfinished():
                    await asyncio.sleep(0.05)
            took = time.perf_counter() - began
            shares = [round(_cpu_seconds(pid) - at_start[pid], 2) for pid in pids]
        for client in clients:
            expect("output", (await client.state("boss"))["output"], wanted)
    return {"wall_s": round(took, 2), "cpu_s": shares}


async def scaling(dsn: str, runs: int) -> dict[str, Any]:
    """Two workers against one, in turns."""
    pairs = [(await cpu_bound(dsn, 1), await cpu_bound(dsn, 2)) for _ in range(runs)]
    ratio = statistics.median(one["wall_s"] / two["wall_s"] for one, two in pairs)
    return {
        "one_worker": [one for one, _ in pairs],
        "two_workers": [two for _, two in pairs],
        "ratio": round(ratio, 2),
        "target": 1.5,
        "met": ratio >= 1.5,
    }


def _resident_kb(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0])


async def _idle_worker(url: str) -> dict[str, Any]:
    with Proxy(url) as proxy, contextlib.closing(open_store(url)) as store:
        async with workers(proxy.url, 1) as (pid,):
            await asyncio.sleep(2)
            before = proxy.requests
            await asyncio.sleep(IDLE_SECONDS)
            queries, memory = proxy.requests - before, _resident_kb(pid)
            began = time.perf_counter()
            expect("output", (await connect(store, str(pid)).run("boss", 0)).output, 0)
            return {
                "worker_rss_kb": memory,
                "queries_a_second": round(queries / IDLE_SECONDS, 2),
                "new_job_ms": round((time.perf_counter() - began) * 1e3),
            }


async def idle(dsn: str, count: int) -> dict[str, Any]:
    """A worker beside one session that waits for tomorrow, and beside *count* of them."""
    url = postgres.fresh_url(dsn)
    with contextlib.closing(open_store(url)) as store:
        async with workers(url, 1):
            await connect(store, "idle-1").start("sleeper")
            await until(lambda: (info := store.sessions()[0]).wake_at and not info.owned)
        few = await _idle_worker(url)
        postgres.sql(url, CLONE.format(count=count))
        expect("timers", sum(bool(info.wake_at) for info in store.sessions()), count)
    [(size,)] = postgres.sql(
        url, "SELECT pg_total_relation_size('records') + pg_total_relation_size('sessions')"
    )
    many = await _idle_worker(url)
    return {"sessions": count, "stored_bytes_each": size // count, "one": few, "all": many}


def _hop(number: int) -> Batch:
    """About what one message between two agents writes."""
    writes: dict[str, bytes | None] = {
        "meta": os.urandom(100),
        "agent/a": os.urandom(400),
        "agent/b": os.urandom(400),
        f"data/a/mail/{number - 1:09}": None,
        f"data/a/mail/{number:09}": os.urandom(200),
        f"data/a/state/messages/{number:09}": os.urandom(200),
        f"event/{number:09}": os.urandom(300),
    }
    return Batch(writes=writes, wake_at=0)


async def ceiling(dsn: str, sessions: int = 100, rounds: int = 200) -> dict[str, Any]:
    """Commits through one connection, and so one core of the server, with no agents in the way."""
    url = postgres.fresh_url(dsn)
    with contextlib.closing(open_store(url)) as store:
        owned = [store.own(str(number)) for number in range(sessions)]
        [(position,)] = postgres.sql(url, "SELECT pg_current_wal_insert_lsn()")
        began = time.perf_counter()
        for number in range(rounds):
            batch = _hop(number)
            await asyncio.gather(*filter(None, (each.commit(batch) for each in owned)))
        took = time.perf_counter() - began
        expect("events", len(store.reader("0").scan("event/")), rounds)
    [(logged,)] = postgres.sql(url, "SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", position)
    commits = sessions * rounds
    return {"commits_a_second": round(commits / took), "wal_bytes_each": int(logged) // commits}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m contrib.benchmarks.fleet", description=__doc__)
    parser.add_argument("--only", choices=("scaling", "idle", "ceiling"))
    parser.add_argument("--runs", type=int, default=3, help="of scaling (default: %(default)s)")
    parser.add_argument("--idle-sessions", type=int, default=100_000)
    given = parser.parse_args()
    if min(given.runs, given.idle_sessions) < 1:
        parser.error("--runs and --idle-sessions must be 1 or more")
    figures: dict[str, Any] = {"cores": os.cpu_count()}
    with postgres.server() as dsn:
        if given.only in (None, "scaling"):
            figures["scaling"] = asyncio.run(scaling(dsn, given.runs))
        if given.only in (None, "ceiling"):
            figures["ceiling"] = asyncio.run(ceiling(dsn))
        if given.only in (None, "idle"):
            figures["idle"] = asyncio.run(idle(dsn, given.idle_sessions))
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
