import asyncio
import time

import pytest
from py_trees import behaviours, decorators, timers
from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel, Selector

from jianmu_core import (
    AgentTeam,
    LimitError,
    Node,
    ReactiveRunner,
    StateManager,
    Status,
    WaitForever,
    WaitMessage,
    role,
)
from tests.support.trees import Do, DoAsync, TreeRole, events_of, mark, note, steps, value


async def final_status(open_team, build):
    team = await open_team(TreeRole("r", build))
    return await asyncio.wait_for(team.runtime.get_host(team.spawn("r")).task, 20)


@pytest.mark.parametrize(
    ("build", "status"),
    [
        (lambda: decorators.Timeout("t", WaitMessage(), 0.02), Status.FAILURE),
        (lambda: WaitMessage(timeout=0.02), Status.FAILURE),
        (lambda: timers.Timer("t", 0.02), Status.SUCCESS),
        (lambda: decorators.Repeat("r", behaviours.Success("s"), 500), Status.SUCCESS),
        (lambda: decorators.Retry("r", behaviours.Failure("f"), 3), Status.FAILURE),
        (lambda: behaviours.TickCounter("c", 4, Status.SUCCESS), Status.SUCCESS),
        (
            lambda: decorators.FailureIsRunning("w", behaviours.SuccessEveryN("n", 4)),
            Status.SUCCESS,
        ),
        (
            lambda: Parallel(
                "p", ParallelPolicy.SuccessOnOne(), [WaitForever(), timers.Timer("t", 0.01)]
            ),
            Status.SUCCESS,
        ),
    ],
)
async def test_stock_nodes_get_their_ticks_without_mail(open_team, build, status):
    assert await final_status(open_team, build) is status


async def test_a_timeout_cancels_the_task_below_it(open_team):
    cancelled = []

    async def endless(state, ctx):
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(True)

    assert (
        await final_status(open_team, lambda: decorators.Timeout("t", DoAsync(endless), 0.05))
        is Status.FAILURE
    )
    await asyncio.sleep(0)
    assert cancelled == [True]


async def test_an_unknown_running_leaf_is_polled_with_backoff(open_team):
    end, ticks = time.monotonic() + 0.4, []

    def poll(state, ctx):
        ticks.append(1)
        return Status.SUCCESS if time.monotonic() > end else Status.RUNNING

    assert await final_status(open_team, lambda: Do(poll)) is Status.SUCCESS
    assert len(ticks) < 20


async def test_a_guard_notices_state_that_another_branch_wrote(open_team):
    def build():
        parked = WaitForever()
        guard = decorators.EternalGuard(
            "until stop", parked, lambda: not parked.state_manager.get("stop")
        )
        stopper = steps(
            timers.Timer("t", 0.01), Do(lambda state, ctx: state.update({"stop": True}))
        )
        return Parallel("p", ParallelPolicy.SuccessOnAll(), [guard, stopper])

    assert await final_status(open_team, build) is Status.FAILURE


async def test_an_interrupted_gather_gives_its_messages_back(open_team):
    def build():
        gather = decorators.Timeout("t", WaitMessage(count=3), 0.2)
        return Selector("s", True, [gather, steps(WaitMessage(), note(), WaitForever())])

    team = await open_team(TreeRole("r", build))
    await team.send("only one", to_agent_id=team.spawn("r", agent_id="a"))
    await team.wait_idle()
    assert value(team, "a") == ["only one"]


async def test_asyncio_timeouts_and_task_groups_work_inside_a_node(open_team):
    @role
    async def modern(profile, state, ctx):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await ctx.sleep(60)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ctx.effect(abs, -n)) for n in range(3)]
        return {"output": [task.result() for task in tasks]}

    assert (await (await open_team(modern)).run("modern")).output == [0, 1, 2]


async def test_a_tree_may_be_deep_up_to_a_stated_limit(open_team):
    def nest(depth):
        node = mark("bottom")
        for _ in range(depth):
            node = steps(node)
        return node

    team = await open_team(
        TreeRole("deep", lambda: nest(150)), TreeRole("deeper", lambda: nest(300))
    )
    assert (await team.run("deep")).state["path"] == ["bottom"]
    with pytest.raises(LimitError, match="200"):
        team.spawn("deeper")


async def test_a_runner_works_with_no_runtime():
    async def later(state, ctx):
        await asyncio.sleep(0.001)
        state.append("path", 2)

    state = StateManager()
    runner = ReactiveRunner(steps(mark(1), DoAsync(later), timers.Timer("t", 0.01), mark(3)), state)
    assert await runner.step() is Status.RUNNING
    assert await runner.run() is Status.SUCCESS
    runner.reset()
    assert (state.get("path"), runner.root.status) == ([1, 2, 3], Status.INVALID)


async def test_factories_make_each_agents_state_and_runner():
    class Counting(ReactiveRunner):
        ticks = 0

        def tick(self, frame):
            Counting.ticks += 1
            return super().tick(frame)

    options = {
        "state_factory": lambda p: StateManager(initial={"made_for": p.role}),
        "runner_factory": Counting,
    }
    async with AgentTeam([TreeRole("r", lambda: mark(1))], **options) as team:
        assert (await team.run("r")).state["made_for"] == "r"
    assert Counting.ticks == 1


async def test_ports_bind_to_state_keys_and_namespaces_fall_back_to_global(open_team):
    class Double(Node):
        def update(self):
            self.write_port("result", self.read_port("number") * 2)
            return Status.SUCCESS

    def build():
        return steps(
            Double(namespace="a"),
            Double(namespace="b"),
            Double(ports={"number": "a.result", "result": "output"}),
        )

    result = await (await open_team(TreeRole("r", build))).run(
        "r", state={"number": 1, "b.number": 10}
    )
    assert (result.state["a.result"], result.state["b.result"], result.output) == (2, 20, 4)


async def test_a_parked_tree_is_not_ticked(open_team):
    team = await open_team(TreeRole("r", lambda: steps(mark(1), WaitMessage())))
    team.spawn("r")
    await asyncio.sleep(0.1)
    await team.wait_idle()
    assert len(events_of(team, "agent_step_completed")) == 1
