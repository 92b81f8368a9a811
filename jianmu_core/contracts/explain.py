"""Who waits, at which node, for what."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.contracts.tools import Approval

_LINES_SHOWN = 40
# What someone must act on comes before what will pass by itself.
_URGENCY = (
    "held",
    "diverged",
    "budget",
    "approval",
    "cut_off",
    "failed",
    "pause",
    "room",
    "retry",
    "ask",
    "mail",
)


@dataclass(frozen=True, slots=True)
class Wait:
    """One reason why an agent is not moving. `target` is an approval's or another agent's id."""

    agent_id: str
    role: str
    node: str | None
    kind: str
    text: str
    target: str | None = None
    choices: tuple[str, ...] = ()
    """For an agent that has diverged, the values of `resume(diverged=...)` that fit."""

    def __str__(self) -> str:
        place = f" at node {self.node!r}" if self.node else ""
        return f"Agent {self.agent_id!r} ({self.role}){place} {self.text}"


class Explanation(str):
    """Plain words, a line for each wait. `waits` has them all as data."""

    __slots__ = ("waits",)

    waits: list[Wait]

    @classmethod
    def of(
        cls,
        records: Iterable[dict[str, Any]],
        approvals: Mapping[str, Approval],
        owned: bool = True,
    ) -> Explanation:
        """Explain the agents whose records are given. Unless *owned*, no call is in flight."""
        waits = [wait for record in records for wait in _waits_of(record, approvals, owned)]
        waits.sort(key=lambda wait: (*_URGENCY, wait.kind).index(wait.kind))
        lines = [str(wait) for wait in waits[:_LINES_SHOWN]]
        if len(waits) > _LINES_SHOWN:
            lines.append(f"There are {len(waits) - _LINES_SHOWN:,} more waits.")
        explanation = cls("\n".join(lines) or "No agent is waiting for anything.")
        explanation.waits = waits
        return explanation


def _waits_of(
    record: dict[str, Any], approvals: Mapping[str, Approval], owned: bool
) -> Iterable[Wait]:
    leaves = record.get("waits") or []
    first_node = leaves[0][0] if leaves else None

    def wait(node: str | None, kind: str, text: str, target: str | None = None) -> Wait:
        return Wait(record["id"], record["role"], node, kind, text, target)

    kind, error = record.get("error") or ("", "")
    status, mail = record["status"], record.get("mail", 0)
    if status == AgentStatus.FAILED:
        yield wait(None, "failed", f"has failed: {error}")
    elif status == AgentStatus.HELD:
        held = {"BudgetExceededError": "budget", "ReplayError": "diverged"}.get(kind, "held")
        choices = tuple(record.get("choices", ()))
        yield replace(wait(first_node, held, f"is held: {error}"), choices=choices)
    elif status == AgentStatus.PAUSED:
        yield wait(first_node, "pause", f"is paused, with {mail:,} waiting in its mailbox.")
    elif record.get("retry_at"):
        yield wait(first_node, "retry", f"tries again {_when(record['retry_at'])}, after {error}")
    elif record.get("crowded"):
        for other in record["crowded"]:
            yield wait(first_node, "room", f"waits for room in the mailbox of {other!r}.", other)
    elif status == AgentStatus.RUNNING:
        for node, what, detail in leaves:
            if what in ("effect", "tool", "model"):
                yield wait(node, *_call_in_flight(what, detail, owned))
            elif what in ("task", "poll", "turn") and not owned:
                yield wait(
                    node, "cut_off", "was stopped in mid-work, and starts again on resuming."
                )
            elif what == "approval" and detail not in approvals:
                yield wait(node, "decided", f"has a decision on {detail} queued.", detail)
            else:
                target = detail if isinstance(detail, str) else None
                yield wait(node, what, _leaf_text(what, detail, mail, approvals), target)
    elif not owned and (record.get("start_due") or (mail and record.get("wake_seq"))):
        yield wait(None, "due", "has work to start on resuming.")
    elif mail and not record.get("wake_seq"):
        yield wait(None, "mail", f"has {mail:,} quiet in its mailbox, and waits to be woken.")


def _call_in_flight(kind: str, detail: Any, owned: bool) -> tuple[str, str, str | None]:
    if kind == "model":
        cut_off = "was cut off in a model call, which is made again on resuming."
        return (kind, "waits for its model.", None) if owned else ("cut_off", cut_off, None)
    name, retry_safe = detail
    if owned:
        return kind, f"is running the {kind} {name}.", name
    fate = "runs again on resuming" if retry_safe else "may have run. Resuming asks for a decision"
    return "cut_off", f"was cut off in {name}, which {fate}.", name


def _leaf_text(kind: str, detail: Any, mail: int, approvals: Mapping[str, Approval]) -> str:
    if kind == "approval" and (approval := approvals.get(detail)):
        if approval.reason == "outcome_unknown":
            return (
                f"waits for a decision on {approval.name} ({detail}), "
                "which was cut off and may have run."
            )
        return f"waits for approval of {approval.name} ({detail})."
    if kind == "mail":
        passed = f" It has passed over {mail:,} in its mailbox." if mail else ""
        until = f", until {_when(detail).removeprefix('in ')} from now" if detail else ""
        return f"waits for a message{until}.{passed}"
    if kind in ("sleep", "timer"):
        return f"waits for a timer{', which fires ' + _when(detail) if detail else ''}."
    return {
        "ask": f"waits for a reply from agent {detail!r}.",
        "turn": "waits for other model calls under its budget, since they may use it up.",
        "forever": "waits for ever, until it is preempted or killed.",
        "poll": "is RUNNING, and is being polled.",
    }.get(kind, "is working.")


def _when(moment: float) -> str:
    return f"in {max(moment - time.time(), 0):,.1f} s"
