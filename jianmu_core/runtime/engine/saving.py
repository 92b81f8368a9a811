"""An agent's records: writing them, and reading its position back."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.codec import dumps, key_part, usage_to_json
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.stores import Batch, Record
from jianmu_core.runtime.engine.mail.mailbox import Mailbox
from jianmu_core.storage import layout
from jianmu_core.storage.profiles import profile_to_json
from jianmu_core.tree import position
from jianmu_core.tree.replay.call import CHOICES, NEW, OUTSIDE_EFFECTS, STARTED, WAITING
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.runner import ReactiveRunner
from jianmu_core.tree.wakeups import waiting_leaves

if TYPE_CHECKING:
    from jianmu_core.runtime.engine.agent import Agent

PLAIN_FIELDS = {
    name: name
    for name in (
        *("attached_to", "auto_mode", "started_by_hand", "kept_manual", "paused", "retiring"),
        *("restarts", "retry_at", "run", "silent_runs", "took", "starter", "start_due", "running"),
        *("sent", "request_id", "hops", "ask_seq"),
    )
} | {"hungry": "wants_mail"}
"""The keys of an agent's record that are just one of its fields, and those fields.

Each holds JSON data. A false value is left out of the record, so a new agent's must be false too.
"""
POSITION_FIELDS = ("position", "hands", "bounced", "standing")

_plain_values = attrgetter(*PLAIN_FIELDS.values())
_WAITS_LISTED = 8


def shape_to_json(agent: Agent) -> dict[str, Any]:
    """What must be unchanged for a saved position to apply."""
    version = getattr(agent.role, "version", None)
    return {"version": version and str(version), "nodes": position.shape_of(agent.runner.nodes)}


def record_of(agent: Agent) -> dict[str, Any]:
    """Where the agent is, as JSON data. Empty fields are left out."""
    runner, mailbox = agent.runner, agent.mailbox
    data: dict[str, Any] = {"id": agent.id, "role": agent.profile.role, "status": str(agent.status)}
    values = _plain_values(agent)
    data.update(compress(zip(PLAIN_FIELDS, values, strict=False), values))
    if agent.outcome is not None:
        data["outcome"] = agent.outcome._name_
    if mailbox.queue:
        data["mail"] = len(mailbox.queue)
        data["wake_seq"] = mailbox.wake_seq if agent.running or mailbox.has_waking_mail else 0
    if agent.usage is not None:
        data["usage"] = usage_to_json(agent.usage)
    if agent.error is not None:
        data["error"] = list(agent.error)
        if agent.error.kind == "ReplayError":
            data["choices"] = next(
                (CHOICES[c.missed] for c in runner.records.calls() if c.missed), ()
            )
    if mailbox.failures:
        data["failures"] = list(mailbox.failures.items())
    if agent.owed:
        data["owed"] = [[seq, o.asker_id, o.follows, o.answer] for seq, o in agent.owed.items()]
    if agent.waits_for_room:
        data["crowded"] = sorted(agent.waits_for_room)
    if agent.frozen is not None:
        return data | agent.frozen
    if agent.run:
        data["position"] = position.save(runner.nodes, runner.own_states)
        if runner.board is not None and runner.board.saved:
            data["position"]["board"] = runner.board.saved
    if agent.running:
        _add_run(agent, data)
    return data


def _add_run(agent: Agent, data: dict[str, Any]) -> None:
    runner, scheduler = agent.runner, agent.surroundings.scheduler
    # Neither a task nor the asking of a guard survives, so the tree needs a tick to start them.
    needs_tick = runner.tasks or runner.records or scheduler.is_guarded(agent)
    data["parked_at"] = -1 if needs_tick else agent.parked_at
    data["timer"] = scheduler.time_of_timer(agent.id)
    data["waits"] = _waits(agent)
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


def _seqs(messages: list[Message]) -> list[int]:
    return [message.seq for message in messages]


def _waits(agent: Agent) -> list[list[Any]]:
    """Each waiting leaf's name, what it waits for, and a detail such as the agent it asked."""
    runner = agent.runner
    if runner.failed_node is not None and agent.gated:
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


def save(
    agent: Agent, unsaved: tuple[str, ...], stored_wake: float | None, batch: Batch
) -> float | None:
    """Add the agent's changed records to *batch*, and give the time at which it is to be woken."""
    name, writes = key_part(agent.id), batch.writes
    prefix = f"data/{name}/"
    if "profile" in unsaved:
        profile = profile_to_json(agent.profile, agent.number, agent.groups, agent.topics)
        writes[layout.PROFILES + name] = dumps(profile)
    if "shape" in unsaved:
        writes[prefix + "shape"] = dumps(shape_to_json(agent))
    writes[layout.AGENTS + name] = dumps(record_of(agent))
    agent.state.committed.drain(prefix + "state/", batch)
    agent.mailbox.drain(prefix + "mail/", agent.in_hand() if agent.runner.hands else (), batch)
    agent.runner.records.drain(prefix + "call/", batch)
    wake = _wake_time(agent)
    if wake != stored_wake or wake:
        writes[layout.ACTIVE + name] = None if wake is None else dumps(agent.timer_for(wake))
    return wake


def _wake_time(agent: Agent) -> float | None:
    """0 if opening the session must load the agent, or else the time of its timer."""
    scheduler = agent.surroundings.scheduler
    if not agent.takes_mail:
        return None
    if agent.is_due or agent.runner.records or agent.owed or agent.ended or agent.waits_for_room:
        return 0
    if agent.running and (agent.paused or scheduler.is_guarded(agent)):
        return 0
    return scheduler.time_of_timer(agent.id)


def split_rows(agent_id: str, rows: Iterable[Record]) -> dict[str, list[Record]]:
    """Sort the rows under an agent's data prefix into shape, state, mail and call."""
    start = len(layout.data_prefix(agent_id))
    kinds: dict[str, list[Record]] = {"shape": [], "state": [], "mail": [], "call": []}
    for row in rows:
        kinds[row[0][start:].partition("/")[0]].append(row)
    return kinds


def load_position(runner: ReactiveRunner, mailbox: Mailbox, saved: dict[str, Any]) -> None:
    """Put a newly built tree at a saved position, with its mail back in its hands."""
    for index, seqs, why_unread in saved.get("hands", ()):
        hand = [message for seq in seqs if (message := mailbox.remove(seq)) is not None]
        runner.load_hand(None if index is None else runner.nodes[index], hand, why_unread)
    runner.load_position(saved)
