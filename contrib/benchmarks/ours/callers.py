"""Many callers at once, or one caller in a session that holds much other work."""

import asyncio

from contrib.benchmarks.harness import PAYLOAD, Meter, Tally, Workload, expect
from contrib.benchmarks.ours.parts import boss, content, echo
from jianmu_core import AgentProfile, AgentTeam, RunContext, StateManager, role

_JOBS = 50
_SMALL_MAILBOX = 10


@role
async def sleeper(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    await ctx.sleep(3600)


@role(trigger="message")
async def async_echo(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    await asyncio.sleep(0)
    ctx.reply(content(ctx))


async def beside_sleepers(n: int, meter: Meter) -> int:
    async with AgentTeam([boss, echo, sleeper]) as team:
        for _ in range(n):
            team.spawn("sleeper")
        await team.run("boss", "the sleepers have started by now")
        with meter.with_stalls():
            outputs = [(await team.run("boss", number)).output for number in range(_JOBS)]
    expect("outputs", outputs, list(range(_JOBS)))
    return _JOBS


async def streams(n: int, meter: Meter) -> int:
    async with AgentTeam([async_echo]) as team:

        async def follow(number: int) -> object:
            stream = team.stream(number, to_agent_id=team.spawn("async_echo"))
            return [event async for event in stream][-1].payload["content"]

        with meter.with_stalls():
            replies = await asyncio.gather(*map(follow, range(n)))
    expect("replies", replies, list(range(n)))
    return n


async def full_mailbox(n: int, meter: Meter) -> int:
    tally = Tally()

    @role(trigger="message")
    async def worker(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
        await asyncio.sleep(0)
        tally.count += 1

    async with AgentTeam([worker], mailbox_limit=_SMALL_MAILBOX) as team:
        agent_id = team.spawn("worker")
        with meter.with_stalls():
            await asyncio.gather(*(team.send(PAYLOAD, to_agent_id=agent_id) for _ in range(n)))
            await team.wait_idle()
    expect("messages handled", tally.count, n)
    return n


WORKLOADS: dict[str, Workload] = {
    "beside_sleepers": beside_sleepers,
    "streams": streams,
    "full_mailbox": full_mailbox,
}
