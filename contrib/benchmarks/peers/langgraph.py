"""LangGraph: two nodes stand for two agents, and each step is checkpointed before the next."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from contrib.benchmarks.harness import PAIRS, PAYLOAD, Meter, Workload, expect, main, scratch_file

_SYNCHRONOUS_FULL = 2


class Ball(TypedDict):
    text: str
    hops: int


def hit(state: Ball) -> Ball:
    return {"text": state["text"], "hops": state["hops"] + 1}


def rally(n: int, meter: Meter, saver: SqliteSaver | None = None, pairs: int = 1) -> int:
    def route(state: Ball) -> str:
        return "a" if state["hops"] < 2 * n else END

    builder = StateGraph(Ball).add_node("a", hit).add_node("b", hit)
    builder.add_edge(START, "a").add_edge("a", "b").add_conditional_edges("b", route, ["a", END])
    graph = builder.compile(checkpointer=saver)
    play = partial(graph.invoke, Ball(text=PAYLOAD, hops=0), durability="sync" if saver else None)
    configs: list[Any] = [
        {"recursion_limit": 2 * n + 1, "configurable": {"thread_id": uuid.uuid4().hex}}
        for _ in range(pairs)
    ]
    with ThreadPoolExecutor(pairs) as pool, meter:
        ends = list(pool.map(play, configs))
    expect("hops", {end["hops"] for end in ends}, {2 * n})
    if saver:
        expect("checkpoints", len(list(saver.list(configs[-1]))), 2 * n + 2)
    return 2 * n * pairs


def sqlite_hop(n: int, meter: Meter, pairs: int = 1) -> int:
    with scratch_file() as path, SqliteSaver.from_conn_string(str(path)) as saver:
        saver.setup()
        settings = saver.conn.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous")
        expect("durability", settings.fetchall(), [("wal", _SYNCHRONOUS_FULL)])
        return rally(n, meter, saver, pairs)


if __name__ == "__main__":
    workloads: dict[str, Workload] = {
        "pingpong": rally,
        "sqlite_hop": sqlite_hop,
        "sqlite_hops": partial(sqlite_hop, pairs=PAIRS),
    }
    main(workloads.get)
