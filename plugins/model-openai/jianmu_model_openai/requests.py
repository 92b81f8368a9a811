"""Messages and tools in the form of Chat Completions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jianmu_core import Message, Tool, ToolCall, is_parts
from jianmu_core.providers import Json, parts_of, text_of, to_json
from jianmu_model_openai.schemas import adapted


def messages_of(messages: Iterable[Message], extra_key: str) -> list[Json]:
    """Convert a transcript. Only the provider's fields under *extra_key* go with it."""
    sent: list[Json] = []
    # A result can hold only text, and nothing may come between results, so images follow the last.
    images: list[Json] = []
    for message in messages:
        if images and message.role != "tool":
            sent.append({"role": "user", "content": images})
            images = []
        if message.role == "tool":
            text = text_of(message.content)
            if shown := _images_of(message.content):
                text = f"{text}\n[The images of this result follow.]".lstrip()
                label = f"The images that tool call {message.tool_call_id} returned:"
                images += [{"type": "text", "text": label}, *shown]
            sent.append({"role": "tool", "tool_call_id": message.tool_call_id, "content": text})
        elif message.role == "assistant":
            sent += _assistant_turn(message, extra_key)
        elif message.role == "system":
            sent.append({"role": "system", "content": text_of(message.content)})
        else:
            sent.append({"role": "user", "content": _user_content(message.content)})
    if images:
        sent.append({"role": "user", "content": images})
    return sent


def add_stand_ins(sent: list[Json], demanded: set[str]) -> None:
    """Fill in the fields that a service demands of turns which another model made."""
    for turn in sent:
        if "reasoning_content" in demanded and turn["role"] == "assistant":
            turn.setdefault("reasoning_content", "")
        if "thought_signature" in demanded and "tool_calls" in turn:
            # Gemini signs the first call of a turn, and takes this word for a missing signature.
            unsigned = {"google": {"thought_signature": "skip_thought_signature_validator"}}
            turn["tool_calls"][0].setdefault("extra_content", unsigned)


def _assistant_turn(message: Message, extra_key: str) -> list[Json]:
    text = text_of(message.content)
    if not (text or message.tool_calls):
        return []  # Several services refuse an empty turn.
    turn = {**message.extra.get(extra_key, {}), "role": "assistant", "content": text or None}
    if message.tool_calls:
        turn["tool_calls"] = [_call(each, extra_key) for each in message.tool_calls]
    return [turn]


def _call(call: ToolCall, extra_key: str) -> Json:
    function = {"name": call.name, "arguments": to_json(call.arguments)}
    return {
        **call.extra.get(extra_key, {}),
        "id": call.id,
        "type": "function",
        "function": function,
    }


def _user_content(content: Any) -> str | list[Json]:
    """Text wherever that will do, since not every server takes a list."""
    if not _images_of(content):
        return text_of(content)
    return [_image(part) if part["type"] == "image" else part for part in parts_of(content)]


def _images_of(content: Any) -> list[Json]:
    if not is_parts(content):
        return []
    return [_image(part) for part in parts_of(content) if part["type"] == "image"]


def _image(part: dict[str, str]) -> Json:
    url = f"data:{part['media_type']};base64,{part['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def tools_of(tools: Iterable[Tool], simple: bool) -> list[Json]:
    """Describe *tools*. With *simple*, their schemas keep to what Gemini reads."""
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description,
                "parameters": adapted(tool.parameters, simple),
            },
        }
        for tool in tools
    ]


def tool_choice_of(choice: str | None) -> str | Json | None:
    """Convert `ModelRequest.tool_choice`."""
    if choice in (None, "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}
