import asyncio
import random
import time

import pytest
from py_trees import behaviours, decorators, timers
from py_trees.blackboard import Blackboard
from py_trees.common import OneShotPolicy, ParallelPolicy
from py_trees.composites import Parallel, Selector

from jianmu_core import (
    AgentTeam,
    ModelRequest,
    ModelResponse,
    Node,
    SendMessage,
    SetupError,
    Status,
    StoreError,
    WaitForever,
    WaitMessage,
    role,
)
from tests.support import until
from tests.support.trees import (
    Do,
    DoAsync,
    Interposed,
    TreeRole,
    dead,
    echo,
    mark,
    note,
    sink,
    steps,
    value,
)


async def restart(team, open_team, *roles, **options):
    """Crash the team's runtime, and open its session again."""
    team.runtime.store.crash()
    await until(lambda: not team.runtime.store.is_owned(team.session_id))
    return await open_team(*roles, store=team.runtime.store, **options)


def random_tree(seed):
    """A nest of stock composites and decorators, whose leaves leave a trail and wait for mail."""
    rng, labels = random.Random(seed), iter(range(1000))

    def leaf():
        label = next(labels)
        judge = Do(lambda state, ctx: Status.SUCCESS if ctx.message.content % 4 else Status.FAILURE)
        send = SendMessage(to_agent_id="sink", content=str(label))
        return steps(mark(label), send, WaitMessage(count=rng.choice([1, 1, 2])), note(), judge)

    def grow(depth):
        if depth == 0:
            return leaf()

        def children():
            return [grow(depth - 1) for _ in range(2)]

        return rng.choice(
            [
                lambda: steps(*children()),
                lambda: Selector("selector", True, children()),
                lambda: Parallel("all", ParallelPolicy.SuccessOnAll(), children()),
                lambda: Parallel("one", ParallelPolicy.SuccessOnOne(), children()),
                lambda: decorators.Repeat("repeat", grow(depth - 1), 2),
                lambda: decorators.Retry("retry", grow(depth - 1), 2),
                lambda: decorators.OneShot(
                    "once", grow(depth - 1), OneShotPolicy.ON_SUCCESSFUL_COMPLETION
                ),
                lambda: decorators.Timeout("timeout", grow(depth - 1), 3600),
                lambda: decorators.EternalGuard("guard", grow(depth - 1), lambda: True),
                lambda: decorators.Condition(
                    "until", steps(leaf(), grow(depth - 1)), Status.SUCCESS
                ),
                lambda: rng.choice(
                    [
                        decorators.Inverter,
                        decorators.Count,
                        decorators.PassThrough,
                        decorators.FailureIsSuccess,
                        decorators.SuccessIsFailure,
                    ]
                )("wrapper", grow(depth - 1)),
                lambda: steps(behaviours.SuccessEveryN("every", 1), leaf(), grow(depth - 1)),
                lambda: steps(
                    leaf(), behaviours.StatusQueue("queue", [Status.SUCCESS, Status.FAILURE], None)
                ),
            ]
        )()

    return steps(leaf(), grow(3))


@pytest.mark.parametrize("seed", range(20))
async def test_a_restart_after_every_message_changes_nothing_in_any_stock_tree(open_team, seed):
    roles = (sink, TreeRole("r", lambda: random_tree(seed)))

    async def play(session_id, restarts):
        options = {"session_id": session_id, "auto_start": False}
        team = await open_team(*roles, **options)
        team.spawn("sink", agent_id="sink")
        team.spawn("r", agent_id="a")
        for number in range(1, 20):
            await team.send(number, to_agent_id="a")
            for _ in range(4):
                await team.runtime.step_all()
            if restarts:
                await team.close()
                team = await open_team(*roles, **options)
        statuses = [node.status for node in team.runtime.get_host("a").runner.root.iterate()]
        return value(team, "a", "path"), value(team, "a"), value(team, "sink"), statuses

    assert await play("restarted", True) == await play("undisturbed", False)


