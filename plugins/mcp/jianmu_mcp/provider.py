"""`MCPToolProvider`: the tools of MCP servers, for agents."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jianmu_core import AgentProfile, Tool
from jianmu_mcp.settings import read_servers

if TYPE_CHECKING:
    from jianmu_mcp.remote import RemoteServer


class MCPToolProvider:
    """Offers each tool of each server as `SERVER__TOOL`.

    *servers* maps names to settings, or is an `mcpServers` document or the path of one. Relative
    paths start from *base_dir*. Teams may share a provider, and so its servers: they are opened
    by the first `initialize` and closed by the last `close`.
    """

    def __init__(
        self,
        servers: Mapping[str, Any] | str | os.PathLike[str],
        *,
        base_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._base = Path(base_dir or ".").absolute()
        self._settings = read_servers(servers, self._base)
        self._servers: list[RemoteServer] = []
        self._users = 0
        self._changing = asyncio.Lock()

    def get_tools(self, profile: AgentProfile | None = None) -> list[Tool]:
        """The tools that the servers last listed. Every agent gets the same ones."""
        return [tool for server in self._servers for tool in server.tools]

    async def initialize(self) -> None:
        """Open all the servers at once. If one fails, close the rest and raise `SetupError`."""
        async with self._changing:
            if not self._users:
                await self._open()
            self._users += 1

    async def close(self) -> None:
        """Undo one `initialize`."""
        async with self._changing:
            self._users = max(0, self._users - 1)
            if not self._users:
                await self._close()

    async def __aenter__(self) -> Self:
        await self.initialize()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _open(self) -> None:
        from jianmu_mcp.remote import RemoteServer

        self._servers = [RemoteServer(*each, self._base) for each in self._settings.items()]
        try:
            await asyncio.gather(*(server.open() for server in self._servers))
        except BaseException:
            await self._close()
            raise

    async def _close(self) -> None:
        servers, self._servers = self._servers, []
        await asyncio.gather(*(server.close() for server in servers))
