"""Turns a runtime's committed events into spans and metrics."""

from __future__ import annotations

import time
from collections.abc import Callable

from opentelemetry.trace import Link, SpanKind

from jianmu_core import AgentEvent
from jianmu_otel import conventions as names
from jianmu_otel import hub
from jianmu_otel.backend import Backend
from jianmu_otel.content import text_of
from jianmu_otel.conventions import Attributes
from jianmu_otel.spans import Failure, Turn, mark_failed, measure, nanoseconds
from jianmu_otel.tracker import Tracker

# The events that are shown on a turn's span, each with its fields that hold no content.
_NOTED = {
    "agent_error": ("node", "type"),
    "agent_restart_scheduled": ("delay", "restart_count"),
    "agent_restarted": ("restart_count",),
    "agent_paused": (),
    "agent_resumed": (),
    "approval_requested": ("id", "name", "reason"),
    "group_joined": ("group_id",),
    "group_left": ("group_id",),
    "topic_subscribed": ("topic",),
    "topic_unsubscribed": ("topic",),
}
_CUT_SHORT = {"agent_failed": "FAILURE", "agent_preempted": "PREEMPTED", "agent_killed": "KILLED"}


class _Fact:
    """An event of the kernel, with the fields that all of them have."""

    def __init__(self, event: AgentEvent) -> None:
        self.type, self.payload = event.event_type, event.payload
        self.agent_id = event.agent_id or ""
        self.request_id: str = event.payload["request_id"]
        self.run: int = event.payload["run"]
        self.time = event.created_at or time.time()


