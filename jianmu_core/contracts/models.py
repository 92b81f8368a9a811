"""What the kernel knows of language models: a request, a response and what it cost."""

from __future__ import annotations

import base64
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from jianmu_core.contracts.messages import Message, ToolCall

if TYPE_CHECKING:
    from jianmu_core.contracts.tools import Tool


@dataclass(slots=True)
class Usage:
    """What was spent. `cost` is None when no price is known."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    tool_calls: int = 0
    model_calls: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def add(self, other: Usage) -> None:
        """Add *other* to this total."""
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.tool_calls += other.tool_calls
        self.model_calls += other.model_calls
        if other.cost is not None:
            self.cost = (self.cost or 0.0) + other.cost


@dataclass(slots=True)
class ModelRequest:
    """One request to a model. A system prompt is a message with the role `"system"`."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str | None = None
    """None for the model's own choice, `"none"`, `"required"`, or a tool's name."""


@dataclass(slots=True)
class ModelResponse:
    """A model's answer, read-only. `extra` holds opaque fields for the same provider."""

    content: Any = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    extra: dict[str, Any] = field(default_factory=dict)
    finish_reason: str | None = None
    """`"stop"`, `"tool_calls"`, `"length"` or `"refusal"`, where the client knows."""


@dataclass(slots=True)
class ModelDelta:
    """A piece of streamed text. With `reset`, the text streamed so far is void."""

    text: str = ""
    reset: bool = False


class ModelClient(Protocol):
    """Anything that completes a request. Optional `model` and `provider` attributes name it."""

    async def complete(self, request: ModelRequest) -> ModelResponse:
        """Answer *request*. Raise `SetupError` when trying again cannot help."""


class StreamingModelClient(ModelClient, Protocol):
    """A client that can also stream."""

    def stream(self, request: ModelRequest) -> AsyncIterator[ModelDelta | ModelResponse]:
        """Yield deltas, and then the whole response."""


def text_part(text: str) -> dict[str, str]:
    """Text for content that is a list of parts."""
    return {"type": "text", "text": text}


def image_part(data: bytes, media_type: str = "image/png") -> dict[str, str]:
    """An image for content that is a list of parts."""
    return {"type": "image", "media_type": media_type, "data": base64.b64encode(data).decode()}


def is_parts(content: object) -> bool:
    """Whether *content* is a list of text and image parts, rather than ordinary JSON."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(part: object) -> bool:
    if not isinstance(part, dict) or not all(isinstance(value, str) for value in part.values()):
        return False
    if part.get("type") == "image":
        return part.keys() == {"type", "media_type", "data"}
    return part.get("type") == "text" and part.keys() == {"type", "text"}
