"""Chat Completions models for Jianmu: OpenAI, and the many servers that speak its protocol."""

from typing import TYPE_CHECKING

from jianmu_core import lazy_names

if TYPE_CHECKING:
    from jianmu_model_openai.client import OpenAIClient

__all__ = ["OpenAIClient"]

__getattr__ = lazy_names(__name__, {"OpenAIClient": "client"})
