"""DBOS: a workflow with one step for each hop, which is far quicker than its `send` and `recv`."""

import contextlib
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from dbos import DBOS, SetWorkflowID

from contrib.benchmarks.harness import (
    PAIRS,
    PAYLOAD,
    POSTGRES,
    Meter,
    Workload,
    expect,
    main,
    scratch_file,
    service,
)
from contrib.benchmarks.script import Script

Launch = Callable[[], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def launched(url: str) -> Iterator[None]:
    DBOS(
        config={
            "name": "bench",
            "application_version": "1",
            "log_level": "ERROR",
            "enable_otlp": False,
            "system_database_url": url,
        }
    )
    try:
        DBOS.launch()
        yield
    finally:
        DBOS.destroy()


@contextlib.contextmanager
def on_sqlite() -> Iterator[None]:
    with scratch_file() as path:
        # DBOS leaves a file in the slower rollback mode, but keeps WAL if it finds that.
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
        with launched(f"sqlite:///{path}"):
            yield


def on_postgres() -> contextlib.AbstractContextManager[None]:
    return launched(service(POSTGRES))


@DBOS.step()
def hop(text: str) -> str:
    return text


@DBOS.workflow()
def rally(n: int) -> int:
    return sum(hop(PAYLOAD) == PAYLOAD for _ in range(2 * n))


def hops(launch: Launch, n: int, meter: Meter, pairs: int = 1) -> int:
    with launch():
        with meter:
            handles = [DBOS.start_workflow(rally, n) for _ in range(pairs)]
            total = sum(handle.get_result() for handle in handles)
        expect("recorded steps", len(DBOS.list_workflow_steps(handles[-1].workflow_id)), 2 * n)
    expect("hops", total, 2 * n * pairs)
    return total


async def durable_react(n: int, meter: Meter) -> int:
    """DBOS has no agent, so this is a bare loop with a step for each model call and tool call."""
    script, name = Script(n), uuid.uuid4().hex
    add = DBOS.step(name=f"add-{name}")(script.add)

    @DBOS.step(name=f"think-{name}")
    async def think(history: list[dict[str, Any]]) -> dict[str, Any]:
        arguments = await script.next_arguments(history[-1].get("result", 0))
        return {"tool": "add", "arguments": arguments} if arguments else {"content": script.answer}

    @DBOS.workflow(name=f"run-{name}")
    async def run() -> Any:
        history: list[dict[str, Any]] = [{"content": "go"}]
        while "tool" in (reply := await think(history)):
            history += [reply, {"result": await add(**reply["arguments"])}]
        return reply["content"]

    with on_sqlite():
        with meter, SetWorkflowID(name):
            answer = await run()
        expect("recorded steps", len(await DBOS.list_workflow_steps_async(name)), 2 * n + 1)
    return script.check([answer])


if __name__ == "__main__":
    workloads: dict[str, Workload] = {
        "sqlite_hop": partial(hops, on_sqlite),
        "sqlite_hops": partial(hops, on_sqlite, pairs=PAIRS),
        "postgres_hop": partial(hops, on_postgres),
        "postgres_hops": partial(hops, on_postgres, pairs=PAIRS),
        "durable_react": durable_react,
    }
    main(workloads.get)