async def test_deadlines_are_wall_time_and_survive_a_restart(open_team):
    def build():
        waits = [
            decorators.FailureIsSuccess("a", decorators.Timeout("t", WaitForever(), 1)),
            decorators.FailureIsSuccess("b", WaitMessage(timeout=1)),
            timers.Timer("c", 1),
            DoAsync(lambda state, ctx: ctx.sleep(1)),
        ]
        return Parallel("p", ParallelPolicy.SuccessOnAll(), waits)

    team = await open_team(TreeRole("r", build))
    team.spawn("r", agent_id="a")
    await until(lambda: team.runtime.get_host("a").status == "running")
    await asyncio.sleep(0.01)
    await team.close()
    await asyncio.sleep(1.05)
    team = await open_team(TreeRole("r", build), auto_start=False)
    await team.runtime.step_agent("a")
    children = team.runtime.get_host("a").runner.root.children
    assert [child.status for child in children[:3]] == [Status.SUCCESS] * 3
    await team.runtime.run_until_idle()
    assert team.runtime.get_host("a").runner.root.status is Status.SUCCESS


async def test_a_timer_fires_after_a_restart_while_its_agent_owes_a_reply(open_team):
    def build():
        return steps(
            WaitMessage(), timers.Timer("t", 0.3), SendMessage(to_agent_id="user", content="late")
        )

    team = await open_team(TreeRole("r", build))
    with pytest.raises(TimeoutError):
        await team.ask("x", to_agent_id=team.spawn("r", agent_id="a"), dedupe_key="k", timeout=0.05)
    await team.close()
    team = await open_team(TreeRole("r", build))
    assert (await team.ask("x", to_agent_id="a", dedupe_key="k")).content == "late"


async def test_for_each_and_a_nodes_own_saved_state_continue(open_team):
    class Countdown(Node):
        polled = False

        def initialise(self):
            self.left = 2

        def update(self):
            self.left -= self.ctx.message is not None
            if self.left:
                return Status.RUNNING
            self.state_manager.append("seen", Blackboard.get("/item"))
            return Status.SUCCESS

        def save_state(self):
            return getattr(self, "left", None)

        def load_state(self, saved):
            self.left = saved

    def build():
        Blackboard.set("/items", ["a", "b"])
        return decorators.ForEach("each", Countdown(), "items", "item")

    subject = TreeRole("r", build, trigger="message")
    for _ in range(3):
        team = await open_team(subject)
        await team.send("tick", to_agent_id=team.spawn("r", agent_id="a"))
        await team.wait_idle()
        await team.close()
    Blackboard.clear()
    assert value(team, "a") == ["a", "b"]


async def test_an_interrupted_async_node_replays_its_calls_without_acting_again(
    open_team, crashable
):
    effects, parked = [], []

    class Model:
        async def complete(self, request):
            effects.append("model")
            return ModelResponse("paid once")

    def missing():
        effects.append("failing")
        raise FileNotFoundError("gone")

    @role
    async def job(profile, state, ctx):
        state.append("starts", 1)
        worker = ctx.spawn("echo")
        await ctx.runtime.send_message(profile.id, "hello", "sink")
        reply = await ctx.ask("ping", to_agent_id=worker)
        with pytest.raises(OSError, match="gone"):
            await ctx.effect(missing)
        response = await ctx.call_model(ModelRequest([]), Model())
        await ctx.effect(effects.append, "effect")
        if not parked:
            parked.append(1)
            await asyncio.sleep(60)
        return {"output": [reply.content, response.content]}

    team = await open_team(job, echo, sink, store=crashable)
    team.spawn("sink", agent_id="sink")
    team.spawn("job", agent_id="j")
    await until(lambda: parked)
    team = await restart(team, open_team, job, echo, sink)
    result = await team.run("job", agent_id="j")
    assert (result.output, result.state["starts"]) == (["ping", "paid once"], [1])
    assert (effects, value(team, "sink")) == (["failing", "model", "effect"], ["hello"])
    assert len(team.runtime.list_agents()) == 3
    assert not crashable.reader("default").scan("data/j/call/")


