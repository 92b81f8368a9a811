"""How servers are configured, and what their tools are called."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jianmu_core import AgentTeam, ConfigError, SetupError, role
from jianmu_mcp import MCPToolProvider, tool_name
from tests.support.mcp import STUB, names, tool_named, use

awkward = st.text("a_-.1é ", min_size=1, max_size=4) | st.text(min_size=1, max_size=80)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sets(st.tuples(awkward, awkward), min_size=2, max_size=10))
def test_names_are_legal_distinct_and_unlike_any_built_ins(pairs):
    made = {tool_name(*pair) for pair in pairs}
    assert len(made) == len(pairs)
    for name in made:
        assert re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name)
        assert "__" in name


def test_names_that_look_alike_stay_apart():
    imitation = tool_name("a", "x.y").removeprefix("a__")
    pairs = [("a", "b__c"), ("a__b", "c"), ("a_", "b"), ("a", "_b"), ("a", "x.y"), ("a", "x_y")]
    pairs += [("a", imitation), ("a", "z" * 80 + "1"), ("a", "z" * 80 + "2")]
    assert len({tool_name(*pair) for pair in pairs}) == len(pairs)
    assert tool_name("my_files", "read-file") == "my_files__read-file"


async def test_servers_with_the_same_tools_work_together_and_replace_no_built_in(tmp_path):
    @role(name="idle", trigger="message")
    def idle(profile, state, ctx): ...

    command = [*STUB, "--tool", "send_message", "--tool", "读.file"]
    servers = {"one": {"command": command}, "第二": {"command": command}}
    provider = MCPToolProvider(servers, base_dir=tmp_path)
    async with AgentTeam([idle], tool_providers=[provider]) as team:
        tools = {tool.name: tool for tool in team.runtime.get_all_tools(team.spawn("idle"))}
        assert "mcp" not in tools["send_message"].effect_tags
        assert "mcp:第二.读.file" in tools[tool_name("第二", "读.file")].effect_tags
        assert await use(provider, tool_name("第二", "读.file")) == {"value": "读.file"}
        assert await use(provider, "one__pid") != await use(provider, tool_name("第二", "pid"))


async def test_patterns_choose_the_tools_and_how_they_are_treated(tmp_path):
    chosen = {"tools": ["*e*"], "exclude": "never", "needs_approval": ["l*"], "retry_safe": True}
    async with MCPToolProvider({"s": {"command": STUB, **chosen}}, base_dir=tmp_path) as provider:
        assert names(provider) == ["s__env", "s__meta", "s__result", "s__learn"]
        assert [t.name for t in provider.get_tools() if t.needs_approval] == ["s__learn"]
        assert tool_named(provider, "s__env").retry_safe
        assert tool_named(provider, "s__env").parameters == {"type": "object", "properties": {}}


@pytest.mark.parametrize("key", ["mcpServers", "servers"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_another_programs_json_file_works_as_it_is(
    key, encoding, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("CITY", "北京")
    entry = {
        "type": "stdio",
        "command": STUB[0],
        "args": STUB[1:],
        "env": {"A": "${CITY}", "B": "${env:CITY}", "C": "${UNSET_NAME:-é}"},
        "autoApprove": [],
        "disabledTools": ["hang"],
        "watchPaths": [],
    }
    off = {"command": "${NOT_SET}", "disabled": True}
    text = json.dumps(
        {"theme": "dark", key: {"s": entry, "off": off}}, indent=1, ensure_ascii=False
    )
    (tmp_path / "my servers.json").write_text(text, encoding=encoding, newline="\r\n")
    async with MCPToolProvider("my servers.json", base_dir=tmp_path) as provider:
        env = (await use(provider, "s__env"))["value"]
        assert "s__hang" not in names(provider)
    assert [env[name] for name in "ABC"] == ["北京", "北京", "é"]
    assert "'watchPaths'" in caplog.text
    assert "autoApprove" not in caplog.text


@pytest.mark.parametrize(
    ("contents", "text"),
    [
        (None, "cannot be read"),
        ('// Mine\n/* a\nb */ {\n"mcpServers": {1}}', "not valid JSON.*line 4"),
        ('{"servers": {"s": {"command": "${input:key}"}}}', "cannot prompt for"),
        ("[]", "must be a mapping"),
        ('{"mcpServers": {"s": {"command": "${NOT_SET}"}}}', "NOT_SET is not set"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(contents, text, tmp_path):
    if contents is not None:
        (tmp_path / "mcp.json").write_text(contents)
    with pytest.raises(ConfigError, match=rf"mcp\.json: .*{text}"):
        MCPToolProvider(tmp_path / "mcp.json")


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        ("command: x\n    timout: 3", "line 4.*Did you mean 'timeout'"),
        ("command: x\n    timeout: -1", "line 4.*greater than 0"),
        ("args: [x]", "line 2.*either a command or a url"),
        ("url: localhost:8000", "line 2.*must start with http"),
        ("url: http://localhost\n    env: {A: b}", "line 2.*has no env"),
        ("command: x\n    type: http", "line 2.*takes a url"),
        ('url: http://localhost\n    headers: {A: "b\\nC: d"}', "line 2.*one line of ASCII"),
    ],
)
def test_a_mistake_in_jianmu_yaml_gives_its_line(lines, text, tmp_path):
    (tmp_path / "jianmu.yaml").write_text(f"mcp:\n  files:\n    {lines}\n")
    with pytest.raises(ConfigError, match=text):
        AgentTeam.from_config(tmp_path)


def test_a_team_that_names_no_server_does_not_import_the_sdk():
    script = "import sys, jianmu_core; jianmu_core.AgentTeam(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if "mcp" in name] == ["jianmu_mcp", "jianmu_mcp.plugin"]


async def test_a_pattern_that_fits_no_tool_is_pointed_out(tmp_path, caplog):
    servers = {"s": {"command": STUB, "needs_approval": ["lern"], "exclude": ["hang"]}}
    async with MCPToolProvider(servers, base_dir=tmp_path):
        [warning] = caplog.messages
    assert "needs_approval" in warning
    assert "Did you mean 'learn'" in warning


async def test_an_editors_file_may_have_comments_and_trailing_commas(tmp_path):
    awkward = 'http://a/*b*/ ",] \\'
    (tmp_path / "mcp.json").write_text(f"""// "Servers"
    {{"servers": {{
        /* "old": {{"command": "gone"}}, */
        "s": {{"command": {json.dumps(STUB)}, "env": {{"A": {json.dumps(awkward)},}}}}, // last
    }}}} // The end""")
    async with MCPToolProvider("mcp.json", base_dir=tmp_path) as provider:
        assert (await use(provider, "s__env"))["value"]["A"] == awkward


