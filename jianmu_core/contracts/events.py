"""Events: their names and their shape."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

EVENT_TYPES = (
    "agent_created",
    "agent_started",
    "agent_restarted",
    "agent_paused",
    "agent_resumed",
    "agent_wake",
    "agent_preempted",
    "agent_stopped",
    "agent_killed",
    "agent_failed",
    "agent_error",
    "agent_step_completed",
    "agent_run_completed",
    "agent_mailbox_continue",
    "agent_no_send_after_incoming",
    "agent_restart_scheduled",
    "message_sent",
    "message_received",
    "message_dead_letter",
    "mailbox_drained",
    "mailbox_drain_capped",
    "mailbox_sync_error",
    "message_store_compacted",
    "group_joined",
    "group_left",
    "topic_subscribed",
    "topic_unsubscribed",
    "runtime_restored",
    "command_refused",
    "model_completed",
    "tool_started",
    "tool_finished",
    "approval_requested",
    "call_cancelled",
    "model_delta",
    "model_reset",
)


@dataclass(slots=True)
class AgentEvent:
    """Something that happened. A bus fills in `created_at` and `event_id` if they are missing."""

    event_type: str
    agent_id: str | None = None
    payload: dict[str, Any] = field(default_factory=dict)
    created_at: float | None = None
    event_id: str | None = None
    source: str = "runtime"
    """`"runtime"`, or `"trace"` for an event of the `TelemetryHub`."""