@pytest.mark.parametrize(
    ("retry_safe", "decision", "runs", "output"),
    [
        (True, None, 2, "ran"),
        (False, "approve", 2, "ran"),
        (False, "resolve", 1, "told"),
        (False, "deny", 1, "denied"),
    ],
)
async def test_an_effect_that_a_crash_cut_off_runs_again_only_if_that_is_safe(
    open_team, crashable, retry_safe, decision, runs, output
):
    keys = []

    async def charge(amount, idempotency_key):
        keys.append(idempotency_key)
        await asyncio.sleep(60 if len(keys) == 1 else 0)
        return "ran"

    @role
    async def job(profile, state, ctx):
        (result,) = await asyncio.gather(
            ctx.effect(charge, 5, retry_safe=retry_safe), return_exceptions=True
        )
        return {"output": "denied" if isinstance(result, Exception) else result}

    team = await open_team(job, store=crashable)
    team.spawn("job", agent_id="j")
    await until(lambda: keys)
    team = await restart(team, open_team, job)
    if decision:
        (approval,) = await team.runtime.approvals()
        assert (approval.name, approval.arguments, approval.reason) == (
            "charge",
            [5],
            "outcome_unknown",
        )
        await getattr(team.runtime, decision)(
            approval.id, *(["told"] if decision != "approve" else [])
        )
    assert (await team.run("job", agent_id="j")).output == output
    assert (len(keys), len(set(keys))) == (runs, 1)


async def test_an_interrupted_map_asks_only_about_the_rest(open_team, crashable):
    handled = []

    @role(trigger="message")
    async def double(profile, state, ctx):
        await asyncio.sleep(0.002)
        handled.append(ctx.message.content)
        ctx.reply(ctx.message.content * 2)

    @role
    async def boss(profile, state, ctx):
        return {"output": await ctx.map("double", range(60), concurrency=3)}

    team = await open_team(boss, double, store=crashable)
    team.spawn("boss", agent_id="b")
    await until(lambda: len(handled) > 20)
    team = await restart(team, open_team, boss, double)
    assert (await team.run("boss", agent_id="b")).output == [n * 2 for n in range(60)]
    assert len(handled) <= 63
    assert (len(team.runtime.list_agents()), await dead(team)) == (1, [])


@pytest.mark.parametrize(("close_timeout", "approvals"), [(30, 0), (0.01, 1)])
async def test_closing_drains_effects_up_to_a_deadline(open_team, close_timeout, approvals):
    started = []

    async def slow():
        started.append(1)
        await asyncio.sleep(0.3)

    @role
    async def job(profile, state, ctx):
        await ctx.effect(slow)
        await ctx.effect(started.append, "second")

    team = await open_team(job, close_timeout=close_timeout)
    team.spawn("job")
    await until(lambda: started)
    await team.close()
    assert started == [1]
    team = await open_team(job)
    await team.wait_idle()
    assert (len(await team.runtime.approvals()), started.count(1)) == (approvals, 1)


async def test_an_agent_whose_role_is_missing_is_held_with_its_mail(open_team):
    pair = TreeRole("pair", lambda: steps(WaitMessage(), note(), WaitMessage(), note()))
    team = await open_team(pair)
    await team.send(1, to_agent_id=team.spawn("pair", agent_id="a"))
    await team.wait_idle()
    await team.close()
    team = await open_team()
    assert [wait.agent_id for wait in team.runtime.check_stored()] == ["a"]
    assert "its role 'pair' is missing" in await team.runtime.explain()
    await team.send(2, to_agent_id="a")
    await team.close()
    team = await open_team()
    with pytest.raises(SetupError, match="missing"):
        await team.wait("a")
    team.runtime.register_role(pair)
    assert (await team.wait("a")).state["seen"] == [1, 2]


