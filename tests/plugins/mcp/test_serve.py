"""`jianmu mcp serve`, from the official client, the inspector and another team."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters

from jianmu_core import AgentTeam, ConfigError, connect, open_store
from jianmu_core.config import Project
from jianmu_mcp import MCPToolProvider, TeamServer
from tests.support import JIANMU, jianmu, until
from tests.support.mcp import STUB, npm_program, use

ROLES = """
import asyncio
from pathlib import Path
from jianmu_core import image_part, role

HERE = Path(__file__).parent
print("Chatter on stdout must not reach the wire.")

def mark(name):
    with (HERE / name).open("a") as file:
        file.write("x")

async def wait_for_go():
    mark("waiting")
    try:
        while not (HERE / "go").exists():
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        mark("cancelled")
        raise

@role(name="counter", trigger="message", description="Counts words.")
def counter(profile, state, ctx):
    ctx.reply(len(ctx.message.content.split()))

@role(name="boss")
async def boss(profile, state, ctx):
    print("Nor must this.")
    await ctx.effect(mark, "started", needs_approval=profile.task == "ask first")
    if profile.task == "wait":
        await ctx.effect(wait_for_go, retry_safe=True)
    if profile.task == "fail":
        raise ValueError("no luck")
    if profile.task == "draw":
        return {"output": [image_part(b"picture")]}
    if profile.task == "pid":
        [tool] = [t for t in ctx.runtime.get_all_tools(ctx.agent_id) if t.name == "s__pid"]
        return {"output": await ctx.call_tool(tool, {})}
    reply = await ctx.ask(profile.task, to_agent_id=ctx.spawn("counter"))
    return {"output": {"words": reply.content}}
