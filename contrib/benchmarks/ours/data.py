"""Large state, large messages, many topics and long backlogs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from py_trees.behaviour import Behaviour
from py_trees.composites import Sequence

from contrib.benchmarks.harness import PAYLOAD, Meter, Tally, Workload, expect
from contrib.benchmarks.ours.parts import Count, content, echo, sqlite_team
from jianmu_core import (
    AgentProfile,
    AgentTeam,
    Message,
    RunContext,
    StateManager,
    WaitMessage,
    role,
)

_UPDATES = 200
_LARGE_MESSAGES = 5
_PICKS = 50


async def _count_to(team: AgentTeam, agent_id: str, last: int, meter: Meter) -> int:
    await team.wait_idle()
    with meter.with_stalls():
        for number in range(1, last + 1):
            expect("count", (await team.ask(PAYLOAD, to_agent_id=agent_id)).content, number)
    return last


def _keep(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    count = state.get("count") + 1
    state.update({"count": count})
    state.append("notes", {"number": count, "text": content(ctx)})
    ctx.reply(count)


def _notes(n: int) -> list[dict[str, Any]]:
    return [{"number": number, "text": PAYLOAD} for number in range(n)]


async def typed_state(n: int, meter: Meter) -> int:
    from pydantic import BaseModel

    class Note(BaseModel):
        number: int
        text: str

    class Notebook(BaseModel):
        count: int = 0
        notes: list[Note] = []

    async with AgentTeam([role("keeper", trigger="message", state_schema=Notebook)(_keep)]) as team:
        keeper = team.spawn("keeper", state={"notes": _notes(n)})
        return await _count_to(team, keeper, _UPDATES, meter)


async def large_state(n: int, meter: Meter) -> int:
    state = {f"key {number}": PAYLOAD for number in range(n)} | {"count": 0, "notes": _notes(n)}
    async with sqlite_team(role("keeper", trigger="message")(_keep)) as team:
        keeper = team.spawn("keeper", state=state)
        await team.ask(PAYLOAD, to_agent_id=keeper)
        team.runtime.get_host(keeper).state.update({"count": 0})
        return await _count_to(team, keeper, _UPDATES, meter)


async def large_messages(make: Callable[[int], Any], kilobytes: int, meter: Meter) -> int:
    body = make(kilobytes)
    async with sqlite_team(echo) as team:
        agent_id = team.spawn("echo")
        with meter.with_stalls():
            replies = [await team.ask(body, to_agent_id=agent_id) for _ in range(_LARGE_MESSAGES)]
    expect("replies", [reply.content for reply in replies], [body] * _LARGE_MESSAGES)
    return 2 * _LARGE_MESSAGES * kilobytes


async def topics(n: int, meter: Meter, one_agent: bool = False) -> int:
    tally, names = Tally(), [f"topic {number}" for number in range(n)]

    @role(trigger="message")
    def listener(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
        tally.count += 1

    async with sqlite_team(listener) if one_agent else AgentTeam([listener]) as team:
        for chosen in [names] if one_agent else [[name] for name in names]:
            team.spawn("listener", topics=chosen)
        await team.wait_idle()
        published = (names * _UPDATES)[:_UPDATES] if one_agent else names
        with meter.with_stalls():
            for name in published:
                await team.send(PAYLOAD, topic=name)
            await team.wait_idle()
    expect("deliveries", tally.count, len(published))
    return tally.count


class Picky:
    """A role that takes only urgent mail, and leaves the rest in its mailbox."""

    name = "picky"

    def __init__(self) -> None:
        self.taken = Tally()

    def build_tree(self, profile: AgentProfile) -> Behaviour:
        def is_urgent(message: Message) -> bool:
            return bool(message.content == "urgent")

        return Sequence("picky", True, [WaitMessage(match=is_urgent), Count(self.taken)])


async def backlog_grows(n: int, meter: Meter) -> int:
    picky = Picky()
    async with AgentTeam([picky]) as team:
        agent_id = team.spawn("picky")
        with meter.with_stalls():
            for text in [PAYLOAD] * n + ["urgent"]:
                await team.send(text, to_agent_id=agent_id)
                await team.wait_idle()
    expect("messages taken", picky.taken.count, 1)
    return n


async def backlog_picks(n: int, meter: Meter) -> int:
    picky = Picky()
    async with AgentTeam([picky]) as team:
        agent_id = team.spawn("picky")
        for _ in range(n):
            await team.send(PAYLOAD, to_agent_id=agent_id)
        await team.wait_idle()
        with meter.with_stalls():
            for _ in range(_PICKS):
                await team.send("urgent", to_agent_id=agent_id)
            await team.wait_idle()
    expect("messages taken", picky.taken.count, _PICKS)
    return _PICKS * n


WORKLOADS: dict[str, Workload] = {
    "typed_state": typed_state,
    "large_state": large_state,
    "large_text": partial(large_messages, lambda kilobytes: "x" * 1000 * kilobytes),
    "large_json": partial(large_messages, lambda kilobytes: _notes(8 * kilobytes)),
    "topics": topics,
    "subscriptions": partial(topics, one_agent=True),
    "backlog_grows": backlog_grows,
    "backlog_picks": backlog_picks,
}
