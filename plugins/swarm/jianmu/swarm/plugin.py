"""The plugin's hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jianmu.swarm.provider import SwarmToolProvider
from jianmu_core import AgentRole, ToolProvider, hookimpl


@hookimpl(tryfirst=True)
def jianmu_tool_providers(config: Mapping[str, Any]) -> list[ToolProvider]:
    if config:
        from jianmu_core.config import Section, check_section

        # The plugin has no settings, and a key here must not pass for one.
        check_section(Section, config, "plugins", "swarm")
    return [SwarmToolProvider()]


@hookimpl
def jianmu_configured_role(name: str, definition: Any, project: Any) -> AgentRole:
    from jianmu.swarm.configured import configured_role

    return configured_role(name, definition, project)
