import sys

from jianmu.swarm import SwarmRole
from jianmu_core import AgentTeam
from jianmu_testing import ScriptedModel, call
from tests.support.otlp import only, outline

TRACED_SERVER = """
from mcp.server.mcpserver import MCPServer
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

trace.set_tracer_provider(TracerProvider())
server = MCPServer("traced")

@server.tool()
def whereabouts() -> str:
    span = trace.get_current_span()
    return f"{span.context.trace_id:032x} {span.parent.span_id:016x}"

server.run()
"""


async def test_an_mcp_servers_span_is_a_child_of_the_tool_call(app):
    model = ScriptedModel(call("traced__whereabouts"), "done")
    mcp = {"traced": {"command": [sys.executable, "-c", TRACED_SERVER]}}
    roles = [SwarmRole("lead", model_client=model)]
    async with AgentTeam(roles, mcp=mcp, plugins=app.plugins()) as team:
        await team.run("lead", "Where are you?")
    span = only(app.spans, "execute_tool traced__whereabouts")
    assert f"{span.trace_id} {span.id}" in str(model.requests[-1].messages[-1].content)


async def test_a_team_that_models_drive_is_one_trace_down_to_its_late_answer(open_team, app):
    lead = ScriptedModel(
        call("send_direct_message", to_agent_id="s", content="Look."), "Waiting.", "It is bamboo."
    )
    scout = ScriptedModel(call("send_direct_message", to_agent_id="l", content="Bamboo."), "")
    team = await open_team(
        SwarmRole("lead", model_client=lead),
        SwarmRole("scout", model_client=scout),
        plugins=app.plugins(),
    )
    team.spawn("lead", agent_id="l")
    team.spawn("scout", agent_id="s")
    await team.ask("What is it?", to_agent_id="l")
    await team.close()
    trace_id = only(app.spans, "send user").trace_id
    drawn = outline([span for span in app.spans if span.trace_id == trace_id])
    assert drawn.startswith("\ninvoke_workflow lead\n  send lead\n    invoke_agent lead\n")
    assert drawn.count("invoke_workflow") == 1
    assert "\n      send scout\n        invoke_agent scout\n" in drawn
    assert drawn.count("chat scripted") == len(lead.requests) + len(scout.requests)
