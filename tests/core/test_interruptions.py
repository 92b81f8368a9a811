"""Work that is cut short, at awkward moments and in awkward trees."""

import asyncio
import datetime

import pytest
from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel, Selector
from py_trees.decorators import FailureIsSuccess, Repeat, Timeout

from jianmu_core import (
    AgentTeam,
    AskError,
    SendMessage,
    StalledError,
    Status,
    WaitForever,
    WaitMessage,
    connect,
    role,
)
from tests.support import until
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


def once_broken():
    """An action that raises the first time."""
    attempts = []

    def action(state, ctx):
        attempts.append(1)
        return 1 / (len(attempts) - 1)

    return action


@pytest.mark.parametrize("has_fallback", [False, True])
@pytest.mark.parametrize(
    "handler",
    [
        lambda: steps(WaitMessage(count=2, timeout=0.05), mark("handled")),
        lambda: Timeout(
            "t", steps(WaitMessage(), DoAsync(lambda state, ctx: asyncio.sleep(60))), 0.05
        ),
    ],
    ids=["gather", "handler"],
)
async def test_mail_whose_handling_was_cut_short_is_a_dead_letter_unless_a_fallback_reads_it(
    open_team, handler, has_fallback
):
    def build():
        return Selector("s", True, [handler(), note() if has_fallback else mark("ignored")])

    team = await open_team(TreeRole("r", build, trigger="message"))
    await team.send("job", to_agent_id=team.spawn("r", agent_id="a"))
    await team.wait_idle()
    assert (value(team, "a"), await dead(team)) == (
        (["job"], []) if has_fallback else ([], ["job"])
    )


async def test_a_parallel_branch_works_through_all_of_its_mail(open_team):
    def build():
        policy = ParallelPolicy.SuccessOnAll(synchronise=False)
        return Parallel("p", policy, [steps(WaitMessage(), note()), WaitForever()])

    team = await open_team(TreeRole("r", build))
    for number in range(3):
        team.runtime.enqueue_internal_message(team.spawn("r", agent_id="a"), number)
    await team.wait_idle()
    assert value(team, "a") == [0, 1, 2]


async def test_a_tree_with_no_memory_does_not_spin_on_its_own_writes(open_team):
    count = lambda state, ctx: state.update({"n": state.get("n", 0) + 1})  # noqa: E731
    team = await open_team(TreeRole("r", lambda: steps(Do(count), WaitForever(), memory=False)))
    team.spawn("r", agent_id="a")
    await team.wait_idle(20)
    assert value(team, "a", "n") == 1


@pytest.mark.parametrize(
    "composite",
    [
        lambda children: steps(*children, memory=False),
        lambda children: Parallel("p", ParallelPolicy.SuccessOnOne(), children),
    ],
    ids=["sequence", "parallel"],
)
async def test_a_retry_repeats_no_send_under_a_composite_with_no_memory(open_team, composite):
    flaky = once_broken()
    tree = TreeRole(
        "r", lambda: composite([SendMessage(to_agent_id="s", content="pay"), Do(flaky)])
    )
    team = await open_team(sink, tree, restart_backoff=0.2)
    team.spawn("sink", agent_id="s")
    team.spawn("r", agent_id="a")
    await until(lambda: events_of(team, "agent_error"))
    await team.close()
    team = await open_team(sink, tree)
    await team.wait("a")
    assert value(team, "s") == ["pay"]


async def test_a_retry_keeps_caught_errors_and_forgets_calls_made_on_the_way_out(open_team):
    asked = []

    @role(trigger="message")
    def second_time(profile, state, ctx):
        asked.append(profile.id)
        if asked.count(profile.id) > 1:
            ctx.reply(profile.id)

    @role
    async def boss(profile, state, ctx):
        try:
            reply = await ctx.ask("x", to_agent_id="primary")
        except AskError:
            try:
                reply = await ctx.ask("x", to_agent_id="backup")
            except AskError:
                ctx.send("alarm", to_agent_id="s")
                raise
        ctx.send(reply.content, to_agent_id="s")

    team = await open_team(boss, second_time, sink)
    for role_name, agent_id in (
        ("second_time", "primary"),
        ("second_time", "backup"),
        ("sink", "s"),
    ):
        team.spawn(role_name, agent_id=agent_id)
    await team.run("boss")
    assert (asked, value(team, "s")) == (["primary", "backup", "backup"], ["alarm", "backup"])


async def test_a_subscribers_calls_are_not_recorded_as_a_nodes(open_team):
    flaky = once_broken()

    @role
    async def job(profile, state, ctx):
        await ctx.effect(abs, 1)
        ctx.send("own", to_agent_id="s")
        flaky(state, ctx)

    team = await open_team(job, sink)
    team.spawn("sink", agent_id="s")
    team.runtime.subscribe_events(
        lambda event: (
            event.event_type == "tool_finished"
            and team.runtime.enqueue_internal_message("s", "seen")
        )
    )
    await team.run("job")
    assert sorted(value(team, "s")) == ["own", "seen"]


async def test_run_does_not_wait_for_a_service_or_a_detached_monitor(open_team):
    def serve():
        return Repeat(
            "loop", FailureIsSuccess("idle", steps(WaitMessage(timeout=3600), note())), -1
        )

    @role
    def job(profile, state, ctx):
        ctx.send("x", to_agent_id="service")
        ctx.spawn("service", mode="detached")

    team = await open_team(job, TreeRole("service", serve))
    team.spawn("service", agent_id="service")
    await team.run("job")
    assert value(team, "service") == ["x"]


