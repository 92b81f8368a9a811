"""Deciding when awaited work is done, or can never be."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from jianmu_core.contracts.errors import RunFailedError
from jianmu_core.contracts.explain import Explanation
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.runtime.engine import saving
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.mail.asks import Asks
from jianmu_core.runtime.engine.observer import WAITING_LOGGER
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.engine.supervision import Supervisor
from jianmu_core.runtime.outside.liveness import Liveness, Work
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime, resolve
from jianmu_core.storage.tables import Tables
from jianmu_core.tree.nodes import FAILURE, Status

# A sweep looks for jobs and asks whose work is done. After one that looked at this many things, the
# next waits, so that sweeps take a small share of the time.
_SMALL_SWEEP = 64
_PAUSE_FOR_EACH = 5e-6
# A task that has been given its reply may need a few passes of the loop to act on it.
_IDLE_PASSES = 4
_AGENTS_EXPLAINED = 200
_LOOK_AGAIN_AFTER = 1.0
_GIVEN_UP = (AgentStatus.FAILED, AgentStatus.STOPPED)

logger = logging.getLogger(WAITING_LOGGER)


@dataclass(slots=True)
class Job:
    """An agent that `run` started, and the callers who wait for its end."""

    agent: Agent
    request_id: str | None
    waiters: list[asyncio.Future[Failure | None]] = field(default_factory=list)

    def is_part_of(self, work: Container[Work]) -> bool:
        """Whether any of *work* is this job's."""
        return ("request", self.request_id) in work or ("family", self.agent.id) in work


