"""Reading a Chat Completions reply, whole or streamed."""

from __future__ import annotations

import json
from typing import Any

from jianmu_core import ModelResponse, ToolCall
from jianmu_core.providers import AttemptError, Json, Tokens, new_call_id, text_of, tool_call

REASONING_FIELDS = ("reasoning_content", "reasoning")
_RETURNED_FIELDS = (*REASONING_FIELDS, "reasoning_details", "thinking_blocks", "extra_content")
"""The fields of a message that its service wants back. It may refuse the others that it sent."""
_CALL_FIELDS = ("id", "index", "type", "function")
_FINISH_REASONS = {"length": "length", "model_length": "length", "content_filter": "refusal"}
_FAILED = ("error", "abort", "insufficient_system_resource")


class ChatExchange:
    """A request's body, and the reply as it arrives."""

    def __init__(self, body: Json, extra_key: str) -> None:
        self.body = body
        self._extra_key = extra_key
        self._pieces: dict[str, list[Any]] = {}
        self._calls = _StreamedCalls()
        self._finish_reason: str | None = None
        self._usage: Json | None = None

    def feed(self, event: Json) -> str:
        """Take a chunk, and return the text that it adds to the answer."""
        self._usage = event.get("usage") or self._usage
        if not event.get("choices") or event["choices"][0].get("index"):
            return ""
        choice = event["choices"][0]
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = choice.get("delta") or {}
        for fragment in delta.get("tool_calls") or ():
            self._calls.add(fragment)
        delta["content"] = _visible(delta.get("content"))
        for name in ("content", "refusal", *_RETURNED_FIELDS):
            if delta.get(name) is not None:
                self._pieces.setdefault(name, []).append(delta[name])
        return str(delta["content"] or delta.get("refusal") or "")

    def assembled(self) -> Json | None:
        """The chunks as a whole reply, or None if they stopped short."""
        if self._finish_reason is None:
            return None
        message = {name: _joined(pieces) for name, pieces in self._pieces.items()}
        message["tool_calls"] = self._calls.whole()
        choice = {"message": message, "finish_reason": self._finish_reason}
        return {"choices": [choice], "usage": self._usage}

    def read(self, reply: Json) -> tuple[ModelResponse, Tokens | None]:
        """Convert a whole reply."""
        if not reply["choices"]:
            raise AttemptError("the reply has no choices")
        choice = reply["choices"][0]
        message = choice.get("message") or {}
        given = choice.get("finish_reason") or ""
        if given in _FAILED:
            raise AttemptError(f"the server gave up on the reply ({given})")
        # Gemini writes its reason after a colon, as in "content_filter: SAFETY".
        reason = "refusal" if message.get("refusal") else _FINISH_REASONS.get(given.split(":")[0])
        response = ModelResponse(_visible(message.get("content")) or message.get("refusal") or "")
        fields = {name: message[name] for name in _RETURNED_FIELDS if message.get(name) is not None}
        if fields:
            response.extra[self._extra_key] = fields
        if reason != "refusal":
            response.tool_calls = self._calls_of(message, cut_off=reason == "length")
        # Some servers say "stop" after a call, and some "tool_calls" without one.
        response.finish_reason = reason or ("tool_calls" if response.tool_calls else "stop")
        return response, _tokens(reply.get("usage") or {})

    def _calls_of(self, message: Json, cut_off: bool) -> list[ToolCall]:
        calls: dict[str, ToolCall] = {}
        given = message.get("tool_calls") or []
        for each in given:
            function = each.get("function") or {}
            arguments = function.get("arguments")
            is_cut = cut_off and each is given[-1] and not _is_json(arguments)
            call = tool_call(each.get("id"), function.get("name"), arguments, cut_off=is_cut)
            if call.id in calls:
                call.id = new_call_id()
            if fields := _own_fields(each):
                call.extra[self._extra_key] = fields
            calls[call.id] = call
        return list(calls.values())


class _StreamedCalls:
    """Sorts fragments into calls. Servers repeat or leave out the id, the index and the name."""

    def __init__(self) -> None:
        self._calls: list[Json] = []
        self._by_id: dict[str, Json] = {}
        self._by_index: dict[int | None, Json] = {}

    def add(self, fragment: Json) -> None:
        call_id, index = fragment.get("id"), fragment.get("index")
        function = fragment.get("function") or {}
        call = self._continued(call_id, index, function.get("name"))
        if call is None:
            call = {"id": None, "index": index, "function": {"name": None, "arguments": [""]}}
            self._calls.append(call)
        call["id"] = call["id"] or call_id
        call["function"]["name"] = call["function"]["name"] or function.get("name")
        if piece := text_of(function.get("arguments")):
            call["function"]["arguments"].append(piece)
        call.update(_own_fields(fragment))
        self._by_index[index] = self._by_index[None] = call
        if call_id:
            self._by_id[call_id] = call

    def _continued(self, call_id: str | None, index: int | None, name: str | None) -> Json | None:
        """The call that a fragment belongs to, or None if it starts one."""
        at_index = self._by_index.get(index)
        if at_index is not None and call_id and at_index["id"] == call_id:
            return at_index
        if call_id in self._by_id:
            call = self._by_id[call_id]
            return None if name and index not in (None, call["index"]) else call
        if at_index is None or not (name and at_index["function"]["name"]):
            return at_index
        if call_id or name != at_index["function"]["name"]:
            return None
        pieces = at_index["function"]["arguments"]
        is_finished = pieces[-1].rstrip().endswith("}") and _is_json("".join(pieces))
        return None if is_finished else at_index

    def whole(self) -> list[Json]:
        for call in self._calls:
            call["function"]["arguments"] = "".join(call["function"]["arguments"])
        return self._calls


def _own_fields(call: Json) -> Json:
    return {k: v for k, v in call.items() if k not in _CALL_FIELDS and v is not None}


def _is_json(arguments: Any) -> bool:
    try:
        json.loads(text_of(arguments))
    except (ValueError, RecursionError):
        return False
    return True


def _visible(content: Any) -> str:
    """Mistral's reasoning models send a list of chunks, of which some are text."""
    if isinstance(content, list):
        return "".join(each["text"] for each in content if each.get("type") == "text")
    return text_of(content)


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], str):
        return "".join(pieces)
    if isinstance(pieces[0], dict):
        return {key: value for piece in pieces for key, value in piece.items()}
    blocks: list[Json] = []
    for block in (block for piece in pieces for block in piece):
        key = next((each for each in ("text", "summary", "thinking") if each in block), None)
        last = blocks[-1] if blocks else {}
        same = all(last.get(each) == block.get(each) for each in ("type", "index"))
        if blocks and same and not last.get("signature") and (key or "signature" in block):
            # A signature covers its block's whole text, and arrives with the last piece.
            text = {key: (last.get(key) or "") + (block[key] or "")} if key else {}
            last.update({k: v for k, v in block.items() if v} | text)
        else:
            blocks.append(block)
    return blocks


def _tokens(usage: Json) -> Tokens | None:
    prompt = usage.get("prompt_tokens")
    if not prompt:
        return None
    details = usage.get("prompt_tokens_details") or {}
    # Gemini counts thinking in the total alone.
    output = max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - prompt)
    cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0
    return Tokens(prompt, output, cached, details.get("cache_write_tokens") or 0)
