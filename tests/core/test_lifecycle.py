import asyncio
import contextlib

import pytest

from jianmu_core import (
    AgentRuntime,
    AgentTeam,
    BudgetSpec,
    CallRefusedError,
    Constraints,
    RunFailedError,
    SendMessage,
    SessionOwnedError,
    SpawnAgent,
    Status,
    UnknownNameError,
    WaitForever,
    WaitMessage,
    role,
)
from tests.support import until
from tests.support.trees import (
    DoAsync,
    TreeRole,
    dead,
    echo,
    events_of,
    note,
    sink,
    steps,
    value,
)


async def test_spawn_seeds_state_and_the_profile_is_known_inside_build_tree(open_team):
    class Curious:
        name = "curious"

        def build_tree(self, profile):
            assert team.runtime.get_profile(profile.id) is profile
            return WaitForever()

    team = await open_team(Curious(), deps=lambda profile: f"deps of {profile.task}")
    limits = Constraints(BudgetSpec(max_tokens=5))
    host = team.runtime.get_host(team.spawn("curious", "t", constraints=limits, state={"a": 1}))
    assert host.state.to_dict() == {
        "agent_id": host.id,
        "role": "curious",
        "task": "t",
        "session_id": "default",
        "a": 1,
    }
    assert host.state.get("runtime") is team.runtime
    assert (
        host.profile.budget.max_tokens
        == host.profile.metadata["constraints"]["budget"]["max_tokens"]
        == 5
    )
    assert (host.runner.ctx.deps, host.runner.ctx.constraints) == ("deps of t", limits)


async def test_a_bad_spawn_names_the_mistake_and_leaves_nothing_behind(open_team):
    shared = WaitForever()
    team = await open_team(
        sink, TreeRole("bad", lambda: "tree"), TreeRole("shared", lambda: shared)
    )
    with pytest.raises(
        UnknownNameError, match=r"Valid choices: bad, shared, sink. Did you mean 'sink'"
    ):
        team.spawn("snk")
    for arguments, text in [
        ({"role": "bad"}, "Behaviour"),
        ({"role": "sink", "mode": "atached"}, "Did you mean 'attached'"),
        ({"role": "sink", "agent_id": "user"}, "reserved"),
        ({"role": "sink", "parent_id": "nobody"}, "No agent named"),
        ({"role": "sink", "topics": "news"}, "lists of names"),
        ({"role": "sink", "state": {"k": object()}}, "'k'"),
        ({"role": "sink", "constraints": {"budget": {"max_token": 1}}}, "max_tokens"),
    ]:
        with pytest.raises(ValueError, match=text):
            team.spawn(**arguments)
    assert team.runtime.list_agents() == []
    team.spawn("shared")
    with pytest.raises(ValueError, match="new nodes"):
        team.spawn("shared")


def test_a_wrong_option_is_named():
    with pytest.raises(UnknownNameError, match="Did you mean 'mailbox_limit'"):
        AgentTeam(mailbox_limt=1)
    with pytest.raises(ValueError, match="on_failure"):
        AgentTeam(restart_policy="sometimes")
    with pytest.raises(ValueError, match="@role"):
        AgentTeam(roles={"a": lambda profile, state, ctx: None})


@pytest.mark.parametrize(
    ("trigger", "runs"), [("once", [None, 1]), ("message", [1, 2]), ("always", [None, 1, 2])]
)
async def test_the_trigger_decides_when_a_role_runs(open_team, trigger, runs):
    @role(trigger=trigger)
    def subject(profile, state, ctx):
        state.append("seen", ctx.message and ctx.message.content)
        return ctx.message is not None

    team = await open_team(subject)
    agent = team.spawn("subject")
    for content in (1, 2):
        await team.wait_idle()
        await team.send(content, to_agent_id=agent)
    await team.wait_idle()
    assert value(team, agent) == runs


@pytest.mark.parametrize(
    ("result", "status"),
    [
        (None, "SUCCESS"),
        (True, "SUCCESS"),
        (False, "FAILURE"),
        (0, "SUCCESS"),
        ({"a": 1}, "SUCCESS"),
        (Status.FAILURE, "FAILURE"),
    ],
)
async def test_a_function_roles_result_becomes_its_status(open_team, result, status):
    team = await open_team(role("r")(lambda profile, state, ctx: result))
    host = team.runtime.get_host(team.spawn("r"))
    assert (await host.task).name == host.runner.root.status.name == status
    assert host.state.get("a") == (1 if isinstance(result, dict) else None)


