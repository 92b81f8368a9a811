import asyncio
import datetime

import pydantic
import pytest
from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel
from py_trees.decorators import Repeat, Timeout

from jianmu_core import (
    MAX_VALUE_SIZE,
    LimitError,
    MailboxFullError,
    Message,
    SendMessage,
    Status,
    UnknownNameError,
    UnstorableError,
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
    events_of,
    note,
    sink,
    steps,
    value,
)


async def send_all(team, agent_id, *contents):
    for content in contents:
        team.runtime.enqueue_internal_message(agent_id, content)
    await team.wait_idle(30)


async def test_direct_group_and_topic_mail_share_one_ordered_mailbox(open_team):
    team = await open_team(sink)
    agent = team.spawn("sink", groups=["g"], topics=["t"])
    team.runtime.pause(agent)
    seqs = [
        await team.send(1, topic="t"),
        await team.send(2, to_agent_id=agent),
        team.runtime.enqueue_internal_message(agent, 3),
        await team.send(4, group_id="g"),
    ]
    team.runtime.resume(agent)
    await team.wait_idle()
    assert value(team, agent) == [1, 2, 3, 4]
    assert seqs == sorted(set(seqs))
    assert [message.content for message in await team.history(agent)] == [1, 2, 3, 4]


async def test_recipients_are_fixed_at_send_time(open_team):
    team = await open_team(sink)
    leaver, joiner = team.spawn("sink", groups=["g"]), team.spawn("sink")
    for agent in (leaver, joiner):
        team.runtime.pause(agent)
    await team.send("early", group_id="g")
    team.runtime.leave_group(leaver, "g")
    team.runtime.join_group(joiner, "g")
    await team.send("late", group_id="g")
    for agent in (leaver, joiner):
        team.runtime.resume(agent)
    await team.wait_idle()
    assert (value(team, leaver), value(team, joiner)) == (["early"], ["late"])


async def test_a_child_gets_what_is_published_right_after_its_spawn_and_the_sender_does_not(
    open_team,
):
    @role
    def parent(profile, state, ctx):
        ctx.spawn("sink", agent_id="child", topics=["news"])
        ctx.send("hello", topic="news")

    team = await open_team(parent, sink)
    await team.run("parent", topics=["news"])
    assert value(team, "child") == ["hello"]
    assert await dead(team) == []


async def test_each_wait_message_consumes_one_message(open_team):
    tree = TreeRole(
        "pair", lambda: steps(WaitMessage(), note("first"), WaitMessage(), note("second"))
    )
    team = await open_team(tree)
    agent = team.spawn("pair")
    await send_all(team, agent, *range(5))
    assert (value(team, agent, "first"), value(team, agent, "second")) == ([0, 2, 4], [1, 3])


async def test_a_rechecked_wait_keeps_its_message_while_a_later_sibling_runs(open_team):
    async def slow(state, ctx):
        await asyncio.sleep(0.01)
        state.append("seen", ctx.message.content)

    def build():
        return steps(Timeout("limit", WaitMessage(), 60), DoAsync(slow), memory=False)

    team = await open_team(TreeRole("r", build, trigger="message"))
    agent = team.spawn("r")
    await send_all(team, agent, "a", "b", "c")
    assert value(team, agent) == ["a", "b", "c"]


async def test_a_loop_takes_a_new_message_on_each_pass(open_team):
    team = await open_team(TreeRole("r", lambda: Repeat("loop", steps(WaitMessage(), note()), -1)))
    agent = team.spawn("r")
    await send_all(team, agent, *range(250))
    assert value(team, agent) == list(range(250))
    team.runtime.preempt_agent(agent)
    await team.wait_idle()
    assert value(team, agent) == list(range(250))


async def test_match_takes_only_what_it_accepts_and_leaves_the_rest_in_order(open_team):
    def build():
        urgent = WaitMessage(match=lambda message: message.content == "urgent")
        return steps(urgent, note(), Repeat("rest", steps(WaitMessage(), note()), -1))

    team = await open_team(TreeRole("r", build))
    agent = team.spawn("r")
    await send_all(team, agent, "a", "b")
    assert value(team, agent) == []
    await send_all(team, agent, "urgent")
    assert value(team, agent) == ["urgent", "a", "b"]


async def test_a_match_that_depends_on_state_sees_the_backlog_again(open_team):
    def build():
        wait = WaitMessage(match=lambda message: message.content == wait.state_manager.get("want"))
        return steps(wait, note(), WaitForever())

    team = await open_team(TreeRole("r", build))
    agent = team.spawn("r")
    await send_all(team, agent, "a", "b")
    team.runtime.get_host(agent).state.update({"want": "a"})
    await team.wait_idle()
    assert value(team, agent) == ["a"]


