"""The process-wide hub for an application's own trace events."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.ids import new_id
from jianmu_core.storage.events import Broadcaster, Unsubscribe
from jianmu_core.tree.frame import CURRENT


class TelemetryHub(Broadcaster[AgentEvent]):
    """Carries trace events. They are neither committed nor stored."""

    _default: ClassVar[TelemetryHub]
    _followers: ClassVar[Broadcaster[AgentEvent]] = Broadcaster()

    @classmethod
    def default(cls) -> TelemetryHub:
        """The process's current hub."""
        return TelemetryHub._default

    @classmethod
    def set_default(cls, hub: TelemetryHub) -> TelemetryHub:
        """Replace the process's hub, and return the old one."""
        old, TelemetryHub._default = TelemetryHub._default, hub
        return old

    @classmethod
    def follow_default(cls, callback: Callable[[AgentEvent], Any]) -> Unsubscribe:
        """Subscribe to whichever hub is the default at the time of each event."""
        return cls._followers.subscribe(callback)

    def emit(self, name: str, payload: dict[str, Any] | None = None, **fields: Any) -> None:
        """Publish a trace event. Inside a node or a tool, it is marked with that agent's run."""
        event = AgentEvent(
            name, None, {**(payload or {}), **fields}, time.time(), new_id(), "trace"
        )
        frame = CURRENT.get()
        if frame is not None and frame.runner is not None and frame.runner.hosted:
            agent = frame.runner.agent
            event.agent_id = agent.id
            event.payload.update(
                session_id=agent.surroundings.session_id,
                agent_id=agent.id,
                request_id=agent.request_id,
                run=agent.run,
            )
        self.broadcast(event)
        if self is TelemetryHub._default:
            self._followers.broadcast(event)

    @contextlib.contextmanager
    def span(self, name: str, **fields: Any) -> Iterator[None]:
        """Time a block, and publish one event with its `duration` and any `error`."""
        started = time.time()
        try:
            yield
        except Exception as error:
            fields["error"] = type(error).__name__
            raise
        finally:
            self.emit(name, fields, duration=time.time() - started)


TelemetryHub._default = TelemetryHub()

_TRACED = {"model_completed": "model.completed", "tool_finished": "tool.finished"}


def traces_of_calls(callback: Callable[[AgentEvent], Any]) -> Callable[[AgentEvent], None]:
    """A runtime's subscriber that gives *callback* a trace event for each model and tool call."""

    def forward(event: AgentEvent) -> None:
        if name := _TRACED.get(event.event_type):
            payload = dict(event.payload)
            callback(AgentEvent(name, event.agent_id, payload, event.created_at, new_id(), "trace"))

    return forward