async def test_kill_takes_attached_descendants_and_their_memberships_but_not_detached_ones(
    open_team,
):
    team = await open_team(sink)
    parent = team.spawn("sink")
    child = team.spawn("sink", parent_id=parent, mode="attached")
    team.spawn("sink", parent_id=child, mode="attached", groups=["g"])
    free = team.spawn("sink", parent_id=parent, groups=["g"])
    await team.close()
    team = await open_team(sink)
    await team.runtime.kill_async(parent)
    await team.send("x", group_id="g")
    await team.close()
    team = await open_team(sink)
    await team.wait_idle()
    assert [profile.id for profile in team.runtime.list_agents()] == [free]
    assert (value(team, free), await dead(team)) == (["x"], [])


async def test_a_reused_id_starts_clean(open_team):
    team = await open_team(sink)
    await team.send("old", to_agent_id=team.spawn("sink", agent_id="a"))
    await team.wait_idle()
    team.runtime.kill("a")
    await team.send("new", to_agent_id=team.spawn("sink", agent_id="a"))
    await team.close()
    team = await open_team(sink)
    await team.wait_idle()
    assert value(team, "a") == ["new"]


async def test_a_self_kill_takes_effect_after_the_step(open_team):
    @role(trigger="message")
    def brief(profile, state, ctx):
        ctx.runtime.kill(profile.id)
        ctx.reply("bye")

    @role
    async def brief_async(profile, state, ctx):
        await ctx.runtime.kill_async(profile.id)

    team = await open_team(brief, brief_async)
    assert (await team.ask("x", to_agent_id=team.spawn("brief"))).content == "bye"
    team.spawn("brief_async")
    await team.wait_idle()
    assert (team.runtime.list_agents(), await dead(team)) == ([], [])


async def test_a_preempted_run_gets_its_message_again_and_its_old_task_cannot_act(open_team):
    attempts, refusals = [], []

    async def stubborn(state, ctx):
        attempts.append(ctx.message.content)
        if len(attempts) == 1:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(60)
            for act in (
                lambda: ctx.send("stale", to_agent_id="s"),
                lambda: state.update({"stale": 1}),
            ):
                with pytest.raises(CallRefusedError) as refusal:
                    act()
                refusals.append(refusal)
        else:
            ctx.send("fresh", to_agent_id="s")

    team = await open_team(sink, TreeRole("r", lambda: steps(WaitMessage(), DoAsync(stubborn))))
    team.spawn("sink", agent_id="s")
    await team.send("job", to_agent_id=team.spawn("r", agent_id="a"))
    await until(lambda: attempts)
    team.runtime.preempt_agent("a")
    await team.wait_idle()
    assert (attempts, len(refusals), value(team, "s")) == (["job", "job"], 2, ["fresh"])
    assert [message.content for message in await team.history("a")] == ["job"]
    assert len(events_of(team, "agent_run_completed")) == 2


async def test_a_paused_agents_task_stops_at_its_next_effect(open_team):
    ran = []

    @role
    async def worker(profile, state, ctx):
        ctx.runtime.pause(profile.id)
        await ctx.effect(ran.append, 1)

    team = await open_team(worker)
    agent = team.spawn("worker")
    await team.wait_idle()
    assert (ran, team.runtime.get_host(agent).status) == ([], "paused")
    team.runtime.resume(agent)
    await team.wait_idle()
    assert ran == [1]


async def test_wake_does_not_revive_a_failed_agent_but_preempt_does(open_team):
    healthy = []
    flaky = role("flaky")(lambda profile, state, ctx: healthy[0])
    team = await open_team(flaky, restart_policy="never")
    host = team.runtime.get_host(team.spawn("flaky"))
    with pytest.raises(RunFailedError, match="IndexError"):
        await host.task
    healthy.append(True)
    team.runtime.wake(host.id)
    await team.wait_idle()
    assert host.status == "failed"
    team.runtime.preempt_agent(host.id)
    assert await host.task is Status.SUCCESS


