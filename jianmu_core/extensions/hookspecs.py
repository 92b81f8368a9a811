"""The whole plugin surface.

A plugin is a module or object with `@hookimpl` functions, listed in the entry-point group
`jianmu.plugins` or passed as `plugins=[...]`. Hooks are synchronous and hand back objects; async
work lives on those objects. A hook takes only the arguments that it needs. `config` is the
plugin's own section of the configuration, and is empty when there is none. If a hook raises, the
operation that called it fails with an error that names the plugin.

Installed plugins are called in the order of their names, and then those that were passed in.
pluggy's `tryfirst`, `trylast` and `wrapper` work as usual. Where the first answer is used, no later
plugin is called, and a wrapper gets and returns that one answer or None. Elsewhere it gets a list.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from jianmu_core.contracts.middleware import ContextBuilder, EventSink, Middleware
    from jianmu_core.contracts.models import ModelClient
    from jianmu_core.contracts.profiles import AgentProfile, AgentRole
    from jianmu_core.contracts.stores import CheckpointerProtocol, MessageStore
    from jianmu_core.contracts.tools import ToolProvider

hookspec = pluggy.HookspecMarker("jianmu")
hookimpl = pluggy.HookimplMarker("jianmu")

Config = Mapping[str, Any]


@hookspec
def jianmu_message_store(config: Config) -> Mapping[str, Callable[[str], MessageStore]] | None:
    """Offer stores: for each URL scheme, a function that opens a store from the whole URL."""


@hookspec
def jianmu_checkpointer(
    config: Config,
) -> Mapping[str, Callable[..., CheckpointerProtocol]] | None:
    """Offer checkpointers: for each URL scheme, a function of the URL and an optional `keep`."""


@hookspec
def jianmu_tool_providers(runtime: Any, config: Config) -> Iterable[ToolProvider] | None:
    """Give tool providers. Called once for each runtime, which initialises and closes them.

    Two plugins may not offer a tool of the same name. The user's own providers may replace any.
    """


@hookspec
def jianmu_context_builders(config: Config) -> Mapping[str, Callable[..., ContextBuilder]] | None:
    """Offer context builders: for each name, a function of that builder's options."""


@hookspec
def jianmu_roles(config: Config) -> Iterable[AgentRole] | None:
    """Give ready-made roles. Called once for each runtime. A user's role of the same name wins."""


@hookspec
def jianmu_event_sinks(runtime: Any, config: Config) -> Iterable[EventSink] | None:
    """Give event sinks. Called once for each runtime. Give none unless `config` asks for one."""


@hookspec
def jianmu_middleware(runtime: Any, config: Config) -> Iterable[Middleware] | None:
    """Give middleware. Called once for each runtime. Give none unless `config` asks for it."""


@hookspec
def jianmu_model_clients(config: Config) -> Mapping[str, Callable[..., ModelClient]] | None:
    """Offer model clients: for each prefix of `"prefix:NAME"`, a function of NAME and options.

    A runtime awaits the `close()` method, if there is one, of each client that it made.
    """


@hookspec(firstresult=True)
def jianmu_sandbox(runtime: Any, profile: AgentProfile, config: Config) -> Any:
    """Make the `ctx.sandbox` of an agent whose constraints name a sandbox, or return None.

    Called whenever the agent is built. The first answer is used.
    """


@hookspec(firstresult=True)
def jianmu_prompt_runtime(runtime: Any, config: Config) -> Any:
    """Make a runtime's `ctx.prompt_runtime`, or return None. The first answer is used."""


@hookspec(firstresult=True)
def jianmu_configured_role(name: str, definition: Any, project: Any, config: Config) -> Any:
    """Make the role for an entry of `jianmu.yaml` that has no `use`, or return None.

    *definition* is a `RoleConfig` and *project* a `Project`. The first answer is used.
    """


@hookspec
def jianmu_commands() -> Mapping[str, Any] | None:
    """Add commands to `jianmu`: for each name, a function or a `typer.Typer` group."""
