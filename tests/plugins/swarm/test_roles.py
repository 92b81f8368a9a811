"""`SwarmRole` in Python and in `jianmu.yaml`."""

import dataclasses
import subprocess
import sys
import textwrap

import pytest

from jianmu import swarm
from jianmu.swarm import AgentRuntime, AgentTeam, ConfigError, SetupError, SwarmRole, hookimpl
from jianmu_testing import ScriptedModel, call
from tests.support.react import add, results

TEAM_TOOLS = {
    *("create", "create_agent", "send_message", "send_direct_message", "send_topic_message"),
    *("list_agents", "self", "pause_agent", "resume_agent", "kill_agent"),
    *("join_group", "leave_group", "subscribe_topic", "unsubscribe_topic"),
}


class Provider:
    def __init__(self, /, **tags):
        self.tools = [dataclasses.replace(add, name=n, effect_tags=(t,)) for n, t in tags.items()]

    def get_tools(self, profile):
        return self.tools


async def offered(role, **options):
    model = ScriptedModel("done")
    async with AgentTeam([role], default_model_client=model, **options) as team:
        await team.run(role.name, "go")
    return {each.name: each for each in model.requests[0].tools}


async def test_a_role_has_the_14_team_tools_each_with_a_simple_described_schema():
    tools = await offered(SwarmRole("a"))
    assert set(tools) == TEAM_TOOLS
    for each in tools.values():
        assert each.description
        assert all(field["type"] == "string" for field in each.parameters["properties"].values())
    assert tools["send_message"].effect_tags == ("message_send",)


async def test_the_allow_list_filters_providers_and_the_last_tool_of_a_name_wins():
    role = SwarmRole("a", runtime_tool_names=["self", "extra"], tools=[add])
    tools = await offered(role, tool_providers=[Provider(self="mine", extra="", hidden="")])
    assert set(tools) == {"self", "extra", "add"}
    assert tools["self"].effect_tags == ("mine",)


async def test_a_mistyped_name_in_the_allow_list_is_reported(caplog):
    assert await offered(SwarmRole("a", runtime_tool_names=["send_mesage", "mcp_*"])) == {}
    (record,) = caplog.records
    assert "Did you mean 'send_message'" in record.message


async def test_the_model_is_the_factorys_then_the_roles_then_the_teams():
    def by_task(profile):
        return ScriptedModel(f"made for {profile.task}")

    own = ScriptedModel("own")
    roles = [
        SwarmRole("a", model_client=own, model_client_factory=by_task),
        SwarmRole("b", model_client=own),
        SwarmRole("c"),
    ]
    async with AgentTeam(roles, default_model_client=ScriptedModel("default")) as team:
        outputs = [(await team.run(name, "x")).output for name in "abc"]
    assert outputs == ["made for x", "own", "default"]


async def test_a_role_with_no_model_is_refused():
    async with AgentRuntime() as runtime:
        with pytest.raises(ValueError, match="has no model"):
            runtime.spawn(SwarmRole("a", runtime))


