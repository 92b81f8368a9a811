"""Which requests, asks and families still have work going on.

Nothing is counted as messages flow. Agents that are ready are looked at when someone asks. Those
that wait on a task, a timer or a person can be many and wait long, so what each keeps alive is
noted once, and again only after it has moved.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

Work = tuple[str, Hashable]
"""`("request", id)`, `("ask", seq)` or `("family", agent_id)`.

`("detached", id)` is the work of a detached agent for the request that spawned it, which no caller
waits for.
"""

_MOVES_ALWAYS_KEPT = 1000


@dataclass(slots=True)
class Activity:
    """What a session is doing at one moment."""

    requests: set[str | None]
    """The requests with work that is runnable, in flight, on a timer or waiting for a person."""
    mail: Counter[str]
    """For each role, the messages that wait for its agents that have such work."""


@dataclass(slots=True)
class Live:
    """The work that is going on. `cost` is how much had to be looked at to find it."""

    ready: set[Work]
    waiting: Counter[Work]
    cost: int

    def __contains__(self, work: object) -> bool:
        return work in self.ready or work in self.waiting


class Liveness:
    """The index of waiting agents. It is built when first needed, and dropped if long unused."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._kept_by: dict[str, set[Work]] | None = None
        self._waiting: Counter[Work] = Counter()
        self._moved: set[str] = set()

    def moved(self, agent_id: str) -> None:
        """An agent has begun or ended a wait, or its mail has changed during one."""
        if self._kept_by is not None:
            self._moved.add(agent_id)
            if len(self._moved) > len(self._kept_by) + _MOVES_ALWAYS_KEPT:
                self._kept_by, self._waiting, self._moved = None, Counter(), set()

    def now(self) -> Live:
        """The work that is going on."""
        scheduler = self._session.scheduler
        moved, self._moved = self._moved, set()
        if self._kept_by is None:
            self._kept_by = {}
            moved = {*(host.id for host in scheduler.engaged), *scheduler.timers.by_agent}
        for agent_id in moved:
            self._note(agent_id, self._kept_by)
        ready: set[Work] = set()
        cost = 0
        for host in self._ready_hosts():
            ready |= self.work_of(host)
            cost += 1 + len(host.mailbox.queue)
        return Live(ready, self._waiting, cost)

    def _ready_hosts(self) -> set[Host]:
        scheduler, journal = self._session.scheduler, self._session.journal
        woken = journal.in_flight[2] if journal.in_flight else ()
        queued = chain(scheduler.ready, scheduler.due_by_hand, journal.woken, woken)
        return {host for host in queued if host.takes_mail and (host.running or host.is_due)}

    def _note(self, agent_id: str, kept_by: dict[str, set[Work]]) -> None:
        scheduler, waiting = self._session.scheduler, self._waiting
        for work in kept_by.pop(agent_id, ()):
            waiting[work] -= 1
            if not waiting[work]:
                waiting.pop(work)
        host = self._session.directory.loaded.get(agent_id)
        timer = scheduler.timers.by_agent.get(agent_id)
        if host is not None and (timer is not None or host in scheduler.engaged):
            kept_by[agent_id] = self.work_of(host)
        elif timer is not None:
            own: list[Work] = [("request", timer.request_id), ("ask", timer.ask_seq)]
            kept_by[agent_id] = {*own, *self._families(agent_id, timer.attached_to)}
        for work in kept_by.get(agent_id, ()):
            waiting[work] = waiting.get(work, 0) + 1

    def work_of(self, host: Host) -> set[Work]:
        """What one agent keeps alive while it has work."""
        work = set(self._families(host.id, host.attached_to))
        if host.running or host.start_due:
            if host.serves_its_request:
                work.update((("request", host.request_id), ("ask", host.ask_seq)))
            elif host.took <= 0:
                work.add(("detached", host.request_id))
        for message in chain(host.in_hand(), host.mailbox.queue):
            work.update((("request", message.request_id), ("ask", message.ask_seq)))
        return work

    def _families(self, agent_id: str, parent_id: str | None) -> Iterable[Work]:
        yield "family", agent_id
        while (parent := self._session.directory.find(parent_id)) is not None:
            yield "family", parent.id
            parent_id = parent.attached_to

    def activity(self) -> Activity:
        """The live requests, and the mail that waits."""
        live = self.now()
        mail: Counter[str] = Counter()
        for host in self._ready_hosts().union(self._session.scheduler.engaged):
            mail[host.profile.role] += len(host.mailbox.queue)
        requests = {
            name
            for kind, name in chain(live.ready, live.waiting)
            if kind in ("request", "detached")
        }
        return Activity(requests, mail)  # type: ignore[arg-type]
