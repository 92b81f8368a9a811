import asyncio

import pytest

from jianmu_core import (
    AskCycleError,
    AskError,
    AskTimeoutError,
    AsyncNode,
    ClosedError,
    DeadLetterError,
    NoReplyError,
    RunFailedError,
    SendMessage,
    StalledError,
    Status,
    WaitForever,
    WaitMessage,
    role,
)
from tests.support import until
from tests.support.trees import Do, TreeRole, dead, echo, note, sink, steps, value


@role(trigger="message")
def counter(profile, state, ctx):
    ctx.reply(len(ctx.message.content.split()))


async def test_a_boss_asks_a_worker_and_running_it_again_attaches(open_team):
    @role
    async def boss(profile, state, ctx):
        reply = await ctx.ask(profile.task, to_agent_id=ctx.spawn("counter"), timeout=30)
        return {"output": reply.content}

    for _ in range(2):
        team = await open_team(boss, counter)
        assert (await team.run("boss", "count these four words", agent_id="job")).output == 4
        assert len(team.runtime.list_agents()) == 2
        with pytest.raises(ValueError, match="already exists with the task"):
            await team.run("boss", "another task", agent_id="job")
        await team.close()


async def test_the_first_direct_message_back_is_the_reply_even_through_a_middleman(open_team):
    def build():
        return steps(
            WaitMessage(),
            SendMessage(to_agent_id="worker", content="a b"),
            WaitMessage(),
            Do(
                lambda state, ctx: [
                    ctx.send(each, to_agent_id="user") for each in (ctx.message.content, "extra")
                ]
            ),
        )

    team = await open_team(counter, TreeRole("middle", build))
    team.spawn("counter", agent_id="worker")
    assert (await team.ask("go", to_agent_id=team.spawn("middle"))).content == 2
    assert (await team.receive()).content == "extra"


async def test_concurrent_asks_each_get_their_own_reply(open_team):
    team = await open_team(echo)
    agent = team.spawn("echo")
    replies = await asyncio.gather(*(team.ask(n, to_agent_id=agent) for n in range(200)))
    assert [reply.content for reply in replies] == list(range(200))


async def test_every_way_of_not_answering_ends_in_a_named_error(open_team):
    broken = role("broken", trigger="message")(lambda profile, state, ctx: 1 / 0)
    team = await open_team(
        sink, broken, TreeRole("deaf", lambda: steps(WaitMessage(), WaitForever("nap")))
    )
    with pytest.raises(NoReplyError):
        await team.ask("x", to_agent_id=team.spawn("sink"))
    with pytest.raises(DeadLetterError, match="ZeroDivisionError"):
        await team.ask("x", to_agent_id=team.spawn("broken"))
    with pytest.raises(StalledError, match="'nap'"):
        await team.ask("x", to_agent_id=team.spawn("deaf"))
    with pytest.raises(AskTimeoutError):
        await team.ask("x", to_agent_id=team.spawn("deaf"), timeout=0.02)
    team.runtime.pause(doomed := team.spawn("sink"))
    asking = asyncio.create_task(team.ask("x", to_agent_id=doomed))
    await asyncio.sleep(0.01)
    team.runtime.kill(doomed)
    with pytest.raises(DeadLetterError, match="killed"):
        await asking


async def test_a_request_or_reply_whose_asker_gave_up_is_a_dead_letter(open_team):
    go = asyncio.Event()

    @role(trigger="message")
    async def slow(profile, state, ctx):
        await go.wait()
        ctx.reply("late")

    team = await open_team(slow)
    agent = team.spawn("slow")
    for content in ("taken", "waiting"):
        with pytest.raises(TimeoutError):
            await team.ask(content, to_agent_id=agent, timeout=0.2)
    go.set()
    await team.wait_idle()
    assert await dead(team) == ["waiting", "late"]


async def test_a_cycle_of_asks_raises_at_once_and_names_the_agents(open_team):
    @role(trigger="message")
    async def relay(profile, state, ctx):
        try:
            ctx.reply((await ctx.ask("x", to_agent_id=profile.task)).content)
        except AskCycleError as error:
            ctx.reply(str(error))

    team = await open_team(relay)
    for name, following in ("ab", "bc", "ca"):
        team.spawn("relay", following, agent_id=name)
    assert "'c' -> 'a' -> 'b' -> 'c'" in (await team.ask("x", to_agent_id="a")).content


