"""Messages and tools in the form of the Messages API."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from jianmu_core import Message, Tool
from jianmu_core.providers import Json, object_schema, parts_of, text_of

_ILLEGAL_IN_AN_ID = re.compile(r"[^A-Za-z0-9_-]")


def conversation_of(messages: Sequence[Message], extra_key: str, forgets: bool) -> Json:
    """The `system` and `messages` fields. With *forgets*, all thinking so far is left out."""
    system: list[str] = []
    turns: list[Json] = []
    ids = _CallIds()
    thinks_from = len(messages) if forgets else _last_fresh_start(messages, extra_key)
    for number, message in enumerate(messages):
        if message.role == "system":
            system.append(text_of(message.content))
            continue
        if message.role == "assistant":
            kept = message.extra.get(extra_key, {}) if number >= thinks_from else {}
            role, blocks = "assistant", _assistant_blocks(message, kept.get("layout", ()), ids)
        elif message.role == "tool":
            role, blocks = "user", [_result(message, ids)]
        else:
            role, blocks = "user", _blocks(message.content)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    # Newer models refuse a last turn of their own, and older ones would complete its text.
    if not turns or turns[-1]["role"] == "assistant":
        turns.append({"role": "user", "content": _blocks("Continue.")})
    return {"system": "\n\n".join(system).strip() or None, "messages": turns}


def _last_fresh_start(messages: Sequence[Message], extra_key: str) -> int:
    """Where the last reply stands that was made without the thinking before it."""
    fresh = (n for n, each in enumerate(messages) if "fresh" in each.extra.get(extra_key, ()))
    return max(fresh, default=0)


class _CallIds:
    """Ids must be plain and unique in a conversation, which another provider's may not be."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._latest: dict[str | None, str] = {}

    def for_call(self, given: str) -> str:
        sent = _ILLEGAL_IN_AN_ID.sub("_", given)
        while not sent or sent in self._used:
            sent += f"_{len(self._used)}"
        self._used.add(sent)
        self._latest[given] = sent
        return sent

    def for_result(self, given: str | None) -> str | None:
        return self._latest.get(given, given)


def _assistant_blocks(message: Message, layout: Iterable[Json], ids: _CallIds) -> list[Json]:
    """The turn's blocks in their first order. *layout* has a gap for each text and call."""
    text = text_of(message.content)
    calls = (
        {
            "type": "tool_use",
            "id": ids.for_call(each.id),
            "name": each.name,
            "input": each.arguments,
        }
        for each in message.tool_calls
    )
    blocks: list[Json] = []
    for block in layout:
        if block["type"] == "text":
            blocks += _blocks(text[: block["length"]])
            text = text[block["length"] :]
        elif block["type"] != "tool_use":
            blocks.append(block)
        elif call := next(calls, None):
            blocks.append(call)
    blocks += [*_blocks(text), *calls]
    has_substance = any(block["type"] in ("text", "tool_use") for block in blocks)
    return blocks if has_substance else []


def _result(message: Message, ids: _CallIds) -> Json:
    result = {
        "type": "tool_result",
        "tool_use_id": ids.for_result(message.tool_call_id),
        "content": _blocks(message.content) or _blocks("(no output)"),
    }
    return {**result, "is_error": True} if message.metadata.get("is_error") else result


def _blocks(content: Any) -> list[Json]:
    """The API refuses a text block that is blank."""
    blocks: list[Json] = []
    for part in parts_of(content):
        if part["type"] == "image":
            source = {"type": "base64", "media_type": part["media_type"], "data": part["data"]}
            blocks.append({"type": "image", "source": source})
        elif part["text"].strip():
            blocks.append(part)
    return blocks


def tools_of(tools: Iterable[Tool]) -> list[Json]:
    """Describe *tools*."""
    return [
        {
            "name": tool.name,
            "description": tool.description,
            "input_schema": object_schema(tool.parameters),
        }
        for tool in tools
    ]


def tool_choice_of(choice: str | None) -> Json | None:
    """Convert `ModelRequest.tool_choice`."""
    if choice is None:
        return None
    if choice in ("none", "required"):
        return {"type": "any" if choice == "required" else "none"}
    return {"type": "tool", "name": choice}