async def test_spawn_agent_reuses_only_a_living_agent(open_team):
    def build():
        return steps(
            WaitMessage(),
            SpawnAgent(role="sink", output_key="w", reuse_if_present=True, mode="attached"),
        )

    team = await open_team(sink, TreeRole("r", build))
    boss = team.spawn("r", "the task")
    seen = []
    for kill in (False, True, False):
        await team.send("go", to_agent_id=boss)
        await team.wait_idle()
        seen.append(value(team, boss, "w"))
        if kill:
            team.runtime.kill(seen[-1])
    assert seen[0] == seen[1] != seen[2]
    profile = team.runtime.get_profile(seen[2])
    assert (profile.task, profile.parent_id) == ("the task", boss)


async def test_the_action_nodes_work_on_a_reduced_runtime(open_team):
    class EmitOnly:
        def __init__(self):
            self.events = []
            self.emit = self.events.append

    reduced = EmitOnly()
    tree = TreeRole(
        "r",
        lambda: steps(
            SendMessage(runtime=reduced, to_agent_id="far", content="hi"),
            SpawnAgent("cannot", role="x", runtime=reduced),
        ),
    )
    with pytest.raises(RunFailedError, match="'cannot': no runtime that can spawn"):
        await (await open_team(tree)).run("r")
    (event,) = reduced.events
    assert (event.event_type, event.payload["message"].content) == ("message_sent", "hi")


async def test_a_session_has_one_owner_and_sessions_are_isolated(open_team, store):
    first, second = (
        await open_team(sink, session_id="one"),
        await open_team(sink, session_id="one2"),
    )
    with pytest.raises(SessionOwnedError):
        await open_team(sink, session_id="one")
    with pytest.raises(SessionOwnedError):
        store.delete("one")
    for team, content in ((first, 1), (second, 2)):
        await team.send(content, to_agent_id=team.spawn("sink", agent_id="same"))
        await team.wait_idle()
        assert value(team, "same") == [content]
    await first.close()
    store.delete("one")
    assert [info.id for info in store.sessions()] == ["one2"]
    assert (await open_team(sink, session_id="one")).runtime.list_agents() == []


async def test_a_parked_agent_holds_no_task(open_team):
    team = await open_team(TreeRole("r", lambda: steps(WaitMessage(), note())))
    await team.wait_idle()
    before = len(asyncio.all_tasks())
    for _ in range(100):
        team.spawn("r")
    await team.wait_idle()
    assert len(asyncio.all_tasks()) <= before
    assert team.runtime.is_idle()


async def test_idle_agents_are_unloaded_and_come_back_on_mail_or_a_timer(open_team, crashable):
    built = []

    def build():
        built.append(1)
        return steps(WaitMessage(), note(), WaitMessage(timeout=0.3), note())

    options = {"store": crashable, "resident_limit": 4}
    team = await open_team(TreeRole("r", build), **options)
    for n in range(40):
        team.spawn("r", agent_id=f"a{n}", groups=["g"])
    kept = team.runtime.get_host("a0")
    await team.wait_idle()
    await team.send("x", group_id="g")
    await team.wait_idle()
    assert len(built) > 60
    kept.state.update({"late": True})
    await team.close()
    built.clear()
    team = await open_team(TreeRole("r", build), **options)
    assert len(team.runtime.list_agents()) == 40
    assert built == []
    assert [value(team, f"a{n}") for n in range(40)] == [["x"]] * 40
    assert team.runtime.get_host("a9").runner.root.status is Status.FAILURE
    assert value(team, "a0", "late") is True


def test_a_runtime_can_be_set_up_before_there_is_an_event_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runtime = AgentRuntime()
    runtime.register_role(sink)
    agent = runtime.spawn("sink")

    async def use():
        await runtime.send_message("user", "x", agent)
        await runtime.get_host(agent).task

    for _ in range(2):
        asyncio.run(use())
    assert runtime.get_host(agent).state.get("seen") == ["x", "x"]
    assert AgentTeam([role("r")(lambda p, s, c: {"output": p.task})]).run_sync("r", 7).output == 7
    assert list(tmp_path.iterdir()) == []


async def test_a_runtime_refuses_calls_from_another_thread(open_team):
    team = await open_team(echo)
    with pytest.raises(CallRefusedError, match="thread"):
        await asyncio.to_thread(team.spawn, "echo")
