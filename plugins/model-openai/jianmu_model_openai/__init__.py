"""Chat Completions models for Jianmu: OpenAI, and the many servers that speak its protocol."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_model_openai.client import OpenAIClient

__all__ = ["OpenAIClient"]


def __getattr__(name: str) -> Any:
    # Every runtime imports this package, and most never make a client.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jianmu_model_openai.client import OpenAIClient

    return OpenAIClient
