"""An agent's records: writing them, and reading them back into a host."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from itertools import compress
from operator import attrgetter
from typing import Any

from jianmu_core.contracts.codec import dumps, key_part, loads, usage_to_json
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import AgentProfile, AgentStatus, BudgetSpec
from jianmu_core.contracts.stores import Batch, Record
from jianmu_core.runtime import layout
from jianmu_core.runtime.host import Host, OwedReply
from jianmu_core.tree import position
from jianmu_core.tree.nodes import Status
from jianmu_core.tree.replay.call import CHOICES, NEW, OUTSIDE_EFFECTS, STARTED, WAITING
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.waiting import WaitMessage
from jianmu_core.tree.wakeups import waiting_leaves

_PLAIN_FIELDS = (
    "attached_to",
    "auto_mode",
    "started_by_hand",
    "paused",
    "restarts",
    "retiring",
    "retry_at",
    "run",
    "silent_runs",
    "took",
    "starter",
    "start_due",
    "running",
    "sent",
    "hungry",
    "request_id",
    "hops",
    "ask_seq",
)
_plain_values = attrgetter(*_PLAIN_FIELDS)
POSITION_FIELDS = ("position", "hands", "bounced", "standing")
UNKNOWN_WAKE = -1.0
_WAITS_LISTED = 8


def profile_to_json(host: Host) -> dict[str, Any]:
    """The record of what seldom changes: the profile, its place in order, and its memberships."""
    profile = host.profile
    return {
        "id": profile.id,
        "role": profile.role,
        "parent_id": profile.parent_id,
        "task": profile.task,
        "budget": profile.budget and asdict(profile.budget),
        "metadata": profile.metadata,
        "number": host.number,
        "groups": sorted(host.groups),
        "topics": sorted(host.topics),
    }


def profile_from_json(data: dict[str, Any]) -> AgentProfile:
    """The reverse of `profile_to_json`."""
    budget = data["budget"] and BudgetSpec(**data["budget"])
    return AgentProfile(
        data["id"], data["role"], data["parent_id"], data["task"], budget, data["metadata"]
    )


def shape_to_json(host: Host) -> dict[str, Any]:
    """What must be unchanged for a saved position to apply."""
    version = getattr(host.role, "version", None)
    return {"version": version and str(version), "nodes": position.shape_of(host.runner.nodes)}


def record_of(host: Host) -> dict[str, Any]:
    """Where the agent is, as JSON data. Empty fields are left out."""
    runner, mailbox = host.runner, host.mailbox
    data: dict[str, Any] = {"id": host.id, "role": host.profile.role, "status": str(host.status)}
    values = _plain_values(host)
    data.update(compress(zip(_PLAIN_FIELDS, values, strict=False), values))
    if host.outcome is not None:
        data["outcome"] = host.outcome._name_
    if mailbox.queue:
        data["mail"], data["wake_seq"] = (
            len(mailbox.queue),
            mailbox.wake_seq if host.running or host.has_waking_mail else 0,
        )
    if host.usage is not None:
        data["usage"] = usage_to_json(host.usage)
    if host.error is not None:
        data["error"] = list(host.error)
        if host.error.kind == "ReplayError":
            calls = (call for record in runner.records.values() for call in record.walk())
            data["choices"] = next((list(CHOICES[c.missed]) for c in calls if c.missed), [])
    if mailbox.failures:
        data["failures"] = list(mailbox.failures.items())
    if host.owed:
        data["owed"] = [[seq, o.asker_id, o.follows, o.answer] for seq, o in host.owed.items()]
    if host.crowded:
        data["crowded"] = sorted(host.crowded)
    if host.frozen is not None:
        return data | host.frozen
    if host.run:
        data["position"] = position.save(runner.nodes, runner.own_states)
        if runner.board is not None and runner.board.saved:
            data["position"]["board"] = runner.board.saved
    if host.running:
        # A task does not survive, so the tree needs a tick to start it again.
        needs_tick = runner.tasks or runner.records or host in host.session.scheduler.guards.hosts
        data["parked_at"] = -1 if needs_tick else host.parked_at
        data["timer"] = host.session.scheduler.timers.time_of(host.id)
        data["waits"] = _waits(host)
        data["bounced"] = runner.bounced
        if runner.look_back is not None and runner.look_back.standing:
            standing = runner.look_back.standing.items()
            data["standing"] = [[index, status.name] for index, status in standing]
        data["hands"] = [
            [None, _seqs(hand), None]
            if holder is None
            else [holder.tree_index, _seqs(hand), runner.unread.get(holder)]
            for holder, hand in runner.hands
        ]
    return data


def _seqs(messages: list[Message]) -> list[int]:
    return [message.seq for message in messages]


def _waits(host: Host) -> list[list[Any]]:
    """Each waiting leaf's name, what it waits for, and a detail such as the agent it asked."""
    runner = host.runner
    if runner.failed_node is not None and host.gated:
        return [[runner.failed_node.name, "retry", None]]
    waits: list[list[Any]] = []
    for node, kind in waiting_leaves(runner.root):
        record = runner.records.get(getattr(node, "tree_index", -1))
        calls = _open_calls(record) if record else []
        until = getattr(node, "finish_time" if kind == "timer" else "tick_at", None)
        waits += [[node.name, *call] for call in calls] or [[node.name, kind, until]]
    return waits


