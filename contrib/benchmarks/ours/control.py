"""What the calling program does to a whole team: step, kill, snapshot and watch it."""

from collections import Counter

from contrib.benchmarks.harness import PAYLOAD, Meter, Tally, Workload, expect
from contrib.benchmarks.ours.parts import Count, Handler, Rally, echo, sqlite_team
from jianmu_core import AgentEvent, AgentTeam

_ROUNDS = 3
_CHILDREN_EACH = 10


async def stepping(n: int, meter: Meter) -> int:
    tally = Tally()
    async with AgentTeam([Handler("worker", lambda _: [Count(tally)])], auto_start=False) as team:
        for _ in range(n):
            team.spawn("worker", topics=["work"])
        await team.runtime.run_until_idle()
        with meter.with_stalls():
            for _ in range(_ROUNDS):
                await team.send(PAYLOAD, topic="work")
                await team.runtime.step_all()
                await team.send(PAYLOAD, topic="work")
                await team.runtime.run_until_idle()
    expect("messages handled", tally.count, 2 * _ROUNDS * n)
    return tally.count


async def kill_family(n: int, meter: Meter) -> int:
    async with sqlite_team(echo) as team:
        family = [team.spawn("echo")]
        for number in range(n - 1):
            parent_id = family[number // _CHILDREN_EACH]
            family.append(team.spawn("echo", None, parent_id, "attached", groups=["family"]))
        await team.wait_idle()
        with meter.with_stalls():
            await team.runtime.kill_async(family[0])
        expect("agents left", team.runtime.list_agents(), [])
    return n


async def snapshot(n: int, meter: Meter) -> int:
    async with AgentTeam([echo]) as team:
        agents = [team.spawn("echo", state={"number": number}) for number in range(n)]
        for agent_id in agents:
            await team.ask(PAYLOAD, to_agent_id=agent_id)
        with meter.with_stalls():
            await team.restore_snapshot(await team.save_snapshot())
        restored = [team.runtime.get_host(agent_id).state["number"] for agent_id in agents]
    expect("restored state", restored, list(range(n)))
    return n


async def subscriber(n: int, meter: Meter) -> int:
    rally, seen = Rally(-(-n // 2)), Counter[str]()

    def note(event: AgentEvent) -> None:
        seen[event.event_type] += bool(event.payload)

    async with AgentTeam([rally.role]) as team:
        await rally.line_up(team)
        team.runtime.subscribe_events(note)
        with meter.with_stalls():
            hops = await rally.play(team)
    expect("events of messages received", seen["message_received"], hops)
    return hops


WORKLOADS: dict[str, Workload] = {
    "stepping": stepping,
    "kill_family": kill_family,
    "snapshot": snapshot,
    "subscriber": subscriber,
}
