"""Context builders."""

import copy
import dataclasses
from itertools import pairwise

import pytest

from jianmu_core import AgentTeam, ConfigError, Message, ModelError, ModelResponse, SetupError, role
from jianmu_react import LLMNode, PromptRuntime, ReActConfig, Summarise, TokenBudget
from jianmu_testing import ScriptedModel, call
from tests.support.react import Policy, TreeRole, add, check_pairs, results, text_of


async def page(number: int, text: str = "x") -> str:
    return f"page {number} " + text * 400


def reader(pages, builder=None, text="x", limit=None):
    """A model that reads so many pages, and whose context holds *limit* characters."""

    def decide(prompt):
        if limit is not None and len(text_of(prompt)) > limit:
            overflow = ModelError("the prompt is too long")
            overflow.context_overflow = True
            raise overflow
        read = int(prompt[-1].content.split()[1]) if prompt[-1].role == "tool" else 0
        return call("page", number=read + 1, text=text) if read < pages else "done"

    model = Policy(decide)
    config = ReActConfig(pages + 1, context_builder=builder)
    options = {"system_prompt": "Read.", "tools": [page], "config": config}
    return model, TreeRole(lambda: LLMNode(model_client=model, **options))


async def test_a_long_conversation_is_trimmed_by_default_and_stored_whole():
    model, agent = reader(60, text="长" * 10)
    async with AgentTeam([agent]) as team:
        result = await team.run("agent", "the task")
    assert len(results(result.state["messages"])) == 60
    assert 60_000 < max(len(text_of(prompt)) for prompt in model.prompts) < 100_000
    system, task, notice, *_ = model.prompts[-1]
    assert (system.content, task.content) == ("Read.", "the task")
    assert "earlier messages are left out" in notice.content


async def test_trimming_keeps_pairs_and_seldom_changes_the_prefix():
    model, agent = reader(100)
    async with AgentTeam([agent], plugin_config={"react": {"max_tokens": 3000}}) as team:
        await team.run("agent", "go")
    for prompt in model.prompts:
        check_pairs(prompt)
        assert len(text_of(prompt)) < 3000 * 4
    changes = sum(after[: len(before)] != before for before, after in pairwise(model.prompts))
    assert 0 < changes <= 8


async def test_a_restart_sends_the_same_prefix_and_keeps_the_latest_request(open_team):
    model, agent = reader(30, TokenBudget(1500))
    for question in ("first question", "second question"):
        team = await open_team(agent)
        await team.ask(question, to_agent_id=team.spawn("agent", agent_id="a"))
        await team.close()
    before, after = model.prompts[30:32]
    assert after[: len(before)] == before
    assert "first question" in text_of(before)
    assert "second question" in text_of(model.prompts[-1])


async def test_a_prompt_that_overflows_is_trimmed_harder_and_sent_again():
    model, agent = reader(40, limit=4000)
    async with AgentTeam([agent]) as team:
        result = await team.run("agent", "go")
    assert (result.output, result.usage.tool_calls) == ("done", 40)
    assert len(model.prompts) <= 43


async def test_a_context_too_small_for_anything_holds_the_agent_with_the_cause():
    async with AgentTeam([reader(1, limit=1)[1]]) as team:
        with pytest.raises(SetupError, match="context is too small"):
            await team.run("agent", "go")


async def test_a_summary_replaces_what_is_cut_and_is_paid_for_once(open_team):
    writer = Policy(lambda _: f"summary {len(writer.prompts)}")
    model, agent = reader(30, Summarise(1500, model=writer))
    team = await open_team(agent)
    result = await team.run("agent", "go", agent_id="a")
    count = len(writer.prompts)
    assert count > 1 and f"summary {count}" in text_of(model.prompts[-1])
    assert "page 1 " in text_of(writer.prompts[0]) and "summary 1" in text_of(writer.prompts[1])
    assert result.usage.model_calls == 31 + count
    await team.close()

    team = await open_team(agent)
    await team.ask("more", to_agent_id="a")
    assert model.prompts[31][: len(model.prompts[30])] == model.prompts[30]


