"""Servers reached over HTTP, in each form of the protocol."""

import asyncio
import socket

import pytest
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response

from jianmu_core import SetupError
from jianmu_mcp import MCPConnectionError, MCPToolProvider
from tests.support import until
from tests.support.mcp import names, serving, use


def make_server(calls):
    server = MCPServer("test", log_level="ERROR")

    @server.tool(structured_output=False)
    def note(text: str) -> str:
        calls.append(text)
        return text

    @server.tool(structured_output=False)
    def big() -> str:
        return "x" * 3_000_000

    @server.tool()
    async def hang(ctx: Context) -> str:
        calls.append("hang")
        await asyncio.sleep(100)

    @server.tool()
    async def learn(ctx: Context) -> str:
        server.add_tool(lambda: "done", name="juggle")
        await ctx.notify_tools_changed()
        return "learnt"

    return server


def with_sessions(app):
    """Refuse the newer protocol, as a server from 2025 does."""

    async def older(scope, receive, send):
        if (b"mcp-method", b"server/discover") in scope.get("headers", ()):
            return await Response(status_code=400)(scope, receive, send)
        return await app(scope, receive, send)

    return older


APPS = {
    "current": lambda server: server.streamable_http_app(),
    "sessions": lambda server: with_sessions(server.streamable_http_app()),
    "sse": lambda server: server.sse_app(sse_path="/mcp"),
}


def provider_for(port, kind="current", **settings):
    transport = "sse" if kind == "sse" else "http"
    url = f"http://127.0.0.1:{port}/mcp"
    return MCPToolProvider({"web": {"url": url, "type": transport, **settings}})


@pytest.mark.parametrize("kind", APPS)
async def test_tools_are_listed_and_called(kind):
    async with serving(APPS[kind](make_server([]))) as port, provider_for(port, kind) as provider:
        assert await use(provider, "web__note", text="建木") == "建木"
        assert len(await use(provider, "web__big")) == 3_000_000


async def test_a_change_to_the_tool_list_arrives_by_subscription():
    async with serving(APPS["current"](make_server([]))) as port, provider_for(port) as provider:
        await use(provider, "web__learn")
        await until(lambda: "web__juggle" in names(provider))


@pytest.mark.parametrize("kind", ["current", "sessions"])
async def test_a_call_after_the_server_restarted_runs_exactly_once(kind):
    calls = []
    async with serving(APPS[kind](make_server(calls))) as port:
        provider = provider_for(port, kind)
        await provider.initialize()
    async with serving(APPS[kind](make_server(calls)), port):
        assert await use(provider, "web__note", text="again") == "again"
        await provider.close()
    assert calls == ["again"]


async def test_a_call_whose_connection_drops_is_not_sent_again():
    calls, writers = [], []

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writers.extend([writer, far_writer])
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    def cut():
        for writer in writers:
            writer.transport.abort()

    async with serving(APPS["current"](make_server(calls))) as port:
        proxy = await asyncio.start_server(forward, "127.0.0.1")
        async with provider_for(proxy.sockets[0].getsockname()[1]) as provider:
            call = asyncio.create_task(use(provider, "web__hang"))
            await until(lambda: calls)
            cut()
            with pytest.raises(MCPConnectionError, match="may have run"):
                await call
            await use(provider, "web__note", text="next")
        cut()
        proxy.close()
    assert calls == ["hang", "next"]


async def test_headers_are_sent_and_a_refusal_shows_its_status():
    app = APPS["current"](make_server([]))

    async def guarded(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer right") not in scope["headers"]:
            return await Response(status_code=401)(scope, receive, send)
        return await app(scope, receive, send)

    async with serving(guarded) as port:
        async with provider_for(port, headers={"Authorization": "Bearer right\n"}) as provider:
            assert "web__note" in names(provider)
        with pytest.raises(SetupError, match="HTTP 401 Unauthorized"):
            await provider_for(port, headers={"Authorization": "Bearer wrong"}).initialize()


@pytest.mark.parametrize("kind", ["http", "sse"])
async def test_a_refused_connection_is_a_plain_error_that_hides_the_urls_key(kind):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp?key=very-secret"
        with pytest.raises(SetupError, match=r"'web' could not be opened.*ConnectError") as raised:
            await MCPToolProvider({"web": {"url": url, "type": kind}}).initialize()
    assert "very-secret" not in str(raised.value)


@pytest.mark.parametrize("kind", ["http", "sse"])
async def test_a_urls_secrets_reach_neither_errors_nor_the_http_clients_log(kind, caplog):
    for name in ("httpx2", "mcp"):
        caplog.set_level("DEBUG", name)
    async with serving(Response(status_code=401)) as port:
        url = f"http://me:a-s3cret@127.0.0.1:{port}/s/b-s3cret-0123456789/mcp?key=c-s3cret é"
        with pytest.raises(SetupError, match="401") as raised:
            await MCPToolProvider({"web": {"url": url, "type": kind}}).initialize()
    assert "HTTP Request" in caplog.text
    assert "s3cret" not in f"{raised.value} {caplog.text}"


async def test_another_programs_entry_for_an_sse_url_needs_no_type(caplog):
    async with serving(make_server([]).sse_app()) as port:
        entry = {"url": f"http://127.0.0.1:{port}/sse", "env": {"A": "b"}}
        async with MCPToolProvider({"mcpServers": {"web": entry}}) as provider:
            assert await use(provider, "web__note", text="hi") == "hi"
    assert "does not use the setting 'env'" in caplog.text
