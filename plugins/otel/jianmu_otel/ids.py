"""Trace and span ids that any process can work out again.

A request's id is stored with every message and agent that it causes. The tracer adds its own
context to that id and derives the rest from it, so it needs no storage of its own.
"""

from __future__ import annotations

import hashlib
import re
import time
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import SpanContext, TraceFlags

_MARK = re.compile(r"~(\d+)\.([0-9a-f]+)(?:\.([0-9a-f]{32})\.([0-9a-f]{16})\.([0-9a-f]{2}))?")


def derived_id(size: int, *parts: object) -> int:
    """A number of *size* bytes that is the same for the same *parts*."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=size).digest())


def marked(request_id: str, times_closed: int) -> str:
    """A new request's id, with its `Origin`."""
    request_id += f"~{times_closed}.{time.time_ns() // 1000:x}"
    caller = trace.get_current_span().get_span_context()
    if caller.is_valid:
        request_id += f".{caller.trace_id:032x}.{caller.span_id:016x}.{caller.trace_flags:02x}"
    return request_id


@dataclass(frozen=True, slots=True)
class Origin:
    """When a request began, how often its session had been closed, and the caller's span."""

    times_closed: int
    started_at: float
    caller: SpanContext | None

    @classmethod
    def of(cls, request_id: str) -> Origin | None:
        """The reverse of `marked`, or None for a request that began with tracing off."""
        if (mark := _MARK.search(request_id)) is None:
            return None
        caller = None
        if mark[3]:
            flags = TraceFlags(int(mark[5], 16))
            caller = SpanContext(int(mark[3], 16), int(mark[4], 16), False, flags)
        return cls(int(mark[1]), int(mark[2], 16) / 1e6, caller)


class ChosenIds(IdGenerator):
    """Gives the SDK the ids that were chosen for the next span."""

    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id
