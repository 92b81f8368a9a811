"""Serving over streamable HTTP."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import ipaddress
import socket
from collections.abc import Iterator

import uvicorn
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from jianmu_core import ConfigError
from jianmu_core.cli import kit
from jianmu_mcp.server import TeamServer

TOKEN_VARIABLE = "JIANMU_MCP_TOKEN"
SHORTEST_TOKEN = 16
_SHUTDOWN_SECONDS = 2


def check_exposure(host: str, token: str | None) -> None:
    """Refuse to let other machines run the team unless they must show a token."""
    if token is None and not _is_loopback(host):
        raise ConfigError(
            f"Other machines could reach {host!r}, so clients must show a token. "
            f"Set {TOKEN_VARIABLE}, or leave --host out."
        )
    if token is not None and (len(token) < SHORTEST_TOKEN or not token.isascii()):
        raise ConfigError(f"{TOKEN_VARIABLE} must be at least {SHORTEST_TOKEN} ASCII characters.")


async def serve_http(team: TeamServer, host: str, port: int, token: str | None) -> None:
    """Serve at `/mcp` until cancelled."""
    check_exposure(host, token)
    in_url = f"[{host}]" if ":" in host else host
    # With no token, only the Host and Origin headers keep web pages from calling the team.
    names = [f"{name}{end}" for name in (in_url, "127.0.0.1", "localhost") for end in ("", ":*")]
    app: ASGIApp = team.server.streamable_http_app(
        transport_security=TransportSecuritySettings(
            validate_host=token is None,
            allowed_hosts=names,
            allowed_origins=[f"http://{name}" for name in names],
        )
    )
    config = uvicorn.Config(
        app if token is None else _requiring(token, app),
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = _Server(config)
    with _listening(host, port) as listener:
        async with team:
            kit.say(f"Serving MCP at http://{in_url}:{listener.getsockname()[1]}/mcp")
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.shield(serving)
            finally:
                team.stop()
                server.should_exit = True
                await asyncio.wait([serving])


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles signals, because jobs must be put away before their calls end."""
        yield


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def _requiring(token: str, app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scheme, _, shown = Headers(scope=scope).get("authorization", "").partition(" ")
            if not (
                hmac.compare_digest(shown.encode(), token.encode()) and scheme.lower() == "bearer"
            ):
                headers = {"WWW-Authenticate": "Bearer"}
                refusal = PlainTextResponse("A bearer token is needed.", 401, headers)
                return await refusal(scope, receive, send)
        return await app(scope, receive, send)

    return guarded