async def test_a_tree_that_changed_shape_is_held_only_in_mid_run(open_team):
    old = TreeRole("r", lambda: steps(WaitMessage(), WaitForever()), trigger="message")
    new = TreeRole("r", lambda: steps(WaitMessage(), mark("new"), note()), trigger="message")
    team = await open_team(old)
    team.spawn("r", agent_id="resting")
    await team.send("first", to_agent_id=team.spawn("r", agent_id="busy"))
    await team.wait_idle()
    await team.close()
    team = await open_team(new)
    assert [(wait.agent_id, wait.kind) for wait in (await team.runtime.explain()).waits] == [
        ("busy", "held")
    ]
    for agent in ("resting", "busy"):
        await team.send("second", to_agent_id=agent)
    await team.wait_idle()
    assert (value(team, "resting"), value(team, "busy")) == (["second"], [])
    team.runtime.preempt_agent("busy")
    await team.wait_idle()
    assert value(team, "busy") == ["first", "second"]
    assert len(await team.history("busy")) == 2


@pytest.mark.parametrize("applied", [False, True])
async def test_a_failed_commit_is_retried_without_doubling(open_team, store, applied):
    class Flaky(Interposed):
        async def commit(self, batch, apply):
            fails = self.commits % 2
            if applied or not fails:
                await apply(batch)
            if fails:
                raise OSError("lost the answer")

    @role(trigger="message")
    def relay(profile, state, ctx):
        ctx.send(ctx.message.content, to_agent_id="sink")
        ctx.runtime.kill(ctx.spawn("sink"))

    team = await open_team(sink, relay, store=Flaky(store))
    team.spawn("sink", agent_id="sink")
    team.spawn("relay", agent_id="relay")
    for number in range(5):
        await team.send(number, to_agent_id="relay")
    await team.wait_idle()
    await team.close()
    team = await open_team(sink, relay)
    await team.wait_idle()
    assert (value(team, "sink"), len(team.runtime.list_agents())) == (list(range(5)), 2)


async def test_a_store_that_stays_down_stops_the_runtime_and_fails_every_waiter(open_team, store):
    class Down(Interposed):
        down = False

        async def commit(self, batch, apply):
            if self.down:
                raise OSError("No space left on device")
            await apply(batch)

    broken = Down(store)
    team = await open_team(echo, store=broken, store_timeout=0.05)
    team.runtime.pause(team.spawn("echo", agent_id="a"))
    await team.send("safe", to_agent_id="a")
    broken.down = True
    waiters = [
        team.ask("lost", to_agent_id="a"),
        team.receive(),
        team.send("x", to_agent_id="a"),
        team.wait_idle(),
    ]
    for error in await asyncio.gather(*waiters, return_exceptions=True):
        assert isinstance(error, StoreError) and "No space left" in str(error)
    team = await open_team(echo)
    team.runtime.resume("a")
    assert (await team.receive()).content == "safe"


async def test_a_backoff_and_its_count_survive_a_restart(open_team):
    attempts = []

    @role
    def broken(profile, state, ctx):
        attempts.append(time.time())
        raise ValueError

    options = {"restart_backoff": 0.3, "max_restarts": 1}
    team = await open_team(broken, **options)
    team.spawn("broken", agent_id="a")
    await until(lambda: attempts)
    await team.close()
    team = await open_team(broken, **options)
    await team.wait_idle()
    assert (len(attempts), team.runtime.get_host("a").status) == (2, "failed")
    assert attempts[1] - attempts[0] >= 0.3


async def test_a_closed_team_can_be_opened_again(store):
    team = AgentTeam([sink], store=store)
    for content in (1, 2):
        async with team:
            await team.send(content, to_agent_id=team.spawn("sink", agent_id="a"))
            await team.wait_idle()
    assert value(team, "a") == [1, 2]
