import json
import subprocess
import sys

import pytest

from jianmu_core import AgentTeam, PluginError, UnknownNameError, hookimpl, role, tool
from tests.support import jianmu
from tests.support.trees import sink

GOOD = """
from jianmu_core import hookimpl, role

@hookimpl
def jianmu_roles(config):
    return [role("greeter")(lambda profile, state, ctx: {"output": config.get("word")})]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a distribution out on the path, as pip would."""

    def lay_out(source, requires="jianmu-core>=0.1"):
        (tmp_path / "acme_plugin.py").write_text(source)
        info = tmp_path / "acme_tools-0.3.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: acme-tools\nVersion: 0.3\nRequires-Dist: {requires}\n"
        )
        (info / "entry_points.txt").write_text("[jianmu.plugins]\nacme = acme_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield lay_out
    sys.modules.pop("acme_plugin", None)


def test_an_installed_plugin_is_found_gets_its_own_section_and_can_be_disabled(install):
    install(GOOD)
    assert AgentTeam(plugin_config={"acme": {"word": "hi"}}).run_sync("greeter").output == "hi"
    with pytest.raises(UnknownNameError):
        AgentTeam(disabled_plugins=["acme"]).run_sync("greeter")


@pytest.mark.parametrize(
    ("source", "requires", "reason"),
    [
        ("import boto99", "jianmu-core", "could not be imported: .*No module named 'boto99'"),
        (GOOD.replace("jianmu_roles", "jianmu_role"), "jianmu-core", "Did you mean 'jianmu_roles'"),
        (GOOD.replace("(config)", "(confg)"), "jianmu-core", "confg"),
        (GOOD.replace("def ", "async def "), "jianmu-core", "Hooks are synchronous"),
        (GOOD, "jianmu-core>=9", r"built for jianmu-core>=9, but this is jianmu-core 0\.1"),
    ],
)
def test_a_broken_plugin_is_named_with_its_distribution(
    install, tmp_path, source, requires, reason
):
    install(source, requires)
    with pytest.raises(PluginError, match=rf"'acme' \(from acme-tools 0\.3\).*{reason}"):
        AgentTeam()
    assert AgentTeam(disabled_plugins=["acme"]).runtime.list_agents() == []


def test_the_plugins_command_says_why_one_failed(install, tmp_path):
    install("import boto99")
    done = jianmu("plugins", "--json", env={"PYTHONPATH": str(tmp_path)})
    rows = {row["name"]: row for row in json.loads(done.stdout)}
    assert (done.returncode, rows["acme"]["distribution"], rows["acme"]["version"]) == (
        1,
        "acme-tools",
        "0.3",
    )
    assert "boto99" in rows["acme"]["error"]
    assert "jianmu_message_store" in rows["store-sqlite"]["hooks"]


class Provider:
    def __init__(self, text, log=None):
        self.tools, self.log = [tool(name="lookup", description=text)(lambda: text)], log

    def get_tools(self, profile):
        return self.tools

    async def initialize(self):
        self.log.append("open")

    async def close(self):
        self.log.append("closed")


class Offering:
    def __init__(self, *providers):
        self.providers = providers

    @hookimpl
    def jianmu_tool_providers(self):
        return self.providers


async def test_a_users_provider_may_replace_a_tool_but_a_plugins_may_not():
    log = []
    options = {
        "plugins": [Offering(Provider("plugin", log))],
        "tool_providers": [Provider("mine", log)],
    }
    async with AgentTeam([sink], **options) as team:
        tools = team.runtime.get_all_tools(team.spawn("sink"))
        assert [each.description for each in tools if each.name == "lookup"] == ["mine"]
    assert log == ["open", "open", "closed", "closed"]
    team = AgentTeam([sink], plugins=[Offering(Provider("a")), Offering(Provider("b"))])
    with pytest.raises(PluginError, match="both offer a tool named 'lookup'"):
        team.runtime.get_all_tools(team.spawn("sink"))


async def test_plugins_belong_to_one_runtime_and_a_failing_hook_is_named():
    class Sink:
        def __init__(self):
            self.events = []
            self.handle = self.events.append

        @hookimpl
        def jianmu_event_sinks(self, config):
            return [self] if not config else 1 / 0

    watcher, job = Sink(), role("job")(lambda profile, state, ctx: None)
    async with AgentTeam([job], plugins=[watcher]) as watched, AgentTeam([job]) as other:
        await watched.run("job", agent_id="mine")
        await other.run("job", agent_id="theirs")
    assert {event.agent_id for event in watcher.events} == {"mine"}
    with pytest.raises(
        PluginError, match=r"'Sink' .* failed in jianmu_event_sinks: ZeroDivisionError"
    ):
        AgentTeam(plugins=[watcher], plugin_config={"Sink": {"x": 1}})


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"store": "sqlit:///a.db"}, "Did you mean 'sqlite'"),
        ({"store": "team.db"}, "not a URL"),
        ({"store": "sqlite:///a.db", "disabled_plugins": ["store-sqlite"]}, "jianmu-store-sqlite"),
        ({"store": "mysql://me:hunter2@db/x"}, "^((?!hunter2).)*$"),
        ({"plugin_config": {"otell": {}}}, "Did you mean 'otel'"),
        ({"default_model_client": "opnai:x"}, "Did you mean 'openai'"),
    ],
)
def test_an_unknown_name_gets_the_valid_choices(options, text):
    with pytest.raises(ValueError, match=text):
        AgentTeam(**options)


def test_without_the_memory_plugin_the_default_store_is_sqlite_in_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    team = AgentTeam([role("r")(lambda p, s, c: {"output": 1})], disabled_plugins=["store-memory"])
    assert type(team.runtime.store).__name__ == "SqliteStore"
    assert (team.run_sync("r").output, list(tmp_path.iterdir())) == (1, [])


def test_the_library_imports_no_command_line_parser_or_sdk():
    heavy = {"typer", "rich", "yaml", "pydantic"}
    heavy |= {"openai", "anthropic", "mcp", "psycopg", "opentelemetry"}
    code = f"import sys, jianmu_core; jianmu_core.AgentTeam(); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
