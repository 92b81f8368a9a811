"""Reading a reply of the Messages API, whole or streamed."""

from __future__ import annotations

from jianmu_core import ModelResponse
from jianmu_core.providers import AttemptError, Json, Tokens, tool_call

_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_FIELDS_OF_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "input"),
}
"""For each kind of delta, the field that carries it and the block's field that it extends."""


class MessagesExchange:
    """A request's body, and the reply as it arrives."""

    def __init__(self, body: Json, extra_key: str, is_fresh: bool) -> None:
        self.body = body
        self._extra_key = extra_key
        self._is_fresh = is_fresh
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._usage: Json = {}
        self._stop_reason: str | None = None

    def feed(self, event: Json) -> str:
        """Take an event, and return the text that it adds to the answer."""
        match event.get("type"):
            case "message_start":
                self._usage = event["message"].get("usage") or {}
            case "content_block_start":
                self._blocks[event["index"]] = block = event["content_block"]
                if block["type"] == "text":
                    return self._extend(event["index"], "text", block.get("text") or "")
            case "content_block_delta" if event["delta"]["type"] in _FIELDS_OF_DELTAS:
                carrier, name = _FIELDS_OF_DELTAS[event["delta"]["type"]]
                return self._extend(event["index"], name, event["delta"][carrier])
            case "message_delta":
                self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
                # These counts are totals, and the ones that did not change are absent or null.
                self._usage |= {k: v for k, v in (event.get("usage") or {}).items() if v}
        return ""

    def _extend(self, index: int, name: str, piece: str) -> str:
        self._pieces.setdefault((index, name), []).append(piece)
        return piece if name == "text" else ""

    def assembled(self) -> Json | None:
        """The events as a whole reply, or None if they stopped short."""
        if self._stop_reason is None:
            return None
        for (index, name), pieces in self._pieces.items():
            if whole := "".join(pieces):
                self._blocks[index][name] = whole
        content = [self._blocks[index] for index in sorted(self._blocks)]
        return {"content": content, "stop_reason": self._stop_reason, "usage": self._usage}

    def read(self, reply: Json) -> tuple[ModelResponse, Tokens | None]:
        """Convert a whole reply."""
        if reply.get("stop_reason") == "schema_enforcement_failed":
            raise AttemptError("the reply did not match its schema")
        reason = _FINISH_REASONS.get(reply.get("stop_reason") or "")
        blocks = reply["content"] or []
        response = ModelResponse("".join(b["text"] for b in blocks if b["type"] == "text"))
        for block in blocks:
            if block["type"] == "tool_use" and reason != "refusal":
                # The input of a call that was cut off parses, and lacks the rest of its fields.
                is_cut = reason == "length" and block is blocks[-1]
                call = tool_call(block.get("id"), block["name"], block["input"], cut_off=is_cut)
                response.tool_calls.append(call)
        kept: Json = {"fresh": True} if self._is_fresh else {}
        if any(block["type"] not in ("text", "tool_use") for block in blocks):
            kept["layout"] = [_in_layout(block) for block in blocks]
        if kept:
            response.extra[self._extra_key] = kept
        response.finish_reason = reason or ("tool_calls" if response.tool_calls else "stop")
        return response, _tokens(reply.get("usage") or {})


def _in_layout(block: Json) -> Json:
    """Text and calls are stored once, in the message, where middleware can change them."""
    if block["type"] == "text":
        return {"type": "text", "length": len(block["text"])}
    return {"type": "tool_use"} if block["type"] == "tool_use" else block


def _tokens(usage: Json) -> Tokens | None:
    read = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    total = (usage.get("input_tokens") or 0) + read + written
    return Tokens(total, usage.get("output_tokens") or 0, read, written) if total else None