async def test_a_message_that_breaks_the_predicate_is_a_dead_letter_and_blocks_nothing(open_team):
    tree = TreeRole("r", lambda: steps(WaitMessage(match=lambda m: m.content["ok"]), note()))
    team = await open_team(tree)
    agent = team.spawn("r")
    await send_all(team, agent, "text", {"ok": True})
    assert (value(team, agent), await dead(team)) == ([{"ok": True}], ["text"])
    assert "TypeError" in events_of(team, "mailbox_sync_error")[0].payload["error"]


async def test_count_gathers_several_with_their_envelopes(open_team):
    def keep(state, ctx):
        state.append(
            "seen", [(e.content, e.sender_id, e.to_agent_id) for e in ctx.incoming_envelopes]
        )

    team = await open_team(TreeRole("r", lambda: steps(WaitMessage(count=2), Do(keep))))
    team.spawn("r", agent_id="a")
    for content in "xyz":
        await team.send(content, to_agent_id="a")
    await team.wait_idle()
    assert value(team, "a") == [[("x", "user", "a"), ("y", "user", "a")]]


async def test_each_parallel_branch_has_its_own_message(open_team):
    def branch(kind):
        async def later(state, ctx):
            await asyncio.sleep(0.01)
            state.append(kind, ctx.message.content)

        return steps(WaitMessage(match=lambda message: message.content[0] == kind), DoAsync(later))

    tree = TreeRole(
        "r", lambda: Parallel("both", ParallelPolicy.SuccessOnAll(), [branch("a"), branch("b")])
    )
    team = await open_team(tree)
    agent = team.spawn("r")
    await send_all(team, agent, "b1", "a1")
    assert (value(team, agent, "a"), value(team, agent, "b")) == (["a1"], ["b1"])


async def test_a_running_tree_with_no_wait_gets_each_message_in_turn(open_team):
    team = await open_team(TreeRole("resident", WaitForever))
    agent = team.spawn("resident")
    await send_all(team, agent, 1, 2, 3)
    assert [message.content for message in await team.history(agent)] == [1, 2, 3]
    assert await dead(team) == []


async def test_quiet_mail_waits_until_something_else_wakes_the_agent(open_team):
    team = await open_team(sink)
    first, second, third = (team.spawn("sink", groups=["g"]) for _ in range(3))
    await team.send("quiet", group_id="g", metadata={"suppress_group_wake": True})
    await team.send("chosen", group_id="g", metadata={"wake_agent_ids": [first]})
    team.runtime.enqueue_internal_message(
        third, Message("local"), wake=False, mailbox_source="timer"
    )
    await team.wait_idle()
    assert [value(team, each) for each in (first, second, third)] == [["quiet", "chosen"], [], []]
    await team.send("loud", to_agent_id=second)
    team.runtime.wake(third)
    await team.wait_idle()
    assert value(team, second) == ["quiet", "chosen", "loud"]
    assert (await team.history(third))[-1].metadata["mailbox_source"] == "timer"


async def test_a_static_target_suppresses_every_look_up(open_team):
    team = await open_team(sink, TreeRole("r", lambda: SendMessage(topic="t", content="hi")))
    listener, other = team.spawn("sink", topics=["t"]), team.spawn("sink")
    await team.run("r", state={"to_agent_id": other})
    assert (value(team, listener), value(team, other)) == (["hi"], [])


@pytest.mark.parametrize(
    "route", [{}, {"to_agent_id": "a", "topic": "t"}, {"group_id": "g", "topic": "t"}]
)
async def test_zero_or_two_targets_are_a_value_error(open_team, route):
    team = await open_team(sink)
    team.spawn("sink", agent_id="a")
    with pytest.raises(ValueError, match="exactly one"):
        await team.runtime.send_message("user", "x", **route)


async def test_a_send_to_an_unknown_agent_raises_and_names_the_real_ones(open_team):
    team = await open_team(sink)
    team.spawn("sink", agent_id="alice")
    with pytest.raises(UnknownNameError, match="Did you mean 'alice'"):
        await team.send("x", to_agent_id="alise")
    assert await team.wait_idle(5)


def nested(depth):
    return [] if depth == 0 else [nested(depth - 1)]


async def test_what_cannot_be_stored_is_refused_at_the_call_and_nothing_is_lost(open_team):
    team = await open_team(sink)
    agent = team.spawn("sink")
    for content, error, text in [
        ("x" * (MAX_VALUE_SIZE + 1), LimitError, "32 MB"),
        (["x" * 2**20] * 33, LimitError, "32 MB"),
        ({"a": [object()]}, UnstorableError, r"\['a'\]\[0\]"),
        (float("nan"), UnstorableError, "nan"),
        ({1: 2}, UnstorableError, "keys are text"),
        (nested(500), LimitError, "100 deep"),
    ]:
        with pytest.raises(error, match=text):
            await team.send(content, to_agent_id=agent)
    await send_all(team, agent, "fine")
    assert value(team, agent) == ["fine"]


