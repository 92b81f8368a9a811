"""The types of `ctx.runtime` and of an agent in it, for code that cannot import `AgentRuntime`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from typing import Any, Literal, Protocol

from py_trees.common import Status

from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.explain import Explanation
from jianmu_core.contracts.messages import DeadLetter
from jianmu_core.contracts.models import ModelClient
from jianmu_core.contracts.profiles import (
    AgentProfile,
    AgentRole,
    AgentStatus,
    BudgetSpec,
    SpawnMode,
)
from jianmu_core.contracts.tools import Approval, Tool, ToolProvider
from jianmu_core.tree.protocols import Pending
from jianmu_core.tree.state.manager import StateManager

Choice = Literal["recorded", "new"]
"""Whether a node that diverged takes the recorded call's outcome, or runs its new call."""


class AgentHost:
    """One agent, as `get_host` gives it. It is always current. Only `state` may be written to."""

    __slots__ = ()

    id: str
    profile: AgentProfile
    role: AgentRole | None
    """None while its role is missing."""
    state: StateManager
    """A write to it takes effect at once."""
    status: AgentStatus
    runner: Any
    """The `ReactiveRunner` of its tree."""
    task: asyncio.Future[Status | None]
    """Resolves to the tree's status when a run ends with no mail waiting."""
    groups: Set[str]
    topics: Set[str]
    paused: bool
    auto_mode: bool
    """Whether it runs without being stepped."""
    attached_to: str | None
    """The parent with which it dies."""


class RuntimeView(Protocol):
    """The calls of `AgentRuntime` that make sense in a node. That class documents them."""

    @property
    def session_id(self) -> str: ...
    @property
    def roles(self) -> Mapping[str, AgentRole]: ...
    @property
    def default_model_client(self) -> ModelClient | None: ...
    @property
    def context_builder(self) -> Any: ...
    @property
    def tool_providers(self) -> list[ToolProvider]: ...
    @property
    def options(self) -> Any: ...
    def register_role(self, role: Any, other: Any = None) -> None: ...
    def resolve_model(self, model: Any) -> ModelClient: ...
    def resolve_context_builder(self, builder: Any) -> Any: ...
    def get_all_tools(self, agent_id: str) -> list[Tool]: ...
    def spawn(
        self,
        role: str | AgentRole,
        task: Any = None,
        parent_id: str | None = None,
        mode: SpawnMode = "detached",
        constraints: Any = None,
        *,
        agent_id: str | None = None,
        groups: Iterable[str] = (),
        topics: Iterable[str] = (),
        state: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        call_key: Hashable = None,
    ) -> str: ...
    def get_host(self, agent_id: str) -> AgentHost: ...
    def get_profile(self, agent_id: str) -> AgentProfile: ...
    def list_agents(self) -> list[AgentProfile]: ...
    def exists(self, agent_id: str) -> bool: ...
    def is_alive(self, agent_id: str) -> bool: ...
    def start_agent(self, agent_id: str) -> None: ...
    def pause(self, agent_id: str) -> None: ...
    def resume(self, agent_id: str, *, diverged: Choice | None = None) -> None: ...
    def wake(self, agent_id: str) -> None: ...
    def preempt_agent(self, agent_id: str) -> None: ...
    def kill(self, agent_id: str) -> None: ...
    def kill_async(self, agent_id: str) -> Pending[None]: ...
    def set_budget(self, agent_id: str, budget: BudgetSpec | Mapping[str, Any] | None) -> None: ...
    def send_message(
        self,
        sender_id: str,
        content: Any,
        to_agent_id: str | None = None,
        group_id: str | None = None,
        topic: str | None = None,
        metadata: dict[str, Any] | None = None,
        *,
        dedupe_key: str | None = None,
        call_key: Hashable = None,
    ) -> Pending[int]: ...
    def enqueue_internal_message(
        self,
        agent_id: str,
        content: Any,
        *,
        mailbox_source: str | None = None,
        wake: bool = True,
        metadata: Mapping[str, Any] | None = None,
    ) -> int: ...
    def join_group(self, agent_id: str, group_id: str) -> None: ...
    def leave_group(self, agent_id: str, group_id: str) -> None: ...
    def subscribe_topic(self, agent_id: str, topic: str) -> None: ...
    def unsubscribe_topic(self, agent_id: str, topic: str) -> None: ...
    async def flush(self) -> None: ...
    async def dead_letters(self) -> list[DeadLetter]: ...
    async def redeliver(self, letter_id: str, to_agent_id: str | None = None) -> int: ...
    async def approvals(self) -> list[Approval]: ...
    async def approve(self, approval_id: str) -> None: ...
    async def deny(self, approval_id: str, reason: str = "") -> None: ...
    async def resolve(self, approval_id: str, result: Any = None) -> None: ...
    async def explain(self) -> Explanation: ...
    async def step_agent(self, agent_id: str) -> Status: ...
    def emit(self, event: AgentEvent) -> None: ...
    def subscribe_events(self, callback: Callable[[AgentEvent], Any]) -> Callable[[], None]: ...
