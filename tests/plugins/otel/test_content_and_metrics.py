import dataclasses
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jianmu_core import (
    AgentTeam,
    Message,
    Middleware,
    ModelRequest,
    RunFailedError,
    ToolCall,
    image_part,
    role,
    text_part,
    tool,
)
from tests.support import traced_job, until
from tests.support.otlp import only

SECRET = "hunter2"


@tool
def refuse(text: str) -> None:
    raise ValueError(text)


@role
async def leaky(profile, state, ctx):
    ctx.send(profile.task, to_agent_id=profile.id)
    await ctx.call_tool(refuse, {"text": profile.task})


@role
async def prompter(profile, state, ctx):
    await ctx.call_model(ModelRequest(ctx.deps), traced_job.DemoModel())


async def run_with_secrets(plugins):
    async with AgentTeam([*traced_job.ROLES, leaky], plugins=plugins, max_restarts=0) as team:
        await team.run("lead", SECRET)
        with pytest.raises(RunFailedError):
            await team.run("leaky", SECRET)


async def test_no_task_mail_prompt_argument_result_or_error_text_is_sent_by_default(app):
    await run_with_secrets(app.plugins())
    wire = app.wire.SerializeToString()
    assert b"dead_letter leaky" in wire
    assert SECRET.encode() not in wire


async def test_content_is_captured_on_request(app):
    await run_with_secrets(app.plugins(capture_content=True))
    holders = {
        key for s in app.spans for key, value in s.attributes.items() if SECRET in str(value)
    }
    assert holders == {
        "gen_ai.input.messages",
        "gen_ai.output.messages",
        "gen_ai.tool.call.arguments",
        "gen_ai.tool.call.result",
        "jianmu.agent.task",
        "jianmu.message.content",
    }


@pytest.mark.parametrize(("setting", "sent"), [({}, True), ({"capture_content": False}, False)])
async def test_the_standard_variable_requests_content_unless_the_setting_refuses(
    app, monkeypatch, setting, sent
):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    await run_with_secrets(app.plugins(**setting))
    assert (SECRET.encode() in app.wire.SerializeToString()) is sent


async def test_what_middleware_redacts_in_either_direction_is_not_captured(app):
    class Redact(Middleware):
        async def on_model_call(self, call, proceed):
            response = await proceed(
                dataclasses.replace(call, request=ModelRequest([Message("*")]))
            )
            return dataclasses.replace(response, content="*")

    options = {"plugins": app.plugins(capture_content=True), "middleware": [Redact()]}
    async with AgentTeam([prompter], deps=[Message(SECRET)], **options) as team:
        await team.run("prompter")
    chat = only(app.spans, "chat demo-model").attributes
    for name in ("gen_ai.input.messages", "gen_ai.output.messages"):
        assert json.loads(chat[name])[0]["parts"] == [{"type": "text", "content": "*"}]


def captured_prompt(app, messages):
    team = AgentTeam([prompter], deps=messages, plugins=app.plugins(capture_content=True))
    team.run_sync("prompter")
    return app.spans[-3].attributes["gen_ai.input.messages"]


def test_a_prompt_is_captured_in_the_conventions_form_without_its_images(app):
    prompt = [
        Message([text_part("Look"), image_part(b"pixels")]),
        Message("", role="assistant", tool_calls=[ToolCall("c1", "zoom", {"by": 2})]),
        Message({"ok": True}, role="tool", tool_call_id="c1"),
    ]
    call = {"type": "tool_call", "id": "c1", "name": "zoom", "arguments": '{"by": 2}'}
    result = {"type": "tool_call_response", "id": "c1", "response": '{"ok": true}'}
    assert json.loads(captured_prompt(app, prompt)) == [
        {"role": "user", "parts": [{"type": "text", "content": "Look\n[image]"}]},
        {"role": "assistant", "parts": [call]},
        {"role": "tool", "parts": [result]},
    ]


def test_any_prompt_is_captured_as_bounded_json_that_keeps_its_end(app):
    @settings(max_examples=10, deadline=None, derandomize=True, database=None)
    @given(st.text(st.characters(), min_size=1), st.integers(1, 3000), st.integers(1, 200))
    @example("建\ud800", 3000, 200)
    def check(text, repeats, count):
        captured = captured_prompt(app, [Message(text * repeats)] * count + [Message("the end")])
        assert len(captured.encode()) < 17_000
        assert json.loads(captured)[-1]["parts"][0]["content"] == "the end"

    check()


def total(points, field, **wanted):
    matching = [p for p in points if set(wanted.values()) <= set(p.attributes.values())]
    return sum(getattr(point, field) for point in matching)


async def test_metrics_count_tokens_latency_and_mail_by_name_and_never_by_id(app):
    async with AgentTeam(traced_job.ROLES, plugins=app.plugins()) as team:
        await team.run("lead", "x")
        series = len(app.points("gen_ai.client.token.usage"))
        await team.run("lead", "x")
    tokens = app.points("gen_ai.client.token.usage")
    assert len(tokens) == series
    assert total(tokens, "sum", kind="input") == 6 * 12
    assert total(tokens, "sum", kind="output", role="scout") == 4 * 5
    durations = app.points("gen_ai.client.operation.duration")
    counts = {"invoke_workflow": 2, "invoke_agent": 6, "chat": 6, "execute_tool": 4}
    assert {name: total(durations, "count", operation=name) for name in counts} == counts
    assert total(durations, "sum", operation="chat") >= 6 * 0.019
    assert total(app.points("messaging.client.sent.messages"), "value", to="lead") == 4
    assert total(app.points("messaging.client.consumed.messages"), "value") == 8


async def test_mailbox_depth_sums_over_sessions_and_dead_letters_are_counted(open_team, app):
    def depth():
        return total(app.points("jianmu.mailbox.depth"), "value", role="checker")

    teams = [
        await open_team(traced_job.checker, plugins=app.plugins(), session_id=name) for name in "ab"
    ]
    for team in teams:
        team.runtime.pause(team.spawn("checker", agent_id="c"))
        for _ in range(3):
            await team.send("x", to_agent_id="c")
    await until(lambda: depth() == 6)
    await teams[0].runtime.kill_async("c")
    await until(lambda: depth() == 3)
    assert total(app.points("jianmu.dead_letters"), "value", role="checker") == 3
    await teams[1].close()
    assert depth() == 0


async def test_metrics_can_be_turned_off(app):
    async with AgentTeam(traced_job.ROLES, plugins=app.plugins(metrics=False)) as team:
        await team.run("lead", "x")
    assert app.spans
    assert not app.points("gen_ai.client.token.usage")
