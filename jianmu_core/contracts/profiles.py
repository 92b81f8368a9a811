"""Who an agent is, what it may spend, and the role that builds its tree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from typing import Any, Literal, Protocol, TypedDict, runtime_checkable

from jianmu_core.contracts.errors import ConfigError, unknown_name

Trigger = Literal["once", "message", "always"]
SpawnMode = Literal["detached", "attached"]


class AgentStatus(StrEnum):
    """Where an agent is in its life. Its tree's own status is `host.runner.root.status`."""

    CREATED = "created"
    RUNNING = "running"
    IDLE = "idle"
    PAUSED = "paused"
    HELD = "held"
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"


@dataclass(slots=True)
class BudgetSpec:
    """The most that an agent and its descendants may spend together. None is no limit."""

    max_tokens: int | None = None
    max_tool_calls: int | None = None
    max_cost: float | None = None

    def __post_init__(self) -> None:
        for name, limit in asdict(self).items():
            if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
                raise ConfigError(f"The budget's {name} must be 0 or more, not {limit!r}.")


@dataclass(slots=True)
class Constraints:
    """An agent's budget, and the settings of its sandbox as JSON data."""

    budget: BudgetSpec | None = None
    sandbox: Any = None

    @classmethod
    def of(cls, value: Constraints | BudgetSpec | Mapping[str, Any]) -> Constraints:
        """Accept constraints, a bare budget, or the mapping that `to_dict` gives."""
        if isinstance(value, BudgetSpec):
            return cls(budget=value)
        if not isinstance(value, Constraints | Mapping):
            raise ConfigError(f"constraints must be Constraints or a mapping, not {value!r}.")
        given: Any = value if isinstance(value, Constraints) else _from_mapping(cls, value)
        return cls(checked_budget(given.budget), given.sandbox)

    def to_dict(self) -> dict[str, Any]:
        """The form kept in `profile.metadata["constraints"]`."""
        return {"budget": asdict(self.budget) if self.budget else None, "sandbox": self.sandbox}


def checked_budget(value: object) -> BudgetSpec | None:
    """Accept a budget, a mapping of its fields, or None."""
    budget = _from_mapping(BudgetSpec, value) if isinstance(value, Mapping) else value
    if budget is None or isinstance(budget, BudgetSpec):
        return budget
    raise ConfigError(f"A budget is a BudgetSpec, a mapping of its fields or None, not {value!r}.")


def _from_mapping(kind: type[Any], values: Mapping[str, Any]) -> Any:
    names = [each.name for each in fields(kind)]
    for key in values:
        if key not in names:
            raise unknown_name(f"{kind.__name__} field", key, names)
    return kind(**values)


@dataclass(slots=True)
class AgentProfile:
    """An agent's identity. `task` is text or any JSON value."""

    id: str
    role: str
    parent_id: str | None = None
    task: Any = None
    budget: BudgetSpec | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


class AgentOptions(TypedDict, total=False):
    """The keywords that `ctx.spawn` passes on to `AgentRuntime.spawn`."""

    parent_id: str | None
    constraints: Constraints | BudgetSpec | Mapping[str, Any] | None
    groups: Iterable[str]
    topics: Iterable[str]
    state: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None


class SpawnOptions(AgentOptions, total=False):
    """The keywords that `run` and `start` pass on to `AgentRuntime.spawn`."""

    mode: SpawnMode


@runtime_checkable
class AgentRole(Protocol):
    """A factory of behaviour trees.

    A role may also have `trigger`, `description`, `constraints`, `state_schema`, `can_create`
    and `version` attributes. An optional `check_setup(runtime, started)` may raise `ConfigError`:
    it is called when a runtime is made, and again once its tool providers have started.
    """

    @property
    def name(self) -> str:
        """The name under which stored agents find this role again."""

    def build_tree(self, profile: AgentProfile) -> Any:
        """Return the root of a new py_trees tree. Called again whenever the agent is loaded."""


class AgentRuntimeProtocol(Protocol):
    """The least that `SpawnAgent` and `SendMessage` need of a `runtime=` that is not Jianmu's."""

    def spawn(
        self, role: Any, task: Any, parent_id: str | None, mode: str, constraints: Any
    ) -> str:
        """Create an agent, and return its id."""

    def send_message(
        self,
        sender_id: str,
        content: Any,
        to_agent_id: str | None,
        group_id: str | None,
        topic: str | None,
    ) -> Any:
        """Send a message. Without this method, `SendMessage` emits `message_sent` instead."""

    def emit(self, event: Any) -> Any:
        """Publish an event."""
