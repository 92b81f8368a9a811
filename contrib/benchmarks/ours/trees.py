"""Async work and large trees, each at a size `n` that should not change the cost of a unit."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from py_trees.behaviour import Behaviour
from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel, Sequence

from contrib.benchmarks.harness import PAYLOAD, Meter, Tally, Workload, expect
from contrib.benchmarks.ours.parts import Count, Handler, echo, sqlite_team
from jianmu_core import AgentProfile, AgentTeam, AsyncNode, RunContext, StateManager, Status, role

_BROADCASTS = 5
_RUNS = 100


class CountLater(AsyncNode):
    """Suspends once, and then adds one to a tally."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    async def update_async(self) -> Status:
        await asyncio.sleep(0)
        self.tally.count += 1
        return Status.SUCCESS


async def _broadcast(team: AgentTeam, agents: int, messages: int, meter: Meter) -> None:
    for _ in range(agents):
        team.spawn("worker", topics=["work"])
    await team.wait_idle()
    with meter.with_stalls():
        for _ in range(messages):
            await team.send(PAYLOAD, topic="work")
        await team.wait_idle()


async def async_roles(n: int, meter: Meter) -> int:
    tally = Tally()

    @role(trigger="message")
    async def worker(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
        await asyncio.sleep(0)
        tally.count += 1

    async with AgentTeam([worker]) as team:
        await _broadcast(team, n, _BROADCASTS, meter)
    expect("messages handled", tally.count, n * _BROADCASTS)
    return tally.count


async def async_nodes(n: int, meter: Meter) -> int:
    tally = Tally()
    async with AgentTeam([Handler("worker", lambda _: [CountLater(tally)])]) as team:
        await _broadcast(team, n, _BROADCASTS, meter)
    expect("messages handled", tally.count, n * _BROADCASTS)
    return tally.count


async def _ask_in_turn(ctx: RunContext, n: int) -> list[Any]:
    worker = ctx.spawn("echo")
    return [(await ctx.ask(item, to_agent_id=worker)).content for item in range(n)]


async def _ask_together(ctx: RunContext, n: int) -> list[Any]:
    asks = [ctx.ask(item, to_agent_id=ctx.spawn("echo")) for item in range(n)]
    return [reply.content for reply in await asyncio.gather(*asks)]


async def _map(ctx: RunContext, n: int) -> list[Any]:
    return await ctx.map("echo", range(n))


async def delegate(
    how: Callable[[RunContext, int], Any], n: int, meter: Meter, durable: bool = False
) -> int:
    @role
    async def boss(profile: AgentProfile, state: StateManager, ctx: RunContext) -> dict[str, Any]:
        return {"output": await how(ctx, n)}

    async with sqlite_team(boss, echo) if durable else AgentTeam([boss, echo]) as team:
        with meter.with_stalls():
            result = await team.run("boss")
    expect("replies", result.output, list(range(n)))
    return n


def _deep(tally: Tally, n: int) -> list[Behaviour]:
    below: list[Behaviour] = []
    for _ in range(n):
        below = [Sequence("level", memory=True, children=[Count(tally), *below])]
    return below


def _wide(tally: Tally, n: int) -> list[Behaviour]:
    return [Count(tally) for _ in range(n)]


def _wide_async(tally: Tally, n: int) -> list[Behaviour]:
    return [CountLater(tally) for _ in range(n)]


def _parallel(tally: Tally, n: int) -> list[Behaviour]:
    return [Parallel("all", ParallelPolicy.SuccessOnAll(), _wide_async(tally, n))]


async def tree(
    shape: Callable[[Tally, int], list[Behaviour]],
    n: int,
    meter: Meter,
    runs: int = _RUNS,
) -> int:
    tally = Tally()
    worker = Handler("worker", lambda _: shape(tally, n))
    async with AgentTeam([worker]) as team:
        await _broadcast(team, 1, runs, meter)
    expect("leaves run", tally.count, n * runs)
    return tally.count


WORKLOADS: dict[str, Workload] = {
    "async_roles": async_roles,
    "async_nodes": async_nodes,
    "ask": partial(delegate, _ask_in_turn),
    "ask_sqlite": partial(delegate, _ask_in_turn, durable=True),
    "gather": partial(delegate, _ask_together),
    "map": partial(delegate, _map),
    "map_sqlite": partial(delegate, _map, durable=True),
    "deep_tree": partial(tree, _deep),
    "wide_tree": partial(tree, _wide),
    "wide_async_tree": partial(tree, _wide_async, runs=5),
    "parallel_tree": partial(tree, _parallel, runs=5),
}
