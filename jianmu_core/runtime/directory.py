"""The session's agents: building them, loading them from the store, and unloading idle ones."""

from __future__ import annotations

import weakref
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from py_trees.behaviour import Behaviour

from jianmu_core.contracts.codec import key_part, loads
from jianmu_core.contracts.errors import ConfigError, FormatError, UnknownNameError, unknown_name
from jianmu_core.contracts.failures import Failure, describe_error
from jianmu_core.contracts.messages import RUNTIME
from jianmu_core.contracts.profiles import AgentProfile, AgentRole, AgentStatus, Constraints
from jianmu_core.runtime import layout, saving
from jianmu_core.runtime.host import NO_NAMES, Host
from jianmu_core.runtime.timers import Timer
from jianmu_core.tree.blackboard import BuildFrame
from jianmu_core.tree.context import RunContext
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.runner import ReactiveRunner
from jianmu_core.tree.state import StateManager
from jianmu_core.tree.waiting import WaitForever

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session

UNBUILDABLE = "its tree could not be built"
_LOOKS_FOR_A_COMMIT = 64


class Directory:
    """Finds an agent by id, wherever it is."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._journal = session.journal
        self.loaded: dict[str, Host] = {}
        self.building: dict[str, AgentProfile] = {}
        self.lent: weakref.WeakValueDictionary[str, Host] = weakref.WeakValueDictionary()
        """Hosts that a user may still hold, which must not be loaded a second time."""
        self._look_in = self._crowd = 0

    def find(self, agent_id: str | None) -> Host | None:
        """The agent, loaded if need be, or None."""
        if agent_id is None:
            return None
        host = self.loaded.get(agent_id)
        if host is not None or self._journal.agent_count == len(self.loaded):
            return host
        if (host := self.lent.get(agent_id)) is not None and host.ended is not AgentStatus.STOPPED:
            self.loaded[agent_id] = host
            return host
        return None if self._journal.is_erased(agent_id) else self._load(agent_id)

    def get(self, agent_id: str) -> Host:
        """The agent, or an error that names the ones that exist."""
        host = self.find(agent_id) if isinstance(agent_id, str) else None
        if host is None:
            raise self._unknown(agent_id)
        return host

    def check_known(self, agent_id: str) -> None:
        """Refuse an id that no living or recently killed agent has."""
        known = isinstance(agent_id, str) and (
            self.find(agent_id) is not None or agent_id in self._session.tables.killed.rows
        )
        if not known:
            raise self._unknown(agent_id)

    def _unknown(self, agent_id: str) -> UnknownNameError:
        if isinstance(agent_id, str) and agent_id in self._session.tables.killed.rows:
            return UnknownNameError(f"Agent {agent_id!r} was killed.")
        if agent_id == RUNTIME:
            return UnknownNameError("Mail from 'runtime' cannot be answered: no agent sent it.")
        stored = (loads(raw)["id"] for _, raw in self._journal.scan(layout.PROFILES, limit=100))
        known = {each for each in stored if not self._journal.is_erased(each)}
        return unknown_name("agent", agent_id, known.union(islice(self.loaded, 1000)))

    def _unloaded(self, prefix: str) -> list[dict[str, Any]]:
        if self._journal.agent_count == len(self.loaded):
            return []
        records = (loads(raw) for _, raw in self._journal.scan(prefix))
        return [
            each
            for each in records
            if each["id"] not in self.loaded and not self._journal.is_erased(each["id"])
        ]

    def profiles(self) -> list[AgentProfile]:
        """Every agent's profile in the order of creation, without loading any agent."""
        stored = (
            (e["number"], saving.profile_from_json(e)) for e in self._unloaded(layout.PROFILES)
        )
        loaded = ((host.number, host.profile) for host in self.loaded.values())
        return [profile for _, profile in sorted(chain(stored, loaded), key=lambda pair: pair[0])]

    def records(self) -> list[dict[str, Any]]:
        """Where every agent is, as `saving.record_of` gives it."""
        return [*map(saving.record_of, self.loaded.values()), *self._unloaded(layout.AGENTS)]

    def statuses(self) -> list[tuple[AgentProfile, AgentStatus]]:
        """Every agent's profile and status."""
        status = {each["id"]: AgentStatus(each["status"]) for each in self._unloaded(layout.AGENTS)}
        status.update((agent_id, host.status) for agent_id, host in self.loaded.items())
        return [(profile, status[profile.id]) for profile in self.profiles()]

    def new_state(self, profile: AgentProfile) -> StateManager:
        """A state that holds the keys with which every agent starts."""
        session = self._session
        factory = session.options.state_factory
        state = StateManager() if factory is None else factory(profile)
        values = state.committed.values
        values["agent_id"], values["role"] = profile.id, profile.role
        values["task"], values["session_id"] = profile.task, session.id
        if state.runtime is None:
            state.runtime = session.front
        return state

    def build(self, host: Host, role: AgentRole) -> None:
        """Give *host* a new tree from *role*. If that raises, the host is as it was."""
        session, profile = self._session, host.profile
        self.building[host.id] = profile
        # The calls that it makes are not those of the node that spawns or loads the agent.
        token = CURRENT.set(frame := BuildFrame())
        try:
            root = role.build_tree(profile)
            if Behaviour not in type(root).__mro__:
                raise ConfigError(
                    f"build_tree of role {profile.role!r} must return a py_trees Behaviour, "
                    f"not {root!r}."
                )
            stored = profile.metadata.get("constraints") if profile.metadata else None
            context = session.extensions.context_for(profile, stored and Constraints.of(stored))
        finally:
            del self.building[host.id]
            CURRENT.reset(token)
        if (schema := getattr(role, "state_schema", None)) is not None:
            host.state.use_schema(schema)
        self._install(host, session.options.runner_factory(root, host.state, context))
        host.runner.board = frame.board
        host.role = role
        host.trigger = getattr(role, "trigger", None) or "always"

    def _install(self, host: Host, runner: ReactiveRunner) -> None:
        runner.agent, runner.hosted = host, True
        host.runner = runner
        limit = None if runner.conversational else self._session.options.history_limit
        host.state.committed.history_limit = limit

    def load_active(self) -> None:
        """On opening, load the agents that have work, and set the timers of the others."""
        for _, raw in self._journal.scan(layout.ACTIVE):
            timer = Timer(*loads(raw))
            if timer.at:
                self._session.scheduler.timers.set(timer)
            else:
                self.find(timer.agent_id)

    def _load(self, agent_id: str) -> Host | None:
        session, journal, name = self._session, self._journal, key_part(agent_id)
        if (raw := journal.get(layout.PROFILES + name)) is None:
            return None
        try:
            stored = loads(raw)
            host = Host(session, saving.profile_from_json(stored), stored["number"])
            host.groups = set(stored["groups"]) or NO_NAMES
            host.topics = set(stored["topics"]) or NO_NAMES
            record = loads(journal.get(layout.AGENTS + name) or b"")
            saving.load_fields(host, record)
            rows = saving.split_rows(agent_id, journal.scan(layout.data_prefix(agent_id)))
            host.mailbox.load(rows["mail"])
            records = saving.load_calls(host, rows["call"])
            shape = loads(rows["shape"][0][1])
            host.state = self.new_state(host.profile)
            host.state.committed.load(rows["state"])
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            text = f"The records of agent {agent_id!r} are corrupt: {describe_error(error)}"
            raise FormatError(text) from error
        host.is_stored, host.unsaved, host.stored_wake = True, (), saving.UNKNOWN_WAKE
        host.trigger = "always"
        self._install(host, ReactiveRunner(WaitForever("held"), host.state, RunContext()))
        host.runner.records = records
        self.loaded[agent_id] = host
        problem = self.rebuild(host, shape)
        session.records.adopt(host)
        if host.owed and host.runner.conversational:
            session.asks.answering[host] = None
        if (timer := host.retry_at or record.get("timer")) is not None and not host.paused:
            session.scheduler.set_timer(host, timer)
        host.gated = bool(host.paused or host.ended or host.retry_at)
        for owner_id in record.get("crowded", ()):
            session.room.wait_again(host, owner_id)
        if problem is not None and host.takes_mail:
            session.supervisor.hold(host, Failure("SetupError", problem))
        elif host.takes_mail and host.running and host.paused:
            host.signal()
        elif host.is_due:
            session.scheduler.schedule(host)
        return host

    def rebuild(self, host: Host, shape: dict[str, Any] | None = None) -> str | None:
        """Build a stored agent's tree at its saved position, or say why that cannot be done."""
        name, placeholder = host.profile.role, host.runner
        if (role := self._session.roles.find(name)) is None:
            return f"its role {name!r} is missing. register_role releases it."
        if shape is None:
            shape = loads(self._journal.get(layout.data_prefix(host.id) + "shape") or b"null")
        waiting = host.mailbox.queue.copy() if host.running else None
        try:
            self.build(host, role)
            host.runner.records = placeholder.records
            if saving.shape_to_json(host) == shape:
                saving.thaw(host)
                return None
            if not host.running:
                host.frozen, host.unsaved = None, (*host.unsaved, "shape")
                return None
            problem = (
                f"the tree of role {name!r} changed shape in the middle of its run. Restore the "
                "old code, or let preempt_agent start the run again."
            )
        except Exception as error:
            problem = f"{UNBUILDABLE}: {describe_error(error)}"
        if host.runner is not placeholder:
            host.runner.shut_down()
        if waiting:
            host.mailbox.queue = waiting
        host.state.runner = placeholder
        self._install(host, placeholder)
        host.state.committed.history_limit = None
        return problem

    def unload_idle(self) -> None:
        """After a commit, drop the longest-loaded idle agents that are past the limit."""
        limit = self._session.options.resident_limit
        if len(self.loaded) <= limit:
            return
        # If most agents were busy last time, looking after every commit would cost more than it
        # frees. So the next look waits until commits have paid for it, or many more are loaded.
        self._look_in -= _LOOKS_FOR_A_COMMIT
        if self._look_in > 0 and len(self.loaded) < self._crowd:
            return
        excess = len(self.loaded) - limit * 3 // 4
        for host in list(islice(filter(self._can_unload, self.loaded.values()), excess)):
            del self.loaded[host.id]
            if host.id not in self.lent:
                host.runner.close()
        self._look_in = len(self.loaded) if len(self.loaded) > limit else 0
        self._crowd = len(self.loaded) * 5 // 4

    def _can_unload(self, host: Host) -> bool:
        runner = host.runner
        in_use = host.queued or host.watched or host.owed or host.crowded or host.poll_delay
        return not (
            in_use
            or host in self._journal.hosts
            or host.is_due
            or runner.records
            or (runner.board is not None and not runner.board.is_storable)
            or host in self._session.scheduler.guards.hosts
            or host.mailbox.room_waiters
            or host.ended is AgentStatus.HELD
            or host in self._session.scheduler.engaged
            or host in self._session.scheduler.due_by_hand
            or host.role is not self._session.roles.find(host.profile.role)
        )
