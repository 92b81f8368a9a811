"""`run`: start an agent, or attach to it, and wait for all the work that it causes."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.runtime.watch import Job
from jianmu_core.tree.state import StateManager

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


class RunResult:
    """The end of a job. `usage` includes what its descendants spent."""

    def __init__(self, agent_id: str, state: StateManager, usage: Usage) -> None:
        self.agent_id = agent_id
        self.output: Any = state.get("output")
        self.usage = usage
        self._state = state.frozen()

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The agent's state as it was at the end. It may be large, so it is copied on demand."""
        return self._state.to_dict()

    def __repr__(self) -> str:
        return f"RunResult(agent_id={self.agent_id!r}, output={self.output!r}, usage={self.usage})"


def start(session: Session, role: Any, task: Any, **options: Any) -> Job:
    """Spawn or attach, and note the job in the same step."""
    return attach(session, session.lifecycle.spawn(None, role, task, **options))


def attach(session: Session, agent_id: str) -> Job:
    """Follow an agent that exists."""
    job = session.watch.open_job(session.directory.get(agent_id))
    # Running a job again is how a caller says that what held it has been fixed.
    for held in list(session.watch.held):
        if held.ended is AgentStatus.HELD and held.frozen is None:
            session.lifecycle.unhold(held)
    return job


async def wait(session: Session, job: Job) -> RunResult:
    """Wait for a job to end. Cancelling this leaves the job running."""
    future = session.new_waiter()
    job.waiters.append(future)
    with contextlib.nullcontext() if session.options.auto_start else session.scheduler.driving():
        session.scheduler.hurry()
        try:
            failure = await future
        finally:
            if future.cancelled() and future in job.waiters:
                job.waiters.remove(future)
    if failure is not None:
        raise failure.error()
    host = job.host
    return RunResult(host.id, host.state, host.spent())
