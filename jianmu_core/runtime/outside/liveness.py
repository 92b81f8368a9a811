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

from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.storage.journal import Journal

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

    def __init__(self, journal: Journal, directory: Directory, scheduler: Scheduler) -> None:
        self._journal, self._directory, self._scheduler = journal, directory, scheduler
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
        scheduler = self._scheduler
        moved, self._moved = self._moved, set()
        if self._kept_by is None:
            self._kept_by = {}
            moved = {*(agent.id for agent in scheduler.occupied), *scheduler.timers.by_agent}
        for agent_id in moved:
            self._note(agent_id, self._kept_by)
        ready: set[Work] = set()
        cost = 0
        for agent in self._ready_agents():
            ready |= self.work_of(agent)
            cost += 1 + len(agent.mailbox.queue)
        return Live(ready, self._waiting, cost)

    def _ready_agents(self) -> set[Agent]:
        scheduler, journal = self._scheduler, self._journal
        queued = chain(
            scheduler.ready, scheduler.due_by_hand, journal.woken, journal.woken_in_flight
        )
        return {agent for agent in queued if agent.has_work}

    def _note(self, agent_id: str, kept_by: dict[str, set[Work]]) -> None:
        scheduler, waiting = self._scheduler, self._waiting
        for work in kept_by.pop(agent_id, ()):
            waiting[work] -= 1
            if not waiting[work]:
                waiting.pop(work)
        agent = self._directory.loaded.get(agent_id)
        timer = scheduler.timers.by_agent.get(agent_id)
        if agent is not None and (timer is not None or agent in scheduler.occupied):
            kept_by[agent_id] = self.work_of(agent)
        elif timer is not None:
            own: list[Work] = [("request", timer.request_id), ("ask", timer.ask_seq)]
            kept_by[agent_id] = {*own, *self._families(agent_id, timer.attached_to)}
        for work in kept_by.get(agent_id, ()):
            waiting[work] = waiting.get(work, 0) + 1

    def work_of(self, agent: Agent) -> set[Work]:
        """What one agent keeps alive while it has work."""
        work = set(self._families(agent.id, agent.attached_to))
        if agent.running or agent.start_due:
            if agent.serves_its_request:
                work.update((("request", agent.request_id), ("ask", agent.ask_seq)))
            elif agent.took <= 0:
                work.add(("detached", agent.request_id))
        for message in chain(agent.in_hand(), agent.mailbox.queue):
            work.update((("request", message.request_id), ("ask", message.ask_seq)))
        return work

    def _families(self, agent_id: str, parent_id: str | None) -> Iterable[Work]:
        yield "family", agent_id
        while (parent := self._directory.find(parent_id)) is not None:
            yield "family", parent.id
            parent_id = parent.attached_to

    def activity(self) -> Activity:
        """The live requests, and the mail that waits."""
        live = self.now()
        mail: Counter[str] = Counter()
        for agent in self._ready_agents().union(self._scheduler.occupied):
            mail[agent.profile.role] += len(agent.mailbox.queue)
        requests = {
            name
            for kind, name in chain(live.ready, live.waiting)
            if kind in ("request", "detached")
        }
        return Activity(requests, mail)  # type: ignore[arg-type]
