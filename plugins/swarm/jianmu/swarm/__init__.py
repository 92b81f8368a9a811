"""Model-driven roles and the team tools, with the public names of the kernel and of the loop."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import jianmu_core
import jianmu_react
from jianmu.swarm.provider import SwarmToolProvider
from jianmu_core import *  # noqa: F403

if TYPE_CHECKING:
    from jianmu.swarm.node import SwarmNode
    from jianmu.swarm.roles import SwarmRole
    from jianmu_react import *  # noqa: F403

__all__ = ["SwarmNode", "SwarmRole", "SwarmToolProvider"]
__all__ += jianmu_core.__all__
__all__ += jianmu_react.__all__

# Every runtime imports this package, so these load when they are first used.
_HOMES = {
    "SwarmNode": "jianmu.swarm.node",
    "SwarmRole": "jianmu.swarm.roles",
    "InMemoryMessageStore": "jianmu_store_memory",
    "FileCheckpointer": "jianmu_checkpoint_file",
    "MCPToolProvider": "jianmu_mcp",
    **dict.fromkeys(jianmu_react.__all__, "jianmu_react"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES[name]
    try:
        module = importlib.import_module(home)
    except ModuleNotFoundError as error:
        if error.name != home:
            raise
        raise ImportError(f"{name} needs the plugin {home.replace('_', '-')}.") from error
    return getattr(module, name)
