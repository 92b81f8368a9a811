"""The spans of one request: its root, and a turn for each run of an agent that serves it."""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, SpanKind, TraceFlags

from jianmu_otel import conventions as names
from jianmu_otel.backend import Backend
from jianmu_otel.conventions import Attributes
from jianmu_otel.ids import Origin, derived_id

_EVENTS_KEPT = 128

Failure = tuple[str, str | None]
"""An error's type, and its text if content is captured."""


def nanoseconds(seconds: float) -> int:
    """An event's time, as a span's."""
    return int(seconds * 1e9)


def under(parent: SpanContext | None) -> Context:
    """The context of a child of *parent*, whichever span happens to be current."""
    if parent is None:
        return Context()
    return trace.set_span_in_context(NonRecordingSpan(parent), Context())


def mark_failed(span: trace.Span, failure: Failure | None) -> None:
    """Give *span* the status and the attribute of an error, if there is one."""
    if failure is not None:
        span.set_attribute(names.ERROR_TYPE, failure[0])
        span.set_status(trace.StatusCode.ERROR, failure[1])


def measure(backend: Backend, seconds: float, labels: Attributes, failure: Failure | None) -> None:
    """Record how long an operation took."""
    if failure is not None:
        labels = {**labels, names.ERROR_TYPE: failure[0]}
    backend.metrics.duration.record(max(seconds, 0), labels)


@dataclass(slots=True, eq=False)
class Turn:
    """What one run of one agent does for one request.

    Its span is made when it ends, because a model or tool call can begin before the commit that
    tells what caused the run.
    """

    request: RequestTrace
    agent_id: str
    role: str
    run: int
    context: SpanContext
    start: float
    end: float
    parent: SpanContext | None = None
    attributes: Attributes = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    events: deque[tuple[str, Attributes, float]] | None = None
    failure: Failure | None = None

    def cover(self, moment: float) -> None:
        """Stretch the turn and its request over *moment*."""
        self.start, self.end = min(self.start, moment), max(self.end, moment)
        self.request.cover(moment)

    def note(self, name: str, attributes: Attributes, moment: float) -> None:
        """Add an event to the span."""
        if self.events is None:
            self.events = deque(maxlen=_EVENTS_KEPT)
        self.events.append((name, attributes, moment))
        self.cover(moment)

    def finish(self, status: str) -> None:
        """Make the span. *status* is RUNNING if the run goes on without this request."""
        request = self.request
        labels = {names.OPERATION: names.INVOKE_AGENT, names.AGENT_NAME: self.role}
        details = {names.AGENT_ID: self.agent_id, names.RUN: self.run, names.RUN_STATUS: status}
        span = request.start(
            f"{names.INVOKE_AGENT} {self.role}",
            self.context,
            self.parent,
            self.start,
            attributes={**self.attributes, **labels, **details},
            links=self.links,
        )
        for name, attributes, moment in self.events or ():
            span.add_event(name, attributes, nanoseconds(moment))
        mark_failed(span, self.failure)
        span.end(nanoseconds(self.end))
        measure(request.backend, self.end - self.start, labels, self.failure)
        if self.agent_id == request.entry_id:
            request.failure = self.failure


class RequestTrace:
    """One stretch of work on a request, in one process.

    Ids depend on *stretch*, which is the number of times that the session was closed. A kill
    leaves that as it was, so the next process ends the very spans that the killed one left open.
    Closing ends them all, so the next process makes new ones, under the first root.
    """

    def __init__(
        self,
        backend: Backend,
        session_id: str,
        request_id: str,
        stretch: object,
        *,
        name: str,
        entry_id: str | None,
        resumed: bool,
        now: float,
    ) -> None:
        self.backend, self.id, self._stretch = backend, request_id, stretch
        self.entry_id, self.resumed = entry_id, resumed
        self.failure: Failure | None = None
        self.touched = True
        self.turns: dict[Turn, None] = {}
        self.last_turns: OrderedDict[str, tuple[int, SpanContext]] = OrderedDict()
        """For each agent, the run and the span of its last turn that ended."""
        self.creators: dict[str, SpanContext] = {}
        """For each new agent that has not yet run, the span in which it was spawned."""
        self.first_seq: int | None = None
        """Messages from this one on were sent in this stretch."""
        self.common: Attributes = {names.CONVERSATION_ID: session_id}
        self._labels = {names.OPERATION: names.INVOKE_WORKFLOW, names.WORKFLOW_NAME: name}
        self._start = self._end = now
        self._root = self._start_root(f"{names.INVOKE_WORKFLOW} {name}")
        self.root = self._root.get_span_context()
        backend.requests[request_id] = self

    def _start_root(self, name: str) -> trace.Span:
        origin = Origin.of(self.id)
        parent = origin.caller if origin else None
        trace_id = parent.trace_id if parent else derived_id(16, self.id)
        if origin is not None and origin.times_closed == self._stretch:
            self._start = min(self._start, origin.started_at)
        elif origin is not None:
            flags = TraceFlags(self.backend.samples(trace_id, name, under(parent)))
            parent = SpanContext(trace_id, derived_id(8, self.id, origin.times_closed), True, flags)
        details = {names.REQUEST_ID: self.id, names.RESUMED: self.resumed}
        return self.backend.start_with_ids(
            trace_id,
            derived_id(8, self.id, self._stretch),
            name,
            context=under(parent),
            attributes={**self.common, **self._labels, **details},
            start_time=nanoseconds(self._start),
        )

    def context_of(self, *key: object) -> SpanContext:
        """The span that *key* names, whether or not it has been made."""
        root, span_id = self.root, derived_id(8, self.id, self._stretch, *key)
        return SpanContext(root.trace_id, span_id, False, root.trace_flags, root.trace_state)

    def turn_context(self, agent_id: str, run: int) -> SpanContext:
        """The span of a turn."""
        return self.context_of(names.INVOKE_AGENT, agent_id, run)

    def send_context(self, seq: int) -> SpanContext | None:
        """The span that sent a message, unless an earlier process did, and may have lost it."""
        if self.first_seq is None or seq < self.first_seq:
            return None
        return self.context_of(names.SEND, seq)

    def start(
        self,
        name: str,
        own: SpanContext | None,
        parent: SpanContext | None,
        moment: float,
        *,
        attributes: Attributes,
        kind: SpanKind = SpanKind.INTERNAL,
        links: list[Link] | None = None,
    ) -> trace.Span:
        """Start a span under *parent*, or else the root. With no *own* id, it gets a random one."""
        self.cover(moment)
        options: dict[str, Any] = {
            "context": under(parent or self.root),
            "kind": kind,
            "attributes": {**self.common, **attributes},
            "links": links,
            "start_time": nanoseconds(moment),
        }
        if own is None:
            return self.backend.tracer.start_span(name, **options)
        return self.backend.start_with_ids(own.trace_id, own.span_id, name, **options)

    def cover(self, moment: float) -> None:
        """Stretch the root up to *moment*."""
        self._end = max(self._end, moment)
        self.touched = True

    def finish(self) -> None:
        """End the root, at the time of the request's last activity."""
        mark_failed(self._root, self.failure)
        self._root.end(nanoseconds(self._end))
        measure(self.backend, self._end - self._start, self._labels, self.failure)
