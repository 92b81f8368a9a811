"""Roles made from one function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args, overload

from jianmu_core.contracts.errors import unknown_name
from jianmu_core.contracts.profiles import AgentProfile, BudgetSpec, Constraints, Trigger
from jianmu_core.tree.context import RunContext
from jianmu_core.tree.nodes import FAILURE, SUCCESS, AsyncNode, Node, Status
from jianmu_core.tree.state.manager import StateManager

Handler = Callable[[AgentProfile, StateManager, RunContext[Any]], object]
TRIGGERS = get_args(Trigger)


def _status_of(node: Node, result: object) -> Status:
    if isinstance(result, Status):
        return result
    if isinstance(result, dict):
        node.state_manager.update(result)
    elif inspect.iscoroutine(result):
        result.close()
        raise TypeError(f"Role {node.name!r} returned a coroutine. Declare it with `async def`.")
    return FAILURE if result is False else SUCCESS


class FunctionNode(Node):
    """The whole tree of a sync function role."""

    def __init__(self, name: str, handler: Handler, profile: AgentProfile) -> None:
        super().__init__(name)
        self._handler = handler
        self._profile = profile

    def update(self) -> Status:
        result = self._handler(self._profile, self.state_manager, self.ctx)
        return SUCCESS if result is None else _status_of(self, result)


class AsyncFunctionNode(AsyncNode):
    """The whole tree of an async function role."""

    def __init__(self, name: str, handler: Handler, profile: AgentProfile) -> None:
        super().__init__(name)
        self._handler = handler
        self._profile = profile

    async def update_async(self) -> Status:
        running: Any = self._handler(self._profile, self.state_manager, self.ctx)
        return _status_of(self, await running)


@dataclass(eq=False)
class FunctionRole:
    """A role whose tree is one call of `handler(profile, state, ctx)`.

    The handler returns a `Status`, False for FAILURE, or a dict to merge into state. Anything
    else is SUCCESS.
    """

    name: str
    handler: Handler
    description: str = ""
    trigger: Trigger = "once"
    state_schema: Any = None
    constraints: Constraints | BudgetSpec | Mapping[str, Any] | None = None
    version: str | int | None = None
    """A new version holds the agents that are in the middle of a run of the old one."""

    def __post_init__(self) -> None:
        if self.trigger not in TRIGGERS:
            raise unknown_name("trigger", self.trigger, TRIGGERS)
        try:
            inspect.signature(self.handler).bind("profile", "state", "ctx")
        except TypeError:
            raise TypeError(f"Role {self.name!r} must take (profile, state, ctx).") from None
        is_async = inspect.iscoroutinefunction(self.handler) or inspect.iscoroutinefunction(
            type(self.handler).__call__
        )
        self._node_class = AsyncFunctionNode if is_async else FunctionNode

    def build_tree(self, profile: AgentProfile) -> Node:
        """Make the one node that calls the handler."""
        return self._node_class(self.name, self.handler, profile)


FunctionalRole = FunctionRole


@overload
def role(name: Handler) -> FunctionRole: ...


@overload
def role(
    name: str | None = None,
    description: str | None = None,
    *,
    trigger: Trigger = "once",
    state_schema: Any = None,
    constraints: Constraints | BudgetSpec | Mapping[str, Any] | None = None,
    version: str | int | None = None,
) -> Callable[[Handler], FunctionRole]: ...


def role(
    name: str | Handler | None = None,
    description: str | None = None,
    *,
    trigger: Trigger = "once",
    state_schema: Any = None,
    constraints: Constraints | BudgetSpec | Mapping[str, Any] | None = None,
    version: str | int | None = None,
) -> FunctionRole | Callable[[Handler], FunctionRole]:
    """Turn a sync or async `function(profile, state, ctx)` into a role.

    With the trigger `"once"`, it runs at the start and then on mail, until a run succeeds. With
    `"message"`, it runs for each message. With `"always"`, it does both.
    """

    def wrap(handler: Handler) -> FunctionRole:
        return FunctionRole(
            name if isinstance(name, str) else handler.__name__,
            handler,
            description or inspect.getdoc(handler) or "",
            trigger,
            state_schema,
            constraints,
            version,
        )

    return wrap(name) if callable(name) else wrap