async def test_asks_can_be_gathered_and_made_from_other_tasks(open_team):
    @role
    async def boss(profile, state, ctx):
        workers = [ctx.spawn("echo") for _ in range(3)]
        replies = await asyncio.gather(
            *(ctx.ask(w[:0] + str(n), to_agent_id=w) for n, w in enumerate(workers))
        )

        async def helper():
            return await ctx.ask("x", to_agent_id=workers[0])

        replies += await asyncio.gather(helper())
        return {"output": [reply.content for reply in replies]}

    assert (await (await open_team(boss, echo)).run("boss")).output == ["0", "1", "2", "x"]


async def test_map_keeps_order_bounds_concurrency_and_gives_errors_as_values(open_team):
    active, peaks = set(), []

    @role(trigger="message")
    async def square(profile, state, ctx):
        active.add(profile.id)
        peaks.append(len(active))
        await asyncio.sleep(0.001 * (ctx.message.content % 3))
        active.discard(profile.id)
        ctx.reply(100 // ctx.message.content)

    @role
    async def boss(profile, state, ctx):
        results = await ctx.map("square", range(-2, 30), concurrency=3)
        assert await ctx.map("square", []) == []
        return {"output": ["error" if isinstance(each, AskError) else each for each in results]}

    team = await open_team(boss, square)
    assert (await team.run("boss")).output == [100 // n if n else "error" for n in range(-2, 30)]
    assert 1 < max(peaks) <= 3
    assert len(team.runtime.list_agents()) == 1


async def test_map_replaces_workers_that_run_only_once(open_team):
    once = role("once")(lambda profile, state, ctx: ctx.reply(ctx.message.content + 1))

    @role
    async def boss(profile, state, ctx):
        return {"output": await ctx.map(once, range(7), concurrency=2)}

    assert (await (await open_team(boss)).run("boss")).output == list(range(1, 8))


async def test_an_ask_with_a_dedupe_key_outlives_its_caller(open_team):
    calls = []

    @role(trigger="message")
    def worker(profile, state, ctx):
        calls.append(1)
        ctx.reply("answer")

    team = await open_team(worker)
    team.runtime.pause(team.spawn("worker", agent_id="w"))
    with pytest.raises(AskTimeoutError):
        await team.ask("q", to_agent_id="w", dedupe_key="k", timeout=0.01)
    await team.close()
    team = await open_team(worker)
    team.runtime.resume("w")
    for _ in range(2):
        assert (await team.ask("q", to_agent_id="w", dedupe_key="k")).content == "answer"
    assert calls == [1]


async def test_closing_settles_every_waiter_and_the_reply_reaches_the_next_owner(open_team):
    team = await open_team(echo, TreeRole("parked", WaitMessage))
    team.runtime.pause(team.spawn("echo", agent_id="a"))
    waiters = [
        asyncio.create_task(each)
        for each in (team.ask("x", to_agent_id="a"), team.run("parked"), team.receive())
    ]
    await asyncio.sleep(0.05)
    await team.close()
    assert [type(each) for each in await asyncio.gather(*waiters, return_exceptions=True)] == [
        ClosedError
    ] * 3
    team = await open_team(echo, TreeRole("parked", WaitMessage))
    team.runtime.resume("a")
    assert (await team.receive()).content == "x"


async def test_run_waits_for_the_mail_it_caused_but_not_for_unrelated_work(open_team):
    @role(trigger="message")
    async def slow(profile, state, ctx):
        await ctx.sleep(ctx.message.content)
        state.update({"done": True})

    team = await open_team(
        slow, TreeRole("r", lambda: SendMessage(to_agent_id="helper", content=0.05))
    )
    team.spawn("slow", agent_id="helper")
    await team.send(3600, to_agent_id=team.spawn("slow"))
    await team.run("r")
    assert value(team, "helper", "done") is True


async def test_run_waits_for_attached_descendants(open_team):
    @role
    async def child(profile, state, ctx):
        await ctx.sleep(0.03)

    team = await open_team(
        child, role("parent")(lambda p, s, ctx: ctx.spawn("child", agent_id="c"))
    )
    await team.run("parent")
    assert team.runtime.get_host("c").status == "finished"


async def test_a_stalled_run_says_who_waits_where_and_can_be_awaited_again(open_team):
    team = await open_team(TreeRole("r", lambda: steps(WaitMessage("the reply"), note("output"))))
    with pytest.raises(StalledError, match=r"'job' \(r\) at node 'the reply' waits for a message"):
        await team.run("r", agent_id="job")
    assert await team.unfinished() == ["job"]
    await team.send("here", to_agent_id="job")
    assert (await team.run("r", agent_id="job")).output == ["here"]
    assert await team.unfinished() == []


async def test_run_waits_through_a_pause_and_logs_why(open_team, caplog):
    team = await open_team(role("job")(lambda profile, state, ctx: {"output": 1}))
    team.runtime.pause(team.spawn("job", agent_id="j"))
    running = asyncio.create_task(team.run("job", agent_id="j"))
    await until(lambda: "is paused" in caplog.text)
    team.runtime.resume("j")
    assert (await running).output == 1


async def test_run_raises_when_the_run_ends_in_failure(open_team):
    team = await open_team(role("no")(lambda profile, state, ctx: False))
    with pytest.raises(RunFailedError, match="FAILURE at node 'no'"):
        await team.run("no")


async def test_stream_gives_only_that_requests_events_and_ends_with_the_reply(open_team):
    team = await open_team(echo, sink)
    agent, other = team.spawn("echo"), team.spawn("sink")
    noise = asyncio.create_task(team.send("noise", to_agent_id=other))
    events = [event async for event in team.stream("q", to_agent_id=agent)]
    await noise
    assert len({event.payload["request_id"] for event in events}) == 1
    assert [event.event_type for event in events[:1] + events[-1:]] == ["message_sent"] * 2
    assert (events[-1].agent_id, events[-1].payload["content"]) == (agent, "q")


class Delegator(AsyncNode):
    """Answers as a model does: first with a promise, and then with its helper's result."""

    conversational = True

    async def update_async(self):
        message = self.ctx.message
        if message.sender_id == "user":
            self.ctx.send(message.content, to_agent_id="helper")
            self.ctx.offer_answer("working on it")
        else:
            self.ctx.offer_answer(f"got {message.content}")
        return Status.SUCCESS


async def test_a_conversational_agent_answers_once_the_work_it_caused_is_done(open_team):
    @role(trigger="message")
    async def helper(profile, state, ctx):
        await ctx.sleep(0.01)
        ctx.reply(ctx.message.content * 2)

    team = await open_team(helper, TreeRole("lead", Delegator, trigger="message"))
    team.spawn("helper", agent_id="helper")
    lead = team.spawn("lead")
    replies = await asyncio.gather(*(team.ask(n, to_agent_id=lead, timeout=30) for n in (1, 2, 3)))
    assert [reply.content for reply in replies] == ["got 2", "got 4", "got 6"]


async def test_a_conversational_agent_is_told_of_its_dead_letters(open_team):
    broken = role("helper", trigger="message")(lambda profile, state, ctx: 1 / 0)
    team = await open_team(broken, TreeRole("lead", Delegator, trigger="message"))
    team.spawn("helper", agent_id="helper")
    assert "dead letter" in (await team.ask(1, to_agent_id=team.spawn("lead"))).content


async def test_a_maps_worker_ends_its_run_after_it_has_replied(open_team):
    logged = []

    @role(trigger="message")
    async def diligent(profile, state, ctx):
        ctx.reply(ctx.message.content)
        await ctx.sleep(0.02)
        await ctx.effect(logged.append, ctx.message.content)

    @role
    async def boss(profile, state, ctx):
        return {"output": await ctx.map("diligent", [1, 2])}

    team = await open_team(boss, diligent)
    assert (await team.run("boss")).output == sorted(logged) == [1, 2]
    assert (len(team.runtime.list_agents()), await dead(team)) == (1, [])
