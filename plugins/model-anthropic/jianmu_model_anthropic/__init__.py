"""Claude for Jianmu, and any other model behind the Anthropic Messages API."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_model_anthropic.client import AnthropicClient

__all__ = ["AnthropicClient"]


def __getattr__(name: str) -> Any:
    # Every runtime imports this package, and most never make a client.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jianmu_model_anthropic.client import AnthropicClient

    return AnthropicClient
