"""Deciding when awaited work is done, or can never be.

Nothing is counted as messages flow. Instead, when someone is waiting, a sweep over the agents that
are at work finds which requests, asks and families are still live. That keeps the cost off each
message, and needs nothing restored after a crash.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import RunFailedError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.runtime import saving
from jianmu_core.runtime.explain import Explanation
from jianmu_core.runtime.host import Host
from jianmu_core.tree.nodes import FAILURE, Status

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session

# After a sweep of this many things, the next waits, so that sweeps take a small share of the time.
_SMALL_SWEEP = 64
_PAUSE_FOR_EACH = 5e-6
# A task that has been given its reply may need a few trips of the loop to act on it.
_CALM_TRIPS = 4
_AGENTS_EXPLAINED = 200

WAITING_LOGGER = "jianmu.waiting"

logger = logging.getLogger(WAITING_LOGGER)


@dataclass(slots=True)
class Job:
    """An agent that `run` started, and the callers who wait for its end."""

    host: Host
    request_id: str | None
    waiters: list[asyncio.Future[Failure | None]] = field(default_factory=list)


@dataclass(slots=True)
class Activity:
    """What a session is doing at one moment."""

    requests: set[str | None]
    """The requests with work that is runnable, in flight, on a timer or waiting for a person."""
    mail: Counter[str]
    """For each role, the messages that wait for its agents that have such work."""


@dataclass(slots=True)
class _Live:
    """The work that is still going on."""

    requests: set[str | None] = field(default_factory=set)
    asks: set[int] = field(default_factory=set)
    families: set[str] = field(default_factory=set)
    hosts: list[Host] = field(default_factory=list)
    size: int = 0


class Watch:
    """Settles `run`, `wait_idle`, `host.task` and conversational agents' answers."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.jobs: dict[str, Job] = {}
        self.held: dict[Host, None] = {}
        self._ripe: dict[str, Job] = {}
        """Jobs whose agent has ended a run."""
        self._rests: dict[Host, asyncio.Future[Status | None]] = {}
        self.idle_waiters: list[asyncio.Future[None]] = []
        self.change_waiters: list[asyncio.Future[None]] = []
        self._holds_unreported = False
        self._calm = 0
        self._pause: asyncio.TimerHandle | None = None
        self._logged: object = None

    def open_job(self, host: Host) -> Job:
        """Follow an agent until its work is done. The job outlives a restart."""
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

    def _resolve_all(self, futures: list[asyncio.Future[None]]) -> None:
        for future in futures:
            self._session.resolve(future)
        futures.clear()

    def _sweep(self) -> None:
        session = self._session
        if not (self._ripe or session.asks.answering):
            return
        live = self._find_live()
        session.asks.answer_quiet(live.asks)
        if session.journal.pending:
            # An answer that was just sent may have brought work back to life.
            live = self._find_live()
        for job in list(self._ripe.values()):
            host = job.host
            working = job.request_id in live.requests or host.id in live.families
            if host.ended in (AgentStatus.FAILED, AgentStatus.STOPPED) or not working:
                self._finish(job)
        size = live.size + len(self._ripe) + len(session.asks.answering)
        if size > _SMALL_SWEEP and self._pause is None:
            loop = asyncio.get_running_loop()
            self._pause = loop.call_later(size * _PAUSE_FOR_EACH, self._end_pause)

    def _end_pause(self) -> None:
        self._pause = None
        self._session.scheduler.kick()

    def _find_live(self) -> _Live:
        scheduler, journal = self._session.scheduler, self._session.journal
        woken = journal.in_flight[2] if journal.in_flight else ()
        queued = chain(scheduler.ready, scheduler.due_by_hand, journal.woken, woken)
        live = _Live()
        for host in {*filter(_has_work, queued), *scheduler.engaged}:
            self._mark(host, live)
        for timer in scheduler.timers.by_agent.values():
            if (sleeper := self._session.directory.loaded.get(timer.agent_id)) is not None:
                self._mark(sleeper, live)
                continue
            live.requests.add(timer.request_id)
            live.asks.add(timer.ask_seq)
            self._mark_family(timer.agent_id, timer.attached_to, live)
            live.size += 1
        return live

    def activity(self) -> Activity:
        """What is going on now."""
        live = self._find_live()
        mail: Counter[str] = Counter()
        for host in set(live.hosts):
            mail[host.profile.role] += len(host.mailbox.queue)
        return Activity(live.requests, mail)

    def _mark(self, host: Host, live: _Live) -> None:
        live.hosts.append(host)
        if host.running or host.start_due:
            live.requests.add(host.request_id)
            live.asks.add(host.ask_seq)
        for message in chain(host.in_hand(), host.mailbox.queue):
            live.requests.add(message.request_id)
            live.asks.add(message.ask_seq)
        self._mark_family(host.id, host.attached_to, live)
        live.size += 1 + len(host.mailbox.queue)

    def _mark_family(self, agent_id: str, parent_id: str | None, live: _Live) -> None:
        live.families.add(agent_id)
        while parent_id is not None and parent_id not in live.families:
            live.families.add(parent_id)
            parent = self._session.directory.find(parent_id)
            parent_id = None if parent is None else parent.attached_to

    def _finish(self, job: Job) -> None:
        host = job.host
        del self.jobs[host.id], self._ripe[host.id]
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
            live = _Live()
            self._mark(host, live)
            if host.error is not None and (host.running or host.is_due):
                failure = Failure(host.error.kind, f"Agent {host.id!r} is held: {host.error.text}")
                self._fail_waiters(failure, live)

    def _fail_waiters(self, failure: Failure, only: _Live | None) -> None:
        """Give callers an error. Their work stays as it is, and can be awaited again."""
        journal = self._session.journal
        for job in self.jobs.values():
            concerned = (
                only is None or job.request_id in only.requests or job.host.id in only.families
            )
            if job.waiters and concerned:
                journal.after_commit(_tell, (job.waiters, failure))
                job.waiters = []
        for ask in self._session.asks.outside.values():
            # A stall leaves a caller's own time-out to run, since that caller may yet send more.
            told = [
                future
                for future, timed in ask.waiters
                if (not timed if only is None else ask.request_id in only.requests)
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
        elif waiting_jobs or any(not timed for ask in waiting_asks for _, timed in ask.waiters):
            text = f"Nothing is left that could wake this work.\n{self.explain_around(awaited)}"
            for job in waiting_jobs:
                if not job.host.run:
                    text += f"\nAgent {job.host.id!r} has not run, since it waits for a message."
            self._fail_waiters(Failure("StalledError", text), None)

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
        if self._pause is not None:
            self._pause.cancel()


def _has_work(host: Host) -> bool:
    return host.takes_mail and (host.running or host.is_due)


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
