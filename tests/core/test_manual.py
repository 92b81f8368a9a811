import asyncio
from typing import Annotated

import pydantic
import pytest
from py_trees.decorators import Repeat

from jianmu_core import Action, SendMessage, StalledError, Status, WaitMessage, role
from tests.support.trees import Do, TreeRole, echo, mark, note, sink, steps, value


async def test_in_manual_mode_only_stepping_ticks(open_team):
    team = await open_team(sink, auto_start=False)
    runtime, agent = team.runtime, team.spawn("sink")
    for content in (1, 2):
        await team.send(content, to_agent_id=agent)
    runtime.wake(agent)
    await asyncio.sleep(0.02)
    assert (value(team, agent), runtime.is_idle()) == ([], False)
    with pytest.raises(StalledError, match="run_until_idle"):
        await team.wait_idle()
    for expected in ([1], [1, 2], [1, 2]):
        assert await runtime.step_agent(agent) is Status.SUCCESS
        assert value(team, agent) == expected
    assert runtime.is_idle()


async def test_step_all_goes_in_order_of_creation_and_skips_the_paused(open_team):
    sender = TreeRole("sender", lambda: SendMessage(topic="t", content="x"))
    team = await open_team(sink, sender, auto_start=False)
    early, _, late, paused = (
        team.spawn(name, topics=["t"]) for name in ("sink", "sender", "sink", "sink")
    )
    team.runtime.pause(paused)
    statuses = await team.runtime.step_all()
    assert [value(team, each) for each in (early, late, paused)] == [[], ["x"], []]
    assert [status.name for status in statuses.values()] == [
        "INVALID",
        "SUCCESS",
        "SUCCESS",
        "INVALID",
    ]


async def test_step_all_concurrent_bounds_the_tasks_in_flight(open_team):
    active, peaks = set(), []

    @role
    async def worker(profile, state, ctx):
        active.add(profile.id)
        peaks.append(len(active))
        await asyncio.sleep(0.01)
        active.remove(profile.id)

    team = await open_team(worker, auto_start=False)
    for _ in range(6):
        team.spawn("worker")
    assert len(await team.runtime.step_all_concurrent(max_concurrency=2)) == 6
    assert (len(peaks), max(peaks)) == (6, 2)


async def test_run_until_idle_awaits_work_in_flight_and_reports_exhaustion(open_team):
    @role
    async def slow(profile, state, ctx):
        await asyncio.sleep(0.1)

    roles = (
        slow,
        TreeRole("parked", WaitMessage),
        TreeRole("endless", lambda: Repeat("r", mark(1), -1)),
    )
    team = await open_team(*roles, auto_start=False)
    agent, _ = team.spawn("slow"), team.spawn("parked")
    report = await team.runtime.run_until_idle(max_steps=3)
    assert (report["idle"], report["steps"], report["statuses"][agent]) == (True, 2, Status.SUCCESS)
    team.spawn("endless")
    report = await team.runtime.run_until_idle(max_steps=7)
    assert (report["idle"], report["exhausted"], report["steps"]) == (False, True, 7)


async def test_run_and_ask_step_for_themselves_and_start_agent_frees_one_agent(open_team):
    @role
    async def boss(profile, state, ctx):
        return {"output": (await ctx.ask("x", to_agent_id=ctx.spawn("echo"))).content}

    team = await open_team(boss, echo, sink, auto_start=False)
    assert (await team.run("boss")).output == "x"
    assert (await team.ask("y", to_agent_id=team.spawn("echo"))).content == "y"
    free, stepped = team.spawn("sink", topics=["t"]), team.spawn("sink", topics=["t"])
    team.runtime.start_agent(free)
    await team.send("z", topic="t")
    await team.runtime.get_host(free).task
    assert (value(team, free), value(team, stepped)) == (["z"], [])


async def test_action_fields_are_returned_by_a_step_and_reset_for_the_next(open_team):
    class Game(pydantic.BaseModel):
        move: Annotated[str | None, Action] = None

    def build():
        return steps(Do(lambda state, ctx: state.update({"move": "left"})), WaitMessage(), note())

    team = await open_team(TreeRole("r", build, state_schema=Game), auto_start=False)
    agent = team.spawn("r")
    assert await team.runtime.step_agent_with_actions(agent) == (Status.RUNNING, {"move": "left"})
    assert await team.runtime.step_agent_with_actions(agent) == (Status.RUNNING, {"move": None})
