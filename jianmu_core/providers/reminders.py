"""Getting a tool call from a model that cannot be forced, or that writes its calls as text."""

from __future__ import annotations

import contextlib
import dataclasses
import json

from jianmu_core.contracts.messages import Message, ToolCall
from jianmu_core.contracts.models import ModelRequest, ModelResponse
from jianmu_core.providers.content import tool_call


def told(request: ModelRequest, text: str | None) -> ModelRequest:
    """*request* with a last word to the model, which stays out of the transcript."""
    if text is None:
        return request
    return dataclasses.replace(request, messages=[*request.messages, Message(text)])


def forces_a_call(request: ModelRequest) -> bool:
    """Whether the reply must be a tool call."""
    return request.tool_choice not in (None, "none")


def without_force(request: ModelRequest) -> ModelRequest:
    """Ask in words for the call that the model refuses to be forced into."""
    wanted = "a tool" if request.tool_choice == "required" else f"the tool {request.tool_choice}"
    return told(dataclasses.replace(request, tool_choice=None), f"Reply by calling {wanted}.")


def review(
    request: ModelRequest,
    response: ModelResponse,
    reasoning: str,
    *,
    forced: bool,
    text_calls: bool,
) -> str | None:
    """What to tell a model whose reply is of no use, before it is asked again.

    With *text_calls*, calls that it wrote as text are added to *response* instead.
    """
    if response.finish_reason in ("length", "refusal"):
        return None  # Asking again would end the same way.
    if request.tools and request.tool_choice != "none" and not response.tool_calls:
        answer = response.content.strip()
        before, tag, rest = (answer or reasoning).partition("<tool_call>")
        if tag and text_calls and (calls := _written_calls(rest)):
            response.content = before.strip() if answer else ""
            response.tool_calls, response.finish_reason = calls, "tool_calls"
        elif tag and not answer:
            return "A tool call inside your reasoning does not run. Make the call after it."
    wanted = (request.tool_choice in ("required", call.name) for call in response.tool_calls)
    return "A reply without that call cannot be used." if forced and not any(wanted) else None


def _written_calls(text: str) -> list[ToolCall]:
    """The calls in the text after a `<tool_call>` tag, up to where the model invents results."""
    calls = []
    for written in text.split("<tool_call>"):
        inside, _, after = written.partition("</tool_call>")
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            fields = json.loads(inside)
            calls.append(tool_call(None, fields["name"], fields.get("arguments")))
        if after.strip():
            break
    return calls
