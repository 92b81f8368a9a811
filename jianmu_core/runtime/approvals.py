"""The session's one queue of calls that wait for a decision."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal

from jianmu_core.contracts.errors import unknown_name
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.tools import Approval
from jianmu_core.contracts.values import json_value, state_value
from jianmu_core.tree.calls import APPROVED, DONE, FAILED, WAITING, Call, CallRecord

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session


class Approvals:
    """Each approval belongs to one call with its exact arguments, and is decided once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._table = session.tables.approvals

    def request(
        self,
        host: Host,
        record: CallRecord,
        call: Call,
        reason: Literal["needs_approval", "outcome_unknown"],
    ) -> None:
        """Queue a call."""
        approval = Approval(
            self._session.short_id(), host.id, call.target, call.arguments, reason, time.time()
        )
        self._table.put(approval.id, approval)
        call.state, call.approval_id = WAITING, approval.id
        record.save(call)
        host.touch()
        self._session.journal.emit("approval_requested", host, (asdict, approval))

    def withdraw(self, call: Call) -> None:
        """Take a call out of the queue, undecided."""
        self._table.pop(call.approval_id or "")

    def approve(self, approval_id: str) -> None:
        """Let the call run, or run again."""
        self._decide(approval_id, APPROVED, None)

    def deny(self, approval_id: str, reason: str) -> None:
        """Make the call raise `ApprovalDeniedError`."""
        approval = self._find(approval_id)
        unknown = approval.reason == "outcome_unknown"
        verdict = (
            "was cut off, may have run, and was denied a second try" if unknown else "was denied"
        )
        text = f"The call of {approval.name} {verdict}" + (f": {reason}" if reason else ".")
        self._decide(approval_id, FAILED, Failure("ApprovalDeniedError", text))

    def resolve(self, approval_id: str, result: Any) -> None:
        """Make the call return *result*, without running."""
        is_tool = isinstance(self._find(approval_id).arguments, dict)
        self._decide(
            approval_id, DONE, (json_value if is_tool else state_value)(result, "The result")
        )

    def _find(self, approval_id: str) -> Approval:
        if approval_id not in self._table.rows:
            hint = "Each approval can be decided only once."
            raise unknown_name("waiting approval", approval_id, self._table.rows, hint)
        return self._table.rows[approval_id]

    def _decide(self, approval_id: str, state: str, value: Any) -> None:
        session = self._session
        host = session.directory.get(self._find(approval_id).agent_id)
        self._table.pop(approval_id)
        for record in host.runner.records.values():
            for call in list(record.open.values()):
                if call.state == WAITING and call.approval_id == approval_id:
                    call.state, call.value, call.retry_safe = state, value, False
                    record.save(call)
                    host.touch()
                    session.journal.after_commit(session.scheduler.wake_all, call.wait_list())
