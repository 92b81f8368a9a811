"""The tutorial's plugin logs what happened, and keeps chosen patterns out of storage."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jianmu_audit_log.redaction import MASK, Redactor
from jianmu_core import (
    AgentProfile,
    AgentTeam,
    ConfigError,
    EffectError,
    Message,
    ModelRequest,
    ModelResponse,
    SetupError,
    ToolCall,
    image_part,
    role,
    text_part,
    tool,
)
from jianmu_testing import ScriptedModel
from tests.support import jianmu

SECRET = "sk-1234567890"
PATTERN = r"sk-\d+"


@role(trigger="message")
def echo(profile, state, ctx):
    ctx.reply(ctx.message.content)


def team_with(*roles, store=None, **section):
    return AgentTeam(roles, store=store, plugin_config={"audit-log": section})


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_each_message_is_one_line_whatever_it_holds(tmp_path):
    path = tmp_path / "new folder" / "audit.jsonl"
    forged = '建木\n{"type": "agent_killed"}\r\u2028\x1b[2J\ud83d'
    async with team_with(echo, path=path) as team:
        await team.ask(forged, to_agent_id=team.spawn("echo", agent_id="echo"))
        # It is there before the team closes, so a kill would not lose it.
        sent = [each for each in records(path) if each["type"] == "message_sent"]
    assert [(each["agent_id"], each["payload"]["content"]) for each in sent] == [
        ("user", forged),
        ("echo", forged),
    ]
    assert {"agent_killed", "agent_step_completed"}.isdisjoint(r["type"] for r in records(path))
    assert path.stat().st_mode & 0o077 == 0


async def test_skip_chooses_the_events_and_the_file_can_be_rotated(tmp_path):
    path = tmp_path / "audit.jsonl"
    async with team_with(echo, path=path, skip=["message_sent"]) as team:
        team.spawn("echo", agent_id="echo")
        await team.wait_idle()
        path.rename(tmp_path / "old.jsonl")
        await team.ask("hello", to_agent_id="echo")
    types = {each["type"] for each in records(path)}
    assert "agent_step_completed" in types
    assert types.isdisjoint({"message_sent", "agent_created"})


async def test_a_team_does_not_open_without_its_log(tmp_path):
    with pytest.raises(SetupError, match=r"audit log .* cannot be written: Is a directory"):
        await team_with(echo, path=tmp_path).start()


async def test_a_secret_reaches_neither_the_store_nor_the_log(tmp_path):
    @tool
    def fetch(key: str) -> dict:
        """Fetch a record."""
        return {SECRET: (f"key {SECRET}", key)}

    @tool
    def fail() -> None:
        """Fail."""
        raise ValueError(f"{SECRET} is wrong")

    @role
    async def worker(profile, state, ctx):
        leak = ModelResponse(f"It is {SECRET}", [ToolCall("1", "fetch", {"key": SECRET})])
        answer = await ctx.call_model(ModelRequest([Message("Key?")]), ScriptedModel(leak))
        fetched = await ctx.call_tool(fetch, {"key": SECRET})
        with contextlib.suppress(EffectError):
            await ctx.call_tool(fail, {})
        ctx.send([SECRET], to_agent_id="user", metadata={"key": SECRET})
        return {"output": [profile.task, answer.content, answer.tool_calls[0].arguments, fetched]}

    section = {"path": tmp_path / "audit.jsonl", "redact": [PATTERN]}
    async with team_with(worker, store=f"sqlite:///{tmp_path}/team.db", **section) as team:
        result = await team.run("worker", f"Use {SECRET}", agent_id="job", metadata={"a": SECRET})
        await team.run("worker", f"Use {SECRET}", agent_id="job")
        # While the store is open, its write-ahead log still has the records of finished calls.
        written = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    assert result.output == [
        f"Use {MASK}",
        f"It is {MASK}",
        {"key": MASK},
        {MASK: [f"key {MASK}", MASK]},
    ]
    assert f"{MASK} is wrong".encode() in written
    assert SECRET.encode() not in written


def test_an_agents_constraints_are_not_masked():
    metadata = {"constraints": {"sandbox": "work/sk-1"}, "note": "sk-1"}
    masked = Redactor([PATTERN]).on_spawn(AgentProfile("id", "role", metadata=metadata))
    assert masked.metadata == {**metadata, "note": MASK}


def test_images_and_colliding_keys_lose_nothing():
    redact = Redactor(["AAAA", PATTERN]).redact
    image = image_part(bytes(30))
    assert redact([text_part("AAAA"), image]) == [text_part(MASK), image]
    assert redact({"sk-1": 1, "sk-2": 2}) == {MASK: 1, f"{MASK} 2": 2}


texts = st.lists(st.sampled_from([SECRET, "sk", "7", " ", "建"])).map("".join)
data = st.recursive(
    texts | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@given(data)
@settings(derandomize=True, deadline=None, max_examples=60)
def test_redaction_removes_every_match_and_nothing_else(value):
    redacted = Redactor([PATTERN]).redact(value)
    assert SECRET not in json.dumps(redacted)
    assert (redacted == value) == (SECRET not in json.dumps(value))


@pytest.mark.parametrize(
    ("section", "text"),
    [
        ({"pth": "a"}, "Did you mean 'path'"),
        ({"skip": ["message_snt"]}, "Did you mean 'message_sent'"),
        ({"redact": ["("]}, "valid regular expression"),
        ({"redact": ["a*"]}, "matches empty text"),
        ({"redact": "sk-"}, "valid list"),
    ],
)
def test_a_wrong_setting_is_named(section, text):
    with pytest.raises(ConfigError, match=text):
        team_with(**section)


def test_a_project_logs_beside_its_own_file(tmp_path):
    project = tmp_path / "my team"
    jianmu("init", project)
    with (project / "jianmu.yaml").open("a") as file:
        file.write(f"plugins:\n  audit-log:\n    path: audit.jsonl\n    redact: ['{PATTERN}']\n")
    done = jianmu("run", project, f"My key is {SECRET}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert f"My key is {MASK}" in (project / "audit.jsonl").read_text()
