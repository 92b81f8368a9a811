"""The ReAct loop, skills and context builders."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_react.builders import Dedupe, Summarise, TokenBudget
    from jianmu_react.config import ReActConfig
    from jianmu_react.loop import Ending
    from jianmu_react.node import LLMNode
    from jianmu_react.prompts import PromptRuntime
    from jianmu_react.skill_node import SkillNode, SkillNodeConfig
    from jianmu_react.skills import Skill, load_skill
    from jianmu_react.toolbox import ProviderTools, Toolbox, ToolSpec

__all__ = [
    "Dedupe",
    "Ending",
    "LLMNode",
    "PromptRuntime",
    "ProviderTools",
    "ReActConfig",
    "Skill",
    "SkillNode",
    "SkillNodeConfig",
    "Summarise",
    "TokenBudget",
    "ToolSpec",
    "Toolbox",
    "load_skill",
]

_MODULES = ("builders", "prompts", "config", "toolbox", "loop", "node", "skills", "skill_node")


def __getattr__(name: str) -> Any:
    # Every runtime imports this package, and only those with a model need the loop.
    for module_name in _MODULES if name in __all__ else ():
        module = importlib.import_module(f"{__name__}.{module_name}")
        if hasattr(module, name):
            globals()[name] = getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