class TraceSink:
    """The event sink of one runtime."""

    def __init__(self, tracker: Tracker, backend: Backend, capture: bool) -> None:
        self._tracker, self._backend, self._capture = tracker, backend, capture
        self._metrics = backend.metrics
        self._effects: dict[str, Attributes] = {}
        self._unfollow: Callable[[], None] | None = None
        self._handlers: dict[str, Callable[[_Fact], object]] = {
            "agent_created": self._created,
            "message_sent": self._sent,
            "message_received": self._received,
            "message_dead_letter": self._dead_letter,
            "agent_step_completed": self._working,
            "agent_run_completed": self._run_completed,
            "tool_started": self._call_started,
            "tool_finished": self._call_finished,
            **dict.fromkeys(_NOTED, self._noted),
            **dict.fromkeys(_CUT_SHORT, self._cut_short),
        }

    async def initialize(self) -> None:
        """Follow the `TelemetryHub` while the runtime is open."""
        self._unfollow = hub.follow(self._backend)

    async def close(self) -> None:
        """End the open spans. They are sent in the background, so closing does not wait."""
        self._tracker.end_all()
        self._effects.clear()
        if self._unfollow is not None:
            self._unfollow()
            self._unfollow = None

    def handle(self, event: AgentEvent) -> None:
        """Take one event."""
        if event.event_type == "runtime_restored":
            self._tracker.end_all(restore=event.event_id)
        elif event.event_type in self._handlers and event.payload.get("request_id"):
            self._handlers[event.event_type](_Fact(event))
            self._tracker.stir()

    def _content(self, name: str, value: object) -> Attributes:
        return {name: text_of(value)} if self._capture and value is not None else {}

    def _failure(self, kind: str, text: object) -> Failure:
        """An error's text often quotes arguments or mail, so it counts as content."""
        return kind, text_of(text) if self._capture and text else None

    def _created(self, fact: _Fact) -> None:
        tracker, payload = self._tracker, fact.payload
        role, spawner_id = payload["role"], payload["spawner_id"]
        tracker.note_role(fact.agent_id, role)
        tracker.note_rest(fact.agent_id)
        if spawner_id is None:
            request = tracker.begin(fact.request_id, role, fact.agent_id, fact.time)
            parent = request.root
        else:
            request = tracker.request(fact.request_id, spawner_id, fact.time)
            parent = tracker.acting(request, spawner_id, payload["spawner_run"], fact.time)
        request.creators[fact.agent_id] = parent
        attributes = {
            names.OPERATION: names.CREATE_AGENT,
            names.AGENT_ID: fact.agent_id,
            names.AGENT_NAME: role,
            **self._content(names.TASK, payload["task"]),
        }
        name = f"{names.CREATE_AGENT} {role}"
        span = request.start(name, None, parent, fact.time, attributes=attributes)
        span.end(nanoseconds(fact.time))

    def _destination(self, fact: _Fact) -> str:
        payload = fact.payload
        shared: str | None = payload["group_id"] or payload["topic"]
        return shared or self._tracker.role_of(payload["to_agent_id"])

    def _sent(self, fact: _Fact) -> None:
        tracker, payload = self._tracker, fact.payload
        destination, seq = self._destination(fact), payload["seq"]
        recipient_id = payload["to_agent_id"]
        if fact.run:
            request = tracker.request(fact.request_id, fact.agent_id, fact.time)
            late = payload["reply_to"] is not None
            parent = tracker.acting(request, fact.agent_id, fact.run, fact.time, late)
        else:
            request = tracker.begin(fact.request_id, destination, recipient_id, fact.time)
            parent = request.root
        request.first_seq = request.first_seq or seq
        labels = names.messaging(names.SEND, destination)
        self._metrics.sent.add(1, labels)
        attributes = {**labels, names.MESSAGE_ID: str(seq)}
        if recipient_id:
            attributes[names.RECIPIENT_ID] = recipient_id
        request.start(
            f"{names.SEND} {destination}",
            request.send_context(seq),
            parent,
            fact.time,
            attributes=attributes | self._content(names.CONTENT, payload["content"]),
            kind=SpanKind.PRODUCER,
        ).end(nanoseconds(fact.time))

    def _turn(self, fact: _Fact) -> Turn:
        return self._tracker.turn(fact.request_id, fact.agent_id, fact.run, fact.time)

    def _working(self, fact: _Fact) -> Turn:
        """The turn of an event. If no message started it, its agent's spawning did."""
        turn = self._turn(fact)
        if turn.parent is None:
            turn.parent = turn.request.creators.pop(fact.agent_id, turn.request.root)
        return turn

    def _received(self, fact: _Fact) -> None:
        turn, destination = self._turn(fact), self._destination(fact)
        request, seq = turn.request, fact.payload["seq"]
        labels = names.messaging(names.PROCESS, destination)
        self._metrics.consumed.add(1, labels)
        attributes = {**labels, names.MESSAGE_ID: str(seq)}
        send = request.send_context(seq)
        seen_whole = not request.resumed or self._tracker.has_rested(fact.agent_id)
        if turn.parent is None and send is not None and seen_whole:
            request.creators.pop(fact.agent_id, None)
            turn.parent, turn.attributes = send, attributes
            return
        request.start(
            f"{names.PROCESS} {destination}",
            None,
            self._working(fact).context,
            fact.time,
            attributes=attributes,
            kind=SpanKind.CONSUMER,
            links=[] if send is None else [Link(send)],
        ).end(nanoseconds(fact.time))

    def _dead_letter(self, fact: _Fact) -> None:
        role, payload = self._tracker.role_of(fact.agent_id), fact.payload
        self._metrics.dead_letters.add(1, {names.AGENT_NAME: role})
        request = self._tracker.request(fact.request_id, fact.agent_id, fact.time)
        span = request.start(
            f"dead_letter {role}",
            None,
            request.send_context(payload["seq"]),
            fact.time,
            attributes={
                names.AGENT_ID: fact.agent_id,
                names.AGENT_NAME: role,
                names.MESSAGE_ID: str(payload["seq"]),
                names.DEAD_LETTER_ID: payload["id"],
            },
        )
        failure = self._failure("DeadLetterError", payload["reason"])
        mark_failed(span, failure)
        span.end(nanoseconds(fact.time))
        if fact.agent_id == request.entry_id and payload["seq"] == request.first_seq:
            request.failure = failure

    def _run_completed(self, fact: _Fact) -> None:
        turn, status = self._working(fact), fact.payload["status"]
        if status == "SUCCESS":
            turn.failure = None
        else:
            turn.failure = turn.failure or ("RunFailedError", None)
        self._end_turns(fact, status)

    def _cut_short(self, fact: _Fact) -> None:
        if turn := self._tracker.open_turn(fact.request_id, fact.agent_id, fact.run):
            turn.cover(fact.time)
            if fact.type == "agent_failed" and turn.failure is None:
                turn.failure = self._failure("RunFailedError", fact.payload["error"])
        if fact.type == "agent_killed" and (request := self._backend.requests.get(fact.request_id)):
            request.creators.pop(fact.agent_id, None)
        self._end_turns(fact, _CUT_SHORT[fact.type])

    def _end_turns(self, fact: _Fact, status: str) -> None:
        self._tracker.note_rest(fact.agent_id)
        # The next run's first model call may have opened its turn already.
        for turn in self._tracker.turns_of(fact.agent_id):
            if turn.run <= fact.run:
                self._tracker.end_turn(turn, status)

    def _noted(self, fact: _Fact) -> None:
        payload = fact.payload
        if fact.type in ("agent_error", "approval_requested"):
            self._working(fact)
        turn = self._tracker.open_turn(fact.request_id, fact.agent_id, fact.run)
        if turn is None:
            return
        fields = {name: payload[name] for name in _NOTED[fact.type]}
        attributes = hub.attributes_of(fields) | self._content("error", payload.get("error"))
        turn.note(fact.type, attributes, fact.time)
        if fact.type == "agent_error":
            turn.failure = self._failure(payload["type"], payload["error"])
        elif fact.type == "agent_restarted":
            turn.failure = None

    def _call_started(self, fact: _Fact) -> None:
        """Tools get their spans from middleware, which `ctx.effect` does not pass through."""
        payload = fact.payload
        if payload["kind"] == "effect":
            arguments = self._content(names.TOOL_ARGUMENTS, payload["arguments"])
            self._effects[payload["call_id"]] = arguments

    def _call_finished(self, fact: _Fact) -> None:
        payload = fact.payload
        if (arguments := self._effects.pop(payload["call_id"], None)) is None:
            return
        name, started = text_of(payload["name"]), fact.time - payload["duration"]
        request = self._tracker.request(fact.request_id, fact.agent_id, started)
        parent = self._tracker.acting(request, fact.agent_id, fact.run, started)
        labels = {names.OPERATION: names.EXECUTE_TOOL, names.TOOL_NAME: name}
        attributes = labels | arguments | self._content(names.TOOL_RESULT, payload["result"])
        span = request.start(
            f"{names.EXECUTE_TOOL} {name}", None, parent, started, attributes=attributes
        )
        failure = self._failure("EffectError", payload["error"]) if payload["error"] else None
        mark_failed(span, failure)
        span.end(nanoseconds(fact.time))
        request.cover(fact.time)
        measure(self._backend, payload["duration"], labels, failure)
