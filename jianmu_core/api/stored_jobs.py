"""Telling from a session's records that a job has ended, when no owner is there to say so."""

from __future__ import annotations

from typing import Any

from jianmu_core.contracts.codec import key_part, loads, message_from_json
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.runtime.engine.timers import Timer
from jianmu_core.runtime.outside.watch import failure_of_run
from jianmu_core.storage import layout
from jianmu_core.storage.reading import SessionView


def has_ended(view: SessionView, agent_id: str) -> bool:
    """Whether an owner would end a wait for this agent at once. A job that failed raises.

    In doubt it says no, which leaves the answer to the next owner.
    """
    if agent_id in view.unfinished() or _is_named_in_a_command(view, agent_id):
        return False
    status = view.agent(agent_id).status
    record = _record(view, agent_id)
    if status is not AgentStatus.FAILED and (
        "outcome" not in record or record.get("running") or _has_work_left(view, record)
    ):
        return False
    if record.get("outcome") == "FAILURE":
        error = Failure(*record["error"]) if "error" in record else None
        raise failure_of_run(agent_id, record["role"], error).error()
    return True


def _is_named_in_a_command(view: SessionView, agent_id: str) -> bool:
    return any(
        agent_id in (given.get("agent_id"), given.get("to_agent_id"), *given.get("route", ()))
        for name, given in view.queued()
        if name != "wait"
    )


def _has_work_left(view: SessionView, record: dict[str, Any]) -> bool:
    """Whether an agent with work is of this one's family, or serves the request that began it."""
    request_id = record.get("request_id")
    for _, raw in view.records.scan(layout.ACTIVE):
        active = Timer(*loads(raw))
        if active.request_id == request_id or _descends_from(view, active.agent_id, record["id"]):
            return True
        mail = view.records.scan(layout.data_prefix(active.agent_id) + "mail/")
        if any(message_from_json(loads(each)).request_id == request_id for _, each in mail):
            return True
    return False


def _descends_from(view: SessionView, agent_id: str | None, ancestor_id: str) -> bool:
    while agent_id is not None and agent_id != ancestor_id:
        agent_id = _record(view, agent_id).get("attached_to")
    return agent_id is not None


def _record(view: SessionView, agent_id: str) -> dict[str, Any]:
    record: dict[str, Any] = loads(view.records.get(layout.AGENTS + key_part(agent_id)) or b"{}")
    return record
