"""Giving an agent its state and its tree."""

from __future__ import annotations

from typing import Any

from py_trees.behaviour import Behaviour

from jianmu_core.contracts.codec import loads
from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.profiles import AgentProfile, AgentRole, Constraints
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.extensions.parts import Extensions
from jianmu_core.extensions.roles import Roles
from jianmu_core.runtime.engine import saving
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.surroundings import Surroundings
from jianmu_core.storage import layout
from jianmu_core.tree.blackboard import BuildFrame
from jianmu_core.tree.context import RunContext
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.runner import ReactiveRunner
from jianmu_core.tree.state.manager import StateManager
from jianmu_core.tree.waiting import WaitForever

UNBUILDABLE = "its tree could not be built"


class Builder:
    """Calls roles' `build_tree`, and the runtime's factories."""

    def __init__(
        self,
        surroundings: Surroundings,
        options: RuntimeOptions,
        extensions: Extensions,
        roles: Roles,
    ) -> None:
        self._surroundings, self._options = surroundings, options
        self._extensions, self._roles = extensions, roles
        self.building: dict[str, AgentProfile] = {}
        """The profiles of the agents whose `build_tree` is running."""

    def new_agent(self, profile: AgentProfile, number: int) -> Agent:
        """An agent with no tree, whose state holds the keys with which every agent starts."""
        factory = self._options.state_factory
        state = StateManager() if factory is None else factory(profile)
        state.seed(profile, self._surroundings.session_id, self._extensions.runtime)
        return Agent(self._surroundings, profile, number, state)

    def build(self, agent: Agent, role: AgentRole) -> None:
        """Give *agent* a new tree from *role*. If that raises, the agent is as it was."""
        profile = self.building[agent.id] = agent.profile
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
            context = self._extensions.context_for(profile, stored and Constraints.of(stored))
        finally:
            del self.building[agent.id]
            CURRENT.reset(token)
        if (schema := getattr(role, "state_schema", None)) is not None:
            agent.state.use_schema(schema)
        runner = self._options.runner_factory(root, agent.state, context)
        if type(runner) is not ReactiveRunner:
            _check_runner(runner)
        if frame.board is not None:
            runner.use_board(frame.board)
        agent.install(runner, role, self._options.history_limit)

    def install_placeholder(self, agent: Agent) -> None:
        """Give a stored agent a tree that does nothing, until its own is built."""
        agent.install(ReactiveRunner(WaitForever("held"), agent.state, RunContext()), None, 0)

    def rebuild(self, agent: Agent, shape: dict[str, Any] | None = None) -> str | None:
        """Build a stored agent's tree at its saved position, or say why that cannot be done."""
        name, placeholder = agent.profile.role, agent.runner
        if (role := self._roles.find(name)) is None:
            return f"its role {name!r} is missing. register_role releases it."
        if shape is None:
            key = layout.data_prefix(agent.id) + "shape"
            shape = loads(self._surroundings.journal.get(key) or b"null")
        waiting = list(agent.mailbox.queue) if agent.running else None
        try:
            self.build(agent, role)
            agent.runner.take_over_calls(placeholder.records)
            if (new_shape := saving.shape_to_json(agent)) == shape:
                agent.thaw()
                return None
            if not agent.running:
                agent.discard_position()
                return None
            problem = (
                f"{_change(name, shape, new_shape)} in the middle of its run. Restore the "
                "old code, or let preempt_agent start the run again."
            )
        except Exception as error:
            problem = f"{UNBUILDABLE}: {describe_error(error)}"
        agent.runner.shut_down()
        if waiting:
            agent.mailbox.refill(waiting)
        agent.install(placeholder, None, 0)
        return problem


def _change(role: str, old: dict[str, Any] | None, new: dict[str, Any]) -> str:
    if old is not None and (before := old.get("version")) != new["version"]:
        return f"the version of role {role!r} changed from {before} to {new['version']}"
    return f"the tree of role {role!r} changed shape"


def _check_runner(runner: object) -> None:
    if not isinstance(runner, ReactiveRunner):
        raise ConfigError(f"runner_factory must give a ReactiveRunner, not {runner!r}.")
    for name in ("run", "step"):
        if getattr(type(runner), name) is not getattr(ReactiveRunner, name):
            raise ConfigError(
                f"{type(runner).__name__} overrides {name}, which a runtime never calls, because "
                "its scheduler ticks every tree. Override tick(frame) instead, and call "
                "super().tick(frame)."
            )
