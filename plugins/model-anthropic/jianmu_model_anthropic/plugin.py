"""The plugin's hooks."""

from collections.abc import Callable, Mapping
from typing import Any

from jianmu_core import ModelClient, hookimpl


@hookimpl
def jianmu_model_clients(config: Mapping[str, Any]) -> dict[str, Callable[..., ModelClient]]:
    """Offer `"anthropic:NAME"`."""
    from jianmu_model_anthropic.client import AnthropicClient

    AnthropicClient.check_no_settings(config)
    return {"anthropic": AnthropicClient}
