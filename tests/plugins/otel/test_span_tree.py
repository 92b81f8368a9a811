import asyncio
import logging
import time

import pytest
from py_trees.composites import Sequence
from py_trees.decorators import Repeat

from jianmu_core import (
    AgentTeam,
    DeadLetterError,
    RunFailedError,
    SendMessage,
    SpawnAgent,
    TelemetryHub,
    WaitMessage,
    role,
    tool,
)
from tests.support import traced_job, until
from tests.support.otlp import only, outline


@pytest.fixture(autouse=True)
def nothing_is_logged_as_an_error(caplog):
    """A sink that raises and a context that cannot be detached are only logged."""
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


@role(trigger="message")
def echo(profile, state, ctx):
    ctx.reply(ctx.message.content)


class Tree:
    def __init__(self, name, build):
        self.name, self.build_tree = name, lambda profile: build()


def ended(app, name):
    return until(lambda: [span for span in app.spans if span.name == name])


@pytest.mark.parametrize("model", [traced_job.DemoModel(), traced_job.StreamingDemoModel()])
async def test_one_job_is_one_nested_trace_with_or_without_streaming(open_team, app, model):
    team = await open_team(*traced_job.ROLES, plugins=app.plugins(), default_model_client=model)
    await team.run("lead", "bamboo")
    await team.close()
    assert outline(app.spans) == traced_job.OUTLINE
    root = only(app.spans, "invoke_workflow lead")
    assert all(root.start <= span.start <= span.end <= root.end + 10**6 for span in app.spans)


async def test_spans_follow_the_genai_and_messaging_conventions(app):
    async with AgentTeam(traced_job.ROLES, plugins=app.plugins(), session_id="chat-7") as team:
        await team.run("lead", "bamboo", agent_id="job-1")
    spans = app.spans
    assert {span.attributes["gen_ai.conversation.id"] for span in spans} == {"chat-7"}
    chat = max((span for span in spans if span.name == "chat demo-model"), key=lambda s: s.start)
    assert chat.kind == "CLIENT"
    assert chat.attributes == {
        "gen_ai.conversation.id": "chat-7",
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "demo",
        "gen_ai.request.model": "demo-model",
        "gen_ai.agent.id": "job-1",
        "gen_ai.agent.name": "lead",
        "gen_ai.usage.input_tokens": 12,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.response.finish_reasons": ["stop"],
        "jianmu.usage.cost": 0.25,
    }
    assert only(spans, "execute_tool search").attributes["gen_ai.tool.call.id"] == "call-1"
    send, turn = only(spans, "send scout"), only(spans, "invoke_agent scout")
    assert (send.kind, send.attributes["messaging.system"]) == ("PRODUCER", "jianmu")
    assert turn.attributes["messaging.message.id"] == send.attributes["messaging.message.id"]
    replies = [span.id for span in spans if span.name == "send lead"]
    assert [span.links for span in spans if span.kind == "CONSUMER"] == [[each] for each in replies]


async def test_concurrent_jobs_and_sessions_never_share_a_trace(store, app):
    async def session(name):
        options = {"store": store, "session_id": name, "plugins": app.plugins()}
        async with AgentTeam(traced_job.ROLES, **options) as team:
            await asyncio.gather(*(team.run("lead", "x", agent_id=f"job-{n}") for n in range(3)))

    await asyncio.gather(session("a"), session("b"))
    assert outline(app.spans) == "\n" + traced_job.OUTLINE[1:] * 6
    assert len({span.trace_id for span in app.spans}) == 6


async def test_a_trace_ends_when_its_work_does_though_trees_stay_parked(open_team, app):
    def worker():
        steps = [WaitMessage(), SendMessage(to_agent_id="boss", content="done")]
        return Repeat("for ever", Sequence("serve", True, steps), -1)

    def boss():
        spawn = SpawnAgent(role="worker", output_key="to_agent_id")
        return Sequence("delegate", True, [spawn, SendMessage(content="go"), WaitMessage()])

    team = await open_team(Tree("boss", boss), Tree("worker", worker), plugins=app.plugins())
    await team.run("boss", agent_id="boss")
    await ended(app, "invoke_workflow boss")
    assert (
        outline(app.spans)
        == """
invoke_workflow boss
  create_agent boss
  invoke_agent boss
    create_agent worker
    send worker
      invoke_agent worker
        send boss
    process boss
"""
    )
    await until(lambda: len(asyncio.all_tasks()) == 1)


async def test_a_trace_stays_open_while_its_mail_waits_for_a_paused_agent(open_team, app):
    @role(trigger="message")
    def reader(profile, state, ctx):
        time.sleep(0.02)

    team = await open_team(reader, plugins=app.plugins())
    team.spawn("reader", groups=["news"])
    team.runtime.pause(team.spawn("reader", agent_id="slow", groups=["news"]))
    await team.send("extra", group_id="news")
    await ended(app, "invoke_workflow reader")
    await until(lambda: len(asyncio.all_tasks()) == 1)
    team.runtime.resume("slow")
    (root,) = await ended(app, "invoke_workflow news")
    spans = [span for span in app.spans if span.trace_id == root.trace_id]
    assert (
        outline(spans) == "\ninvoke_workflow news\n  send news\n" + "    invoke_agent reader\n" * 2
    )
    assert all(s.end - s.start >= 19e6 for s in spans if s.name == "invoke_agent reader")


