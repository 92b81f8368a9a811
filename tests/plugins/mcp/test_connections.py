"""The life of a stdio server: starting, failing, coming back and ending."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from jianmu_core import AgentTeam, JianmuError, SetupError, ToolArgumentError, role
from jianmu_mcp import MCPConnectionError, MCPToolError, MCPToolProvider
from tests.support import until
from tests.support.mcp import STUB, is_gone, names, tool_named, use


@pytest.fixture
def stub(tmp_path):
    def provider(*options, **settings):
        return MCPToolProvider({"s": {"command": [*STUB, *options], **settings}}, base_dir=tmp_path)

    return provider


@pytest.fixture
def calls(tmp_path):
    log = tmp_path / "calls.log"
    return lambda: log.read_text().split() if log.exists() else []


async def value(provider, name, **arguments):
    return (await use(provider, f"s__{name}", **arguments))["value"]


async def in_a_team(provider, name, **changes):
    """Call a tool as an agent does, under the tool's time-out."""

    @role(name="caller")
    async def caller(profile, state, ctx):
        try:
            return {"output": await ctx.call_tool(tool_named(provider, name, **changes), {})}
        except TimeoutError as error:
            return {"output": str(error)}

    async with AgentTeam([caller], tool_providers=[provider]) as team:
        return (await team.run("caller")).output


async def test_every_page_of_a_tool_list_is_read(stub):
    async with stub("--page", "3") as paged, stub() as whole:
        assert names(paged) == names(whole)
        assert len(names(paged)) == 8


async def test_a_tool_list_that_never_ends_is_an_error(stub):
    with pytest.raises(SetupError, match="repeats a page"):
        await stub("--endless").initialize()


async def test_a_tool_that_a_call_adds_is_offered_when_that_call_returns(stub):
    async with stub() as provider:
        await use(provider, "s__learn", name="juggle")
        assert await value(provider, "juggle") == "juggle"


async def test_a_call_cut_off_by_the_servers_death_is_not_sent_again(stub, calls, tmp_path):
    async with stub() as provider:
        pid = await value(provider, "pid")
        call = asyncio.create_task(use(provider, "s__hang"))
        await until(lambda: "hang" in calls())
        (tmp_path / "extra.txt").write_text("new")
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(MCPConnectionError, match="may have run"):
            await call
        pids = await asyncio.gather(*(value(provider, "pid") for _ in range(5)))
        assert len(set(pids)) == 1
        assert pid not in pids
        assert "s__new" in names(provider)
    assert calls().count("hang") == 1


@pytest.mark.parametrize(("retry_safe", "sent"), [(False, 1), (True, 2)])
async def test_a_restarted_node_repeats_a_lost_call_only_if_it_is_retry_safe(
    retry_safe, sent, stub, calls
):
    provider = stub("--tool", "die", retry_safe=retry_safe)

    @role(name="caller")
    async def caller(profile, state, ctx):
        await ctx.call_tool(tool_named(provider, "s__die"), {})

    async with AgentTeam([caller], mcp=provider, max_restarts=1, restart_backoff=0) as team:
        with pytest.raises(JianmuError, match="may have run"):
            await team.run("caller")
    assert calls() == ["die"] * sent


async def test_a_server_that_dies_between_calls_costs_no_call(stub, tmp_path, caplog):
    (tmp_path / "extra.txt").write_text("old")
    async with stub() as provider:
        pid = await value(provider, "pid")
        (tmp_path / "extra.txt").unlink()
        os.kill(pid, signal.SIGKILL)
        await until(lambda: "killed by signal 9" in caplog.text)
        with pytest.raises(MCPToolError, match="no longer has the tool 'old'"):
            await use(provider, "s__old")
        assert await value(provider, "pid") != pid


async def test_a_server_that_cannot_come_back_says_that_the_call_was_not_sent(
    stub, tmp_path, caplog
):
    async with stub() as provider:
        pid = await value(provider, "pid")
        (tmp_path / "extra.txt").mkdir()
        os.kill(pid, signal.SIGKILL)
        await until(lambda: "Lost MCP server" in caplog.text)
        with pytest.raises(MCPConnectionError, match=r"(?s)was not sent.*IsADirectoryError"):
            await use(provider, "s__pid")
        (tmp_path / "extra.txt").rmdir()
        assert await value(provider, "pid") != pid


async def test_a_slow_call_times_out_and_is_cancelled_on_a_server_that_stays(stub, tmp_path):
    async with stub() as provider:
        pid = await value(provider, "pid")
        assert "timed out after 0.3 s" in await in_a_team(provider, "s__never", timeout=0.3)
        await until((tmp_path / "cancelled").exists)
        assert await value(provider, "pid") == pid


async def test_a_hung_server_is_replaced_after_a_call_times_out(stub, calls):
    async with stub(timeout=0.5) as provider:
        pid = await value(provider, "pid")
        assert "timed out after 0.5 s" in await in_a_team(provider, "s__hang")
        assert await value(provider, "pid") != pid
        assert is_gone(pid)
    assert calls().count("hang") == 1


async def test_a_provider_opened_in_one_task_closes_from_another_and_leaves_no_process(stub):
    provider = stub()
    await asyncio.create_task(provider.initialize())
    pids = [await value(provider, "pid"), await value(provider, "child")]
    tasks = asyncio.all_tasks()
    await asyncio.create_task(provider.close())
    await until(lambda: all(map(is_gone, pids)))
    assert len(asyncio.all_tasks()) < len(tasks)
    assert names(provider) == []


