"""Opening the streams to one server, and keeping what could explain their failure."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import logging
import os
import shlex
import shutil
import sys
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, get_default_environment, stdio_client
from mcp.client.streamable_http import streamable_http_client

from jianmu_core import MAX_VALUE_SIZE, SetupError
from jianmu_mcp.redaction import Redactor, redacting_http_logs
from jianmu_mcp.settings import ServerSettings

_GUARD = str(Path(__file__).with_name("guard.py"))
_CLUES_KEPT = 12
_CLUE_LENGTH = 500
_LOG_LINE_LENGTH = 2**16

logger = logging.getLogger("jianmu.mcp")


class Transport:
    """One attempt to reach a server."""

    def __init__(self, name: str, settings: ServerSettings, base: Path) -> None:
        self._name, self._settings, self._base = name, settings, base
        self.redacted = Redactor(settings)
        self.clues: collections.deque[str] = collections.deque(maxlen=_CLUES_KEPT)
        """The last lines of the server's stderr, or its last HTTP error."""

    @contextlib.asynccontextmanager
    async def streams(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        """The SDK's pair of streams. It tells nobody when they end, so this calls *on_end*."""
        opened = self._http(self._settings.url) if self._settings.url else self._stdio()
        sender, receiver = anyio.create_memory_object_stream[Any]()

        async def relay(messages: Any) -> None:
            with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await sender.send(message)
                # If the client hung up first, it has a better reason to give.
                if sender.statistics().open_receive_streams:
                    on_end()

        async with sender, receiver, opened as (read, write), anyio.create_task_group() as group:
            group.start_soon(relay, read)
            yield receiver, write
            group.cancel_scope.cancel()

    @contextlib.asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        parameters = self._parameters()
        read_end, write_end = os.pipe()
        reader = threading.Thread(target=self._read_stderr, args=(read_end,), daemon=True)
        reader.start()
        try:
            with os.fdopen(write_end, "w") as stderr:
                async with stdio_client(parameters, errlog=stderr) as streams:
                    yield streams
        finally:
            with anyio.CancelScope(shield=True):
                await asyncio.to_thread(reader.join, 1)

    def _parameters(self) -> StdioServerParameters:
        settings = self._settings
        inherited = get_default_environment()
        if settings.inherit_env is not None:
            inherited = {key: os.environ[key] for key in settings.inherit_env if key in os.environ}
        env = inherited | settings.env
        cwd = self._base / (settings.cwd or Path()).expanduser()
        if not cwd.is_dir():
            raise SetupError(f"Its cwd, {cwd}, is not a folder.")
        words = [*_resolved(list(settings.command), cwd, env), *settings.args]
        if os.name == "posix":
            guard = [sys.executable, "-I", "-S", _GUARD, str(os.getpid()), json.dumps(list(env))]
            words = guard + words
        return StdioServerParameters(command=words[0], args=words[1:], env=env, cwd=cwd)

    def _read_stderr(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as stderr:
            while line := stderr.readline(_LOG_LINE_LENGTH):
                if text := self.redacted(line.rstrip()):
                    self.clues.append(text[:_CLUE_LENGTH])
                    logger.debug("%s: %s", self._name, text)

    @contextlib.asynccontextmanager
    async def _http(self, url: str) -> AsyncIterator[Any]:
        def client(**_: Any) -> httpx2.AsyncClient:
            return httpx2.AsyncClient(
                headers={name: value.strip() for name, value in self._settings.headers.items()},
                # A call has its own time-out, and a stream of notifications may be quiet for days.
                timeout=httpx2.Timeout(self._settings.connect_timeout, read=None, pool=None),
                event_hooks={"response": [self._note_status]},
            )

        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(redacting_http_logs(self.redacted))
            if self._settings.uses_sse:
                opened = sse_client(
                    url,
                    httpx_client_factory=client,  # type: ignore[arg-type]
                    max_sse_event_size=MAX_VALUE_SIZE,
                )
            else:
                opened = streamable_http_client(
                    url,
                    http_client=await stack.enter_async_context(client()),
                    max_sse_event_size=MAX_VALUE_SIZE,
                    keep_open_on_network_error=True,
                )
            yield await stack.enter_async_context(opened)

    async def _note_status(self, response: httpx2.Response) -> None:
        """The SDK's errors leave the status out, and a 401 is what the user needs to see."""
        if response.request.method == "POST":
            self.clues.clear()
            if response.is_error:
                self.clues.append(f"HTTP {response.status_code} {response.reason_phrase}")


def _resolved(command: list[str], cwd: Path, env: dict[str, str]) -> list[str]:
    """*command* with its program's full path. One string may be a whole command line."""
    # An editor or a service manager starts Jianmu without activating its virtual environment.
    search = os.pathsep.join(
        [env.get("PATH") or os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    )

    def find(program: str) -> str | None:
        if Path(program).name == program:
            return shutil.which(program, path=search)
        return shutil.which(str(cwd / Path(program).expanduser()))

    if len(command) == 1 and find(command[0]) is None and os.name == "posix":
        command = shlex.split(command[0]) or command
    if (program := find(command[0])) is None:
        raise SetupError(f"The program {command[0]!r} was not found, or is not executable.")
    return [program, *command[1:]]
