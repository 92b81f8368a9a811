"""A whole project: YAML roles, a scripted model and the real filesystem server."""

import json

from jianmu_core import AgentTeam
from jianmu_testing import ScriptedModel, call
from tests.support import jianmu, until
from tests.support.mcp import STUB, npm_program

PROJECT = """
entry: lead
mcp:
  files: {command: ["%s", ./notes]}
roles:
  lead:
    system_prompt: Split the question, delegate, and write a report.
    can_create: [scout]
    tools: [{use: files.write_file, needs_approval: true}]
  scout: {system_prompt: Find sources., tools: [{use: "files.read_*", retry_safe: true}]}
"""


def mcp_tools(request):
    return {tool.name for tool in request.tools if "mcp" in tool.effect_tags}


async def test_a_scout_reads_and_the_lead_writes_once_that_is_approved(tmp_path):
    notes = tmp_path / "notes"
    notes.mkdir()
    (notes / "tree.txt").write_text("Jianmu joins heaven and earth.")
    (tmp_path / "jianmu.yaml").write_text(PROJECT % npm_program("mcp-server-filesystem"))

    def pass_on(request):
        assert "heaven and earth" in str(request.messages[-1].content)
        return call("send_message", to="lead", content="It is a ladder.")

    scout = ScriptedModel(call("files__read_text_file", path=f"{notes}/tree.txt"), pass_on, "")

    def lead(request):
        said = str([message.content for message in request.messages])
        if not any(message.tool_calls for message in request.messages):
            return call("create", role="scout", guidance="Read tree.txt.")
        if "It is a ladder" not in said:
            return ""
        if "Successfully wrote" not in said:
            return call("files__write_file", path=f"{notes}/report.md", content="A ladder.")
        return "Reported."

    class Model:
        async def complete(self, request):
            if "Find sources." in request.messages[0].content:
                assert all(name.startswith("files__read_") for name in mcp_tools(request))
                return await scout.complete(request)
            assert mcp_tools(request) == {"files__write_file"}
            return await ScriptedModel(lead).complete(request)

    options = {"default_model_client": Model(), "restart_policy": "never"}
    async with AgentTeam.from_config(tmp_path, **options) as team:
        team.spawn("lead", "What is Jianmu?", agent_id="lead")
        [approval] = await until(team.runtime.approvals)
        assert approval.name == "files__write_file"
        assert not (notes / "report.md").exists()
        await team.runtime.approve(approval.id)
        assert (await team.run("lead", "What is Jianmu?", agent_id="lead")).output == "Reported."
    scout.verify()
    assert (notes / "report.md").read_text() == "A ladder."


async def test_a_model_is_told_of_a_failed_call_and_sees_a_tool_that_appears(tmp_path):
    project = {"mcp": {"s": {"command": STUB}}, "roles": {"user": {"tools": ["s.*"]}}}
    (tmp_path / "jianmu.yaml").write_text(json.dumps(project))
    refusal = {"content": [{"type": "text", "text": "Not today."}], "isError": True}
    steps = (call("s__result", **refusal), call("s__learn", name="juggle"), "Done.")
    with ScriptedModel(*steps) as model:
        async with AgentTeam.from_config(tmp_path, default_model_client=model) as team:
            await team.run("user", "Try things.")
    assert "Not today." in model.requests[1].messages[-1].content
    assert mcp_tools(model.requests[2]) - mcp_tools(model.requests[1]) == {"s__juggle"}


def test_the_tools_command_lists_the_names_that_a_role_can_use(tmp_path):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": {"command": STUB}}}))
    (tmp_path / "jianmu.yaml").write_text("mcp: mcp.json")
    done = jianmu("mcp", "tools", tmp_path)
    assert done.stdout.split()[:2] == ["s.pid", "s.env"], done.stderr
