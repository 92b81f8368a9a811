"""Deciding when awaited work is done, or can never be."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import RunFailedError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.runtime import saving
from jianmu_core.runtime.explain import Explanation
from jianmu_core.runtime.host import Host
from jianmu_core.runtime.liveness import Work
from jianmu_core.tree.nodes import FAILURE, Status

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session

# After a sweep of this many things, the next waits, so that sweeps take a small share of the time.
_SMALL_SWEEP = 64
_PAUSE_FOR_EACH = 5e-6
# A task that has been given its reply may need a few trips of the loop to act on it.
_CALM_TRIPS = 4
_AGENTS_EXPLAINED = 200
_LOOK_AGAIN_AFTER = 1.0
_GIVEN_UP = (AgentStatus.FAILED, AgentStatus.STOPPED)

WAITING_LOGGER = "jianmu.waiting"

logger = logging.getLogger(WAITING_LOGGER)


@dataclass(slots=True)
class Job:
    """An agent that `run` started, and the callers who wait for its end."""

    host: Host
    request_id: str | None
    waiters: list[asyncio.Future[Failure | None]] = field(default_factory=list)

    def is_part_of(self, work: Container[Work]) -> bool:
        """Whether any of *work* is this job's."""
        return ("request", self.request_id) in work or ("family", self.host.id) in work