@pytest.mark.parametrize("failure", [ModelError("503"), "", call("summarise")])
async def test_a_failed_summary_falls_back_to_trimming(failure):
    model, agent = reader(30, Summarise(1500, model=ScriptedModel(*[failure] * 30)))
    async with AgentTeam([agent]) as team:
        assert (await team.run("agent", "go")).output == "done"
    assert "earlier messages are left out" in text_of(model.prompts[-1])


async def test_dedupe_points_a_repeated_result_at_the_first():
    model = ScriptedModel(*[call("page", number=1)] * 2, "done")
    config = ReActConfig(context_builder="dedupe")
    agent = TreeRole(lambda: LLMNode(model_client=model, tools=[page], config=config))
    async with AgentTeam([agent]) as team:
        await team.run("agent", "go")
    first, second = results(model.requests[-1].messages)
    assert (first, second) == (await page(1), "[The same as the result of call call_1_1.]")


@pytest.mark.parametrize(
    ("builder", "kept"),
    [("dedupe", "abc"), ({"use": "token_budget", "max_tokens": 1}, "c")],
)
async def test_a_builder_shapes_a_plain_agents_history(builder, kept):
    @role(trigger="message")
    def plain(profile, state, ctx):
        pass

    async with AgentTeam([plain], context_builder=builder) as team:
        agent = team.spawn("plain")
        for letter in "aabac":
            await team.send(letter, to_agent_id=agent)
        await team.wait_idle()
        assert "".join(each.content for each in await team.history(agent)) == kept


async def test_a_builder_may_change_new_mail_but_not_drop_it():
    class Redact:
        async def transform(self, messages):
            return [dataclasses.replace(each, content=each.content[:2]) for each in messages]

    class Forget:
        def transform(self, messages):
            return []

    mail = [Message("old", "user", seq=1), Message("ok", role="assistant"), Message("new", seq=2)]
    assert text_of(await PromptRuntime(Redact()).assemble(mail, "Rules")) == "Rules\nol\nok\nne"
    assert text_of(await PromptRuntime(Forget()).assemble(mail, "Rules")) == "Rules\nnew"


async def test_a_requests_messages_behave_as_a_list_that_never_changes():
    model, agent = reader(3)
    async with AgentTeam([agent]) as team:
        await team.run("agent", "go")
    prompt = model.prompts[1]
    listed = list(prompt)
    assert len(prompt) == len(listed) == 4
    assert [prompt[index] for index in range(-4, 4)] == listed * 2
    assert prompt[::-2] == listed[::-2] and prompt + listed == listed + prompt
    with pytest.raises(IndexError):
        prompt[4]


def test_a_wrong_setting_is_named():
    with pytest.raises(ConfigError, match="Did you mean 'max_tokens'"):
        AgentTeam(plugin_config={"react": {"max_token": 5}})
    with pytest.raises(ConfigError, match="max_tokens must be a whole number"):
        AgentTeam(context_builder={"use": "summarise", "max_tokens": "many"})


@pytest.mark.parametrize("earlier", [0, 500])
async def test_a_client_may_treat_a_request_as_its_own_lists(earlier):
    seen = []

    class Meddler:
        async def complete(self, request):
            messages = request.messages
            assert type(copy.deepcopy(messages)) is type(messages.copy()) is list
            seen.append((len(messages), len(request.tools)))
            newest = messages.pop()
            messages.insert(0, newest)
            messages[1:] = []
            assert messages == [newest]
            request.tools.clear()
            return ModelResponse("", [call("add", a=1, b=2)] if len(seen) == 1 else [])

    agent = TreeRole(lambda: LLMNode(system_prompt="Add.", tools=[add], model_client=Meddler()))
    async with AgentTeam([agent], restart_policy="never") as team:
        team.spawn("agent", "go", agent_id="a", state={"messages": ["old"] * earlier})
        await team.wait_idle()
    assert seen[:2] == [(earlier + 2, 1), (earlier + 4, 1)]
