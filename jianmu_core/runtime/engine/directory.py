"""The session's agents: finding them, wherever they are, and unloading idle ones."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from jianmu_core.contracts.codec import key_part, loads
from jianmu_core.contracts.errors import UnknownNameError, unknown_name
from jianmu_core.contracts.messages import RUNTIME
from jianmu_core.contracts.profiles import AgentProfile, AgentStatus
from jianmu_core.extensions.roles import Roles
from jianmu_core.runtime.engine import saving
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.observer import Relay
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.storage import layout
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.profiles import profile_from_json
from jianmu_core.storage.tables import Tables

_LOOKS_FOR_A_COMMIT = 64


class Directory:
    """Finds an agent by id, and knows its relatives."""

    _load: Callable[[str], Agent | None]

    def __init__(
        self,
        loaded: dict[str, Agent],
        journal: Journal,
        tables: Tables,
        scheduler: Scheduler,
        roles: Roles,
        observer: Relay,
        resident_limit: int,
    ) -> None:
        self.loaded = loaded
        self._journal, self._tables, self._scheduler = journal, tables, scheduler
        self._roles, self._observer, self._resident_limit = roles, observer, resident_limit
        self._lent: weakref.WeakValueDictionary[str, Agent] = weakref.WeakValueDictionary()
        """Agents that a user may still hold, which must not be loaded a second time."""
        self._next_look_in = self._next_look_at = 0

    def connect(self, load: Callable[[str], Agent | None]) -> None:
        """Give it the way to load an agent, which takes parts that are made after it."""
        self._load = load

    def find(self, agent_id: str | None) -> Agent | None:
        """The agent, loaded if need be, or None."""
        if agent_id is None:
            return None
        agent = self.loaded.get(agent_id)
        if agent is not None or self._journal.agent_count == len(self.loaded):
            return agent
        agent = self._lent.get(agent_id)
        if agent is not None and agent.ended is not AgentStatus.STOPPED:
            self.loaded[agent_id] = agent
            return agent
        return None if self._is_erased(agent_id) else self._load(agent_id)

    def get(self, agent_id: str) -> Agent:
        """The agent, or an error that names the ones that exist."""
        agent = self.find(agent_id) if isinstance(agent_id, str) else None
        if agent is None:
            raise self._unknown(agent_id)
        return agent

    def lend(self, agent_id: str) -> Agent:
        """The agent, for a user who may keep it."""
        agent = self._lent[agent_id] = self.get(agent_id)
        return agent

    def add(self, agent: Agent) -> None:
        """Count a new agent."""
        self.loaded[agent.id] = agent
        self._journal.count_agents(1)

    def add_loaded(self, agent: Agent) -> None:
        """A stored agent is in memory again."""
        self.loaded[agent.id] = agent

    def remove(self, agent: Agent) -> None:
        """Forget an agent, and delete its records."""
        del self.loaded[agent.id]
        self._journal.count_agents(-1)
        self._journal.unmark(agent)
        if agent.is_stored:
            name = key_part(agent.id)
            keys = (prefix + name for prefix in (layout.PROFILES, layout.AGENTS, layout.ACTIVE))
            self._journal.delete(keys, [layout.data_prefix(agent.id)])

    def check_known(self, agent_id: str) -> None:
        """Refuse an id that no living or recently killed agent has."""
        known = isinstance(agent_id, str) and (
            self.find(agent_id) is not None or agent_id in self._tables.killed.rows
        )
        if not known:
            raise self._unknown(agent_id)

    def _is_erased(self, agent_id: str) -> bool:
        return self._journal.is_deleted(layout.PROFILES + key_part(agent_id))

    def _unknown(self, agent_id: str) -> UnknownNameError:
        if isinstance(agent_id, str) and agent_id in self._tables.killed.rows:
            return UnknownNameError(f"Agent {agent_id!r} was killed.")
        if agent_id == RUNTIME:
            return UnknownNameError("Mail from 'runtime' cannot be answered: no agent sent it.")
        stored = (loads(raw)["id"] for _, raw in self._journal.scan(layout.PROFILES, limit=100))
        known = {each for each in stored if not self._is_erased(each)}
        return unknown_name("agent", agent_id, known.union(islice(self.loaded, 1000)))

    # Relatives.

    def lineage(self, agent: Agent) -> Iterator[Agent]:
        """The agent and its living ancestors, nearest first."""
        while True:
            yield agent
            parent = self.find(agent.profile.parent_id)
            # An agent that took over a dead parent's id is no ancestor.
            if parent is None or parent.number > agent.number:
                return
            agent = parent

    def family(self, agent_id: str, limit: int | None = None) -> list[str]:
        """An agent and its attached descendants, parents first, up to about *limit* of them."""
        ids = [agent_id]
        for parent_id in ids:
            if limit is not None and len(ids) > limit:
                break
            ids.extend(self._tables.children.members(parent_id))
        return ids

    # All agents, without loading any.

    def _unloaded(self, prefix: str) -> list[dict[str, Any]]:
        if self._journal.agent_count == len(self.loaded):
            return []
        records = (loads(raw) for _, raw in self._journal.scan(prefix))
        return [
            each
            for each in records
            if each["id"] not in self.loaded and not self._is_erased(each["id"])
        ]

    def profiles(self) -> list[AgentProfile]:
        """Every agent's profile, in the order of creation."""
        stored = ((e["number"], profile_from_json(e)) for e in self._unloaded(layout.PROFILES))
        loaded = ((agent.number, agent.profile) for agent in self.loaded.values())
        return [profile for _, profile in sorted(chain(stored, loaded), key=lambda pair: pair[0])]

    def records(self) -> list[dict[str, Any]]:
        """Where every agent is, as `saving.record_of` gives it."""
        return [*map(saving.record_of, self.loaded.values()), *self._unloaded(layout.AGENTS)]

    def statuses(self) -> list[tuple[AgentProfile, AgentStatus]]:
        """Every agent's profile and status."""
        status = {each["id"]: AgentStatus(each["status"]) for each in self._unloaded(layout.AGENTS)}
        status.update((agent_id, agent.status) for agent_id, agent in self.loaded.items())
        return [(profile, status[profile.id]) for profile in self.profiles()]

    # Unloading.

    def unload_idle(self) -> None:
        """After a commit, drop the longest-loaded idle agents that are past the limit."""
        limit = self._resident_limit
        if len(self.loaded) <= limit:
            return
        # If most agents were busy last time, looking after every commit would cost more than it
        # frees. So the next look waits until commits have paid for it, or many more are loaded.
        self._next_look_in -= _LOOKS_FOR_A_COMMIT
        if self._next_look_in > 0 and len(self.loaded) < self._next_look_at:
            return
        excess = len(self.loaded) - limit * 3 // 4
        for agent in list(islice(filter(self._can_unload, self.loaded.values()), excess)):
            del self.loaded[agent.id]
            if agent.id not in self._lent:
                agent.runner.close()
        self._next_look_in = len(self.loaded) if len(self.loaded) > limit else 0
        self._next_look_at = len(self.loaded) * 5 // 4

    def _can_unload(self, agent: Agent) -> bool:
        runner = agent.runner
        return not (
            agent.owed
            or agent.waits_for_room
            or agent.poll_delay
            or agent.retiring
            or agent in self._journal.marked
            or agent.is_due
            or runner.records
            or (runner.board is not None and not runner.board.is_storable)
            or agent.mailbox.room_waiters
            or agent.ended is AgentStatus.HELD
            or agent in self._observer.watched
            or self._scheduler.knows(agent)
            or agent.role is not self._roles.find(agent.profile.role)
        )
