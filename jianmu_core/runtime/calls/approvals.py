"""The session's one queue of calls that wait for a decision."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from jianmu_core.contracts.errors import unknown_name
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.tools import Approval
from jianmu_core.contracts.values import json_value, state_value
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.ids import Ids
from jianmu_core.runtime.engine.tasks import Tasks
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.tables import Table
from jianmu_core.tree.replay.call import WAITING, Call


class Approvals:
    """Each approval belongs to one call with its exact arguments, and is decided once."""

    def __init__(
        self, journal: Journal, table: Table[Approval], directory: Directory, tasks: Tasks, ids: Ids
    ) -> None:
        self._journal, self._table, self._directory = journal, table, directory
        self._tasks, self._ids = tasks, ids

    def request(self, agent: Agent, call: Call, defaults: dict[str, Any] | None = None) -> None:
        """Queue a call. *defaults* are a tool's values for the arguments that it was not given."""
        shown = call.arguments
        if defaults:
            shown = shown | {name: value for name, value in defaults.items() if name not in shown}
        reason: Any = "outcome_unknown" if call.began else "needs_approval"
        approval = Approval(self._ids.short(), agent.id, call.target, shown, reason, time.time())
        self._table.put(approval.id, approval)
        call.await_decision(approval.id)
        self._journal.emit("approval_requested", agent, (asdict, approval))

    def withdraw(self, call: Call) -> None:
        """Take a call out of the queue, undecided."""
        self._table.pop(call.approval_id or "")

    def approve(self, approval_id: str) -> None:
        """Let the call run, or run again."""
        self._decide(approval_id, Call.approve)

    def deny(self, approval_id: str, reason: str) -> None:
        """Make the call raise `ApprovalDeniedError`."""
        approval = self._find(approval_id)
        unknown = approval.reason == "outcome_unknown"
        verdict = (
            "was cut off, may have run, and was denied a second try" if unknown else "was denied"
        )
        text = f"The call of {approval.name} {verdict}" + (f": {reason}" if reason else ".")
        self._decide(approval_id, lambda call: call.fail(Failure("ApprovalDeniedError", text)))

    def resolve(self, approval_id: str, result: Any) -> None:
        """Make the call return *result*, without running."""
        is_tool = isinstance(self._find(approval_id).arguments, dict)
        stored = (json_value if is_tool else state_value)(result, "The result")
        self._decide(approval_id, lambda call: call.succeed(stored))

    def _find(self, approval_id: str) -> Approval:
        if approval_id not in self._table.rows:
            hint = "Each approval can be decided only once."
            raise unknown_name("waiting approval", approval_id, self._table.rows, hint)
        return self._table.rows[approval_id]

    def _decide(self, approval_id: str, decide: Callable[[Call], None]) -> None:
        agent = self._directory.get(self._find(approval_id).agent_id)
        self._table.pop(approval_id)
        for record in agent.runner.records.values():
            for call in list(record.open.values()):
                if call.state == WAITING and call.approval_id == approval_id:
                    decide(call)
                    self._tasks.wake_after_commit(call.wait_list())
