"""A retry of an ask never makes its recipient repeat what is unsafe to repeat."""

import pytest

from jianmu_core import RunFailedError, role


@role
async def shop(profile, state, ctx):
    target, timeout = profile.task
    return {"output": (await ctx.ask("pay", to_agent_id=target, timeout=timeout)).content}


@role(trigger="message")
async def relay(profile, state, ctx):
    with pytest.raises(Exception, match="not replied"):
        await ctx.ask("pay", to_agent_id="till")


@role(trigger="message")
async def till(profile, state, ctx):
    retry_safe, delay = profile.task
    await ctx.sleep(delay or 0)
    await ctx.effect(ctx.deps.append, 10, retry_safe=retry_safe)
    if delay is not None or len(ctx.deps) > 1:
        ctx.reply("paid")


async def team_with(open_team, task, **options):
    charges = []
    team = await open_team(shop, relay, till, deps=charges, **options)
    team.spawn("till", task, agent_id="till"), team.spawn("relay", agent_id="relay")
    return team, charges


@pytest.mark.parametrize("target", ["till", "relay"])
async def test_a_request_that_was_acted_on_is_not_sent_again(open_team, target):
    team, charges = await team_with(open_team, [False, None], restart_backoff=0)
    with pytest.raises(RunFailedError, match="not replied"):
        await team.run("shop", [target, None])
    assert charges == [10]


async def test_a_request_that_is_safe_to_repeat_is_sent_again(open_team):
    team, charges = await team_with(open_team, [True, None], restart_backoff=0)
    assert (await team.run("shop", ["till", None])).output == "paid"
    assert charges == [10, 10]


@pytest.mark.parametrize("backoff", [0.01, 0.4])
async def test_an_ask_that_timed_out_waits_for_the_same_reply_again(open_team, backoff):
    team, charges = await team_with(open_team, [False, 0.2], restart_backoff=backoff)
    assert (await team.run("shop", ["till", 0.1])).output == "paid"
    assert (charges, await team.runtime.dead_letters()) == ([10], [])
