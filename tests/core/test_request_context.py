"""Code sees the context variables of the request that it serves, and of no other."""

import asyncio
import contextvars

import pytest
from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel
from py_trees.decorators import Repeat

from jianmu_core import WaitMessage, connect, role
from tests.support import until
from tests.support.trees import Do, DoAsync, TreeRole, steps, value

user = contextvars.ContextVar("user", default=None)


def as_user(name, work):
    """Run a coroutine in a context of its own, as a web framework does for each request."""
    context = contextvars.Context()
    if name is not None:
        context.run(user.set, name)
    return asyncio.create_task(work, context=context)


async def through_a_tool(state, ctx):
    ctx.reply(await ctx.effect(user.get))


async def through_a_helper(state, ctx):
    ctx.reply((await ctx.ask("who?", to_agent_id=ctx.spawn("plain"))).content)


def answer_and_set(state, ctx):
    ctx.reply(user.get())
    user.set("set by a node")


def service(node):
    return TreeRole("desk", lambda: Repeat("r", steps(WaitMessage(), node()), -1))


PLAIN = role("plain", trigger="message")(lambda profile, state, ctx: answer_and_set(state, ctx))
DESKS = {
    "function": role("desk", trigger="message")(PLAIN.handler),
    "sync node": service(lambda: Do(answer_and_set)),
    "effect": service(lambda: DoAsync(through_a_tool)),
    "helper": service(lambda: DoAsync(through_a_helper)),
}


@pytest.mark.parametrize("desk", DESKS)
async def test_each_request_has_its_own_context(open_team, store, desk):
    team = await as_user("opener", open_team(DESKS[desk], PLAIN))
    team.spawn("desk", agent_id="d")
    names = ["ann", None, "bob", None]
    replies = await asyncio.gather(*(as_user(n, team.ask("who?", to_agent_id="d")) for n in names))
    assert [reply.content for reply in replies] == names
    assert (await as_user("eve", connect(store).ask("who?", to_agent_id="d"))).content is None


async def test_each_branch_of_a_parallel_has_the_context_of_its_own_message(open_team):
    async def note_user(state, ctx):
        await until(lambda: len(state.get("messages")) == 2)
        state.append("seen", [ctx.message.content, user.get()])

    def branch():
        after = Do(lambda state, ctx: state.append("seen", [ctx.message.content, user.get()]))
        return steps(WaitMessage(), DoAsync(note_user), after)

    tree = TreeRole("r", lambda: Parallel("p", ParallelPolicy.SuccessOnAll(), [branch(), branch()]))
    team = await open_team(tree)
    team.spawn("r", agent_id="a")
    for name in ("ann", "bob"):
        await as_user(name, team.send(name, to_agent_id="a"))
    await team.wait_idle()
    assert sorted(value(team, "a")) == [["ann", "ann"]] * 2 + [["bob", "bob"]] * 2


async def test_a_job_sees_its_callers_context_until_a_restart(open_team):
    @role
    async def job(profile, state, ctx):
        before = await ctx.effect(user.get)
        await ctx.effect(print, needs_approval=True)
        return {"output": [before, user.get()]}

    team = await open_team(job)
    running = as_user("ann", team.run("job", agent_id="j"))
    (approval,) = await until(team.runtime.approvals)
    running.cancel()
    await team.close()
    team = await as_user("bob", open_team(job))
    await as_user("bob", team.runtime.approve(approval.id))
    assert (await as_user("bob", team.run("job", agent_id="j"))).output == ["ann", None]


async def test_a_request_that_was_queued_does_not_get_the_openers_context(open_team, store):
    team = await open_team(PLAIN)
    team.spawn("plain", agent_id="p")
    await team.close()
    asking = asyncio.create_task(connect(store).ask("who?", to_agent_id="p"))
    await until(lambda: store.sessions_with_work(1))
    await as_user("opener", open_team(PLAIN))
    assert (await asking).content is None
