"""Serving the page and its API on the loopback interface."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import mimetypes
import re
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from jianmu_core import ConfigError, MessageStore
from jianmu_studio.api import Api
from jianmu_studio.guard import Guard

_STATIC = Path(__file__).with_name("static")


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the program that Studio runs in."""
        yield


def _import_map_hash() -> str:
    """An import map must be inline, so the page's policy allows this one script by its hash."""
    page = (_STATIC / "index.html").read_text(encoding="utf-8")
    (script,) = re.findall(r'<script type="importmap">(.*?)</script>', page)
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


@contextlib.asynccontextmanager
async def serve(
    store: MessageStore, session_id: str | None = None, port: int = 0
) -> AsyncIterator[str]:
    """Serve Studio for the length of the block, and give its link, which holds a new token.

    The page opens on *session_id*, or else on the latest session. Port 0 is any free one.
    """
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ConfigError(f"Studio cannot use port {port}: {error.strerror}.") from None
    # Windows' registry can call scripts plain text, which a browser refuses to run as modules.
    mimetypes.add_type("text/javascript", ".js")
    port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
    api = Api(store, session_id)
    routes = [
        Mount(f"/{token}/api", routes=api.routes),
        Mount(f"/{token}", StaticFiles(directory=_STATIC, html=True)),
    ]
    app = Guard(Starlette(routes=routes), token, port, _import_map_hash())
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # Every path holds the token.
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://127.0.0.1:{port}/{token}/"
    finally:
        server.should_exit = True
        await serving
        api.close()
        listener.close()
