"""The plugin's hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jianmu_core import ContextBuilder, hookimpl
from jianmu_react.builders import Dedupe, Summarise, TokenBudget
from jianmu_react.prompts import PromptRuntime


@hookimpl
def jianmu_context_builders() -> Mapping[str, Callable[..., ContextBuilder]]:
    return {"token_budget": TokenBudget, "dedupe": Dedupe, "summarise": Summarise}


@hookimpl
def jianmu_prompt_runtime(runtime: Any, config: Mapping[str, Any]) -> PromptRuntime:
    if not config:
        return PromptRuntime(runtime=runtime)
    from jianmu_react.settings import checked

    return PromptRuntime(runtime=runtime, **checked(config))
