"""Message content and tool calls, on their way to and from a provider."""

from __future__ import annotations

import json
import uuid
from typing import Any

from jianmu_core import ToolCall, is_parts, json_value, text_part

Json = dict[str, Any]

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def parts_of(content: Any) -> list[dict[str, str]]:
    """Any content as text and image parts. An image that providers refuse becomes a note."""
    if not is_parts(content):
        return [text_part(text_of(content))]
    return [
        part
        if part["type"] == "text" or part["media_type"] in _IMAGE_TYPES
        else text_part(f"[An image of type {part['media_type']}, which cannot be shown.]")
        for part in content
    ]


def text_of(content: Any) -> str:
    """Any content as text, without its images."""
    if isinstance(content, str):
        return content
    if is_parts(content):
        return "\n".join(part["text"] for part in parts_of(content) if part["type"] == "text")
    return "" if content is None else to_json(content)


def tool_call(id: Any, name: Any, arguments: Any, *, cut_off: bool = False) -> ToolCall:
    """A call from a reply. Unusable arguments are left out, and `extra` says what was wrong."""
    call = ToolCall(str(id or new_call_id()), str(name or "unnamed"))
    try:
        if cut_off:
            raise ValueError("the reply reached its token limit before the call was complete")
        if isinstance(arguments, str):
            arguments = json.loads(arguments) if arguments.strip() else None
        if not isinstance(arguments, dict | None):
            raise ValueError("the arguments must be a JSON object")
        # What the store would refuse, such as NaN, must go back to the model too.
        call.arguments = json_value(arguments or {}, "arguments")
    except (ValueError, RecursionError) as error:
        call.extra["invalid_arguments"] = str(error)
    return call


def new_call_id() -> str:
    """An id for a call that came without a usable one."""
    return f"call_{uuid.uuid4().hex[:24]}"
