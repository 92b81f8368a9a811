import asyncio
import sys

import pytest
from py_trees.behaviour import Behaviour
from py_trees.decorators import Repeat, Timeout

from jianmu_core import (
    AgentTeam,
    ReplayError,
    RunFailedError,
    SendMessage,
    SetupError,
    Status,
    WaitMessage,
    role,
)
from tests.support.trees import (
    Do,
    DoAsync,
    TreeRole,
    dead,
    echo,
    events_of,
    mark,
    note,
    sink,
    steps,
    value,
)


def failing(times):
    """A function that raises the first *times* that it is called."""
    left = [times]

    def maybe_raise():
        left[0] -= 1
        if left[0] >= 0:
            raise ConnectionError("flaky")

    return maybe_raise


@pytest.mark.parametrize("is_async", [False, True])
async def test_after_an_exception_the_node_continues_without_its_writes_or_repeated_sends(
    open_team, is_async
):
    flaky = failing(2)

    def work(state, ctx):
        state.get("items").append("edit")
        state.append("path", "work")
        ctx.send(ctx.spawn("sink") and "inside", to_agent_id="s")
        flaky()

    async def work_async(state, ctx):
        work(state, ctx)

    def build():
        node = DoAsync(work_async) if is_async else Do(work)
        return steps(mark("first"), SendMessage(to_agent_id="s", content="before"), node)

    team = await open_team(sink, TreeRole("r", build))
    team.spawn("sink", agent_id="s")
    result = await team.run("r", state={"items": []})
    assert (result.state["path"], result.state["items"]) == (["first", "work"], ["edit"])
    assert value(team, "s") == ["before", "inside"]
    assert len(team.runtime.list_agents()) == 3
    assert [e.payload["delay"] for e in events_of(team, "agent_restart_scheduled")] == [
        0.001,
        0.002,
    ]


async def test_a_stock_behaviour_that_raises_continues_at_that_node(open_team):
    flaky = failing(1)

    class Stock(Behaviour):
        def update(self):
            flaky()
            return Status.SUCCESS

    team = await open_team(
        TreeRole("r", lambda: steps(mark(1), steps(mark(2), Stock("stock")), mark(3)))
    )
    assert (await team.run("r")).state["path"] == [1, 2, 3]
    assert events_of(team, "agent_error")[0].payload["node"] == "stock"


