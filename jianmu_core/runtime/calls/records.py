"""Whole records of calls: taking them up on loading, withdrawing them, and mending a divergence."""

from __future__ import annotations

from typing import get_args

from jianmu_core.contracts.errors import ConfigError, unknown_name
from jianmu_core.runtime.calls.approvals import Approvals
from jianmu_core.runtime.calls.mapping import MapCalls
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.mail.asks import Asks, timed_out
from jianmu_core.runtime.engine.mail.dead_letters import DeadLetters
from jianmu_core.runtime.engine.tasks import Tasks
from jianmu_core.storage.journal import Journal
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
from jianmu_core.tree.runtime_view import Choice
from jianmu_core.tree.task_frame import TaskFrame


class Records:
    """The runtime's side of the records that nodes keep."""

    def __init__(
        self,
        journal: Journal,
        tasks: Tasks,
        asks: Asks,
        dead_letters: DeadLetters,
        approvals: Approvals,
        maps: MapCalls,
    ) -> None:
        self._journal, self._tasks, self._asks = journal, tasks, asks
        self._dead_letters, self._approvals, self._maps = dead_letters, approvals, maps

    def adopt(self, agent: Agent) -> None:
        """Take up the open calls of an agent that has just been loaded."""
        for record in agent.runner.records.values():
            for call in list(record.open.values()):
                if call.state != STARTED:
                    continue
                if call.kind == "ask":
                    self._asks.track(agent, call)
                elif call.kind in OUTSIDE_EFFECTS and not call.retry_safe:
                    self._approvals.request(agent, call)

    async def wind_up(self, frame: TaskFrame) -> None:
        """Wait for the effects that a node has begun, and cancel its other calls."""
        for call, task in frame.awaited.items():
            if not _is_under_way(call):
                task.cancel()
        for call in list(frame.record.calls):
            while _is_under_way(call) and (call in frame.awaited or call.task is not None):
                await self._tasks.park(frame, call.wait_list())

    def forget(self, agent: Agent, record: CallRecord) -> None:
        """Withdraw the calls of a node that has returned or was stopped."""
        calls = list(record.walk())
        for call in calls:
            is_part = call.key in call.record.parts
            if call.kind in AWAITED and not (call.settled or call.cancelled or is_part):
                detail = {"kind": call.kind, "name": call.target}
                self._journal.emit("call_cancelled", agent, detail)
            if call.state == WAITING:
                self._approvals.withdraw(call)
            if call.task is not None:
                call.task.cancel()
            elif call.kind == "ask" and call.state == STARTED:
                self._asks.give_up(call.token, timed_out(call.target))
            elif call.kind == "ask" and call.state == DONE and call.cancelled:
                self._dead_letters.record(agent.id, call.value, "its asker gave up")
        for call in calls:
            if call.kind == "map" and call.began and call.state != DONE:
                self._maps.kill_workers(call)

    def mend(self, agent: Agent, choice: Choice) -> None:
        """Apply a person's choice to the call at which an agent diverged."""
        if choice not in get_args(Choice):
            raise unknown_name("choice for a divergence", choice, get_args(Choice))
        missed = [call for call in agent.runner.records.calls() if call.missed]
        if not missed:
            raise ConfigError(f"Agent {agent.id!r} has not diverged from a recorded call.")
        for call in missed:
            if choice not in CHOICES[call.missed or "call"]:
                (other,) = CHOICES[call.missed or "call"]
                raise ConfigError(
                    f"The choice {choice!r} does not fit how agent {agent.id!r} diverged at the "
                    f"call {call}. Choose {other!r}, or preempt the agent."
                )
            self._mend(call, choice)

    def _mend(self, call: Call, choice: Choice) -> None:
        approvals = self._approvals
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


def _is_under_way(call: Call) -> bool:
    return call.kind in OUTSIDE_EFFECTS and call.began and not call.settled
