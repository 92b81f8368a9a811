"""One connection to a server, from its opening to its end.

The SDK's client must be opened and closed by the same task, so a link has a task of its own. Any
other task may call tools through it.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio
import anyio.abc
from mcp import Client, MCPError, types
from mcp.client.subscriptions import SubscriptionLost
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from jianmu_core import LimitError, __version__, describe_error
from jianmu_mcp.settings import ServerSettings
from jianmu_mcp.transports import Transport

MAX_TOOLS = 10_000
_LONGEST_PROBE = 10.0
_PAUSE_BETWEEN_LISTINGS = 0.2
_LONGEST_PAUSE_BETWEEN_SUBSCRIPTIONS = 60.0

logger = logging.getLogger("jianmu.mcp")


class Link:
    """Connects at once, and keeps the server's list of tools up to date until it ends."""

    def __init__(
        self,
        name: str,
        settings: ServerSettings,
        base: Path,
        on_tools: Callable[[list[types.Tool]], None],
    ) -> None:
        self._name, self._settings, self._on_tools = name, settings, on_tools
        self._transport = Transport(name, settings, base)
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + settings.connect_timeout)
        self._stale = asyncio.Event()
        self._reason: str | None = None
        self._closed = False
        self._client: Client | None = None
        """Set while calls can be made."""
        self.calls_in_flight = 0
        self._settled = asyncio.Event()
        """Set when the link is either fit for calls or wholly gone."""
        # The link outlives the tool call that opens it, and must not belong to its step or trace.
        self._task = asyncio.create_task(self._own(), context=contextvars.Context())

    async def ready(self) -> Client | None:
        """The client, once any listing has ended, or None once the link is wholly gone."""
        await self._settled.wait()
        if self._client is None:
            await asyncio.shield(self._task)
        return self._client

    def relist(self) -> None:
        """List the tools again, and end the link if the server does not answer."""
        self._stale.set()
        if self._client is not None:
            self._settled.clear()

    async def close(self) -> None:
        """End the link, and wait until its processes are gone."""
        self._closed = True
        self._end("It was closed.")
        await asyncio.shield(self._task)

    def explain(self, error: BaseException | None = None) -> str:
        """Why a call failed or the link ended, with what the server last said."""
        late = f"It did not answer within {self._settings.connect_timeout:g} s."
        reason = self._reason or (_described(error) if error else late)
        return self._transport.redacted("\n  ".join([reason, *self._transport.clues.copy()]))

    def _end(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._client = None
        if not self._task.done():
            self._settled.clear()
            self._scope.cancel()

    async def _own(self) -> None:
        try:
            with self._scope:
                client = Client(
                    self._transport.streams(lambda: self._end("The connection closed.")),
                    client_info=types.Implementation(name="jianmu", version=__version__),
                    message_handler=self._on_message,
                    cache=None,
                )
                async with client, anyio.create_task_group() as group:
                    await self._keep(client, group)
        except Exception as error:
            self._reason = self._reason or _described(error)
        finally:
            self._client = None
            self._settled.set()
        if self._scope.deadline == math.inf and not self._closed:
            logger.warning("Lost MCP server %r until its next call: %s", self._name, self.explain())

    async def _keep(self, client: Client, group: anyio.abc.TaskGroup) -> None:
        offered = client.server_capabilities.tools
        if offered and offered.list_changed and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            # Subscribe before listing, so that no change falls between the two.
            group.start_soon(self._subscribe, client)
            await self._stale.wait()
        self._stale.clear()
        self._on_tools(await _list_tools(client) if offered else [])
        self._scope.deadline = math.inf
        self._client = client
        try:
            while True:
                self._settled.set()
                if self._stale.is_set():
                    await asyncio.sleep(_PAUSE_BETWEEN_LISTINGS)
                await self._stale.wait()
                self._stale.clear()
                self._on_tools(await self._probe(client))
        finally:
            self._client = None
            self._settled.clear()

    async def _probe(self, client: Client) -> list[types.Tool]:
        patience = min(self._settings.timeout, _LONGEST_PROBE)
        while True:
            with anyio.move_on_after(patience):
                return await _list_tools(client)
            # A server that does one thing at a time is not hung while it works on a call.
            if not self.calls_in_flight:
                raise TimeoutError(f"It did not list its tools within {patience:g} s.")

    async def _on_message(self, message: Any) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.relist()

    async def _subscribe(self, client: Client) -> None:
        """Since protocol 2026-07-28, a server tells of changes only on a stream that we open."""
        pause = 1.0
        while True:
            with contextlib.suppress(MCPError, SubscriptionLost):
                async with client.listen(tools_list_changed=True) as changes:
                    self.relist()
                    async for _ in changes:
                        self.relist()
            self.relist()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_BETWEEN_SUBSCRIPTIONS)


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor: str | None = None
    seen: set[str | None] = set()
    while cursor not in seen and max(len(tools), len(seen)) <= MAX_TOOLS:
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        cursor = page.next_cursor
        if not cursor and len(tools) <= MAX_TOOLS:
            return tools
    raise LimitError(f"Its list of tools repeats a page, or is longer than {MAX_TOOLS:,}.")


def _described(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, MCPError) else describe_error(error)
