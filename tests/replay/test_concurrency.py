"""Calls from several tasks: time-outs, cancellations, retries and the end of a node."""

import asyncio
import contextlib
import threading
import time

import pytest

from jianmu_core import CallRefusedError, RunFailedError, WaitForever, role
from jianmu_testing import simulate
from tests.support import until
from tests.support.trees import TreeRole, dead, events_of, value


async def test_a_stored_deadline_is_not_started_again(open_team):
    @role
    async def job(profile, state, ctx):
        try:
            async with ctx.timeout(0.3):
                if ctx.progress is None:
                    ctx.save_progress("inside the block")
                await ctx.effect(print, needs_approval=True)
        except TimeoutError:
            return {"output": "late"}

    team = await open_team(job)
    team.spawn("job", agent_id="j")
    await until(team.runtime.approvals)
    await team.close()
    await asyncio.sleep(0.3)
    team = await open_team(job, auto_start=False)
    await team.runtime.step_agent("j")
    while await team.runtime.approvals():
        assert team.runtime.next_work_at() == 0, "the node waits for the deadline again"
        await asyncio.sleep(0)
    assert (await team.wait("j")).output == "late"


def test_a_replay_waits_out_an_asyncio_timer_and_starts_no_other_early():
    async def fetch(seconds):
        await asyncio.sleep(seconds)
        return "in time"

    @role
    async def job(profile, state, ctx):
        async def limited(*durations):
            for seconds in durations:
                try:
                    outcome = await asyncio.wait_for(ctx.effect(fetch, seconds, retry_safe=True), 5)
                except TimeoutError:
                    outcome = "late"
                await ctx.effect(str, [durations, seconds, outcome], retry_safe=True)
            return outcome

        return {"output": await asyncio.gather(limited(60), limited(3, 2.5))}

    async def program(team):
        assert (await team.run("job", agent_id="j")).output == ["late", "in time"]

    assert simulate(program, [job], seeds=2).crashes > 10


async def test_a_task_that_makes_no_calls_gets_as_far_in_a_replay(across_a_restart):
    async def work(state, ctx):
        seen = []

        async def watch():
            seen.append("started")
            await asyncio.sleep(0.01)
            seen.append("ticked")

        watcher = asyncio.create_task(watch())
        await ctx.effect(asyncio.sleep, 0.2)
        watcher.cancel()
        return list(seen)

    assert await across_a_restart(work) == [["started", "ticked"]] * 2


async def test_an_asyncio_timer_around_an_ask_is_no_stall(open_team):
    @role
    async def job(profile, state, ctx):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                await ctx.ask("anyone?", to_agent_id=ctx.spawn("deaf"))
        return {"output": "gave up"}

    team = await open_team(job, TreeRole("deaf", WaitForever))
    assert (await team.run("job")).output == "gave up"


async def test_a_retry_gets_what_a_task_group_had_cancelled_without_acting_twice(open_team):
    acted, go = [], threading.Event()

    def charge():
        acted.append("charge")
        go.wait(30)
        return "charged"

    async def flaky():
        await until(lambda: {"charge", "asked"} <= set(acted))
        if not go.is_set():
            asyncio.get_running_loop().call_later(0.05, go.set)
            raise ConnectionError
        return "fetched"

    @role(trigger="message")
    async def slow(profile, state, ctx):
        acted.append("asked")
        await until(go.is_set)
        ctx.reply("answered")

    @role
    async def job(profile, state, ctx):
        try:
            async with asyncio.TaskGroup() as group:
                charging = group.create_task(ctx.effect(charge))
                asking = group.create_task(ctx.ask("x", to_agent_id="s"))
                group.create_task(ctx.effect(flaky, retry_safe=True))
        except* ConnectionError:
            ctx.send("alarm", to_agent_id="user")
            raise
        return {"output": [charging.result(), asking.result().content]}

    team = await open_team(job, slow, max_restarts=20)
    team.spawn("slow", agent_id="s")
    assert (await team.run("job")).output == ["charged", "answered"]
    assert (sorted(acted), await dead(team)) == (["asked", "charge"], [])
    assert [e.payload["content"] for e in events_of(team, "message_sent")].count("alarm") == 1


async def test_errors_that_came_together_are_retried_together(open_team):
    outage = set(range(20))

    async def fetch(number):
        if number in outage:
            outage.remove(number)
            raise ConnectionError
        return number

    @role
    async def job(profile, state, ctx):
        calls = [ctx.effect(fetch, number, retry_safe=True) for number in range(20)]
        return {"output": await asyncio.gather(*calls)}

    assert (await (await open_team(job, max_restarts=1)).run("job")).output == list(range(20))


async def test_a_return_waits_for_effects_that_began_and_cancels_the_rest_with_an_event(open_team):
    steps, background = [], []

    async def slow():
        steps.append("began")
        await asyncio.sleep(0.05)
        steps.append("ended")

    @role
    async def job(profile, state, ctx):
        calls = (ctx.effect(slow), ctx.effect(print, needs_approval=True), ctx.sleep(3600))
        background.extend(map(asyncio.create_task, calls))
        await until(lambda: steps)

    team = await open_team(job)
    await team.run("job")
    assert (steps, await team.runtime.approvals()) == (["began", "ended"], [])
    cancelled = [(e.payload["kind"], e.payload["name"]) for e in events_of(team, "call_cancelled")]
    assert cancelled == [("effect", "print"), ("sleep", "")]


