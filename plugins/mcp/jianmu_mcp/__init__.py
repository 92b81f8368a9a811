"""The Model Context Protocol in both directions: servers' tools for agents, and teams as tools."""

from typing import TYPE_CHECKING

from jianmu_core import lazy_names

if TYPE_CHECKING:
    from jianmu_mcp.errors import MCPConnectionError, MCPToolError
    from jianmu_mcp.names import tool_name
    from jianmu_mcp.provider import MCPToolProvider
    from jianmu_mcp.server import TeamServer

__all__ = ["MCPConnectionError", "MCPToolError", "MCPToolProvider", "TeamServer", "tool_name"]

_MODULES = {
    "MCPConnectionError": "errors",
    "MCPToolError": "errors",
    "MCPToolProvider": "provider",
    "TeamServer": "server",
    "tool_name": "names",
}

__getattr__ = lazy_names(__name__, _MODULES)
