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
    role = AgentTeam.from_config(folder, tool_providers=[FILES]).runtime.roles["lead"]
    tools = await offered(role, tool_providers=[FILES])
    assert set(tools) == TEAM_TOOLS | {"files__read_a", "files__read_b", "run"}
    assert [name for name, each in tools.items() if each.needs_approval] == ["kill_agent"]


async def test_a_tool_that_a_programs_provider_lacks_holds_the_agent_with_the_choices(project):
    team = AgentTeam.from_config(project("tools: [files.erasee]"), tool_providers=[FILES])
    with pytest.raises(SetupError, match=r"files\.read_a.*Did you mean 'files\.erase'"):
        await offered(team.runtime.roles["lead"], tool_providers=[FILES])


class LateTools:
    """A plugin that knows its tools only once it has started, as an MCP server does."""

    tools = ()

    @hookimpl
    def jianmu_tool_providers(self):
        return [self]

    async def initialize(self):
        self.tools = FILES.tools

    def get_tools(self, profile):
        return self.tools


async def test_a_wrong_tool_of_a_server_is_given_its_line_when_the_team_opens(project):
    folder = project("tools:\n- files.read_*\n- files.erasee")
    team = AgentTeam.from_config(folder, plugins=[LateTools()])
    with pytest.raises(ConfigError, match=r"line 5: .*Did you mean 'files\.erase'"):
        await team.__aenter__()


def test_a_yaml_role_may_name_the_tools_of_a_sandbox_that_it_would_inherit(tmp_path):
    (tmp_path / "jianmu.yaml").write_text(
        "roles:\n  lead: {sandbox: {workspace: work}}\n"
        "  helper: {tools: [{use: write_file, needs_approval: true}]}\n"
    )
    assert set(AgentTeam.from_config(tmp_path).runtime.roles) == {"lead", "helper"}


def test_a_wrong_option_gets_the_line_of_its_own_role(project):
    folder = project("budget: {max_tokens: 5}\nmodel:\n  use: openai:m\n  max_tokens: many")
    with pytest.raises(ConfigError, match=r"line 6: .*max_tokens must be a number"):
        AgentTeam.from_config(folder)


@pytest.mark.parametrize("name", ["create", "create_agent"])
async def test_an_alias_needs_approval_as_its_tool_does(name):
    tools = await offered(SwarmRole("a", tools=[swarm.ProviderTools(name, needs_approval=True)]))
    guarded = {each.name for each in tools.values() if each.needs_approval}
    assert guarded == {"create", "create_agent"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tools: ['parts:doubel']", "Did you mean 'double'"),
        ("tools: ['parts:LIMIT']", "must be a tool or a function"),
        ("tools: [kill_agnet]", "Did you mean 'kill_agent'"),
        ("tools: ['files.read_*']", "No tool named 'files.read_"),
        ("model: opnai:m", "Did you mean 'openai'"),
        ("model: gpt", "a name such as"),
        ("model: {use: 'openai:m', rmp: 5}", "Did you mean 'rpm'"),
        ("context_builder: summarize", "Did you mean 'summarise'"),
        ("context_builder: {use: dedupe, min_chars: -1}", "whole number"),
        ("context_builder: {use: summarise, model: 'opnai:m'}", "Did you mean 'openai'"),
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
