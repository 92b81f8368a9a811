"""The Model Context Protocol in both directions: servers' tools for agents, and teams as tools."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_mcp.errors import MCPConnectionError, MCPToolError
    from jianmu_mcp.names import tool_name
    from jianmu_mcp.provider import MCPToolProvider
    from jianmu_mcp.server import TeamServer

__all__ = ["MCPConnectionError", "MCPToolError", "MCPToolProvider", "TeamServer", "tool_name"]

# Every runtime imports this package, so its modules load only when they are used.
_MODULES = {
    "MCPConnectionError": "errors",
    "MCPToolError": "errors",
    "MCPToolProvider": "provider",
    "TeamServer": "server",
    "tool_name": "names",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
