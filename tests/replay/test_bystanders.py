"""What happens to an agent that is not taking a step is saved too."""

from jianmu_core import Usage, WaitForever, WaitMessage, role, tool
from tests.support.trees import Do, TreeRole, steps

IDLE = TreeRole("idle", WaitForever)


async def reopened(open_team, team, *roles):
    await team.wait_idle()
    await team.close()
    return await open_team(*roles)


async def test_an_ancestor_keeps_each_kind_of_spending(open_team):
    @role(trigger="message")
    async def child(profile, state, ctx):
        if ctx.message.content == "tool":
            await ctx.call_tool(tool(name="look")(lambda: None), {})
        else:
            ctx.spend(Usage(input_tokens=7))

    team = await open_team(IDLE, child)
    team.spawn("idle", agent_id="parent")
    team.spawn("child", agent_id="child", parent_id="parent")
    for order, spent in (("tool", (1, 0)), ("tokens", (1, 7))):
        await team.wait_idle()
        await team.send(order, to_agent_id="child")
        team = await reopened(open_team, team, IDLE, child)
        usage = await team.usage("parent")
        assert (usage.tool_calls, usage.input_tokens) == spent


async def test_a_paused_agent_that_was_woken_runs_after_a_restart(open_team):
    runs = []

    @role(trigger="message")
    def job(profile, state, ctx):
        runs.append(ctx.message.content)

    team = await open_team(job)
    team.spawn("job", agent_id="j")
    await team.send("quiet", to_agent_id="j", metadata={"wake_agent_ids": []})
    await team.pause("j")
    await team.wake("j")
    team = await reopened(open_team, team, job)
    await team.resume("j")
    await team.wait_idle()
    assert runs == ["quiet"]


async def test_a_paused_sender_learns_of_a_dead_letter_after_a_restart(open_team):
    def send(state, ctx):
        ctx.send("anyone?", to_agent_id="deaf")

    sender = TreeRole("sender", lambda: steps(Do(send), WaitMessage()))
    team = await open_team(IDLE, sender)
    team.spawn("idle", agent_id="deaf")
    await team.pause("deaf")
    team.spawn("sender", agent_id="s")
    await team.wait_idle()
    await team.pause("s")
    await team.kill("deaf")
    team = await reopened(open_team, team, IDLE, sender)
    await team.resume("s")
    await team.wait_idle()
    assert (await team.tree("s")).status == "FAILURE"
