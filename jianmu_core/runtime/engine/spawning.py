"""Creating agents."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jianmu_core.contracts.checks import check_name
from jianmu_core.contracts.errors import ConfigError, unknown_name
from jianmu_core.contracts.messages import RUNTIME, USER
from jianmu_core.contracts.profiles import AgentProfile, AgentRole, Constraints
from jianmu_core.contracts.values import json_value
from jianmu_core.extensions.roles import Roles
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.building import Builder
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.ids import Ids
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.tables import Tables

_MODES = ("detached", "attached")


class Spawner:
    """Creates agents. *screens* are the `on_spawn` methods of middleware."""

    def __init__(
        self,
        journal: Journal,
        tables: Tables,
        directory: Directory,
        builder: Builder,
        router: Router,
        roles: Roles,
        ids: Ids,
        screens: list[Callable[[AgentProfile], AgentProfile]],
    ) -> None:
        self._journal, self._tables, self._directory = journal, tables, directory
        self._builder, self._router, self._roles = builder, router, roles
        self._ids, self._screens = ids, screens

    def spawn(
        self,
        cause: Agent | None,
        role: str | AgentRole,
        task: Any = None,
        parent_id: str | None = None,
        mode: str = "detached",
        constraints: Any = None,
        agent_id: str | None = None,
        groups: Iterable[str] = (),
        topics: Iterable[str] = (),
        state: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Create an agent, or attach to the one that has *agent_id*. A refusal changes nothing."""
        role_name, role = self._roles.resolve(role)
        if mode not in _MODES:
            raise unknown_name("spawn mode", mode, _MODES)
        parent = None if parent_id is None else self._directory.get(parent_id)
        if agent_id is not None and check_name("agent id", agent_id) in (USER, RUNTIME):
            raise ConfigError(f"The agent id {agent_id!r} is reserved.")
        profile = AgentProfile(agent_id or self._ids.random(), role_name, parent_id)
        if task is not None:
            profile.task = json_value(task, "The task")
        if metadata:
            profile.metadata = json_value(dict(metadata), "The agent's metadata")
        own = getattr(role, "constraints", None)
        if constraints is not None or own is not None or (parent and parent.profile.metadata):
            _constrain(profile, constraints, own, parent)
        for screen in self._screens:
            screened = screen(profile)
            profile.task = json_value(screened.task, "The task from middleware")
            profile.metadata = json_value(screened.metadata, "The metadata from middleware")
        if agent_id is not None and (existing := self._directory.find(agent_id)) is not None:
            _check_same(existing.profile, profile)
            return agent_id
        memberships = _memberships(groups, topics) if groups or topics else ()
        agent = self._builder.new_agent(profile, self._journal.next_number())
        self._builder.build(agent, role)
        if state:
            agent.state.initialize(state)
        self._add(agent, cause, parent_id if mode == "attached" else None, mode, agent_id is None)
        for kind, name in memberships:
            self._router.set_membership(agent, kind, name, True)
        return agent.id

    def _add(
        self, agent: Agent, cause: Agent | None, attached_to: str | None, mode: str, anonymous: bool
    ) -> None:
        # A generated id is unique already, and sharing it saves memory in every agent.
        origin = cause or self._ids.for_request(agent.id if anonymous else None)
        self._directory.add(agent)
        agent.begin_life(origin, attached_to, anonymous)
        if attached_to is not None:
            self._tables.children.add(attached_to, agent.id)
        if not anonymous:
            self._tables.killed.pop(agent.id)
        spawner = (None, None) if cause is None else (cause.id, cause.run)
        self._journal.emit("agent_created", agent, (_created, agent.profile, mode, *spawner))
        if agent.start_due:
            self._journal.wake(agent)


def _constrain(profile: AgentProfile, given: Any, own: Any, parent: Agent | None) -> None:
    """What `spawn` was given wins over the role's own, and a sandbox is inherited."""
    inherited = parent.profile.metadata.get("constraints") if parent else None
    sources = [Constraints.of(each) for each in (given, own) if each is not None]
    budget = next((each.budget for each in sources if each.budget is not None), None)
    sandbox = next((each.sandbox for each in sources if each.sandbox is not None), None)
    if sandbox is None and inherited:
        sandbox = inherited.get("sandbox")
    if sources or sandbox is not None:
        profile.budget = budget
        stored = Constraints(budget, sandbox).to_dict()
        profile.metadata["constraints"] = json_value(stored, "The constraints")


def _memberships(groups: Iterable[str], topics: Iterable[str]) -> list[tuple[str, str]]:
    if isinstance(groups, str) or isinstance(topics, str):
        raise ConfigError("groups and topics are lists of names, not one string.")
    named = [*(("group", name) for name in groups), *(("topic", name) for name in topics)]
    return [(kind, check_name(kind, name)) for kind, name in named]


def _check_same(existing: AgentProfile, wanted: AgentProfile) -> None:
    for what in ("role", "task"):
        has, given = getattr(existing, what), getattr(wanted, what)
        if has != given:
            raise ConfigError(
                f"Agent {existing.id!r} already exists with the {what} {repr(has)[:200]}, not "
                f"{repr(given)[:200]}. Use another agent id or session."
            )


def _created(
    profile: AgentProfile, mode: str, spawner_id: str | None, spawner_run: int | None
) -> dict[str, Any]:
    return {
        "role": profile.role,
        "task": profile.task,
        "parent_id": profile.parent_id,
        "mode": mode,
        "spawner_id": spawner_id,
        "spawner_run": spawner_run,
    }
