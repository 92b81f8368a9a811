"""The reference servers, as people install them."""

import asyncio
import base64
import subprocess

import psutil
import pytest

from jianmu_core import AgentTeam, is_parts, role
from jianmu_mcp import MCPConnectionError, MCPToolError, MCPToolProvider
from tests.support import program, until
from tests.support.mcp import is_gone, names, npm_program, use


async def test_an_agent_uses_the_time_and_git_servers_together(tmp_path):
    subprocess.run([program("git"), "init", "-q", tmp_path], check=True)
    (tmp_path / "notes 笔记.txt").write_text("hello")

    @role(name="clerk")
    async def clerk(profile, state, ctx):
        tools = {tool.name: tool for tool in ctx.runtime.get_all_tools(ctx.agent_id)}
        zones = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
        converted = await ctx.call_tool(tools["time__convert_time"], zones)
        repository = {"repo_path": str(tmp_path)}
        await ctx.call_tool(tools["git__git_add"], {**repository, "files": ["notes 笔记.txt"]})
        staged = await ctx.call_tool(tools["git__git_diff_staged"], repository)
        with pytest.raises(MCPToolError, match="Nowhere"):
            await ctx.call_tool(tools["time__get_current_time"], {"timezone": "Nowhere"})
        return {"output": [converted, staged]}

    servers = {
        "time": {"command": "mcp-server-time"},
        "git": {"command": "mcp-server-git", "args": ["--repository", tmp_path]},
    }
    async with AgentTeam([clerk], mcp=servers, restart_policy="never") as team:
        result = await team.run("clerk")
    converted, staged = result.output
    assert converted["time_difference"] == "+9.0h"
    assert "+hello" in str(staged)
    assert result.usage.tool_calls == 4


@pytest.fixture
async def everything(tmp_path):
    servers = {"all": {"command": [npm_program("mcp-server-everything"), "stdio"]}}
    async with MCPToolProvider(servers, base_dir=tmp_path) as provider:
        yield provider


async def test_text_images_structured_values_and_resources_all_arrive(everything):
    assert await use(everything, "all__echo", message="建木") == "Echo: 建木"

    parts = await use(everything, "all__get-tiny-image")
    [image] = [part for part in parts if part["type"] == "image"]
    assert is_parts(parts)
    assert base64.b64decode(image["data"]).startswith(b"\x89PNG")

    weather = await use(everything, "all__get-structured-content", location="Chicago")
    assert weather.keys() == {"temperature", "conditions", "humidity"}

    assert (await use(everything, "all__get-resource-links", count=2)).count("[Resource ") == 2
    with pytest.raises(MCPToolError, match="message"):
        await use(everything, "all__echo")


async def test_a_real_server_killed_in_mid_call_fails_that_call_and_serves_the_next(
    everything, tmp_path
):
    [server] = [
        each
        for each in psutil.Process().children(recursive=True)
        if not is_gone(each.pid) and each.cwd() == str(tmp_path) and not each.children()
    ]
    slow = asyncio.create_task(use(everything, "all__trigger-long-running-operation", duration=100))
    # Requests are read in order, so the server now has the slow one.
    await asyncio.sleep(0)
    await use(everything, "all__echo", message="ping")
    server.kill()
    with pytest.raises(MCPConnectionError, match="may have run, and was not sent again"):
        await slow
    assert "all__echo" in names(everything)
    assert await use(everything, "all__echo", message="back") == "Echo: back"
    await until(lambda: is_gone(server.pid))