"""
YAML = """
entry: boss
description: Has words counted.
roles: {boss: "served_roles:boss", counter: "served_roles:counter"}
runtime: {restart_policy: never, close_timeout: 0.1}
"""
TOKEN = "a-token-of-some-length"


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my team"
    folder.mkdir()
    (folder / "served_roles.py").write_text(ROLES)
    (folder / "jianmu.yaml").write_text(YAML)
    return folder


@pytest.fixture
def memory():
    with contextlib.closing(open_store("memory:")) as store:
        yield store


@contextlib.asynccontextmanager
async def in_process(project, store, **options):
    served = TeamServer(Project.load(project), store, **options)
    async with served, Client(served.server) as client:
        yield client


def heard_in(lines):
    async def on_progress(progress, total, message):
        lines.append((progress, message))

    return on_progress


async def start_waiting_call(client, project):
    """Start a job that waits for the file `go`, and give its call and its session."""
    lines = []
    call = asyncio.create_task(
        client.call_tool("boss", {"task": "wait"}, progress_callback=heard_in(lines))
    )
    await until(lambda: (project / "waiting").exists() and len(lines) >= 3)
    assert [count for count, _ in lines] == list(range(1, len(lines) + 1))
    assert lines[1][1] == "boss started"
    return call, lines[0][1].removeprefix("Session ")


async def check_cancelling_ends_the_job(client, project):
    call, session = await start_waiting_call(client, project)
    call.cancel()
    await until((project / "cancelled").exists)
    with contextlib.closing(open_store(f"sqlite:///{project}/.jianmu/sessions.db")) as store:
        await until(lambda: not store.is_owned(session))
        assert await connect(store, session).list_agents() == []
    for name in ("waiting", "cancelled"):
        (project / name).unlink()


async def check_the_job_can_be_resumed(project, session):
    (project / "go").touch()
    store = f"sqlite:///{project}/.jianmu/sessions.db"
    async with AgentTeam.from_config(project, store=store, session_id=session) as team:
        assert await team.unfinished() == ["boss"]
        assert (await team.run("boss", "wait", agent_id="boss")).output == {"words": 1}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_calls_follows_and_cancels_jobs_over_stdio(project, mode, caplog):
    command = StdioServerParameters(command=JIANMU, args=["mcp", "serve", str(project)])
    async with Client(command, mode=mode) as client:
        [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.description) == ("boss", "Has words counted.")
        result = await client.call_tool("boss", {"task": "one 二 three"})
        assert result.structured_content == json.loads(result.content[0].text) == {"words": 3}
        await check_cancelling_ends_the_job(client, project)
        call, session = await start_waiting_call(client, project)
    await asyncio.gather(call, return_exceptions=True)
    assert "Failed to parse" not in caplog.text
    await check_the_job_can_be_resumed(project, session)


def test_a_signal_ends_the_stdio_server_while_its_input_is_open(project):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([JIANMU, "mcp", "serve", project], **pipes) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        server.stdin.flush()
        assert json.loads(server.stdout.readline())["id"] == 1
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 130


def inspect(*arguments):
    command = [npm_program("mcp-inspector-cli"), "--cli", *map(str, arguments)]
    # The inspector looks for its own package.json relative to the current folder.
    folder = os.path.dirname(os.path.realpath(command[0]))  # noqa: PTH120
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_inspector_lists_and_calls_the_team(project):
    serve = (JIANMU, "mcp", "serve", project)
    [tool] = inspect(*serve, "--method", "tools/list")["tools"]
    assert (tool["name"], tool["inputSchema"]["required"]) == ("boss", ["task"])
    call = ("--method", "tools/call", "--tool-name", "boss", "--tool-arg", "task=two words")
    assert inspect(*serve, *call)["structuredContent"] == {"words": 2}


@contextlib.contextmanager
def http_server(project, token=""):
    command = [JIANMU, "mcp", "serve", project, "--http", "--port", "0"]
    env = {**os.environ, "JIANMU_MCP_TOKEN": token}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as server:
        try:
            yield server, server.stderr.readline().split()[-1]
        finally:
            server.kill()


async def test_http_is_on_loopback_refuses_web_pages_and_keeps_jobs_at_shutdown(project):
    with http_server(project) as (server, url):
        assert url.startswith("http://127.0.0.1:")
        async with httpx2.AsyncClient() as http:
            from_page = await http.post(url, json={}, headers={"Origin": "https://site.example"})
            rebound = await http.post(url, json={}, headers={"Host": "site.example"})
        assert (from_page.status_code, rebound.status_code) == (403, 421)
        async with Client(url, mode="legacy") as client:
            await check_cancelling_ends_the_job(client, project)
        async with Client(url, keep_open_on_network_error=True) as client:
            await check_cancelling_ends_the_job(client, project)
            call, session = await start_waiting_call(client, project)
            server.terminate()
            assert "The job is intact" in (await call).content[0].text
        assert server.wait(60) == 143
        assert f"--session {session}" in server.stderr.read()
    await check_the_job_can_be_resumed(project, session)


async def test_with_a_token_only_its_bearer_is_served_and_a_repeated_key_repeats_no_job(project):
    with http_server(project, TOKEN) as (_, url):
        async with httpx2.AsyncClient() as http:
            for shown in (b"", b"Bearer wrong", b"Bearer \xff", f"Basic {TOKEN}".encode()):
                refusal = await http.post(url, json={}, headers={b"Authorization": shown})
                assert refusal.status_code == 401
        settings = {"url": url, "headers": {"Authorization": f"Bearer {TOKEN}"}}
        async with MCPToolProvider({"team": settings}) as provider:
            for _ in range(2):
                assert await use(provider, "team__boss", task="a b") == {"words": 2}
    assert (project / "started").read_text() == "x"


@pytest.mark.parametrize(
    ("token", "text"), [("", "Set JIANMU_MCP_TOKEN"), ("short", "at least 16")]
)
def test_an_address_beyond_loopback_is_refused_without_a_good_token(token, text, tmp_path):
    # The folder holds no project, so nothing would be bound even if the check were missing.
    done = jianmu("mcp", "serve", tmp_path, "--host", "0.0.0.0", env={"JIANMU_MCP_TOKEN": token})
    assert done.returncode == 2
    assert text in done.stderr


async def test_failures_and_bad_calls_are_errors_and_the_server_goes_on(project, memory):
    async with in_process(project, memory) as client:
        failed = await client.call_tool("boss", {"task": "fail"})
        assert failed.is_error
        assert "no luck" in failed.content[0].text
        for arguments in ({}, {"task": 3}, {"task": "x", "role": "counter"}):
            assert (await client.call_tool("boss", arguments)).is_error
        with pytest.raises(MCPError, match="No tool named 'counter'"):
            await client.call_tool("counter", {"task": "x"})
        [image] = (await client.call_tool("boss", {"task": "draw"})).content
        assert (image.type, image.mime_type) == ("image", "image/png")


async def test_each_chosen_role_is_a_tool_and_one_that_waits_for_mail_is_asked(project, memory):
    async with in_process(project, memory, roles=["boss", "counter"]) as client:
        assert [t.description for t in (await client.list_tools()).tools][1] == "Counts words."
        assert (await client.call_tool("counter", {"task": "a b c"})).content[0].text == "3"
    with pytest.raises(ConfigError, match="Did you mean 'boss'"):
        TeamServer(Project.load(project), memory, roles=["bos"])


async def test_calls_get_their_own_sessions_and_share_the_projects_mcp_servers(project, memory):
    (project / "jianmu.yaml").write_text(YAML + f"mcp: {json.dumps({'s': {'command': STUB}})}")
    async with in_process(project, memory) as client:
        results = [await client.call_tool("boss", {"task": "pid"}) for _ in range(3)]
    assert len({each.structured_content["value"] for each in results}) == 1
    assert len({each.meta["jianmu/session"] for each in results}) == 3


async def test_calls_beyond_max_jobs_wait_their_turn(project, memory):
    async with in_process(project, memory, max_jobs=1) as client:
        first, session = await start_waiting_call(client, project)
        lines = []
        second = asyncio.create_task(
            client.call_tool("boss", {"task": "x"}, progress_callback=heard_in(lines))
        )
        await until(lambda: lines)
        assert [info.id for info in memory.sessions()] == [session]
        (project / "go").touch()
        assert not any(each.is_error for each in await asyncio.gather(first, second))


async def test_a_call_waits_through_an_approval_and_says_how_to_give_it(project, memory):
    lines = []
    async with in_process(project, memory) as client:
        call = asyncio.create_task(
            client.call_tool("boss", {"task": "ask first"}, progress_callback=heard_in(lines))
        )
        await until(lambda: lines and "jianmu approve" in lines[-1][1])
        session = connect(memory, lines[0][1].removeprefix("Session "))
        [approval] = await session.approvals()
        assert approval.id in lines[-1][1]
        await session.approve(approval.id)
        assert (await call).structured_content == {"words": 2}