@pytest.mark.parametrize(
    "options", [{"runtime": "Be kind."}, {"can_create": "scout"}, {"output": dict}, {"tools": add}]
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(ConfigError):
        SwarmRole("a", **options)


def test_the_package_gives_every_name_and_loads_little_until_it_is_used():
    names = [*swarm.__all__, "InMemoryMessageStore", "FileCheckpointer", "MCPToolProvider"]
    assert all(hasattr(swarm, name) for name in names)
    heavy = {"pydantic", "yaml", "jianmu_react.loop"}
    code = f"import sys, jianmu.swarm as s; s.AgentTeam(); print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "skills/pdf").mkdir(parents=True)
    (tmp_path / "skills/pdf/SKILL.md").write_text("---\nname: pdf\ndescription: d\n---\nFill it.")
    (tmp_path / "parts.py").write_text(
        "import pydantic\n"
        "class Score(pydantic.BaseModel):\n    value: int\n"
        "def double(n: int) -> int:\n    return 2 * n\n"
        "LIMIT = 3\n"
    )

    def write(role):
        text = "roles:\n  lead:\n" + textwrap.indent(textwrap.dedent(role).strip(), "    ")
        (tmp_path / "jianmu.yaml").write_text(text + "\n  other: {description: Helps.}\n")
        return tmp_path

    return write


async def test_every_key_of_a_yaml_role_takes_effect(project):
    model = ScriptedModel(*[call("double", n=4)] * 2, call("final_answer", value=8))

    class Models:
        @hookimpl
        def jianmu_model_clients(self):
            return {"test": lambda name, size: {("m", 2): model}[name, size]}

    folder = project("""
        system_prompt: Lead well.
        model: {use: "test:m", size: 2}
        trigger: once
        can_create: [other]
        runtime_tool_names: [create]
        tools: [{use: "parts:double", retry_safe: true, timeout: 5}]
        max_iterations: 3
        output: parts:Score
        budget: {max_tool_calls: 9}
        context_builder: {use: dedupe, min_chars: 1}
        skills_dir: skills
        enabled_skills: [pdf]
        skill_prompt_mode: full
    """)
    async with AgentTeam.from_config(folder, plugins=[Models()]) as team:
        result = await team.run("lead", "go")
        lead = team.runtime.get_host(result.agent_id)
        assert (lead.status, lead.profile.budget.max_tool_calls) == ("finished", 9)
        assert lead.role.config.max_iterations == 3
    assert result.output == {"value": 8}
    request = model.requests[-1]
    system = request.messages[0].content
    assert all(text in system for text in ("Lead well.", "Fill it.", "create:\n- other: Helps."))
    tools = {each.name: each for each in request.tools}
    assert set(tools) == {"create", "double", "read_skill_file", "final_answer"}
    assert (tools["double"].retry_safe, tools["double"].timeout) == (True, 5)
    assert results(request.messages)[1].startswith("[The same as")


FILES = Provider(
    files__read_a="mcp:files.read_a",
    files__read_b="mcp:files.read_b",
    files__erase="mcp:files.erase",
    run="sandbox",
)


async def test_a_yaml_role_gets_team_and_sandbox_tools_and_only_the_others_that_it_lists(project):
    folder = project("""
        tools: ["files.read_*", {use: kill_agent, needs_approval: true}]
    """)
    role = AgentTeam.from_config(folder).runtime.roles["lead"]
    tools = await offered(role, tool_providers=[FILES])
    assert set(tools) == TEAM_TOOLS | {"files__read_a", "files__read_b", "run"}
    assert [name for name, each in tools.items() if each.needs_approval] == ["kill_agent"]


async def test_a_yaml_tool_that_matches_nothing_lists_the_choices(project):
    role = AgentTeam.from_config(project("tools: [files.erasee]")).runtime.roles["lead"]
    with pytest.raises(SetupError, match=r"files\.read_a.*Did you mean 'files\.erase'"):
        await offered(role, tool_providers=[FILES])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tools: ['parts:doubel']", "Did you mean 'double'"),
        ("tools: ['parts:LIMIT']", "must be a tool or a function"),
        ("output: parts:double", "pydantic model"),
        ("runtime_tool_names: [kill]", "No team tool named 'kill'"),
        ("skills_dir: nowhere", "does not exist"),
        ("skill_files: [nowhere/SKILL.md]", "cannot be read"),
        ("enabled_skills: [pdf]", "There is no skills_dir"),
    ],
)
def test_a_mistake_in_a_yaml_role_is_given_its_line(project, line, cause):
    with pytest.raises(ConfigError, match=rf"jianmu\.yaml\D+4\b.*{cause}"):
        AgentTeam.from_config(project(f"system_prompt: Hi.\n{line}"))
