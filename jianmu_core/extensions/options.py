"""The options that `AgentRuntime` and `AgentTeam` take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, TypedDict, get_args

from jianmu_core.contracts.checks import check_count, check_name, check_seconds
from jianmu_core.contracts.errors import ConfigError, unknown_name
from jianmu_core.contracts.ids import new_id
from jianmu_core.contracts.middleware import Middleware
from jianmu_core.contracts.profiles import AgentProfile, AgentRole
from jianmu_core.contracts.stores import MessageStore
from jianmu_core.contracts.tools import ToolProvider
from jianmu_core.tree.runner import ReactiveRunner
from jianmu_core.tree.state.manager import StateManager

RestartPolicy = Literal["never", "on_failure", "always"]

GivenRoles = Mapping[str, AgentRole] | Iterable[AgentRole]

_WHOLE_NUMBERS = {
    "max_restarts": 0,
    "delivery_max_failures": 1,
    "same_run_no_send_retries": 0,
    "mailbox_limit": 1,
    "mailbox_drain_max_iterations": 1,
    "history_limit": 0,
    "message_store_gc_min_advance": 1,
    "event_log_limit": 0,
    "resident_limit": 0,
    "max_spawn_depth": 0,
    "max_descendants": 0,
    "max_chain": 1,
}
_SECONDS = ("restart_backoff", "restart_backoff_max", "close_timeout", "store_timeout")


@dataclass(slots=True)
class RuntimeOptions:
    """Every option, with its default."""

    PLAIN: ClassVar[tuple[str, ...]] = ("restart_policy", *_WHOLE_NUMBERS, *_SECONDS)
    """The options that are plain values, and so can be set under `runtime` in `jianmu.yaml`."""

    roles: GivenRoles = ()
    """Roles by name, or a list of roles that go by their own names."""
    store: str | MessageStore | None = None
    """A URL, or a store to share. With none, nothing is written to disk."""
    session_id: str = "default"
    """The session to open, or to resume if it exists."""
    auto_start: bool = True
    """Whether agents run by themselves. If not, only stepping ticks them."""
    deps: Any = None
    """An object for `ctx.deps`, or a function of the profile that gives one. Never stored."""

    restart_policy: RestartPolicy = "on_failure"
    """`on_failure` retries a node that raised, `always` also a failed run, and `never` nothing."""
    max_restarts: int = 5
    """Restarts in a row before an agent fails."""
    restart_backoff: float = 0.1
    """Seconds before the first restart. It doubles each time."""
    restart_backoff_max: float = 30.0
    """The longest wait before a restart."""
    delivery_max_failures: int = 3
    """Failures with one message in hand before it becomes a dead letter."""
    same_run_no_send_retries: int = 0
    """Times to repeat a run that took mail and sent none."""

    mailbox_limit: int = 10_000
    """Waiting messages at which senders wait for room."""
    mailbox_drain_max_iterations: int = 100
    """Ticks of one agent in one turn of the scheduler."""
    history_limit: int = 1000
    """Messages that a plain agent keeps in `state["messages"]`."""
    message_store_gc_min_advance: int = 1000
    """Messages between two clean-ups of the stored event log."""
    event_log_limit: int = 250_000
    """Stored events that a clean-up keeps."""
    resident_limit: int = 10_000
    """Agents in memory beyond which idle ones are unloaded, on a durable store."""
    close_timeout: float = 10.0
    """Seconds that closing waits for effects and model calls in flight."""
    store_timeout: float = 10.0
    """Seconds for which a failing commit is retried before the runtime stops."""

    max_spawn_depth: int = 5
    """Generations below the topmost ancestor that models may create."""
    max_descendants: int = 100
    """Living descendants of the topmost ancestor at which models may create no more."""
    max_chain: int = 50
    """Messages in a chain, since the last from outside, at which models may send no more."""

    default_model_client: Any = None
    """A model client, a string such as `"openai:NAME"`, or `{"use": ..., **options}`."""
    context_builder: Any = None
    """A context builder, or a name that a plugin offers."""
    prompt_runtime: Any = None
    """What `ctx.prompt_runtime` is. By default, a plugin makes it."""
    tool_providers: Iterable[ToolProvider] = ()
    """Providers whose tools are added to, or replace, those of plugins."""
    mcp: Any = None
    """MCP servers by name, for the `mcp` plugin."""
    middleware: Iterable[Middleware] = ()
    """Middleware, beside that of plugins."""
    checkpointer: Any = None
    """A checkpointer or its URL, for snapshots."""
    checkpoint_thread_id: str | None = None
    """The default thread of snapshots. With none, it is the session's id."""
    runtime_event_bus: Any = None
    """A `RuntimeEventBus` that receives lifecycle events under dotted names."""

    plugins: Iterable[Any] | Mapping[str, Any] = ()
    """Plugins to add to those that are installed."""
    plugin_config: Mapping[str, Mapping[str, Any]] | None = None
    """Each plugin's own section of the configuration, by its name."""
    disabled_plugins: Iterable[str] = ()
    """Installed plugins not to load."""
    project_dir: str | Path | None = None
    """The folder against which plugins resolve relative paths. With none, the current one."""

    state_factory: Callable[[AgentProfile], StateManager] | None = None
    """Makes an agent's `StateManager` from its profile."""
    runner_factory: Callable[..., ReactiveRunner] = ReactiveRunner
    """Makes an agent's runner from its root, state and context."""
    id_factory: Callable[[], str] = new_id
    """Makes unique ids. Replace it to make a run repeatable."""
    ready_order: Callable[[list[Any]], None] | None = None
    """Reorders, in place, the agents that are ready in each round of the scheduler."""

    @classmethod
    def of(cls, given: dict[str, Any]) -> RuntimeOptions:
        """Check keyword arguments. `message_store` is another name for `store`."""
        if "message_store" in given:
            if given.get("store") is not None:
                raise ConfigError("Give either store or message_store, not both.")
            given["store"] = given.pop("message_store")
        for name in given:
            if name not in cls.__slots__:
                raise unknown_name("option", name, (each.name for each in fields(cls)))
        return cls(**given)

    def __post_init__(self) -> None:
        check_name("session id", self.session_id)
        if self.project_dir is not None:
            self.project_dir = Path(self.project_dir)
        if self.restart_policy not in get_args(RestartPolicy):
            raise unknown_name("restart policy", self.restart_policy, get_args(RestartPolicy))
        for name, least in _WHOLE_NUMBERS.items():
            check_count(name, getattr(self, name), least)
        for name in _SECONDS:
            check_seconds(name, getattr(self, name))


