"""Middleware that gives each model and tool call a span, which is current while the call runs."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanKind

from jianmu_core import (
    AgentRuntime,
    CallOrigin,
    Middleware,
    ModelInvocation,
    ModelResponse,
    ToolInvocation,
    Usage,
    describe_error,
)
from jianmu_otel import content, ids
from jianmu_otel import conventions as names
from jianmu_otel.backend import Backend
from jianmu_otel.content import text_of
from jianmu_otel.conventions import Attributes
from jianmu_otel.spans import Failure, mark_failed, measure
from jianmu_otel.tracker import Tracker

CALL_SPAN: ContextVar[trace.Span] = ContextVar("jianmu_otel_call", default=trace.INVALID_SPAN)

ModelProceed = Callable[[ModelInvocation], Awaitable[ModelResponse]]
ToolProceed = Callable[[ToolInvocation], Awaitable[Any]]


def _model_labels(client: object) -> Attributes:
    kind = type(client).__name__
    return {
        names.OPERATION: names.CHAT,
        names.MODEL: text_of(getattr(client, "model", None) or kind),
        names.PROVIDER: text_of(getattr(client, "provider", None) or kind),
    }


class CallSpans(Middleware):
    """Outside all other middleware, so it sees refusals, and results as they are recorded."""

    order = -sys.maxsize
    read_only = True

    def __init__(
        self, runtime: AgentRuntime, tracker: Tracker, backend: Backend, capture: bool
    ) -> None:
        self._runtime, self._tracker = runtime, tracker
        self._backend, self._capture = backend, capture

    def on_request(self, request_id: str) -> str:
        return ids.marked(request_id, self._runtime.times_closed)

    async def on_model_call(self, call: ModelInvocation, proceed: ModelProceed) -> ModelResponse:
        labels = _model_labels(call.client)
        with self._span(call.origin, labels[names.MODEL], labels, SpanKind.CLIENT) as span:
            response = await proceed(call)
            if isinstance(response, ModelResponse) and span.is_recording():
                if response.finish_reason:
                    span.set_attribute(names.FINISH_REASONS, [text_of(response.finish_reason)])
                if self._capture:
                    span.set_attribute(names.OUTPUT_MESSAGES, content.output_messages(response))
            return response

    async def on_tool_call(self, call: ToolInvocation, proceed: ToolProceed) -> Any:
        name = text_of(call.tool.name)
        labels = {names.OPERATION: names.EXECUTE_TOOL, names.TOOL_NAME: name}
        with self._span(call.origin, name, labels, SpanKind.INTERNAL) as span:
            if call.call_id:
                span.set_attribute(names.TOOL_CALL_ID, text_of(call.call_id))
            result = await proceed(call)
            if self._capture and span.is_recording():
                span.set_attribute(names.TOOL_RESULT, text_of(result))
            return result

    @contextlib.contextmanager
    def _span(
        self, origin: CallOrigin, subject: str, labels: Attributes, kind: SpanKind
    ) -> Iterator[trace.Span]:
        """The parent comes from *origin*, never from whichever span the task inherited."""
        started, profile = time.time(), origin.profile
        request = self._tracker.request(origin.request_id or profile.id, profile.id, started)
        span = request.start(
            f"{labels[names.OPERATION]} {subject}",
            None,
            self._tracker.acting(request, profile.id, origin.run, started),
            started,
            attributes={**labels, names.AGENT_ID: profile.id, names.AGENT_NAME: profile.role},
            kind=kind,
        )
        failure: Failure | None = None
        token = CALL_SPAN.set(span)
        try:
            # The SDK would record an error's text and stack, which may hold content.
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                yield span
        except BaseException as error:
            text = text_of(origin.conceal(describe_error(error))) if self._capture else None
            failure = (type(error).__name__, text)
            raise
        finally:
            mark_failed(span, failure)
            span.end()
            ended = time.time()
            request.cover(ended)
            if turn := self._tracker.open_turn(request.id, profile.id, origin.run):
                turn.cover(ended)
            measure(self._backend, ended - started, labels, failure)
            CALL_SPAN.reset(token)


class CallInputs(Middleware):
    """Inside all other middleware, so it sees what really leaves, and what is really spent."""

    order = sys.maxsize
    read_only = True

    def __init__(self, backend: Backend, capture: bool) -> None:
        self._tokens, self._capture = backend.metrics.tokens, capture

    async def on_model_call(self, call: ModelInvocation, proceed: ModelProceed) -> ModelResponse:
        span, labels = CALL_SPAN.get(), _model_labels(call.client)
        span.update_name(f"{names.CHAT} {labels[names.MODEL]}")
        span.set_attributes(labels)
        if self._capture and span.is_recording():
            conceal = call.origin.conceal
            messages = [replace(m, content=conceal(m.content)) for m in call.request.messages]
            span.set_attribute(names.INPUT_MESSAGES, content.input_messages(messages))
        response = await proceed(call)
        usage = response.usage or Usage()
        span.set_attribute(names.INPUT_TOKENS, usage.input_tokens)
        span.set_attribute(names.OUTPUT_TOKENS, usage.output_tokens)
        if usage.cost is not None:
            span.set_attribute(names.COST, usage.cost)
        if usage.total_tokens:
            labels[names.AGENT_NAME] = call.origin.profile.role
            self._tokens.record(usage.input_tokens, {**labels, names.TOKEN_TYPE: "input"})
            self._tokens.record(usage.output_tokens, {**labels, names.TOKEN_TYPE: "output"})
        return response

    async def on_tool_call(self, call: ToolInvocation, proceed: ToolProceed) -> Any:
        if self._capture and (span := CALL_SPAN.get()).is_recording():
            span.set_attribute(names.TOOL_ARGUMENTS, text_of(call.origin.conceal(call.arguments)))
        return await proceed(call)