async def test_one_bad_message_is_a_dead_letter_and_the_tree_goes_back_to_its_wait(open_team):
    def build():
        invert = Do(lambda state, ctx: state.append("seen", 6 // ctx.message.content))
        return steps(
            mark("start"), steps(Timeout("t", WaitMessage(), 60), mark("took")), steps(invert)
        )

    team = await open_team(TreeRole("r", build, trigger="message"))
    agent = team.spawn("r")
    for content in (1, 0, 2):
        team.runtime.enqueue_internal_message(agent, content)
    await team.wait_idle(20)
    assert (value(team, agent), await dead(team)) == ([6, 3], [0])
    assert value(team, agent, "path") == ["start", "took", "start", "took", "took"]
    assert len(events_of(team, "agent_error")) == 3


async def test_many_bad_messages_do_not_fail_the_agent(open_team):
    picky = role("picky", trigger="message")(
        lambda p, state, ctx: state.append("seen", 1 // ctx.message.content)
    )
    team = await open_team(picky, delivery_max_failures=2)
    agent = team.spawn("picky")
    for content in (0, 0, 0, 0, 0, 0, 1):
        await team.send(content, to_agent_id=agent)
    await team.wait_idle()
    assert (value(team, agent), len(await dead(team))) == ([1], 6)


@pytest.mark.parametrize(("policy", "errors"), [("on_failure", 3), ("always", 3), ("never", 1)])
async def test_an_agent_fails_when_its_restarts_are_used_up(open_team, policy, errors):
    team = await open_team(role("r")(lambda p, s, c: 1 / 0), restart_policy=policy, max_restarts=2)
    with pytest.raises(RunFailedError, match="ZeroDivisionError"):
        await team.run("r", agent_id="a")
    assert (len(events_of(team, "agent_error")), len(events_of(team, "agent_failed"))) == (
        errors,
        1,
    )
    await team.send("x", to_agent_id="a")
    assert await dead(team) == ["x"]


@pytest.mark.parametrize(("policy", "runs"), [("always", 3), ("on_failure", 1)])
async def test_only_always_restarts_a_run_that_ends_in_failure(open_team, policy, runs):
    @role
    def third_time(profile, state, ctx):
        state.append("seen", 1)
        return len(state.get("seen")) == 3

    team = await open_team(third_time, restart_policy=policy)
    agent = team.spawn("third_time")
    await team.wait_idle()
    assert len(value(team, agent)) == runs


async def test_a_silent_run_is_repeated_only_on_request(open_team):
    team = await open_team(
        TreeRole("r", lambda: steps(WaitMessage(), note())), same_run_no_send_retries=2
    )
    agent = team.spawn("r")
    await team.send("x", to_agent_id=agent)
    await team.wait_idle()
    assert value(team, agent) == ["x"] * 3
    assert len(events_of(team, "agent_no_send_after_incoming")) == 2
    assert len(await team.history(agent)) == 1


async def test_a_node_that_replays_differently_gets_an_error_that_names_it(open_team):
    targets = iter("abbbbbbb")

    def fickle(state, ctx):
        ctx.send("x", topic=next(targets))
        raise ConnectionError

    with pytest.raises(
        ReplayError, match=r"'fickle' started again.*call send topic a .* the call send topic b"
    ):
        await (await open_team(TreeRole("r", lambda: Do(fickle, "fickle")))).run("r")


async def test_a_setup_error_holds_the_agent_with_its_mail_until_it_is_fixed(open_team):
    key = []

    @role(trigger="message")
    async def needs_key(profile, state, ctx):
        if not key:
            raise SetupError("the key is missing")
        ctx.reply("ok")

    team = await open_team(needs_key)
    with pytest.raises(SetupError, match="key is missing"):
        await team.ask("x", to_agent_id=team.spawn("needs_key", agent_id="a"), timeout=60)
    assert len(events_of(team, "agent_error")) == 1
    assert "is held: the key is missing" in await team.runtime.explain()
    await team.close()
    key.append(1)
    team = await open_team(needs_key)
    assert ((await team.receive()).content, await dead(team)) == ("ok", [])


@pytest.mark.parametrize("node", [Do, DoAsync])
async def test_a_node_that_returns_no_status_is_named(open_team, node):
    class Forgetful(node):
        def update(self):
            return super().update() if node is DoAsync else None

        async def update_async(self):
            return None

    with pytest.raises(RunFailedError, match="'Forgetful' must return a Status"):
        await (await open_team(TreeRole("r", lambda: Forgetful(None)), max_restarts=0)).run("r")


async def test_a_task_that_is_cancelled_from_outside_is_a_failure_not_a_hang(open_team):
    @role
    async def victim(profile, state, ctx):
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    with pytest.raises(RunFailedError, match="cancelled"):
        await (await open_team(victim, max_restarts=0)).run("victim")


async def test_a_node_that_raises_whenever_it_stops_costs_only_its_message(open_team):
    class Messy(Do):
        def terminate(self, new_status):
            if self.ctx.message is None or self.ctx.message.content == "bad":
                raise OSError("in terminate")

    tree = TreeRole("r", lambda: steps(WaitMessage(), Messy(lambda state, ctx: None)))
    team = await open_team(tree, sink)
    await team.send("bad", to_agent_id=team.spawn("r"))
    await team.send("fine", to_agent_id=team.spawn("sink", agent_id="s"))
    await team.wait_idle()
    assert (await dead(team), value(team, "s")) == (["bad"], ["fine"])


async def test_an_endless_loop_survives_more_passing_errors_than_max_restarts(open_team):
    failed_once = set()

    def flaky(state, ctx):
        if ctx.message.seq not in failed_once:
            failed_once.add(ctx.message.seq)
            raise ConnectionError

    tree = TreeRole("r", lambda: Repeat("loop", steps(WaitMessage(), Do(flaky), note()), -1))
    team = await open_team(tree, max_restarts=2)
    agent = team.spawn("r")
    for number in range(6):
        await team.send(number, to_agent_id=agent)
    await team.wait_idle()
    assert value(team, agent) == list(range(6))


@pytest.mark.parametrize("place", ["sync", "async", "effect"])
async def test_sys_exit_fails_its_agent_and_no_other(place, caplog):
    async def exit_in_task(state, ctx):
        await (ctx.effect(sys.exit, 0) if place == "effect" else sys.exit(0))

    def build():
        return Do(lambda *_: sys.exit(0)) if place == "sync" else DoAsync(exit_in_task)

    roles = [TreeRole("quitter", build), echo]
    async with AgentTeam(roles=roles, restart_policy="never", session_id="shop") as team:
        with pytest.raises(RunFailedError, match="SystemExit"):
            await team.run("quitter", agent_id="q")
        assert (
            await team.ask("still here", to_agent_id=team.spawn("echo"))
        ).content == "still here"
    assert "Agent 'q' failed, in session 'shop'" in caplog.text