async def test_workers_that_are_killed_at_once_are_still_named_by_role(open_team, app):
    @role
    async def mapper(profile, state, ctx):
        return {"output": await ctx.map("echo", range(5), concurrency=2)}

    team = await open_team(mapper, echo, plugins=app.plugins())
    await team.run("mapper")
    await team.close()
    drawn = outline(app.spans)
    assert drawn.count("\n    send echo\n      invoke_agent echo\n        send mapper") == 5


async def test_a_failed_job_is_red_at_the_tool_the_agent_and_the_root(open_team, app):
    @tool
    def divide(by: int) -> float:
        return 1 / by

    @role
    async def clumsy(profile, state, ctx):
        await ctx.call_tool(divide, {"by": 0})

    team = await open_team(clumsy, plugins=app.plugins(), max_restarts=1)
    with pytest.raises(RunFailedError):
        await team.run("clumsy")
    await team.close()
    failed = {span.name: span.attributes["error.type"] for span in app.spans if span.failed}
    assert failed.keys() == {"execute_tool divide", "invoke_agent clumsy", "invoke_workflow clumsy"}
    assert failed["execute_tool divide"] == "ZeroDivisionError"
    assert [name for name, _ in only(app.spans, "invoke_agent clumsy").events] == [
        "agent_error",
        "agent_restart_scheduled",
        "agent_restarted",
        "agent_error",
    ]


async def test_a_run_that_succeeds_on_its_second_try_is_not_red(open_team, app):
    tries = iter([0, 1])
    team = await open_team(role("lucky")(lambda *_: 1 / next(tries)), plugins=app.plugins())
    await team.run("lucky")
    await team.close()
    assert "!" not in outline(app.spans)
    assert only(app.spans, "invoke_agent lucky").events[0][1]["type"] == "ZeroDivisionError"


async def test_a_dead_letter_and_its_late_redelivery_stay_in_the_trace(open_team, app):
    @role(trigger="message")
    def fussy(profile, state, ctx):
        raise ValueError("no")

    team = await open_team(fussy, echo, plugins=app.plugins(), delivery_max_failures=1)
    with pytest.raises(DeadLetterError):
        await team.ask("hello", to_agent_id=team.spawn("fussy"))
    trace_id = only(app.spans, "send fussy").trace_id
    await until(lambda: any(s.trace_id == trace_id and not s.parent_id for s in app.spans))
    (letter,) = await team.runtime.dead_letters()
    await team.runtime.redeliver(letter.id, team.spawn("echo"))
    await team.receive()
    await team.close()
    assert (
        outline([span for span in app.spans if span.trace_id == trace_id])
        == """
invoke_workflow fussy !
  send fussy
    invoke_agent fussy !
    dead_letter fussy !
  invoke_workflow echo
    send echo
      invoke_agent echo
        send user
"""
    )


async def test_a_job_nests_under_the_callers_span_and_a_tools_spans_under_the_tool(app):
    @tool
    def query() -> None:
        app.tracer.start_span("SELECT").end()

    @role
    async def clerk(profile, state, ctx):
        await ctx.call_tool(query, {})

    with app.tracer.start_as_current_span("start-up"):
        team = await AgentTeam([clerk], plugins=app.plugins()).start()
    with app.tracer.start_as_current_span("POST /jobs"):
        await team.run("clerk")
    await team.close()
    assert (
        outline(app.spans)
        == """
start-up
POST /jobs
  invoke_workflow clerk
    create_agent clerk
    invoke_agent clerk
      execute_tool query
        SELECT
"""
    )


async def test_a_stream_that_another_task_closes_disturbs_no_context(app):
    @role(trigger="message")
    async def talker(profile, state, ctx):
        ctx.reply(await traced_job.think(ctx, "x"))

    model = traced_job.StreamingDemoModel()
    async with AgentTeam([talker], plugins=app.plugins(), default_model_client=model) as team:
        stream = team.stream("hello", to_agent_id=team.spawn("talker"))
        async for event in stream:
            if event.event_type == "model_delta":
                break
        await asyncio.create_task(stream.aclose())
        app.tracer.start_span("afterwards").end()
        await team.wait_idle()
    assert "\nafterwards" in outline(app.spans)
    assert "invoke_agent talker\n      chat demo-model" in outline(app.spans)


async def test_hub_events_become_spans_once_and_only_for_traced_teams(app):
    @tool
    def rank() -> None:
        with TelemetryHub.default().span("sort", items=3, huge=2**70):
            time.sleep(0.01)

    @role
    async def ranker(profile, state, ctx):
        TelemetryHub.default().emit("cache.miss", key="k")
        await ctx.call_tool(rank, {})

    old = TelemetryHub.default()
    async with (
        AgentTeam([ranker], plugins=app.plugins()) as team,
        AgentTeam(plugins=app.plugins()),
        AgentTeam([ranker]) as untraced,
    ):
        TelemetryHub.set_default(TelemetryHub())
        await team.run("ranker")
        await untraced.run("ranker")
        TelemetryHub.default().emit("outside", error="Oops")
    TelemetryHub.set_default(old)
    old.emit("after the last team")
    assert (
        outline(app.spans)
        == """
invoke_workflow ranker
  create_agent ranker
  invoke_agent ranker
    cache.miss
    execute_tool rank
      sort
outside !
"""
    )
    sort = only(app.spans, "sort")
    assert sort.attributes == {"items": 3, "huge": str(2**70)}
    assert sort.end - sort.start >= 9e6


def test_a_finished_job_has_its_root_even_if_the_team_is_never_closed(app):
    async def main():
        await AgentTeam(traced_job.ROLES, plugins=app.plugins()).run("lead", "bamboo")

    asyncio.run(main())
    assert outline(app.spans) == traced_job.OUTLINE
