import os
import signal
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from jianmu_core import role
from tests.support import ROOT, until
from tests.support.otlp import http_collector, only, outline


def publish():
    return "published"


@role
async def author(profile, state, ctx):
    await ctx.effect(publish, needs_approval=True)


async def start_jobs(team, count=1):
    ids = [team.spawn("author") for _ in range(count)]

    async def all_wait():
        return len(await team.runtime.approvals()) == count

    await until(all_wait)
    return ids


async def finish_jobs(team):
    for approval in await team.runtime.approvals():
        await team.runtime.approve(approval.id)
    await team.wait_idle()
    await team.close()


async def test_a_job_that_is_closed_and_resumed_continues_under_its_first_root(open_team, app):
    team = await open_team(author, plugins=app.plugins())
    with app.tracer.start_as_current_span("POST /jobs"):
        await start_jobs(team)
    await team.close()
    assert only(app.spans, "invoke_agent author").attributes["jianmu.run.status"] == "RUNNING"

    await finish_jobs(await open_team(author, plugins=app.plugins()))
    assert (
        outline(app.spans)
        == """
POST /jobs
  invoke_workflow author
    create_agent author
    invoke_agent author
    invoke_workflow author
      invoke_agent author
        execute_tool publish
"""
    )


async def test_a_job_that_began_untraced_gets_a_root_of_its_own(open_team, app):
    team = await open_team(author)
    await start_jobs(team)
    await team.close()
    await finish_jobs(await open_team(author, plugins=app.plugins()))
    assert outline(app.spans).split() == [
        *("invoke_workflow", "author", "invoke_agent", "author", "execute_tool", "publish")
    ]


async def test_a_job_that_a_snapshot_brings_back_repeats_no_span_id(open_team, app):
    team = await open_team(author, plugins=app.plugins())
    await start_jobs(team)
    snapshot = await team.save_snapshot()
    for _ in range(2):
        await team.runtime.approve((await team.runtime.approvals())[0].id)
        await team.wait_idle()
        await team.restore_snapshot(snapshot)
    await finish_jobs(team)
    assert outline(app.spans).count("execute_tool publish") == 3
    assert len({span.trace_id for span in app.spans}) == 1


async def test_sampling_keeps_or_drops_a_job_whole_across_a_restart(open_team, new_app):
    app = new_app(sampler=ParentBasedTraceIdRatio(0.5))
    team = await open_team(author, plugins=app.plugins())
    await start_jobs(team, 40)
    await team.close()
    await finish_jobs(await open_team(author, plugins=app.plugins()))
    kept = len({span.trace_id for span in app.spans})
    assert 0 < kept < 40
    assert outline(app.spans).count("execute_tool publish") == kept


KILLED_JOB = """
import os, signal, sys
import jianmu_otel
from jianmu_core import AgentTeam, role
from tests.support import traced_job

def stumble():
    if sys.argv[2] == "kill":
        jianmu_otel.flush()
        os.kill(os.getpid(), signal.SIGKILL)

@role(trigger="message")
async def checker(profile, state, ctx):
    await traced_job.think(ctx, "x")
    await ctx.effect(stumble, retry_safe=True)
    ctx.reply("checked")

roles = [traced_job.lead, traced_job.scout, checker]
plugins = [jianmu_otel.OpenTelemetry(endpoint=sys.argv[1])]
AgentTeam(roles, store="sqlite:///team.db", plugins=plugins).run_sync("lead", "x", agent_id="job")
"""


@pytest.mark.parametrize("kills", [1, 2])
def test_a_killed_job_is_one_trace_whose_open_spans_the_next_process_ends(tmp_path, kills):
    with http_collector() as collector:
        for fate, code in [*[("kill", -signal.SIGKILL)] * kills, ("live", 0)]:
            command = [sys.executable, "-c", KILLED_JOB, collector.url, fate]
            env = {**os.environ, "PYTHONPATH": str(ROOT)}
            assert subprocess.run(command, cwd=tmp_path, env=env).returncode == code
    drawn = outline(collector.spans)
    assert drawn.startswith("\ninvoke_workflow lead\n")
    assert drawn.count("invoke_workflow") == 1
    assert "\n    send scout\n      invoke_agent scout\n        chat demo-model\n" in drawn
    assert "invoke_agent checker\n    chat demo-model\n    execute_tool stumble\n" in drawn
    root = only(collector.spans, "invoke_workflow lead")
    assert root.attributes["jianmu.resumed"] is True
    assert root.start == min(span.start for span in collector.spans)
