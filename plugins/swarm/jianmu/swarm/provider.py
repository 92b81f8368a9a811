"""The provider of the team tools."""

from __future__ import annotations

import functools
from typing import Any

from jianmu_core import AgentProfile, Tool


@functools.cache
def team_tools() -> tuple[Tool, ...]:
    """The 14 tools. Making their schemas needs pydantic, so it waits until a model wants them."""
    from jianmu.swarm.tools import TOOLS

    return TOOLS


class SwarmToolProvider:
    """Offers every agent the tools that create, message and control other agents.

    The tools act as whichever agent calls them, in that agent's own runtime.
    """

    def get_tools(self, profile: AgentProfile | Any = None) -> tuple[Tool, ...]:
        """The same tools for every agent."""
        return team_tools()
