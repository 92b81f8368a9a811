"""Approvals, restarts and preempts in the middle of a turn."""

import asyncio
import random

import pytest
from py_trees.composites import Selector
from py_trees.decorators import Timeout

from jianmu_core import AgentTeam, ReplayError, tool
from jianmu_react import Dedupe, LLMNode, ReActConfig, TokenBudget
from jianmu_testing import ScriptedModel, call
from tests.support import until
from tests.support.react import Gate, Policy, TreeRole, add, check_pairs, results, text_of


def agent(model, *tools, **options):
    return TreeRole(lambda: LLMNode(model_client=model, tools=tools, **options))


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(needs_approval=lambda amount: amount > 10)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay


async def test_each_approval_decides_its_own_call_and_siblings_never_rerun(open_team, pay, paid):
    model = ScriptedModel([call("pay", amount=n) for n in (50, 1, 60, 70)], "done")
    team = await open_team(agent(model, pay))
    team.spawn("agent", "go", agent_id="a")
    await team.wait_idle()
    first, second, third = await team.runtime.approvals()
    assert [each.arguments["amount"] for each in (first, second, third)] == [50, 60, 70]
    await team.runtime.approve(second.id)
    await team.wait_idle()
    await team.close()

    team = await open_team(agent(model, pay))
    await team.runtime.deny(first.id, "too much")
    await team.runtime.resolve(third.id, "paid by hand")
    await team.run("agent", "go", agent_id="a")
    assert paid == [1, 60]
    denied = "Error: The call of pay was denied: too much"
    assert results(model.requests[1].messages) == [denied, "paid 1", "paid 60", "paid by hand"]


async def test_removing_a_tool_while_its_call_waits_holds_the_agent_until_a_person_decides(
    open_team, pay, paid
):
    model = ScriptedModel([call("pay", amount=50), call("add", a=1, b=1)], "done")
    team = await open_team(agent(model, pay, add))
    team.spawn("agent", "go", agent_id="a")
    await team.wait_idle()
    await team.close()

    team = await open_team(agent(model))
    with pytest.raises(ReplayError, match="pay has since been removed"):
        await team.run("agent", "go", agent_id="a")
    team.runtime.resume("a", diverged="new")
    await team.run("agent", "go", agent_id="a")
    missing, recorded = results(model.requests[1].messages)
    assert "No tool named 'pay'" in missing and recorded == "2"
    assert (paid, await team.runtime.approvals()) == ([], [])


@pytest.mark.parametrize("restart", [False, True])
async def test_a_preempt_says_which_calls_finished_may_have_run_or_never_ran(
    open_team, pay, restart
):
    gate = Gate()
    model = ScriptedModel([call("pay", amount=1), call("slow"), call("pay", amount=50)], "done")
    role = agent(model, pay, gate.tool)
    team = await open_team(role, close_timeout=0)
    await team.send("go", to_agent_id=team.spawn("agent", agent_id="a"))
    await gate.entered.wait()
    await until(team.runtime.approvals)
    if restart:
        team.runtime.pause("a")
        await team.close()
        team = await open_team(role)
    team.runtime.preempt_agent("a")
    team.runtime.resume("a")
    await team.wait_idle()

    prompt = model.requests[1].messages
    finished, running, waiting = results(prompt)
    assert finished == "paid 1"
    assert "interrupted" in running and "may have run" in running
    assert "did not run" in waiting
    assert [each.metadata for each in prompt[-3:]] == [{}, {"is_error": True}, {"is_error": True}]
    assert [each.content for each in prompt].count("go") == 1
    assert await team.runtime.approvals() == []


async def test_a_timeout_is_named_as_the_cause_to_the_next_node(open_team):
    gate = Gate()
    model = ScriptedModel(call("slow"), "fallback")

    def build():
        limited = Timeout("limit", LLMNode(tools=[gate.tool]), duration=0.5)
        return Selector("try", memory=True, children=[limited, LLMNode()])

    team = await open_team(TreeRole(build), default_model_client=model)
    assert (await team.run("agent", "go")).output == "fallback"
    (result,) = results(model.requests[1].messages)
    assert "ran out of time" in result and "may have run" in result


class Careless:
    """A builder that knows nothing of pairs or of unread mail."""

    def __init__(self, rng):
        self._rng = rng

    def transform(self, messages):
        return [each for each in messages if self._rng.random() < 0.6]


@pytest.mark.parametrize("seed", range(40))
async def test_calls_and_results_stay_paired_under_mail_trimming_and_preemption(seed, pay):
    rng = random.Random(seed)

    async def pass_time():
        for _ in range(rng.randrange(6)):
            await asyncio.sleep(0)

    async def work(size: int) -> str:
        await pass_time()
        return "x" * size

    async def decide(_):
        await pass_time()
        choices = [call("work", size=rng.choice([1, 300, 9000])), call("pay", amount=50), call("?")]
        calls = rng.choices(choices, [8, 1, 1], k=rng.randrange(4))
        return calls or rng.choice(["", "an answer"])

    builder = rng.choice([None, TokenBudget(rng.randrange(20, 900)), Dedupe(), Careless(rng)])
    model = Policy(decide)
    role = agent(model, work, pay, config=ReActConfig(context_builder=builder))
    sent = []
    async with AgentTeam([role]) as team:
        runtime = team.runtime
        team.spawn("agent", "the task", agent_id="a")
        for _ in range(80):
            await pass_time()
            move = rng.random()
            if move < 0.35:
                sent.append(f"mail {len(sent)}.")
                await team.send(sent[-1], to_agent_id="a", sender_id=rng.choice(["user", "peer"]))
            elif move < 0.5:
                runtime.preempt_agent("a")
            elif move < 0.7 and (waiting := await runtime.approvals()):
                await rng.choice([runtime.approve, runtime.deny])(rng.choice(waiting).id)
        while await team.wait_idle() and (waiting := await runtime.approvals()):
            await runtime.approve(waiting[0].id)
        transcript = await team.history("a")

    for prompt in model.prompts:
        check_pairs(prompt)
    seen = "".join(map(text_of, model.prompts))
    assert all(mail in seen for mail in sent)
    assert [each.content for each in transcript if each.seq] == sent
    asked = [each.id for message in transcript for each in message.tool_calls]
    assert sorted(asked) == sorted(each.tool_call_id for each in transcript if each.role == "tool")