class Options(TypedDict, total=False):
    """The fields of `RuntimeOptions` as keywords, for editors and type checkers."""

    store: str | MessageStore | None
    message_store: str | MessageStore | None
    session_id: str
    auto_start: bool
    deps: Any
    restart_policy: RestartPolicy
    max_restarts: int
    restart_backoff: float
    restart_backoff_max: float
    delivery_max_failures: int
    same_run_no_send_retries: int
    mailbox_limit: int
    mailbox_drain_max_iterations: int
    history_limit: int
    message_store_gc_min_advance: int
    event_log_limit: int
    resident_limit: int
    close_timeout: float
    store_timeout: float
    max_spawn_depth: int
    max_descendants: int
    max_chain: int
    default_model_client: Any
    context_builder: Any
    prompt_runtime: Any
    tool_providers: Iterable[ToolProvider]
    mcp: Any
    middleware: Iterable[Middleware]
    checkpointer: Any
    checkpoint_thread_id: str | None
    runtime_event_bus: Any
    plugins: Iterable[Any] | Mapping[str, Any]
    plugin_config: Mapping[str, Mapping[str, Any]] | None
    disabled_plugins: Iterable[str]
    project_dir: str | Path | None
    state_factory: Callable[[AgentProfile], StateManager] | None
    runner_factory: Callable[..., ReactiveRunner]
    id_factory: Callable[[], str]
    ready_order: Callable[[list[Any]], None] | None