async def test_closing_fails_the_calls_in_flight_and_ends_a_server_that_will_not_stop(stub, calls):
    async with stub("--stubborn") as provider:
        pid = await value(provider, "pid")
        tool_call = asyncio.create_task(use(provider, "s__never"))
        await until(lambda: "never" in calls())
    with pytest.raises(MCPConnectionError, match="may have run"):
        await tool_call
    await until(lambda: is_gone(pid))


async def test_servers_end_when_the_process_that_started_them_is_killed(tmp_path):
    script = f"""
import asyncio
from jianmu_core import ToolContext
from jianmu_mcp import MCPToolProvider

async def main():
    async with MCPToolProvider({{"s": {{"command": {[*STUB, "--stubborn"]}}}}}) as provider:
        for tool in provider.get_tools():
            if tool.name in ("s__pid", "s__child"):
                print((await tool.run({{}}, ToolContext("a", "k")))["value"], flush=True)
        await asyncio.sleep(100)

asyncio.run(main())
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as owner:
        pids = [int(owner.stdout.readline()) for _ in range(2)]
        assert not any(map(is_gone, pids))
        owner.kill()
    await until(lambda: all(map(is_gone, pids)))


async def test_teams_that_share_a_provider_share_its_server(stub):
    provider = stub()
    async with AgentTeam(tool_providers=[provider]):
        async with AgentTeam(mcp=provider):
            pid = await value(provider, "pid")
        assert await value(provider, "pid") == pid
    await until(lambda: is_gone(pid))


async def test_a_server_gets_its_own_variables_and_none_of_our_secrets(stub, monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "hunter2")
    monkeypatch.setenv("SHARED", "yes")
    given = {"PORT": 8080, "DEBUG": True, "LC_ALL": "C.UTF-8"}
    expected = {"PORT": "8080", "DEBUG": "true", "LC_ALL": "C.UTF-8"}
    async with stub(env=given) as usual, stub(env=given, inherit_env=["SHARED"]) as bare:
        basics = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER"}
        assert (await value(usual, "env")).keys() - basics == expected.keys()
        assert await value(bare, "env") == {**expected, "SHARED": "yes"}


async def test_a_server_that_fails_to_start_is_explained_without_its_secrets(tmp_path):
    servers = {
        "good": {"command": STUB},
        "bad": {
            "command": ["sh", "-c", 'echo "the key $KEY was refused" >&2; exit 3'],
            "env": {"KEY": "sk-very-secret"},
        },
    }
    tasks = asyncio.all_tasks()
    with pytest.raises(SetupError) as raised:
        await AgentTeam(mcp=servers, project_dir=tmp_path).start()
    assert "MCP server 'bad' could not be opened" in str(raised.value)
    assert "the key [hidden] was refused" in str(raised.value)
    assert "exited with code 3" in str(raised.value)
    await until(lambda: asyncio.all_tasks() <= tasks)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"command": "no-such-server --flag"}, "'no-such-server' was not found"),
        ({"command": "sh", "cwd": "missing"}, "is not a folder"),
        ({"command": "sh -c 'cat >/dev/null'", "connect_timeout": 0.2}, "within 0.2 s"),
    ],
)
async def test_a_server_that_cannot_be_opened_names_the_cause(settings, text, tmp_path):
    with pytest.raises(SetupError, match=text):
        await MCPToolProvider({"s": settings}, base_dir=tmp_path).initialize()


async def test_arguments_that_cannot_be_sent_do_not_break_the_connection(stub):
    async with stub() as provider:
        pid = await value(provider, "pid")
        with pytest.raises(ToolArgumentError):
            await use(provider, "s__result", text="\ud800")
        assert await value(provider, "pid") == pid


async def test_a_call_carries_its_idempotency_key(stub):
    async with stub() as provider:
        assert (await value(provider, "meta"))["jianmu/idempotencyKey"] == "key-1"


TEXT = {"type": "text", "text": "hi"}
PNG = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
PNG_PART = {"type": "image", "media_type": "image/png", "data": "AAAA"}


async def test_results_become_what_a_model_can_take(stub):
    blob = {"uri": "file:///a.png", "mimeType": "image/png", "blob": "AAAA"}
    cases = [
        ({"content": []}, ""),
        ({"content": [TEXT, TEXT]}, "hi\nhi"),
        ({"content": [TEXT], "structuredContent": {"n": 1}}, {"n": 1}),
        ({"content": [TEXT, PNG]}, [TEXT, PNG_PART]),
        (
            {"content": [PNG], "structuredContent": {"n": 1}},
            [PNG_PART, {"type": "text", "text": '{"n": 1}'}],
        ),
        ({"content": [{"type": "resource", "resource": blob}]}, [PNG_PART]),
        (
            {"content": [{"type": "resource", "resource": {"uri": "file:///a", "text": "hi"}}]},
            "[Resource file:///a]\nhi",
        ),
        (
            {"content": [{**PNG, "mimeType": "image/svg+xml"}]},
            "[Data of type image/svg+xml, 3 bytes, is not shown.]",
        ),
    ]
    async with stub() as provider:
        for result, expected in cases:
            assert await use(provider, "s__result", **result) == expected
        with pytest.raises(MCPToolError, match=r"^hi$"):
            await use(provider, "s__result", content=[TEXT], isError=True)
        with pytest.raises(MCPToolError, match=r"s\.result failed"):
            await use(provider, "s__result", content="not a list")
