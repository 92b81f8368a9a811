"""Serving over standard input and output."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import sys
import threading
from collections.abc import Callable

import anyio
from mcp.server.stdio import stdio_server

from jianmu_mcp.server import TeamServer


class _Input(anyio.AsyncFile[str]):
    """Lines from the client. The SDK's own reader cannot be cancelled, so Ctrl-C would hang."""

    def __init__(self, wire: io.TextIOWrapper, on_end: Callable[[], None]) -> None:
        super().__init__(wire)
        self._on_end = on_end
        self._lines: asyncio.Queue[str] = asyncio.Queue()
        self._wanted = threading.Semaphore(0)
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._read, args=(wire, loop), daemon=True).start()

    def _read(self, wire: io.TextIOWrapper, loop: asyncio.AbstractEventLoop) -> None:
        while self._wanted.acquire():
            line = ""
            with contextlib.suppress(OSError):
                line = wire.readline()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._lines.put_nowait, line)

    async def readline(self) -> str:
        self._wanted.release()
        if not (line := await self._lines.get()):
            self._on_end()
        return line


def claim_standard_streams() -> tuple[io.TextIOWrapper, io.TextIOWrapper]:
    """Take the wire for ourselves, before any of the project's code can print to it or read it."""
    wire_in = os.fdopen(os.dup(0), encoding="utf-8", errors="replace")
    wire_out = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n")
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return wire_in, wire_out


async def serve_stdio(team: TeamServer, wire: tuple[io.TextIOWrapper, io.TextIOWrapper]) -> None:
    """Serve until the client closes our input, or until cancelled."""

    async def serve() -> None:
        streams = stdio_server(_Input(wire[0], team.stop), anyio.wrap_file(wire[1]))
        async with streams as (read, write):
            await team.server.run(read, write, team.server.create_initialization_options())

    async with team:
        serving = asyncio.create_task(serve())
        try:
            await asyncio.shield(serving)
        finally:
            # First, or the jobs would take the end of their calls for the client's cancelling.
            team.stop()
            serving.cancel()
            await asyncio.wait([serving])
