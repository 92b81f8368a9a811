"""What plugins and options give one runtime, resolved once."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from jianmu_core.contracts.errors import (
    ANYWHERE,
    ConfigError,
    PluginError,
    SetupError,
    unknown_name,
)
from jianmu_core.contracts.middleware import Middleware
from jianmu_core.contracts.models import ModelClient
from jianmu_core.contracts.profiles import AgentProfile, Constraints
from jianmu_core.contracts.tools import Tool, ToolProvider, ToolSet
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.extensions.plugins import Plugins, scheme_of
from jianmu_core.tree.context import RunContext
from jianmu_core.tree.replay.secrets import Secrets

logger = logging.getLogger("jianmu")


class AgentTeamDefaults:
    """What a team's agents share unless their role says otherwise.

    Each attribute takes what the constructor's option takes, and a wrong name raises at once. A
    change applies at once, except that an agent keeps the model client that it has, and a model
    node the context builder that it has used. A tool provider that is added after `start` is not
    initialised.
    """

    __slots__ = ("_context_builder", "_extensions", "_model_client", "_tool_providers")

    def __init__(self, extensions: Extensions, options: RuntimeOptions) -> None:
        self._extensions = extensions
        self.model_client = options.default_model_client
        self.context_builder = options.context_builder
        self.tool_providers = options.tool_providers

    @property
    def model_client(self) -> ModelClient | None:
        """The option `default_model_client`, as a client."""
        return self._model_client

    @model_client.setter
    def model_client(self, model: ModelClient | str | Mapping[str, Any] | None) -> None:
        self._model_client = None if model is None else self._extensions.model(model)

    @property
    def context_builder(self) -> Any:
        """The option `context_builder`, as a builder."""
        return self._context_builder

    @context_builder.setter
    def context_builder(self, builder: Any) -> None:
        self._context_builder = self._extensions.builder(builder)

    @property
    def tool_providers(self) -> list[ToolProvider]:
        """The option `tool_providers`, as a list that may be changed in place."""
        return self._tool_providers

    @tool_providers.setter
    def tool_providers(self, providers: Iterable[ToolProvider]) -> None:
        self._tool_providers = list(providers)


class Extensions:
    """A runtime's tool providers, middleware, sinks, models and context builder."""

    def __init__(self, runtime: Any, options: RuntimeOptions) -> None:
        self.runtime = runtime
        """The `AgentRuntime`, which hooks and nodes are given."""
        self._options = options
        config = {name: dict(section) for name, section in (options.plugin_config or {}).items()}
        if options.mcp:
            config.setdefault("mcp", {})["servers"] = options.mcp
        self.plugins = Plugins(options.plugins, config, options.disabled_plugins)
        self._models: dict[str, ModelClient] = {}
        self._started: list[Any] = []
        self.secrets = Secrets(options.deps)
        self._last_lists: list[list[Tool]] = []
        self._last_tools: list[Tool] = []
        self._deps_by_profile = inspect.isroutine(options.deps) or isinstance(
            options.deps, functools.partial
        )

    def collect(self) -> None:
        """Call the hooks, once the runtime that they are given is complete enough to use."""
        plugins, options, runtime = self.plugins, self._options, self.runtime
        self.defaults = AgentTeamDefaults(self, options)
        self._offered_providers = plugins.collect("jianmu_tool_providers", runtime=runtime)
        self.sinks = plugins.collect("jianmu_event_sinks", runtime=runtime)
        middleware = [*plugins.collect("jianmu_middleware", runtime=runtime), *options.middleware]
        self._middleware = sorted(middleware, key=lambda each: getattr(each, "order", 0))
        self.may_stream = all(getattr(each, "allows_streaming", True) for each in middleware)
        screens = (method.__self__ for method in self.overriding("on_model_call"))  # type: ignore[attr-defined]
        self.may_store_streams = all(getattr(each, "read_only", False) for each in screens)
        self.tool_layers = self.overriding("on_tool_call")
        self.model_layers = self.overriding("on_model_call")
        self.is_screened = any(not getattr(each, "read_only", False) for each in middleware) or any(
            map(self.overriding, ("on_message", "on_spawn"))
        )
        """Whether middleware may redact what calls carry."""
        self.prompt_runtime = options.prompt_runtime or plugins.first(
            "jianmu_prompt_runtime", runtime=runtime
        )

    @property
    def tool_providers(self) -> list[ToolProvider]:
        """The chain of providers: those of plugins, and then the user's."""
        return [*self._offered_providers, *self.defaults.tool_providers]

    def overriding(self, method: str) -> list[Callable[..., Any]]:
        """The middleware methods of one name that do something, outermost first."""
        inert = getattr(Middleware, method)
        return [
            getattr(each, method)
            for each in self._middleware
            if getattr(type(each), method, inert) is not inert
        ]

    def context_for(self, profile: AgentProfile, constraints: Constraints | None) -> RunContext:
        """A new context for one agent."""
        options = self._options
        sandbox = None
        if constraints is not None and constraints.sandbox is not None:
            sandbox = self.plugins.first("jianmu_sandbox", runtime=self.runtime, profile=profile)
            if sandbox is None:
                raise SetupError(f"Role {profile.role!r} needs a sandbox. Install jianmu-sandbox.")
        return RunContext(
            self.defaults.model_client,
            self.runtime,
            constraints,
            sandbox,
            self.prompt_runtime,
            options.runtime_event_bus,
            profile.id,
            options.deps(profile) if self._deps_by_profile else options.deps,
        )

    def tools_for(self, profile: AgentProfile) -> list[Tool]:
        """Every provider's tools for one agent. Only the user's providers may replace a tool."""
        lists = []
        for provider in self._offered_providers + self.defaults.tool_providers:
            lists.append([*provider.get_tools(profile)])
        # A model's every step asks, and the providers' answers seldom change.
        if lists != self._last_lists:
            self._last_tools, self._last_lists = self._merged(lists), lists
        return self._last_tools.copy()

    def _merged(self, lists: list[list[Tool]]) -> list[Tool]:
        sources: dict[str, ToolProvider] = {}
        for provider, tools in zip(self._offered_providers, lists, strict=False):
            for tool in tools:
                if sources.setdefault(tool.name, provider) is not provider:
                    both = f"{type(sources[tool.name]).__name__} and {type(provider).__name__}"
                    raise PluginError(f"{both} both offer a tool named {tool.name!r}.")
        return list(ToolSet(tool for tools in lists for tool in tools))

    def model(self, spec: Any) -> ModelClient:
        """A client as it is, or the one that a plugin makes for `"prefix:NAME"`."""
        if hasattr(spec, "complete"):
            return spec  # type: ignore[no-any-return]
        settings = dict(spec) if isinstance(spec, Mapping) else {"use": spec}
        key = json.dumps(settings, sort_keys=True, default=id)
        if key not in self._models:
            use = settings.pop("use", None)
            prefix, _, name = use.partition(":") if isinstance(use, str) else ("", "", "")
            if not (prefix and name):
                raise ConfigError(
                    f"A model is a client with an async complete method, or a name such as "
                    f"'openai:gpt-5', not {use!r}."
                )
            factory = self.plugins.factory("jianmu_model_clients", "model provider", prefix)
            self._models[key] = _made(f"model {use!r}", factory, name, **settings)
        return self._models[key]

    def builder(self, spec: Any) -> Any:
        """A context builder as it is, or the one that a plugin makes for a name."""
        if spec is None or hasattr(spec, "transform"):
            return spec
        settings = dict(spec) if isinstance(spec, Mapping) else {"use": spec}
        name = settings.pop("use", None)
        factory = self.plugins.factory("jianmu_context_builders", "context builder", name)
        return _made(f"context builder {name!r}", factory, **settings)

    def checkpointer(self, spec: Any) -> Any:
        """A checkpointer as it is, or the one that a plugin makes for a URL."""
        if not isinstance(spec, str | Mapping):
            return spec
        settings = dict(spec) if isinstance(spec, Mapping) else {"use": spec}
        url = settings.pop("use", "")
        factory = self.plugins.factory("jianmu_checkpointer", "checkpointer", scheme_of(url))
        return _made("the checkpointer", factory, url, **settings)

    async def start(self) -> None:
        """Initialise providers, sinks and middleware. If one fails, the others are closed."""
        parts = (*self.sinks, *self._middleware, *self.tool_providers)
        try:
            for part in {id(each): each for each in parts}.values():
                await _call_if_present(part, "initialize")
                self._started.append(part)
        except BaseException:
            await self.close()
            raise

    @contextlib.asynccontextmanager
    async def providers_started(self) -> AsyncIterator[None]:
        """Have only the tool providers running, for a look at their tools."""
        async with contextlib.AsyncExitStack() as started:
            for provider in self.tool_providers:
                await _call_if_present(provider, "initialize")
                started.push_async_callback(_call_if_present, provider, "close")
            yield

    async def close(self) -> None:
        """Close what was started or made here. One failure does not stop the rest."""
        parts, self._started = [*self._started, *self._models.values()], []
        for part in reversed(parts):
            try:
                await _call_if_present(part, "close")
            except Exception:
                logger.exception("Closing %r failed.", part)


def _made(what: str, factory: Callable[..., Any], *args: Any, **settings: Any) -> Any:
    parameters = list(inspect.signature(factory).parameters.values())[len(args) :]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        names = [each.name for each in parameters]
        for name in settings.keys() - names:
            raise ConfigError(str(unknown_name(f"option of {what}", name, names)), (ANYWHERE, name))
    return factory(*args, **settings)


async def _call_if_present(part: Any, name: str) -> None:
    method = getattr(part, name, None)
    if method is not None and inspect.isawaitable(outcome := method()):
        await outcome
