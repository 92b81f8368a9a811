"""The entry point. Nothing else is imported until a project names a server."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jianmu_core import ToolProvider, hookimpl


@hookimpl
def jianmu_tool_providers(runtime: Any, config: Mapping[str, Any]) -> list[ToolProvider]:
    """Offer the tools of the servers in the runtime's `mcp` option."""
    if not config:
        return []
    from jianmu_core.config import check_section
    from jianmu_mcp.provider import MCPToolProvider
    from jianmu_mcp.settings import PluginSection

    servers = check_section(PluginSection, config, "plugins", "mcp").servers
    if isinstance(servers, MCPToolProvider):
        return [servers]
    return [MCPToolProvider(servers or {}, base_dir=runtime.options.project_dir)]


@hookimpl
def jianmu_commands() -> dict[str, Any]:
    """Add `jianmu mcp`."""
    from jianmu_mcp.cli import app

    return {"mcp": app}