class Watch:
    """Settles `run`, `wait_idle`, `host.task` and conversational agents' answers."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.jobs: dict[str, Job] = {}
        self.held: dict[Host, None] = {}
        self._ripe: dict[str, Job] = {}
        """Jobs whose agent has ended a run."""
        self._rests: dict[Host, asyncio.Future[Status | None]] = {}
        self.idle_waiters: dict[asyncio.Future[None], None] = {}
        self.change_waiters: list[asyncio.Future[None]] = []
        self._holds_unreported = False
        self._calm = 0
        self._pause: asyncio.TimerHandle | None = None
        self._later: asyncio.TimerHandle | None = None
        self._logged: object = None

    def open_job(self, host: Host) -> Job:
        """Follow an agent until its work is done. The job outlives a restart."""
        if host.id in self.jobs and self.jobs[host.id].host is not host:
            self._finish(self.jobs[host.id])
        if host.id not in self.jobs:
            stored = self._session.tables.jobs
            if host.id not in stored.rows:
                stored.put(host.id, host.request_id)
            self.jobs[host.id] = Job(host, stored.rows[host.id])
            host.watched = True
            if host.outcome is not None or not host.takes_mail:
                self._ripe[host.id] = self.jobs[host.id]
        self.look_again()
        return self.jobs[host.id]

    def next_rest(self, host: Host) -> asyncio.Future[Status | None]:
        """The future that `host.task` gives."""
        self._session.enter(reading=True)
        future = self._rests.get(host)
        if future is None or future.done():
            future = self._rests[host] = self._session.new_waiter()
            # Its owner may never await it.
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
            host.watched = True
            self._end_rest(host)
        return future

    def run_ended(self, host: Host) -> None:
        """A watched agent has ended a run, or its life."""
        if host.id in self.jobs and self.jobs[host.id].host is host:
            self._ripe[host.id] = self.jobs[host.id]
        if host.retiring and host.ended is not AgentStatus.STOPPED:
            host.retiring = False
            self._session.lifecycle.kill_after_tick(host.id)
        if host in self._rests:
            self._session.journal.after_commit(self._end_rest, host)

    def _end_rest(self, host: Host) -> None:
        resting = host.outcome is not None and not (host.running or host.is_due)
        if host not in self._rests or (host.takes_mail and not resting):
            return
        future = self._rests.pop(host)
        host.watched = host.id in self.jobs
        if future.done():
            return
        if host.ended is AgentStatus.FAILED:
            future.set_exception(RunFailedError(_ending_of(host)))
        else:
            future.set_result(host.outcome)

    def note_held(self, host: Host) -> None:
        """Tell those who wait for a held agent, rather than let them hang."""
        self.held[host] = None
        self.look_again()

    @property
    def sweep_is_due(self) -> bool:
        """Whether a sweep has been put off."""
        return self._pause is not None

    def look_again(self) -> None:
        """There is a new waiter, or a new hold."""
        self._holds_unreported = bool(self.held)
        self._session.scheduler.kick()

    def check(self) -> None:
        """Called after each slice of the scheduler."""
        session = self._session
        if self.change_waiters:
            self._resolve_all(self.change_waiters)
        asks = session.asks
        if not (self.jobs or self.idle_waiters or asks.outside or asks.answering):
            return
        if session.closing:
            return
        scheduler = session.scheduler
        with session.guarded():
            if self._holds_unreported:
                self._report_holds()
            if not scheduler.is_idle():
                self._calm = 0
                if (self._ripe or asks.answering) and self._pause is None:
                    self._sweep()
            elif scheduler.engaged and self._calm < _CALM_TRIPS:
                self._calm += 1
                scheduler.kick()
            else:
                self._calm = 0
                self._sweep()
                if scheduler.is_idle():
                    self._on_idle()
                else:
                    # What the sweep settled need not wait for another trip of the loop.
                    session.journal.commit_now()

    def _resolve_all(
        self, futures: list[asyncio.Future[None]] | dict[asyncio.Future[None], None]
    ) -> None:
        for future in futures:
            self._session.resolve(future)
        futures.clear()

    def _sweep(self) -> None:
        session = self._session
        if not (self._ripe or session.asks.answering):
            return
        live = session.liveness.now()
        if session.asks.answering and session.asks.answer_quiet(live):
            # An answer that was just sent may have brought work back to life.
            live = session.liveness.now()
        for job in list(self._ripe.values()):
            if job.host.ended in _GIVEN_UP or not job.is_part_of(live):
                self._finish(job)
        size = live.cost + len(self._ripe) + len(session.asks.answering)
        if size > _SMALL_SWEEP and self._pause is None:
            loop = asyncio.get_running_loop()
            self._pause = loop.call_later(size * _PAUSE_FOR_EACH, self._end_pause)

    def _end_pause(self) -> None:
        self._pause = None
        self._session.scheduler.kick()

    def _finish(self, job: Job) -> None:
        host = job.host
        del self.jobs[host.id]
        self._ripe.pop(host.id, None)
        host.watched = host in self._rests
        self._session.tables.jobs.pop(host.id)
        failure = None
        if host.ended is AgentStatus.STOPPED:
            # An agent may end its own job by killing itself, once it has succeeded.
            if host.outcome is None or host.outcome is FAILURE:
                failure = Failure("RunFailedError", _ending_of(host))
        elif host.outcome is FAILURE:
            kind = host.error.kind if host.error else "RunFailedError"
            failure = Failure(kind, _ending_of(host))
        self._session.journal.after_commit(_tell, (job.waiters, failure))

    def _report_holds(self) -> None:
        self._holds_unreported = False
        for host in self.held:
            if host.error is not None and (host.running or host.is_due):
                failure = Failure(host.error.kind, f"Agent {host.id!r} is held: {host.error.text}")
                self._fail_waiters(failure, self._session.liveness.work_of(host))

    def _fail_waiters(self, failure: Failure, only: set[Work] | None) -> None:
        """Give callers an error. Their work stays as it is, and can be awaited again."""
        journal = self._session.journal
        for job in self.jobs.values():
            if job.waiters and (only is None or job.is_part_of(only)):
                journal.after_commit(_tell, (job.waiters, failure))
                job.waiters = []
        for ask in self._session.asks.outside.values():
            # A stall leaves a caller's own time-out to run, since that caller may yet send more.
            told = [
                future
                for future, timed in ask.waiters
                if (not timed if only is None else ("request", ask.request_id) in only)
            ]
            if told:
                journal.after_commit(_tell, (told, failure))
                ask.waiters = [each for each in ask.waiters if each[0] not in told]

    def _on_idle(self) -> None:
        session = self._session
        self._resolve_all(self.idle_waiters)
        waiting_jobs = [job for job in self.jobs.values() if job.waiters]
        waiting_asks = [ask for ask in session.asks.outside.values() if ask.waiters]
        if not (waiting_jobs or waiting_asks):
            return
        if self.held:
            self._report_holds()
            if session.journal.pending:
                return
        paused = [host.id for host in session.scheduler.engaged if host.paused]
        approvals = list(session.tables.approvals.rows)
        awaited = [*(job.host.id for job in waiting_jobs), *(ask.target_id for ask in waiting_asks)]
        if paused or approvals:
            if self._logged != (paused, approvals):
                self._logged = (paused, approvals)
                logger.warning("Waiting for a person. %s", self.explain_around(awaited))
        elif session.scheduler.may_move_by_itself():
            self._look_later()
        elif waiting_jobs or any(not timed for ask in waiting_asks for _, timed in ask.waiters):
            text = f"Nothing is left that could wake this work.\n{self.explain_around(awaited)}"
            for job in waiting_jobs:
                if not job.host.run:
                    text += f"\nAgent {job.host.id!r} has not run, since it waits for a message."
            self._fail_waiters(Failure("StalledError", text), None)

    def _look_later(self) -> None:
        """A timer that moves an agent without a call would otherwise go unnoticed."""
        if self._later is not None:
            self._later.cancel()
        loop = asyncio.get_running_loop()
        self._later = loop.call_later(_LOOK_AGAIN_AFTER, self._session.scheduler.kick)

    def explain_around(self, agent_ids: Iterable[str]) -> Explanation:
        """Explain these agents, and a bounded number of the others that are in memory."""
        session = self._session
        loaded = session.directory.loaded
        named = filter(None, map(session.directory.find, list(agent_ids)))
        others = (
            each for each in list(loaded.values()) if each.running or each.error or each.paused
        )
        hosts = islice(chain(named, session.scheduler.engaged, others), _AGENTS_EXPLAINED)
        records = map(saving.record_of, dict.fromkeys(hosts))
        return Explanation.of(records, session.tables.approvals.rows)

    def stop(self) -> None:
        """Cancel the pending sweep."""
        for timer in (self._pause, self._later):
            if timer is not None:
                timer.cancel()


def _ending_of(host: Host) -> str:
    if host.ended is AgentStatus.STOPPED:
        return f"Agent {host.id!r} was killed."
    reason = host.error.text if host.error else "its run ended in FAILURE"
    return f"Agent {host.id!r} ({host.profile.role}) failed: {reason}"


def _tell(news: tuple[list[asyncio.Future[Any]], Failure | None]) -> None:
    futures, failure = news
    for future in futures:
        if not future.done():
            future.set_result(failure)