async def test_a_preempt_between_two_passes_handles_nothing_twice(open_team):
    team = await open_team(
        TreeRole("r", lambda: Repeat("r", steps(WaitMessage(), note()), -1)), auto_start=False
    )
    await team.send(1, to_agent_id=team.spawn("r", agent_id="a"))
    await team.runtime.step_agent("a")
    team.runtime.preempt_agent("a")
    await team.runtime.run_until_idle()
    assert (value(team, "a"), team.runtime.get_host("a").status) == ([1], "running")


async def test_terminate_may_send_or_raise_and_every_node_still_gets_it(open_team):
    class Parting(WaitForever):
        def terminate(self, new_status):
            if self.name == "rude" and not self.feedback_message:
                self.feedback_message = "raised"
                raise OSError
            self.ctx.send(self.name, to_agent_id="s")
            self.ctx.runtime.kill(self.ctx.agent_id)

    tree = TreeRole(
        "r",
        lambda: Parallel("p", ParallelPolicy.SuccessOnAll(), [Parting("rude"), Parting("polite")]),
    )
    team = await open_team(tree, sink)
    team.spawn("sink", agent_id="s")
    team.spawn("r", agent_id="a")
    await team.wait_idle()
    team.runtime.preempt_agent("a")
    await team.wait_idle()
    assert "polite" in value(team, "s")
    assert [info.profile.id for info in await connect(team.runtime.store).agents()] == ["s"]


async def test_an_async_role_that_kills_itself_ends_its_step_first(open_team, store):
    @role
    async def brief(profile, state, ctx):
        ctx.runtime.kill(profile.id)
        return {"output": "last words"}

    team = await open_team(brief)
    assert (
        (await team.run("brief")).output
        == (await connect(store).run("brief")).output
        == "last words"
    )
    assert team.runtime.list_agents() == []


async def test_a_killed_jobs_id_can_be_run_again(open_team):
    team = await open_team(
        TreeRole("parked", WaitMessage), role("job")(lambda p, s, c: {"output": 1})
    )
    with pytest.raises(StalledError):
        await team.run("parked", agent_id="j")
    team.runtime.kill("j")
    assert (await team.run("job", agent_id="j")).output == 1


async def test_a_nodes_own_attributes_and_errors_cannot_stop_the_session(open_team):
    def cancelled(state, ctx):
        raise asyncio.CancelledError

    def build():
        node = WaitForever()
        node.deadline, node.index, node.runner = datetime.date.max, "mine", "mine"
        return node

    team = await open_team(
        TreeRole("odd", build), TreeRole("cancelled", lambda: Do(cancelled)), max_restarts=0
    )
    odd, other = (team.runtime.get_host(team.spawn(name)) for name in ("odd", "cancelled"))
    await team.wait_idle()
    assert (odd.status, odd.runner.root.index, other.status) == ("running", "mine", "failed")


async def test_a_paused_agent_is_idle_and_its_deadline_counts_again_on_resuming(open_team):
    team = await open_team(TreeRole("r", lambda: WaitMessage(timeout=0.3)))
    host = team.runtime.get_host(team.spawn("r"))
    await until(lambda: host.status == "running")
    team.runtime.pause(host.id)
    assert team.runtime.next_work_at() in (0, None)
    await team.wait_idle()
    team.runtime.resume(host.id)
    assert await host.task is Status.FAILURE


async def test_a_sender_still_waits_for_room_after_a_restart(open_team):
    flood = TreeRole("flood", lambda: Repeat("r", SendMessage(to_agent_id="s", content="x"), -1))
    for _ in range(3):
        team = await open_team(sink, flood, mailbox_limit=5)
        team.runtime.pause(team.spawn("sink", agent_id="s"))
        team.spawn("flood", agent_id="f")
        await team.wait_idle()
        await team.close()
    assert (await connect(team.runtime.store).agent("s")).mail == 6


async def test_an_agent_that_is_woken_is_not_unloaded_under_its_own_tick(open_team, crashable):
    parked = TreeRole("parked", lambda: steps(mark(1), WaitForever(), memory=False))
    team = await open_team(parked, store=crashable, resident_limit=0)
    team.spawn("parked", agent_id="a")
    for _ in range(3):
        await team.wait_idle()
        team.runtime.wake("a")
    await team.wait_idle()
    assert value(team, "a", "path") == [1] * 4


async def test_a_cancelled_receive_in_another_process_loses_nothing(open_team, store):
    team = await open_team(echo)
    await team.send("x", to_agent_id=team.spawn("echo"))
    await team.wait_idle()
    client = connect(store)
    receiving = asyncio.create_task(client.receive())
    await asyncio.sleep(0)
    receiving.cancel()
    (first,) = await asyncio.gather(receiving, return_exceptions=True)
    assert (await client.receive(30) if receiving.cancelled() else first).content == "x"


async def test_first_calls_and_closes_may_come_together(store):
    class Slow:
        def get_tools(self, profile):
            return []

        async def initialize(self):
            await asyncio.sleep(0.01)

    team = AgentTeam(
        [role("job")(lambda p, s, c: {"output": 1})], store=store, tool_providers=[Slow()]
    )
    assert [result.output for result in await asyncio.gather(team.run("job"), team.run("job"))] == [
        1,
        1,
    ]
    await asyncio.gather(team.close(), team.close())
    assert not store.is_owned("default")


async def test_without_a_durable_store_unnamed_finished_agents_are_bounded():
    async with AgentTeam([role("job")(lambda p, s, c: None)], resident_limit=5) as team:
        await team.run("job", agent_id="named")
        for _ in range(20):
            await team.run("job")
        assert [each.id for each in team.runtime.list_agents()][:1] == ["named"]
        assert len(team.runtime.list_agents()) == 6
        assert len(events_of(team, "message_store_compacted")) == 15
