"""The entry point. Nothing else is imported until an agent has a sandbox."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jianmu_core import AgentProfile, Constraints, Tool, hookimpl


class SandboxToolProvider:
    """Offers each agent the tools that its sandbox allows."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime

    def get_tools(self, profile: AgentProfile) -> list[Tool]:
        """No tools, unless the agent has a sandbox."""
        if (profile.metadata.get("constraints") or {}).get("sandbox") is None:
            return []
        from jianmu_sandbox.agents import rights_of
        from jianmu_sandbox.tools import tools_for

        return tools_for(rights_of(self._runtime, profile))


@hookimpl
def jianmu_tool_providers(runtime: Any, config: Mapping[str, Any]) -> list[SandboxToolProvider]:
    """Offer the tools. Settings are checked now, so that a mistake is not found at some spawn."""
    if config:
        _bubblewrap(config)
    for name, role in runtime.roles.items():
        constraints = getattr(role, "constraints", None)
        if constraints is not None and (given := Constraints.of(constraints).sandbox) is not None:
            from jianmu_sandbox.agents import check_role

            check_role(runtime, name, given)
    return [SandboxToolProvider(runtime)]


@hookimpl
def jianmu_sandbox(runtime: Any, profile: AgentProfile, config: Mapping[str, Any]) -> Any:
    """Make `ctx.sandbox`."""
    from jianmu_sandbox.agents import base_dir, private_of, stored_policy
    from jianmu_sandbox.policy import Policy
    from jianmu_sandbox.sandbox import Sandbox

    base, program = base_dir(runtime), _bubblewrap(config)
    policy = Policy.from_json(stored_policy(runtime, profile), base)
    return Sandbox(policy, str(base / program) if "/" in program else program, private_of(runtime))


def _bubblewrap(config: Mapping[str, Any]) -> str:
    from jianmu_core.config import check_section
    from jianmu_sandbox.spec import PluginSection

    return check_section(PluginSection, config, "plugins", "sandbox").bubblewrap
