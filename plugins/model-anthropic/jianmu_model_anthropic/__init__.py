"""Claude for Jianmu, and any other model behind the Anthropic Messages API."""

from typing import TYPE_CHECKING

from jianmu_core import lazy_names

if TYPE_CHECKING:
    from jianmu_model_anthropic.client import AnthropicClient

__all__ = ["AnthropicClient"]

__getattr__ = lazy_names(__name__, {"AnthropicClient": "client"})
