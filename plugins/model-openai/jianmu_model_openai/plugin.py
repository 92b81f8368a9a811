"""The plugin's hooks."""

from collections.abc import Callable, Mapping
from typing import Any

from jianmu_core import ModelClient, hookimpl


@hookimpl
def jianmu_model_clients(config: Mapping[str, Any]) -> dict[str, Callable[..., ModelClient]]:
    """Offer `"openai:NAME"`."""
    from jianmu_model_openai.client import OpenAIClient

    OpenAIClient.check_no_settings(config)
    return {"openai": OpenAIClient}
