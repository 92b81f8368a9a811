"""Middleware, context builders and event sinks: the objects that plugins hand to a runtime."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse
from jianmu_core.contracts.profiles import AgentProfile
from jianmu_core.contracts.tools import Tool


def _as_it_is(data: Any) -> Any:
    return data


@dataclass(slots=True)
class CallOrigin:
    """Who makes a call: the agent, the number of its run, and the request that it serves."""

    profile: AgentProfile
    run: int
    request_id: str | None
    conceal: Callable[[Any], Any] = _as_it_is
    """Gives JSON data with the text from the agent's `deps` taken out, for logs and traces."""


@dataclass(slots=True)
class ModelInvocation:
    """A model call on its way through middleware."""

    origin: CallOrigin
    client: ModelClient
    request: ModelRequest


@dataclass(slots=True)
class ToolInvocation:
    """A tool call on its way through middleware."""

    origin: CallOrigin
    tool: Tool
    arguments: dict[str, Any]
    call_id: str | None


class Middleware:
    """Sees, changes or refuses work before it is stored. Override what you need.

    A lower `order` is further out. An exception refuses the operation: its caller gets the
    error, and nothing is sent, spawned or run. Recorded calls are not shown again on replay.
    """

    order: int = 0
    allows_streaming: bool = True
    """Deltas reach subscribers before `on_model_call` has the response. False turns them off."""

    read_only: bool = False
    """It changes no model response, so streamed text may be stored for operators to watch."""

    def on_request(self, request_id: str) -> str:
        """Return the id of a new outside request, perhaps with a suffix, such as a trace's context.

        It is called in the caller's context, and the id is stored with all that the request causes.
        """
        return request_id

    def on_spawn(self, profile: AgentProfile) -> AgentProfile:
        """Return the profile to store. Only its task and metadata may change."""
        return profile

    def on_message(self, message: Message) -> Message:
        """Return the message to send. Only its content and metadata may change."""
        return message

    async def on_model_call(
        self, call: ModelInvocation, proceed: Callable[[ModelInvocation], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        """Return the response to record, usually by awaiting `proceed(call)`."""
        return await proceed(call)

    async def on_tool_call(
        self, call: ToolInvocation, proceed: Callable[[ToolInvocation], Awaitable[Any]]
    ) -> Any:
        """Return the result to record. `proceed` waits for approval and runs the tool, once."""
        return await proceed(call)


class ContextBuilder(Protocol):
    """Shapes a model's prompt, or a plain agent's older history. Never unread mail."""

    def transform(self, messages: list[Message]) -> list[Message] | Awaitable[list[Message]]:
        """Return the messages to keep, without changing the list that was passed."""


class EventSink(Protocol):
    """Receives a runtime's events. It may also have async `initialize()` and `close()` methods."""

    def handle(self, event: AgentEvent) -> None:
        """Called on the event loop, so it must not block. An error is logged and ignored."""
