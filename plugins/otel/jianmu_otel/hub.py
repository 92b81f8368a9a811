"""Turns the application's own `TelemetryHub` events into spans."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from jianmu_core import AgentEvent, TelemetryHub
from jianmu_otel.backend import Backend
from jianmu_otel.calls import CALL_SPAN
from jianmu_otel.content import text_of
from jianmu_otel.conventions import Attributes
from jianmu_otel.spans import mark_failed, nanoseconds, under

_PLACE = ("session_id", "agent_id", "request_id", "run")

_followers: dict[Backend, tuple[int, Callable[[], None]]] = {}
_lock = threading.Lock()


def follow(backend: Backend) -> Callable[[], None]:
    """Subscribe until the result is called. All runtimes of a backend share one subscription."""
    with _lock:
        count, unsubscribe = _followers.get(backend) or (
            0,
            TelemetryHub.follow_default(functools.partial(_export, backend)),
        )
        _followers[backend] = (count + 1, unsubscribe)
    return functools.partial(_unfollow, backend)


def _unfollow(backend: Backend) -> None:
    with _lock:
        count, unsubscribe = _followers.pop(backend)
        if count > 1:
            _followers[backend] = (count - 1, unsubscribe)
        else:
            unsubscribe()


def attributes_of(fields: Mapping[str, Any]) -> Attributes:
    """An event's fields as attributes. What OTLP has no type for becomes text."""
    return {
        text_of(name): value if _is_scalar(value) else text_of(value)
        for name, value in fields.items()
        if value is not None
    }


def _is_scalar(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)


def _export(backend: Backend, event: AgentEvent) -> None:
    """Called in the emitter's thread and context."""
    fields, context = dict(event.payload), None
    if event.agent_id is not None:
        _, _, request_id, run = (fields.pop(name, None) for name in _PLACE)
        request = backend.requests.get(request_id or "")
        if request is None:
            return  # It comes from a runtime that is traced elsewhere, or not at all.
        call = CALL_SPAN.get().get_span_context()
        context = under(call if call.is_valid else request.turn_context(event.agent_id, run or 0))
    ended = event.created_at or time.time()
    duration = fields.pop("duration") if _is_scalar(fields.get("duration")) else 0
    error = fields.pop("error", None)
    span = backend.tracer.start_span(
        text_of(event.event_type),
        context,
        attributes=attributes_of(fields),
        start_time=nanoseconds(ended - duration),
    )
    mark_failed(span, (text_of(error), None) if error else None)
    span.end(nanoseconds(ended))