async def test_a_16_mb_message_survives_a_restart(open_team):
    team = await open_team(sink, auto_start=False)
    await team.send("x" * 2**24, to_agent_id=team.spawn("sink", agent_id="a"))
    await team.close()
    team = await open_team(
        TreeRole(
            "sink",
            lambda: Do(lambda s, ctx: s.update({"n": len(ctx.message.content)})),
            trigger="message",
        )
    )
    await team.wait_idle()
    assert value(team, "a", "n") == 2**24


async def test_content_is_json_and_nobody_can_edit_another_agents_copy(open_team):
    class Order(pydantic.BaseModel):
        when: datetime.date
        items: tuple[int, ...]

    @role(trigger="message")
    def vandal(profile, state, ctx):
        ctx.message.content["items"].append(9)
        state.append("seen", ctx.message.content)

    team = await open_team(vandal)
    agents = [team.spawn("vandal", topics=["t"]) for _ in range(2)]
    await team.send(Order(when=datetime.date(2027, 1, 2), items=(1,)), topic="t")
    await team.wait_idle()
    for agent in agents:
        assert value(team, agent) == [{"when": "2027-01-02", "items": [1, 9]}]
        assert (await team.history(agent))[0].content["items"] == [1]


async def test_mail_to_a_killed_or_finished_agent_is_a_dead_letter_that_can_be_redelivered(
    open_team,
):
    team = await open_team(sink, role("once")(lambda profile, state, ctx: None))
    killed, finished, spare = team.spawn("sink"), team.spawn("once"), team.spawn("sink")
    await team.wait_idle()
    team.runtime.pause(killed)
    await team.send("waiting", to_agent_id=killed)
    team.runtime.kill(killed)
    await team.send("late", to_agent_id=killed)
    await team.send("needless", to_agent_id=finished)
    letters = await team.runtime.dead_letters()
    assert [
        (letter.content, letter.reason.partition(":")[0].split()[-1]) for letter in letters
    ] == [
        ("waiting", "killed"),
        ("late", "killed"),
        ("needless", "finished"),
    ]
    with pytest.raises(ValueError, match="finished"):
        await team.runtime.redeliver(letters[2].id)
    await team.runtime.redeliver(letters[0].id, spare)
    await team.wait_idle()
    assert (value(team, spare), await dead(team)) == (["waiting"], ["late", "needless"])


async def test_a_message_that_its_run_never_took_is_a_dead_letter(open_team):
    tree = TreeRole(
        "r", lambda: steps(Do(lambda state, ctx: Status.FAILURE), WaitMessage()), trigger="message"
    )
    team = await open_team(tree)
    await send_all(team, team.spawn("r"), "ignored")
    (letter,) = await team.runtime.dead_letters()
    assert "without taking it" in letter.reason


async def test_a_wait_fails_when_what_the_run_sent_becomes_a_dead_letter(open_team):
    broken = role("broken", trigger="message")(lambda profile, state, ctx: 1 / 0)
    tree = TreeRole(
        "r", lambda: steps(SendMessage(to_agent_id="b", content="x"), WaitMessage("reply"))
    )
    team = await open_team(broken, tree)
    team.spawn("broken", agent_id="b")
    with pytest.raises(Exception, match=r"'reply'.*dead letter.*ZeroDivisionError"):
        await team.run("r")


async def test_a_sender_that_overfills_a_mailbox_waits_for_room(open_team):
    def build():
        return Repeat("flood", SendMessage(to_agent_id="slow", content="x"), 50)

    team = await open_team(sink, TreeRole("flood", build), mailbox_limit=5)
    team.runtime.pause(team.spawn("sink", agent_id="slow"))
    team.spawn("flood")
    await team.wait_idle()
    assert len(events_of(team, "message_sent")) == 6
    assert "room in the mailbox of 'slow'" in await team.runtime.explain()
    outside = asyncio.create_task(team.send("y", to_agent_id="slow"))
    await asyncio.sleep(0.02)
    assert not outside.done()
    team.runtime.resume("slow")
    await outside
    await team.wait_idle()
    assert len(value(team, "slow")) == 51