def _open_calls(record: CallRecord) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for call in record.open.values():
        if call.cancelled or call.kind in ("map", "nested", "timeout"):
            continue
        if call.state == WAITING:
            found.append(("approval", call.approval_id))
        elif call.state == STARTED and call.kind in OUTSIDE_EFFECTS:
            found.append((call.kind, [call.target, call.retry_safe]))
        elif call.state == NEW and call.kind == "model":
            found.append(("turn", None))
        elif call.state == STARTED:
            found.append((call.kind, call.deadline if call.kind == "sleep" else call.target))
        if len(found) == _WAITS_LISTED:
            break
    return found


def save(host: Host, batch: Batch) -> None:
    """Add the agent's changed records to *batch*."""
    name, writes, runner = key_part(host.id), batch.writes, host.runner
    prefix = f"data/{name}/"
    if host.unsaved:
        if "profile" in host.unsaved:
            writes[layout.PROFILES + name] = dumps(profile_to_json(host))
        if "shape" in host.unsaved:
            writes[prefix + "shape"] = dumps(shape_to_json(host))
        host.is_stored, host.unsaved = True, ()
    writes[layout.AGENTS + name] = dumps(record_of(host))
    host.state.committed.drain(prefix + "state/", batch)
    host.mailbox.drain(prefix + "mail/", host.in_hand() if runner.hands else (), batch)
    if runner.dropped_records:
        batch.cleared += [f"{prefix}call/{index}/" for index in runner.dropped_records]
        runner.dropped_records = ()
    for index, record in runner.records.items():
        for key, call in record.changed.items():
            writes[f"{prefix}call/{index}/{key}"] = None if call is None else dumps(call.to_json())
            record.stored = True
        record.changed.clear()
    wake = _wake_time(host)
    if wake != host.stored_wake or wake:
        writes[layout.ACTIVE + name] = None if wake is None else dumps(host.timer_for(wake))
        host.stored_wake = wake


def _wake_time(host: Host) -> float | None:
    """0 if opening the session must load the agent, or else the time of its timer."""
    if not host.takes_mail:
        return None
    if host.is_due or host.runner.records or host.owed or host.ended or host.crowded:
        return 0
    if (host.paused and host.running) or host in host.session.scheduler.guards.hosts:
        return 0
    return host.session.scheduler.timers.time_of(host.id)


def erase(agent_id: str, batch: Batch) -> None:
    """Add the deletion of all of an agent's records to *batch*."""
    batch.cleared.append(layout.data_prefix(agent_id))
    for prefix in (layout.PROFILES, layout.AGENTS, layout.ACTIVE):
        batch.writes[prefix + key_part(agent_id)] = None


def split_rows(agent_id: str, rows: Iterable[Record]) -> dict[str, list[Record]]:
    """Sort the rows under an agent's data prefix into shape, state, mail and call."""
    start = len(layout.data_prefix(agent_id))
    kinds: dict[str, list[Record]] = {"shape": [], "state": [], "mail": [], "call": []}
    for row in rows:
        kinds[row[0][start:].partition("/")[0]].append(row)
    return kinds


def load_fields(host: Host, data: dict[str, Any]) -> None:
    """Fill in everything from `record_of` but the position."""
    for name in _PLAIN_FIELDS:
        if name in data:
            setattr(host, name, data[name])
    host.watched = host.retiring
    host.auto_mode = host.session.options.auto_start or host.started_by_hand
    if data["status"] in (AgentStatus.FINISHED, AgentStatus.FAILED):
        host.ended = AgentStatus(data["status"])
    if "error" in data and data["status"] != AgentStatus.HELD:
        host.error = Failure(*data["error"])
    if "outcome" in data:
        host.outcome = Status(data["outcome"])
    if "usage" in data:
        host.usage = Usage(*data["usage"])
    if "owed" in data:
        host.owed = {seq: OwedReply(*rest) for seq, *rest in data["owed"]}
    host.parked_at = data.get("parked_at", -1)
    host.mailbox.wake_seq = data.get("wake_seq", 0)
    host.mailbox.failures = dict(data.get("failures", ())) or None
    host.frozen = {name: data[name] for name in POSITION_FIELDS if name in data}


def load_calls(host: Host, rows: Iterable[Record]) -> dict[int, CallRecord]:
    """The call records in an agent's call rows, by node."""
    by_node: dict[int, list[Any]] = {}
    for key, raw in rows:
        by_node.setdefault(int(key.split("/")[3]), []).append(loads(raw))
    records = {index: CallRecord(host.touch) for index in by_node}
    for index, calls in by_node.items():
        records[index].load(calls)
    return records


def thaw(host: Host) -> None:
    """Put a newly built tree at the agent's saved position."""
    saved, runner = host.frozen or {}, host.runner
    for index, seqs, why_unread in saved.get("hands", ()):
        hand = [message for seq in seqs if (message := host.mailbox.remove(seq)) is not None]
        holder: Any = None if index is None else runner.nodes[index]
        runner.hands += ((holder, hand),)
        if isinstance(holder, WaitMessage):
            holder.taken_mail = hand
        if why_unread is not None:
            runner.leave_unread(holder, why_unread)
    if runner.look_back is not None:
        runner.look_back.standing = {at: Status(name) for at, name in saved.get("standing", ())}
    runner.bounced = saved.get("bounced")
    if "position" in saved:
        runner.load_position(saved["position"])
    host.frozen = None
