"""Getting a tool call from a model that cannot be forced, or that writes its calls as text."""

from __future__ import annotations

import contextlib
import json

from jianmu_core import Message, ModelRequest, ModelResponse, ToolCall
from jianmu_core.providers.content import tool_call


def forces_a_call(request: ModelRequest) -> bool:
    """Whether the reply must be a tool call."""
    return request.tool_choice not in (None, "none")


def without_force(request: ModelRequest, misses: int) -> ModelRequest:
    """Ask in words for the call that the model refuses to be forced into."""
    wanted = "a tool" if request.tool_choice == "required" else f"the tool {request.tool_choice}"
    text = f"Reply by calling {wanted}." + " Any other reply cannot be used." * bool(misses)
    return ModelRequest([*request.messages, Message(text)], request.tools)


def misses_the_call(request: ModelRequest, response: ModelResponse) -> bool:
    """Whether to ask again. After a refusal or the token limit, that would end the same way."""
    if response.finish_reason in ("length", "refusal"):
        return False
    return not any(request.tool_choice in ("required", call.name) for call in response.tool_calls)


def take_written_calls(response: ModelResponse, reasoning: str) -> None:
    """Turn `<tool_call>` tags into calls: those of the answer, or if it is blank, the reasoning."""
    answer = response.content.strip()
    before, _, rest = (answer or reasoning).partition("<tool_call>")
    if response.finish_reason == "stop" and (calls := _written_calls(rest)):
        response.content = before.strip() if answer else ""
        response.tool_calls, response.finish_reason = calls, "tool_calls"


def _written_calls(text: str) -> list[ToolCall]:
    """The calls in the text after the first tag, up to where the model invents their results."""
    calls = []
    for written in text.split("<tool_call>"):
        inside, _, after = written.partition("</tool_call>")
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            fields = json.loads(inside)
            calls.append(tool_call(None, fields["name"], fields.get("arguments")))
        if after.strip():
            break
    return calls
