"""`LLMNode` among other nodes."""

import asyncio

import pytest
from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel, Sequence

from jianmu_core import ModelRequest, NoReplyError, SendMessage, WaitMessage, role
from jianmu_react import LLMNode
from jianmu_testing import ScriptedModel, call
from tests.support.react import Gate, Policy, TreeRole, add, check_pairs, text_of


def sequence(*children):
    return Sequence("steps", memory=True, children=list(children))


async def test_after_a_wait_message_each_request_gets_its_own_answer(open_team):
    def build():
        return sequence(
            WaitMessage(),
            LLMNode(output_key="reply"),
            SendMessage(to_agent_id="user", content_key="reply"),
        )

    model = Policy(lambda prompt: prompt[-1].content.upper())
    team = await open_team(TreeRole(build), default_model_client=model)
    agent = team.spawn("agent")
    replies = await asyncio.gather(*(team.ask(word, to_agent_id=agent) for word in "abc"))
    assert [each.content for each in replies] == ["A", "B", "C"]


async def test_nodes_in_a_sequence_share_the_transcript_and_each_has_a_turn(open_team):
    def build():
        return sequence(
            LLMNode(system_prompt="Write.", output_key="draft", answers=False),
            LLMNode(system_prompt="Criticise.", answers=False),
            LLMNode(prompt=lambda state: f"Mend {state['draft']}."),
            LLMNode(input_key="output", output_key="title", answers=False),
        )

    with ScriptedModel("v1", "too long", "v2", "A title") as model:
        team = await open_team(TreeRole(build), default_model_client=model)
        result = await team.run("agent", "a poem")
    assert (result.output, result.state["draft"], result.state["title"]) == ("v2", "v1", "A title")
    for request in model.requests:
        check_pairs(request.messages)
    assert text_of(model.requests[1].messages).startswith("Criticise.\na poem\nv1\n")
    assert [request.messages[-1].content for request in model.requests[2:]] == ["Mend v1.", "v2"]


async def test_a_draft_is_not_sent_as_the_answer(open_team):
    role = TreeRole(lambda: LLMNode(answers=False))
    team = await open_team(role, default_model_client=ScriptedModel("a draft"))
    with pytest.raises(NoReplyError):
        await team.ask("write", to_agent_id=team.spawn("agent"))


async def test_parallel_nodes_do_not_see_each_other_and_the_next_sees_both(open_team):
    gate = Gate()
    left = ScriptedModel(call("slow"), "left answer")
    right = ScriptedModel(call("add", a=1, b=1), lambda _: gate.opened.set() or "right answer")
    judge = ScriptedModel("both")

    def build():
        nodes = [LLMNode(model_client=each, tools=[gate.tool, add]) for each in (left, right)]
        both = Parallel("both", ParallelPolicy.SuccessOnAll(), nodes)
        return sequence(both, LLMNode(model_client=judge))

    team = await open_team(TreeRole(build))
    assert (await team.run("agent", "go")).output == "both"
    assert text_of(left.requests[1].messages) == "go\n\nslow result"
    assert text_of(right.requests[1].messages) == "go\n\n2"
    seen = judge.requests[0].messages
    check_pairs(seen)
    assert {"slow result", "2", "left answer", "right answer"} <= {each.content for each in seen}


async def test_mail_that_another_branch_takes_lands_after_the_results(open_team):
    gate = Gate()
    model = ScriptedModel(call("slow"), "done")

    def build():
        nodes = [LLMNode(tools=[gate.tool]), WaitMessage()]
        return Parallel("both", ParallelPolicy.SuccessOnAll(), nodes)

    team = await open_team(TreeRole(build), default_model_client=model)
    job = asyncio.ensure_future(team.run("agent", "go", agent_id="a"))
    await gate.entered.wait()
    await team.send("news", to_agent_id="a")
    await asyncio.sleep(0)
    gate.opened.set()
    await job
    assert text_of(model.requests[1].messages) == "go\n\nslow result\nnews"


async def test_plain_code_can_assemble_a_prompt_itself(open_team):
    @role(trigger="message")
    async def classify(profile, state, ctx):
        prompt = await ctx.prompt_runtime.assemble(state.view("messages"), "Classify.")
        ctx.reply((await ctx.call_model(ModelRequest(prompt))).content)

    team = await open_team(classify, default_model_client=Policy(text_of))
    reply = await team.ask({"n": 1}, to_agent_id=team.spawn("classify"))
    assert reply.content == 'Classify.\n{"n": 1}'