async def test_a_thousand_outcomes_at_once_come_back_in_their_order(across_a_restart):
    async def work(state, ctx):
        calls = [ctx.effect(asyncio.sleep, n % 7 / 1000, n) for n in range(1000)]
        return [await each for each in asyncio.as_completed(calls)]

    first, again = await across_a_restart(work)
    assert first == again and sorted(first) == list(range(1000))


def test_a_nested_record_resumes_after_a_crash_and_is_replaced_by_its_result():
    @role
    async def job(profile, state, ctx):
        async def errand(name):
            await ctx.effect(ctx.deps.append, f"{name} 1")
            await ctx.effect(ctx.deps.append, f"{name} 2")
            return name

        return {"output": await asyncio.gather(ctx.nested(errand, "a"), ctx.nested(errand, "b"))}

    async def program(team, world):
        assert (await team.run("job", agent_id="j")).output == ["a", "b"]
        assert sorted(world) == ["a 1", "a 2", "b 1", "b 2"]

    simulate(program, [job], world=list, seeds=2)


async def test_only_the_result_of_a_nested_call_stays_in_the_store(open_team, store):
    @role
    async def job(profile, state, ctx):
        async def errand():
            await ctx.effect(round, 1.5)

        await ctx.nested(errand)
        await ctx.effect(abs, 0, needs_approval=True)

    team = await open_team(job)
    team.spawn("job")
    await team.wait_idle()
    calls = repr([row for row in store.reader("default").scan("data/") if "/call" in row[0]])
    assert "errand" in calls and "round" not in calls


@pytest.mark.parametrize(
    "write", [lambda state: state.update({"rows": [1]}), lambda state: state.get("rows").append(1)]
)
async def test_a_nested_function_cannot_write_state(open_team, write):
    @role
    async def job(profile, state, ctx):
        async def errand():
            write(state)

        await ctx.nested(errand)

    with pytest.raises(RunFailedError, match="cannot write state"):
        await (await open_team(job, max_restarts=0)).run("job", state={"rows": []})


async def test_a_block_does_not_inherit_the_deadline_of_the_one_before(open_team):
    @role
    async def job(profile, state, ctx):
        for item in range(ctx.progress or 0, 2):
            async with ctx.timeout(3600 if item else 0.3):
                await (ctx.effect(abs, 0, needs_approval=True) if item else ctx.sleep(0))
                ctx.save_progress(item + 1)
        return {"output": "done"}

    team = await open_team(job)
    team.spawn("job", agent_id="j")
    await until(team.runtime.approvals)
    await team.close()
    await asyncio.sleep(0.4)
    team = await open_team(job, max_restarts=0)
    await asyncio.sleep(0.05)
    await team.runtime.approve((await team.runtime.approvals())[0].id)
    assert (await team.wait("j")).output == "done"


async def test_a_call_from_another_thread_is_refused(open_team):
    @role
    async def job(profile, state, ctx):
        with pytest.raises(CallRefusedError, match="another thread"):
            await asyncio.to_thread(ctx.send, "x", to_agent_id="user")

    await (await open_team(job)).run("job")


@pytest.mark.parametrize("trigger", ["message", "once"])
async def test_a_map_leaves_the_children_of_its_workers_to_finish(open_team, trigger):
    @role
    async def mailer(profile, state, ctx):
        await ctx.sleep(0.2)
        ctx.send(profile.task, to_agent_id="user")

    @role(trigger=trigger)
    def worker(profile, state, ctx):
        if ctx.message is None:
            return False
        ctx.spawn("mailer", ctx.message.content)
        return ctx.reply("ok")

    @role
    async def boss(profile, state, ctx):
        return {"output": await ctx.map("worker", "abc", concurrency=1)}

    team = await open_team(boss, worker, mailer)
    team.spawn("boss", agent_id="b")
    await until(lambda: value(team, "b", "output"))
    await team.close()
    team = await open_team(boss, worker, mailer)
    await team.wait("b")
    await team.wait_idle()
    assert sorted([(await team.receive(5)).content for _ in range(3)]) == list("abc")
    assert [profile.id for profile in team.runtime.list_agents()] == ["b"]


async def test_closing_is_not_a_time_out(open_team):
    began = []

    async def slow():
        began.append(time.time())
        await asyncio.sleep(0.3)

    @role
    async def job(profile, state, ctx):
        async def wait_for_a_person():
            async with asyncio.timeout(0.2 if not began else 60):
                return await ctx.effect(str, "approved", needs_approval=True)

        return {"output": (await asyncio.gather(wait_for_a_person(), ctx.effect(slow)))[0]}

    team = await open_team(job)
    team.spawn("job", agent_id="j")
    await until(lambda: began)
    await team.close()
    team = await open_team(job)
    await team.runtime.approve((await team.runtime.approvals())[0].id)
    assert (await team.wait("j")).output == "approved"


@pytest.mark.parametrize(("patience", "expected"), [(0.02, "late"), (30, "in time")])
async def test_a_wait_that_ran_out_does_so_again(across_a_restart, patience, expected):
    async def work(state, ctx):
        task = asyncio.create_task(ctx.sleep(0.1))
        done, _ = await asyncio.wait([task], timeout=patience)
        await task
        return "in time" if done else "late"

    assert await across_a_restart(work) == [expected] * 2
