"""Content as a model reads it: as text, labelled with its sender, measured and cut to size."""

from __future__ import annotations

import dataclasses
import html
import json
import re
from typing import Any

from jianmu_core import RUNTIME, USER, Message, is_parts, text_part

CHARS_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_IMAGE = 1500

_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
_LABEL_TAG = re.compile(r"<(?=\s*/?\s*message\b)", re.IGNORECASE)


def note(text: str) -> Message:
    """Something that the runtime tells the model."""
    return Message(text, RUNTIME)


def is_task(message: Message) -> bool:
    """Whether *message* is the agent's task. Mail has a `seq`, and may have any metadata."""
    return not message.seq and "task" in message.metadata


def is_ask(message: Message) -> bool:
    """Whether its sender waits for a reply."""
    return 0 < message.seq == message.ask_seq


def as_text(content: Any) -> str:
    """Text as it is, the text of parts, and anything else as JSON."""
    if type(content) is str:
        return content
    if is_parts(content):
        return "\n".join(part.get("text", "[an image]") for part in content)
    return _to_json(content)


def is_blank(content: Any) -> bool:
    """Whether *content* says nothing."""
    return content is None or (type(content) is str and not content.strip())


def estimate_tokens(message: Message) -> int:
    """About how many tokens a message takes. No tokenizer fits every model, so none is used."""
    content = message.content
    tokens = _TOKENS_PER_MESSAGE
    if type(content) is str:
        tokens += _tokens_in(content) if content else 0
    elif is_parts(content):
        tokens += sum(_tokens_in(p["text"]) if "text" in p else _TOKENS_PER_IMAGE for p in content)
    else:
        tokens += _tokens_in(as_text(content))
    for call in message.tool_calls:
        tokens += _TOKENS_PER_MESSAGE + _tokens_in(f"{call.name}{call.arguments}")
    return tokens


def _tokens_in(text: str) -> int:
    if text.isascii():
        return len(text) // CHARS_PER_TOKEN
    # A Chinese character is three bytes, and about one token.
    return len(text.encode("utf-8", "replace")) // 3


def cut(text: str, max_tokens: int) -> str:
    """Keep the start and the end of a long text, and say how much is missing."""
    if len(text) <= max_tokens or (tokens := _tokens_in(text)) <= max_tokens:
        return text
    kept = len(text) * max_tokens // tokens
    end = kept // 4
    gap = f"\n[... {len(text) - kept:,} of {len(text):,} characters were cut here ...]\n"
    return text[: kept - end] + gap + text[len(text) - end :]


def shown_result(result: Message, max_tokens: int) -> Message:
    """A tool's result as it goes into a prompt."""
    content = result.content
    if type(content) is int:
        content = str(content)
    elif type(content) is not str or len(content) > max_tokens:
        content = _cut_content(content, max_tokens)
    if content is result.content:
        return result
    return Message(content, None, "tool", result.metadata, [], result.tool_call_id, result.extra)


def shown_mail(mail: Message, max_tokens: int) -> Message:
    """Mail as it goes into a prompt. Only the user's own words go without a label."""
    content = _cut_content(mail.content, max_tokens)
    if mail.sender_id not in (None, USER) or mail.group_id or mail.topic:
        content = _labelled(mail, content)
    elif is_blank(content):
        content = "(an empty message)"
    return mail if content is mail.content else dataclasses.replace(mail, content=content)


def _cut_content(content: Any, max_tokens: int) -> Any:
    if type(content) is not list or not is_parts(content):
        return cut(as_text(content), max_tokens)
    share = max_tokens // (sum("text" in part for part in content) or 1)
    return [text_part(cut(part["text"], share)) if "text" in part else part for part in content]


def _labelled(mail: Message, content: Any) -> Any:
    facts = {
        "from": mail.sender_id,
        "group": mail.group_id,
        "topic": mail.topic,
        "kind": _kind(mail),
    }
    attributes = "".join(f' {key}="{html.escape(value)}"' for key, value in facts.items() if value)
    opening, closing = f"<message{attributes}>", "</message>"
    if type(content) is str:
        return f"{opening}\n{_defused(content)}\n{closing}"
    inner = [text_part(_defused(part["text"])) if "text" in part else part for part in content]
    return [text_part(opening), *inner, text_part(closing)]


def _kind(mail: Message) -> str | None:
    if is_task(mail):
        return "task"
    if is_ask(mail):
        return "question"
    return "answer" if mail.metadata.get("answer") is True else None


def _defused(text: str) -> str:
    """A sender must not be able to close its own label, and open another's."""
    return _LABEL_TAG.sub("&lt;", text)
