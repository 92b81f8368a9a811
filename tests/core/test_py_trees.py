"""Stock py_trees nodes work in an agent as they do alone."""

import asyncio
import time

import pytest
from py_trees import behaviours, decorators, idioms
from py_trees.behaviour import Behaviour
from py_trees.blackboard import Blackboard

from jianmu_core import ReactiveRunner, SetupError, StalledError, Status, WaitMessage
from tests.support.trees import Do, DoAsync, TreeRole, mark, steps, value


@pytest.fixture(autouse=True)
def clean_blackboard():
    Blackboard.clear()
    yield
    Blackboard.clear()


async def test_each_agent_has_its_own_blackboard_and_can_read_the_processs(open_team):
    Blackboard.set("size", 3)

    def put(state, ctx):
        Blackboard.set("items", [f"{ctx.agent_id}{n}" for n in range(Blackboard.get("size"))])

    async def work(state, ctx):
        await asyncio.sleep(0.001)
        state.append("seen", await ctx.effect(Blackboard.get, "item"))

    tree = TreeRole(
        "r", lambda: steps(Do(put), decorators.ForEach("e", DoAsync(work), "items", "item"))
    )
    team = await open_team(tree)
    results = await asyncio.gather(*(team.run("r", agent_id=name) for name in "ab"))
    assert [each.state["seen"] for each in results] == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]
    assert (dict(Blackboard.storage), dict(Blackboard.clients)) == ({"/size": 3}, {})


async def test_a_oneshot_runs_once_in_each_agent_also_across_restarts(open_team):
    tree = TreeRole("r", lambda: idioms.oneshot(mark("ran")), trigger="message")
    for _ in range(2):
        team = await open_team(tree)
        for name in "ab":
            await team.send("go", to_agent_id=team.spawn("r", agent_id=name))
        await team.wait_idle()
        assert [value(team, name, "path") for name in "ab"] == [["ran"], ["ran"]]
        await team.close()


async def test_reading_a_blackboard_value_that_a_restart_lost_holds_the_agent(open_team):
    def build():
        keep = Do(lambda state, ctx: Blackboard.set("socket", object()))
        return steps(keep, WaitMessage(), behaviours.CheckBlackboardVariableExists("c", "socket"))

    team = await open_team(TreeRole("r", build))
    team.spawn("r", agent_id="a")
    await team.wait_idle()
    await team.close()
    team = await open_team(TreeRole("r", build))
    with pytest.raises(SetupError, match="'/socket' held a object"):
        await team.ask("go", to_agent_id="a")


class Connected(Behaviour):
    def __init__(self, calls, status):
        super().__init__("connected")
        self.calls, self.result = calls, status

    def setup(self, **options):
        self.calls.append("setup")

    def update(self):
        assert self.calls[-1] == "setup"
        return self.result

    def shutdown(self):
        self.calls.append("shutdown")


@pytest.mark.parametrize("ending", ["finish", "kill", "close", "unload", "alone"])
async def test_each_setup_is_followed_by_one_shutdown(open_team, crashable, ending):
    calls = []
    trigger = "once" if ending == "finish" else "always"
    tree = TreeRole("r", lambda: Connected(calls, Status.SUCCESS), trigger=trigger)
    team = await open_team(tree, store=crashable, resident_limit=0 if ending == "unload" else 9)
    if ending == "alone":
        await ReactiveRunner(tree.build()).run()
    else:
        team.spawn("r", agent_id="a")
        await team.wait_idle()
    if ending == "kill":
        team.runtime.kill("a")
    elif ending == "close":
        await team.close()
    assert calls == ["setup", "shutdown"]
    await team.close()
    assert calls == ["setup", "shutdown"]


@pytest.mark.parametrize("restart", [False, True])
async def test_a_guard_on_the_clock_ends_a_wait(open_team, restart):
    deadline = time.time() + 0.3

    def build():
        guard = decorators.EternalGuard("g", WaitMessage(), lambda: time.time() < deadline)
        return steps(decorators.FailureIsSuccess("f", guard), mark("fell"))

    team = await open_team(TreeRole("r", build))
    team.spawn("r", agent_id="a")
    await team.wait_idle()
    if restart:
        await team.close()
        team = await open_team(TreeRole("r", build))
    assert (await team.wait("a")).state["path"] == ["fell"]


async def test_a_guard_on_state_and_something_else_is_polled(open_team):
    stop = asyncio.Event()

    def build():
        wait = WaitMessage()
        guard = decorators.EternalGuard(
            "g", wait, lambda: wait.state_manager.get("role") and not stop.is_set()
        )
        return steps(decorators.FailureIsSuccess("f", guard), mark("fell"))

    asyncio.get_running_loop().call_later(0.05, stop.set)
    assert (await (await open_team(TreeRole("r", build))).run("r")).state["path"] == ["fell"]


async def test_a_guard_on_state_alone_still_stalls_by_name(open_team):
    def build():
        wait = WaitMessage()
        return decorators.EternalGuard("g", wait, lambda: not wait.state_manager.get("stop"))

    with pytest.raises(StalledError):
        await (await open_team(TreeRole("r", build))).run("r")
