"""Whole records of calls: taking them up on loading, withdrawing them, and mending a divergence."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, get_args

from jianmu_core.contracts.errors import ConfigError, unknown_name
from jianmu_core.runtime.asks import timed_out
from jianmu_core.runtime.calls import mapping
from jianmu_core.tree.replay.call import (
    AWAITED,
    CHOICES,
    DONE,
    OUTSIDE_EFFECTS,
    STARTED,
    WAITING,
    Call,
)
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.replay.retries import run_instead

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

Choice = Literal["recorded", "new"]
"""Whether a node that diverged takes the recorded call's outcome, or runs its new call."""


class Records:
    """The runtime's side of the records that nodes keep."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def adopt(self, host: Host) -> None:
        """Take up the open calls of an agent that has just been loaded."""
        for record in host.runner.records.values():
            for call in list(record.open.values()):
                if call.state != STARTED:
                    continue
                if call.kind == "ask":
                    self._session.asks.track(host, call)
                elif call.kind in OUTSIDE_EFFECTS and not call.retry_safe:
                    self._session.approvals.request(host, call)

    def forget(self, host: Host, record: CallRecord) -> None:
        """Withdraw the calls of a node that has returned or was stopped."""
        session, calls = self._session, list(record.walk())
        for call in calls:
            is_part = call.key in call.record.parts
            if call.kind in AWAITED and not (call.settled or call.cancelled or is_part):
                detail = {"kind": call.kind, "name": call.target}
                session.journal.emit("call_cancelled", host, detail)
            if call.state == WAITING:
                session.approvals.withdraw(call)
            if call.task is not None:
                call.task.cancel()
            elif call.kind == "ask" and call.state == STARTED:
                session.asks.give_up(call.token, timed_out(call.target))
            elif call.kind == "ask" and call.state == DONE and call.cancelled:
                session.dead_letters.record(host.id, call.value, "its asker gave up")
        for call in calls:
            if call.kind == "map" and call.began and call.state != DONE:
                mapping.kill_workers(session, call)

    def mend(self, host: Host, choice: Choice) -> None:
        """Apply a person's choice to the call at which an agent diverged."""
        if choice not in get_args(Choice):
            raise unknown_name("choice for a divergence", choice, get_args(Choice))
        calls = [call for record in host.runner.records.values() for call in record.walk()]
        missed = [call for call in calls if call.missed]
        if not missed:
            raise ConfigError(f"Agent {host.id!r} has not diverged from a recorded call.")
        for call in missed:
            if choice not in CHOICES[call.missed or "call"]:
                (other,) = CHOICES[call.missed or "call"]
                raise ConfigError(
                    f"The choice {choice!r} does not fit how agent {host.id!r} diverged at the "
                    f"call {call}. Choose {other!r}, or preempt the agent."
                )
            self._mend(call, choice)

    def _mend(self, call: Call, choice: Choice) -> None:
        approvals = self._session.approvals
        if call.missed == "parameters":
            if not call.settled:
                approvals.withdraw(call)
            call.forget_parameters()
        elif choice == "recorded":
            call.accept_any_arguments()
        else:
            run_instead(call.record, call)
            for other in call.record.calls:
                if other.optional and other.state == WAITING and not other.began:
                    approvals.withdraw(other)
                    other.reopen(approved=False)
