"""Prompts, arguments and results as attributes of a bounded size."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from jianmu_core import Message, ModelResponse, is_parts

MAX_TEXT = 4_000
"""The most bytes that are kept of one text."""
MAX_MESSAGES = 16_000
"""The bytes of a prompt's newest messages after which older ones are left out."""


def text_of(value: Any) -> str:
    """Any value as short text. One lone surrogate would cost the whole batch of spans."""
    if is_parts(value):
        value = "\n".join(part.get("text", "[image]") for part in value)
    text = value if isinstance(value, str) else _json(value)
    raw = text[: MAX_TEXT + 1].encode(errors="replace")
    return raw[:MAX_TEXT].decode(errors="ignore") + ("…" if len(raw) > MAX_TEXT else "")


def input_messages(messages: Sequence[Message]) -> str:
    """The end of a prompt, in the form that the GenAI conventions give."""
    newest_first: list[str] = []
    size = 0
    for message in reversed(messages):
        if message.tool_call_id is None:
            parts = _parts(message)
        else:
            call_id, result = text_of(message.tool_call_id), text_of(message.content)
            parts = [{"type": "tool_call_response", "id": call_id, "response": result}]
        entry = _json({"role": text_of(message.role), "parts": parts})
        size += len(entry.encode())
        if newest_first and size > MAX_MESSAGES:
            break
        newest_first.append(entry)
    return f"[{', '.join(reversed(newest_first))}]"


def output_messages(response: ModelResponse) -> str:
    """A response, in the form that the GenAI conventions give."""
    reason = response.finish_reason or ("tool_calls" if response.tool_calls else "stop")
    entry = {"role": "assistant", "parts": _parts(response), "finish_reason": text_of(reason)}
    return _json([entry])


def _parts(message: Message | ModelResponse) -> list[dict[str, str]]:
    said = message.content not in (None, "")
    parts = [{"type": "text", "content": text_of(message.content)}] if said else []
    for call in message.tool_calls:
        fields = {"id": call.id, "name": call.name, "arguments": call.arguments}
        parts.append({"type": "tool_call", **{key: text_of(each) for key, each in fields.items()}})
    return parts


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        # Tracing must not be what fails a call, whatever the call gave.
        return f"<{type(value).__name__}>"