class Watch:
    """The engine's observer. It ends jobs, idle waits and `host.task`, and sends kept answers."""

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        tables: Tables,
        directory: Directory,
        scheduler: Scheduler,
        asks: Asks,
        supervisor: Supervisor,
        liveness: Liveness,
    ) -> None:
        self._journal, self._lifetime, self._tables = journal, lifetime, tables
        self._directory, self._scheduler, self._asks = directory, scheduler, asks
        self._held, self._liveness = supervisor.held, liveness
        self.moved = liveness.moved
        self.watched: set[Agent] = set()
        self.jobs: dict[str, Job] = {}
        self._ending: dict[str, Job] = {}
        """Jobs whose agent has ended a run, and that end once the rest of their work has."""
        self._rests: dict[Agent, asyncio.Future[Status | None]] = {}
        self._idle_waiters: dict[asyncio.Future[None], None] = {}
        self._slice_waiters: list[asyncio.Future[None]] = []
        self._holds_unreported = False
        self._idle_passes = 0
        self._pause: asyncio.TimerHandle | None = None
        self._later: asyncio.TimerHandle | None = None
        self._logged: object = None

    def next_slice(self) -> asyncio.Future[None]:
        """A future that ends after the scheduler's next slice."""
        self._slice_waiters.append(self._lifetime.new_waiter())
        return self._slice_waiters[-1]

    @contextlib.contextmanager
    def idleness(self) -> Iterator[asyncio.Future[None]]:
        """A future that ends once the session is idle."""
        idle = self._lifetime.new_waiter()
        self._idle_waiters[idle] = None
        self.look_again()
        try:
            yield idle
        finally:
            self._idle_waiters.pop(idle, None)
            idle.cancel()

    def open_job(self, agent: Agent) -> Job:
        """Follow an agent until its work is done. The job outlives a restart."""
        if agent.id in self.jobs and self.jobs[agent.id].agent is not agent:
            self._finish(self.jobs[agent.id])
        if agent.id not in self.jobs:
            stored = self._tables.jobs
            if agent.id not in stored.rows:
                stored.put(agent.id, agent.request_id)
            self.jobs[agent.id] = Job(agent, stored.rows[agent.id])
            self.watched.add(agent)
            if agent.outcome is not None or not agent.takes_mail:
                self._ending[agent.id] = self.jobs[agent.id]
        self.look_again()
        return self.jobs[agent.id]

    def next_rest(self, agent: Agent) -> asyncio.Future[Status | None]:
        """The future that `host.task` gives."""
        future = self._rests.get(agent)
        if future is None or future.done():
            future = self._rests[agent] = self._lifetime.new_waiter()
            # Its owner may never await it.
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
            self.watched.add(agent)
            self._end_rest(agent)
        return future

    def run_ended(self, agent: Agent) -> None:
        """A watched agent has ended a run, or its life."""
        if agent.id in self.jobs and self.jobs[agent.id].agent is agent:
            self._ending[agent.id] = self.jobs[agent.id]
        if agent in self._rests:
            self._journal.after_commit(self._end_rest, agent)

    def _end_rest(self, agent: Agent) -> None:
        resting = agent.outcome is not None and not (agent.running or agent.is_due)
        if agent not in self._rests or (agent.takes_mail and not resting):
            return
        future = self._rests.pop(agent)
        if agent.id not in self.jobs:
            self.watched.discard(agent)
        if future.done():
            return
        if agent.ended is AgentStatus.FAILED:
            future.set_exception(RunFailedError(_ending_of(agent)))
        else:
            future.set_result(agent.outcome)

    def held(self, agent: Agent) -> None:
        """Tell those who wait for a held agent, rather than let them hang."""
        self.look_again()

    @property
    def sweep_is_due(self) -> bool:
        """Whether a sweep has been put off."""
        return self._pause is not None

    def look_again(self) -> None:
        """There is a new waiter, or a new hold."""
        self._holds_unreported = bool(self._held)
        self._scheduler.request_slice()

    def slice_ended(self) -> None:
        """End whichever waits that slice has settled."""
        if self._slice_waiters:
            self._resolve_all(self._slice_waiters)
        asks = self._asks
        if not (self.jobs or self._idle_waiters or asks.outside or asks.answering):
            return
        if self._lifetime.closing:
            return
        scheduler = self._scheduler
        with self._lifetime.guarded():
            if self._holds_unreported:
                self._report_holds()
            if not scheduler.is_idle():
                self._idle_passes = 0
                if (self._ending or asks.answering) and self._pause is None:
                    self._sweep()
            elif scheduler.occupied and self._idle_passes < _IDLE_PASSES:
                self._idle_passes += 1
                scheduler.request_slice()
            else:
                self._idle_passes = 0
                self._sweep()
                if scheduler.is_idle():
                    self._on_idle()
                else:
                    # What the sweep settled need not wait for another trip of the loop.
                    self._journal.commit_now()

    def _resolve_all(
        self, futures: list[asyncio.Future[None]] | dict[asyncio.Future[None], None]
    ) -> None:
        for future in futures:
            resolve(future)
        futures.clear()

    def _sweep(self) -> None:
        if not (self._ending or self._asks.answering):
            return
        live = self._liveness.now()
        if self._asks.answering and self._asks.send_due_answers(live):
            # An answer that was just sent may have brought work back to life.
            live = self._liveness.now()
        for job in list(self._ending.values()):
            if job.agent.ended in _GIVEN_UP or not job.is_part_of(live):
                self._finish(job)
        size = live.cost + len(self._ending) + len(self._asks.answering)
        if size > _SMALL_SWEEP and self._pause is None:
            loop = asyncio.get_running_loop()
            self._pause = loop.call_later(size * _PAUSE_FOR_EACH, self._end_pause)

    def _end_pause(self) -> None:
        self._pause = None
        self._scheduler.request_slice()

    def _finish(self, job: Job) -> None:
        agent = job.agent
        del self.jobs[agent.id]
        self._ending.pop(agent.id, None)
        if agent not in self._rests:
            self.watched.discard(agent)
        self._tables.jobs.pop(agent.id)
        failure = None
        if agent.ended is AgentStatus.STOPPED:
            # An agent may end its own job by killing itself, once it has succeeded.
            if agent.outcome is None or agent.outcome is FAILURE:
                failure = Failure("RunFailedError", _ending_of(agent))
        elif agent.outcome is FAILURE:
            failure = failure_of_run(agent.id, agent.profile.role, agent.error)
        self._journal.after_commit(_tell, (job.waiters, failure))

    def _report_holds(self) -> None:
        self._holds_unreported = False
        for agent in self._held:
            if agent.error is not None and (agent.running or agent.is_due):
                failure = Failure(
                    agent.error.kind, f"Agent {agent.id!r} is held: {agent.error.text}"
                )
                self._fail_waiters(failure, self._liveness.work_of(agent))

    def _fail_waiters(self, failure: Failure, only: set[Work] | None) -> None:
        """Give callers an error. Their work stays as it is, and can be awaited again."""
        journal = self._journal
        for job in self.jobs.values():
            if job.waiters and (only is None or job.is_part_of(only)):
                journal.after_commit(_tell, (job.waiters, failure))
                job.waiters = []
        for ask in self._asks.outside.values():
            # A stall leaves a caller's own time-out to run, since that caller may yet send more.
            told = [
                future
                for future, timed in ask.waiters
                if (not timed if only is None else ("request", ask.request_id) in only)
            ]
            if told:
                journal.after_commit(_tell, (told, failure))
                ask.drop_waiters(told)

    def _on_idle(self) -> None:
        self._resolve_all(self._idle_waiters)
        waiting_jobs = [job for job in self.jobs.values() if job.waiters]
        waiting_asks = [ask for ask in self._asks.outside.values() if ask.waiters]
        if not (waiting_jobs or waiting_asks):
            return
        if self._held:
            self._report_holds()
            if self._journal.pending:
                return
        paused = [agent.id for agent in self._scheduler.occupied if agent.paused]
        approvals = list(self._tables.approvals.rows)
        awaited = [
            *(job.agent.id for job in waiting_jobs),
            *(ask.target_id for ask in waiting_asks),
        ]
        if paused or approvals:
            if self._logged != (paused, approvals):
                self._logged = (paused, approvals)
                logger.warning("Waiting for a person. %s", self.explain_around(awaited))
        elif self._scheduler.may_move_by_itself():
            self._look_later()
        elif waiting_jobs or any(not timed for ask in waiting_asks for _, timed in ask.waiters):
            text = f"Nothing is left that could wake this work.\n{self.explain_around(awaited)}"
            for job in waiting_jobs:
                if not job.agent.run:
                    text += f"\nAgent {job.agent.id!r} has not run, since it waits for a message."
            self._fail_waiters(Failure("StalledError", text), None)

    def _look_later(self) -> None:
        """A timer that moves an agent without a call would otherwise go unnoticed."""
        if self._later is not None:
            self._later.cancel()
        loop = asyncio.get_running_loop()
        self._later = loop.call_later(_LOOK_AGAIN_AFTER, self._scheduler.request_slice)

    def explain_around(self, agent_ids: Iterable[str]) -> Explanation:
        """Explain these agents, and a bounded number of the others that are in memory."""
        loaded = self._directory.loaded
        named = filter(None, map(self._directory.find, list(agent_ids)))
        others = (
            each for each in list(loaded.values()) if each.running or each.error or each.paused
        )
        agents = islice(chain(named, self._scheduler.occupied, others), _AGENTS_EXPLAINED)
        records = map(saving.record_of, dict.fromkeys(agents))
        return Explanation.of(records, self._tables.approvals.rows)

    def stop(self) -> None:
        """Cancel the pending sweep."""
        for timer in (self._pause, self._later):
            if timer is not None:
                timer.cancel()


def _ending_of(agent: Agent) -> str:
    if agent.ended is AgentStatus.STOPPED:
        return f"Agent {agent.id!r} was killed."
    return failure_of_run(agent.id, agent.profile.role, agent.error).text


def failure_of_run(agent_id: str, role: str, error: Failure | None) -> Failure:
    """What those who wait for a job are told when its agent's run has ended in FAILURE."""
    kind, reason = error or ("RunFailedError", "its run ended in FAILURE")
    return Failure(kind, f"Agent {agent_id!r} ({role}) failed: {reason}")


def _tell(news: tuple[list[asyncio.Future[Any]], Failure | None]) -> None:
    futures, failure = news
    for future in futures:
        if not future.done():
            future.set_result(failure)
