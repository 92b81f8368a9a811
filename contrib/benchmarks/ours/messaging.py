"""Plain agents and their mail: the workloads that the peers run too."""

import uuid
from functools import partial

from contrib.benchmarks.harness import (
    PAIRS,
    PAYLOAD,
    POSTGRES,
    SUBSCRIBERS,
    Meter,
    Tally,
    Workload,
    expect,
    scratch_file,
    service,
    start_up,
)
from contrib.benchmarks.ours.parts import Count, Handler, Rally, echo
from jianmu_core import AgentProfile, AgentTeam, RunContext, SendMessage, StateManager, role

FIRST_AGENT = """
import asyncio
from jianmu_core import AgentTeam, role

@role(trigger="message")
def echo(profile, state, ctx):
    ctx.reply(ctx.message.content)

async def main():
    async with AgentTeam(roles=[echo]) as team:
        print((await team.ask("ready", to_agent_id=team.spawn("echo"))).content)

asyncio.run(main())
"""


async def pingpong(n: int, meter: Meter) -> int:
    rally = Rally(n)
    async with AgentTeam([rally.role]) as team:
        await rally.line_up(team)
        with meter:
            return await rally.play(team)


async def fanout(n: int, meter: Meter) -> int:
    tally = Tally()

    @role(trigger="message")
    def subscriber(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
        tally.count += 1

    async with AgentTeam([subscriber]) as team:
        for _ in range(SUBSCRIBERS):
            team.spawn("subscriber", topics=["news"])
        await team.wait_idle()
        with meter:
            for _ in range(n):
                await team.send(PAYLOAD, topic="news")
            await team.wait_idle()
    expect("deliveries", tally.count, n * SUBSCRIBERS)
    return tally.count


async def spawn(n: int, meter: Meter) -> int:
    async with AgentTeam([echo]) as team:
        with meter.with_memory(n):
            for _ in range(n):
                reply = await team.ask(PAYLOAD, to_agent_id=team.spawn("echo"))
                expect("reply", reply.content, PAYLOAD)
        expect("agents", len(team.runtime.list_agents()), n)
    return n


async def idle(role_name: str, n: int, meter: Meter) -> int:
    tally = Tally()
    tree = Handler("tree", lambda _: [Count(tally), SendMessage(to_agent_id="user", content="ok")])
    async with AgentTeam([echo, tree]) as team:
        with meter.with_memory(n):
            for _ in range(n):
                last = team.spawn(role_name)
                await team.runtime.flush()
            await team.wait_idle()
        expect("agents", len(team.runtime.list_agents()), n)
        expect("reply", (await team.ask("ok", to_agent_id=last)).content, "ok")
    return n


async def durable_rally(store: str, n: int, meter: Meter, pairs: int) -> int:
    rally, session_id = Rally(n, pairs), uuid.uuid4().hex
    async with AgentTeam([rally.role], store=store, session_id=session_id) as team:
        await rally.line_up(team)
        with meter:
            hops = await rally.play(team)
    async with AgentTeam([rally.role], store=store, session_id=session_id) as team:
        kept = min(n, team.runtime.options.history_limit)
        expect("stored messages", len(await team.history(f"b{pairs - 1}")), kept)
    return hops


async def sqlite_hop(n: int, meter: Meter, pairs: int = 1) -> int:
    with scratch_file() as path:
        return await durable_rally(f"sqlite:///{path}", n, meter, pairs)


async def postgres_hop(n: int, meter: Meter, pairs: int = 1) -> int:
    return await durable_rally(service(POSTGRES), n, meter, pairs)


WORKLOADS: dict[str, Workload] = {
    "pingpong": pingpong,
    "fanout": fanout,
    "spawn": spawn,
    "idle_function": partial(idle, "echo"),
    "idle_tree": partial(idle, "tree"),
    "sqlite_hop": sqlite_hop,
    "sqlite_hops": partial(sqlite_hop, pairs=PAIRS),
    "postgres_hop": postgres_hop,
    "postgres_hops": partial(postgres_hop, pairs=PAIRS),
    "start_up": start_up(FIRST_AGENT),
}
