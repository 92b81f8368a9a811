"""Tools, the providers that offer them, and the calls that wait for a decision."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol

from typing_extensions import TypeVar

from jianmu_core.contracts.profiles import AgentProfile

Deps = TypeVar("Deps", default=Any)


@dataclass(slots=True)
class ToolContext(Generic[Deps]):
    """What a tool's `ctx` parameter receives. `ToolContext[MyDeps]` gives `deps` its type."""

    agent_id: str
    idempotency_key: str
    """The same for every attempt at one call. Pass it to services that accept one."""
    deps: Deps = None  # type: ignore[assignment]
    sandbox: Any = None
    team: Any = None
    """For an `inline` tool, the `TeamAccess` through which it acts as the agent."""


@dataclass(slots=True, eq=False)
class Tool:
    """Something a model can call. Make one from a typed function with `@tool`."""

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of the arguments."""
    run: Callable[[dict[str, Any], ToolContext], Any]
    """An async function of the parsed arguments and the context; a sync one if `inline`."""
    parse: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Checks and converts the arguments before anything runs, or raises `ToolArgumentError`."""
    retry_safe: bool = False
    needs_approval: bool | Callable[[dict[str, Any]], bool] = False
    timeout: float | None = None
    effect_tags: tuple[str, ...] = ()
    inline: bool = False
    """The tool acts only through `ctx.team`, so it commits in one step with its result."""
    function: Callable[..., Any] | None = field(default=None, repr=False)
    """The function that `@tool` wrapped."""
    _shape: str | None = field(default=None, init=False, repr=False)

    @property
    def shape(self) -> str:
        """A digest of the parameters, without their descriptions. An approval holds for one."""
        if self._shape is None:
            text = json.dumps(_without_prose(self.parameters), sort_keys=True, default=str)
            self._shape = hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
        return self._shape

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped function directly, as in a unit test."""
        if self.function is None:
            raise TypeError(f"Tool {self.name!r} wraps no function. Use ctx.call_tool.")
        return self.function(*args, **kwargs)


def _without_prose(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return list(map(_without_prose, schema)) if isinstance(schema, list) else schema
    return {
        key: _without_prose(value)
        for key, value in schema.items()
        if not (key in ("description", "title") and isinstance(value, str))
    }


class ToolSet:
    """Tools by name. A later tool replaces an earlier one of the same name."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self._tools = {tool.name: tool for tool in tools}

    @classmethod
    def from_tools(cls, tools: Iterable[Tool]) -> ToolSet:
        """Make a set of *tools*."""
        return cls(tools)

    def with_tools(self, tools: Iterable[Tool]) -> ToolSet:
        """A new set in which *tools* are added, or replace their namesakes."""
        return ToolSet([*self, *tools])

    def get(self, name: str) -> Tool | None:
        """The tool called *name*, if any."""
        return self._tools.get(name)

    @property
    def names(self) -> list[str]:
        """The tools' names, in order."""
        return list(self._tools)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, name: object) -> bool:
        return name in self._tools


class ToolProvider(Protocol):
    """A source of tools. It may also have async `initialize()` and `close()` methods."""

    def get_tools(self, profile: AgentProfile) -> Iterable[Tool]:
        """The tools that this agent has now. Called often, so it must not block."""


@dataclass(slots=True)
class Approval:
    """A call that waits for `approve`, `deny` or `resolve`."""

    id: str
    agent_id: str
    name: str
    arguments: Any
    """A dict for a tool. For `ctx.effect`, a list, which ends in a dict of any named ones."""
    reason: Literal["needs_approval", "outcome_unknown"]
    created_at: float