async def test_a_server_that_another_program_has_switched_off_is_not_started(tmp_path, caplog):
    servers = {"on": {"command": STUB, "enabled": True}, "off": {"command": STUB, "enabled": False}}
    async with MCPToolProvider({"mcpServers": servers}, base_dir=tmp_path) as provider:
        assert {name.partition("__")[0] for name in names(provider)} == {"on"}
    assert not caplog.messages


@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"KEY": "first-s3cret\nsecond-s3cret"}},
        {"inherit_env": ["KEY", "PATH"]},
        {"args": ["--api-key", "a-s3cret", "--token=b-s3cret", "-e", "DB_PASSWORD=c-s3cret"]},
        {"args": ["--header", "Authorization: Bearer a-s3cret", "--header", "X-Key:b-s3cret"]},
        {"args": ["postgres://me:a-s3cret@localhost/db", "http://localhost/?key=b-s3cret"]},
    ],
)
async def test_a_secret_that_a_server_prints_is_hidden_however_it_was_given(
    settings, monkeypatch, caplog
):
    monkeypatch.setenv("KEY", "inherited-s3cret")
    caplog.set_level("DEBUG", "jianmu.mcp")
    command = ["sh", "-c", 'echo "$0 got $KEY $*" >&2', "keyboard-server"]
    with pytest.raises(SetupError, match=r"keyboard-server got.*\[hidden\]") as raised:
        await MCPToolProvider({"s": {"command": command, **settings}}).initialize()
    assert "s3cret" not in f"{raised.value} {caplog.text}"