async def test_two_agents_that_flood_each_other_do_not_deadlock(open_team):
    @role(trigger="message")
    def doubler(profile, state, ctx):
        for _ in range(2 if ctx.message.content else 0):
            ctx.send(ctx.message.content - 1, to_agent_id=profile.task)
        state.update({"n": state.get("n", 0) + 1})

    team = await open_team(doubler, mailbox_limit=2)
    team.spawn("doubler", "b", agent_id="a")
    team.spawn("doubler", "a", agent_id="b")
    await send_all(team, "a", 7)
    assert value(team, "a", "n") + value(team, "b", "n") == 255


async def test_in_manual_mode_a_full_mailbox_is_an_error(open_team):
    team = await open_team(sink, mailbox_limit=1, auto_start=False)
    agent = team.spawn("sink")
    await team.send(1, to_agent_id=agent)
    with pytest.raises(MailboxFullError):
        await team.send(2, to_agent_id=agent)


async def test_history_and_the_store_stay_bounded_beside_a_paused_agent(open_team, store):
    quiet = role("quiet", trigger="message")(lambda profile, state, ctx: None)
    team = await open_team(
        quiet, history_limit=10, message_store_gc_min_advance=500, event_log_limit=100
    )
    busy, paused = team.spawn("quiet"), team.spawn("quiet")
    team.runtime.pause(paused)
    await team.send("kept", to_agent_id=paused)
    for start in range(0, 3000, 100):
        await send_all(team, busy, *range(start, start + 100))
    assert [message.content for message in await team.history(busy)] == list(range(2990, 3000))
    assert len(store.reader("default").scan("")) < 100
    assert events_of(team, "message_store_compacted")


async def test_one_busy_agent_does_not_starve_another(open_team):
    order = []
    counter = role("counter", trigger="message")(
        lambda profile, state, ctx: order.append(profile.id)
    )
    team = await open_team(counter, mailbox_drain_max_iterations=3)
    for _ in range(20):
        team.runtime.enqueue_internal_message(team.spawn("counter", agent_id="busy"), "x")
    await send_all(team, team.spawn("counter", agent_id="other"), "x")
    assert order.index("other") <= 3
    assert events_of(team, "mailbox_drain_capped")


async def test_an_endless_rally_leaves_the_event_loop_free(open_team):
    team = await open_team(echo)
    first, second = team.spawn("echo"), team.spawn("echo")
    await team.runtime.send_message(first, "ball", second)
    await until(lambda: len(events_of(team, "message_sent")) > 50)
    assert not team.runtime.is_idle()


async def test_nobody_sees_a_message_or_its_event_before_the_commit(open_team, store):
    class Gated(Interposed):
        gate = asyncio.Event()

        async def commit(self, batch, apply):
            await self.gate.wait()
            await apply(batch)

    gated = Gated(store)
    team = await open_team(sink, store=gated)
    sending = asyncio.create_task(team.send("x", to_agent_id=team.spawn("sink", agent_id="a")))
    await asyncio.sleep(0.03)
    team.runtime.wake("a")
    await asyncio.sleep(0.01)
    assert (sending.done(), value(team, "a"), team.runtime.event_bus.get_all()) == (False, [], [])
    gated.gate.set()
    await sending
    await team.wait_idle()
    assert value(team, "a") == ["x"]


async def test_steps_that_are_ready_together_share_a_commit(open_team, crashable):
    team = await open_team(sink, store=crashable)
    for _ in range(200):
        team.spawn("sink", topics=["t"])
    await team.send("x", topic="t")
    await team.wait_idle()
    assert len(events_of(team, "message_received")) == 200
    assert crashable.commits < 100


async def test_a_repeated_dedupe_key_sends_once_even_after_a_restart(open_team):
    team = await open_team(sink)
    first = await team.send("x", to_agent_id=team.spawn("sink", agent_id="a"), dedupe_key="k")
    await team.close()
    team = await open_team(sink)
    assert await team.send("x", to_agent_id="a", dedupe_key="k") == first
    await team.wait_idle()
    assert value(team, "a") == ["x"]


async def test_mail_to_the_user_is_received_once_and_in_order(open_team):
    team = await open_team(echo)
    agent = team.spawn("echo")
    for content in "abc":
        await team.send(content, to_agent_id=agent)
    assert (await team.receive()).content == "a"
    await team.wait_idle()
    await team.close()
    team = await open_team(echo)
    assert [(await team.receive()).content for _ in range(2)] == ["b", "c"]
    with pytest.raises(TimeoutError):
        await team.receive(timeout=0.01)


async def test_a_context_builder_shapes_older_history_but_never_unread_mail(open_team):
    class Forgetful:
        def transform(self, messages):
            return []

    team = await open_team(sink, context_builder=Forgetful())
    agent = team.spawn("sink")
    await send_all(team, agent, 1, 2, 3)
    assert value(team, agent) == [1, 2, 3]
    assert [message.content for message in await team.history(agent)] == [3]
