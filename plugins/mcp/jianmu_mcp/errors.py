"""The errors of a call to an MCP server."""

from jianmu_core import EffectError


class MCPToolError(EffectError):
    """The server answered, and said that the call failed."""


class MCPConnectionError(EffectError):
    """The server could not be reached or was lost. The text says whether the call may have run."""
