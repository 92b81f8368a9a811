"""Finding plugins with stevedore, and calling them through pluggy."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pluggy
import stevedore

from jianmu_core.contracts.errors import ConfigError, JianmuError, PluginError, unknown_name
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.stores import MessageStore
from jianmu_core.extensions import hookspecs
from jianmu_core.version import __version__

ENTRY_POINT_GROUP = "jianmu.plugins"
DISABLE_VARIABLE = "JIANMU_DISABLED_PLUGINS"

_HOOK_NAMES = [name for name in vars(hookspecs) if name.startswith("jianmu_")]
# The distribution that has each stock name, for the error when it is not installed.
_STOCK = {
    "store": {"memory": "store-memory", "sqlite": "store-sqlite", "postgresql": "store-postgres"},
    "checkpointer": {
        "file": "checkpoint-file",
        "sqlite": "store-sqlite",
        "postgresql": "store-postgres",
    },
    "model provider": {"openai": "model-openai", "anthropic": "model-anthropic"},
    "context builder": dict.fromkeys(("token_budget", "dedupe", "summarise"), "react"),
    "plugin": {name: name for name in ("react", "swarm", "mcp", "otel", "sandbox", "audit-log")},
}


class _Hooks:
    def __init__(self, functions: dict[str, Any]) -> None:
        vars(self).update(functions)

    def __dir__(self) -> list[str]:
        return list(vars(self))


_SPECS: Any = _Hooks({name: getattr(hookspecs, name) for name in _HOOK_NAMES})


@dataclass(frozen=True)
class PluginInfo:
    """One plugin. If it could not be loaded, `error` says why."""

    name: str
    plugin: Any = None
    distribution: str | None = None
    version: str | None = None
    error: str | None = None

    @property
    def label(self) -> str:
        """How errors name it."""
        source = f"from {self.distribution} {self.version}" if self.distribution else "passed in"
        return f"Plugin {self.name!r} ({source})"

    @functools.cached_property
    def implementations(self) -> object:
        """Its hook functions alone, since pluggy inspects every attribute of what it is given."""
        manager = _new_manager()
        marked = [
            (name, getattr(self.plugin, name))
            for name in dir(self.plugin)
            if manager.parse_hookimpl_opts(self.plugin, name) is not None
        ]
        return _Hooks(dict(marked))

    @property
    def hooks(self) -> list[str]:
        """The hooks that it implements."""
        if self.plugin is None:
            return []
        manager = _new_manager()
        manager.register(self.plugin)
        return sorted(caller.name for caller in manager.get_hookcallers(self.plugin) or ())


class _Discovery(stevedore.ExtensionManager[Any]):
    """Loads exactly the entry points that it is given."""

    def __init__(self, entry_points: list[importlib.metadata.EntryPoint]) -> None:
        self._entry_points = entry_points
        self.failures: dict[str, BaseException] = {}
        # Without a callback, stevedore only logs a failed import.
        super().__init__(ENTRY_POINT_GROUP, on_load_failure_callback=_Discovery._note_failure)

    def list_entry_points(self) -> list[importlib.metadata.EntryPoint]:
        # stevedore's own list comes from a disk cache that goes stale and loses `.dist`.
        return self._entry_points

    def _note_failure(self: Any, entry_point: Any, error: BaseException) -> None:
        self.failures[entry_point.name] = error


def discover(disabled: Iterable[str] = ()) -> tuple[PluginInfo, ...]:
    """Every installed plugin, by name. A disabled one is listed, but not imported."""
    from_environment = os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split()
    stamps = []
    for folder in sys.path:
        with contextlib.suppress(OSError):
            stamps.append((folder, os.stat(folder or ".").st_mtime_ns))  # noqa: PTH116
    return _discover(frozenset([*disabled, *from_environment]), tuple(stamps))


@functools.lru_cache(maxsize=8)
def _discover(disabled: frozenset[str], _path_stamps: object) -> tuple[PluginInfo, ...]:
    found: dict[str, PluginInfo] = {}
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        metadata = entry_point.dist.metadata if entry_point.dist else None
        name = entry_point.name
        origin: tuple[str | None, str | None] = (None, None)
        if metadata:
            origin = (metadata["Name"], metadata["Version"])
        if name in disabled:
            found[name] = PluginInfo(name, None, *origin)
        elif name in found:
            clash = f"has the same name as the one from {found[name].distribution}"
            found[name] = PluginInfo(name, None, *origin, clash)
        elif problem := _incompatibility(metadata.get_all("Requires-Dist") if metadata else None):
            found[name] = PluginInfo(name, None, *origin, problem)
        else:
            plugin, problem = _load(entry_point)
            found[name] = PluginInfo(name, plugin, *origin, problem)
    return tuple(found[name] for name in sorted(found))


def _load(entry_point: importlib.metadata.EntryPoint) -> tuple[Any, str | None]:
    discovery = _Discovery([entry_point])
    if failure := discovery.failures.get(entry_point.name):
        return None, f"could not be imported: {describe_error(failure)}"
    plugin = discovery[entry_point.name].plugin
    problem = _problem_with(plugin)
    return (None, problem) if problem else (plugin, None)


def _incompatibility(requirements: list[str] | None) -> str | None:
    for text in requirements or ():
        if re.match(r"jianmu[-_.]core\b", text, re.I) and text != f"jianmu-core=={__version__}":
            from packaging.requirements import Requirement

            wanted = Requirement(text).specifier
            if not wanted.contains(__version__, prereleases=True):
                return f"is built for jianmu-core{wanted}, but this is jianmu-core {__version__}"
    return None


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("jianmu")
    manager.add_hookspecs(_SPECS)
    return manager


def _problem_with(plugin: Any) -> str | None:
    if inspect.isclass(plugin):
        return "is a class. Give an instance of it, or a module"
    manager = _new_manager()
    try:
        manager.register(plugin)
    except pluggy.PluginValidationError as error:
        return f"has a wrong hook: {' '.join(str(error).split())}"
    callers = manager.get_hookcallers(plugin) or []
    for caller in callers:
        # pluggy ignores a misspelt hook, and calls an async one without awaiting it.
        if not caller.has_spec():
            return f"has a wrong hook: {unknown_name('hook', caller.name, _HOOK_NAMES)}".rstrip(".")
        if any(inspect.iscoroutinefunction(each.function) for each in caller.get_hookimpls()):
            return f"has an async {caller.name}. Hooks are synchronous"
    return None if callers else "has no function marked with @hookimpl"


def _passed_in(plugins: Iterable[Any] | Mapping[str, Any]) -> list[PluginInfo]:
    named: dict[str, Any] = dict(plugins) if isinstance(plugins, Mapping) else {}
    for plugin in () if isinstance(plugins, Mapping) else plugins:
        name = getattr(plugin, "name", None) or getattr(plugin, "__name__", type(plugin).__name__)
        named[f"{name}-{len(named)}" if name in named else name] = plugin
    return [PluginInfo(name, plugin, error=_problem_with(plugin)) for name, plugin in named.items()]


class Plugins:
    """One runtime's plugins: those installed and not disabled, and those passed in."""

    def __init__(
        self,
        extra: Iterable[Any] | Mapping[str, Any] = (),
        config: Mapping[str, Mapping[str, Any]] | None = None,
        disabled: Iterable[str] = (),
    ) -> None:
        disabled = list(disabled)
        self._config = config or {}
        by_name = {info.name: info for info in (*discover(disabled), *_passed_in(extra))}
        for name in (*disabled, *self._config):
            if name not in by_name:
                raise _missing("plugin", name, by_name)
        self._manager = _new_manager()
        self._infos: dict[str, PluginInfo] = {}
        for name, info in by_name.items():
            if info.error:
                raise PluginError(
                    f"{info.label} {info.error}. To run without it, uninstall it, or name it in "
                    f"disabled_plugins or {DISABLE_VARIABLE}."
                )
            if info.plugin is not None and name not in disabled:
                if any(info.plugin is each.plugin for each in self._infos.values()):
                    continue
                self._infos[name] = info
        self._sources: dict[int, PluginInfo] = {}
        """Who gave each answer in the hook call that is being made, by the answer's id."""
        # pluggy calls the last one registered first, unless `tryfirst` or `trylast` says otherwise.
        for name, info in reversed(self._infos.items()):
            self._manager.register(info.implementations, name)
        for hook in _HOOK_NAMES:
            for each in getattr(self._manager.hook, hook).get_hookimpls():
                each.function = functools.partial(self._call_one, hook, each, each.function)

    def _call_one(
        self, hook: str, implementation: pluggy.HookImpl, function: Callable[..., Any], *args: Any
    ) -> Any:
        """Give a hook's function its own plugin's configuration, and blame it for its errors."""
        info = self._infos[implementation.plugin_name]
        own = {"config": self._config.get(info.name) or {}}
        try:
            answer = function(*map(own.get, implementation.argnames, args))
        except JianmuError:
            raise
        except Exception as error:
            raise PluginError(f"{info.label} failed in {hook}: {describe_error(error)}") from error
        self._sources[id(answer)] = info
        return answer

    def call(self, hook: str, **arguments: Any) -> list[tuple[PluginInfo, Any]]:
        """Call one hook, and give each answer with the plugin that it came from."""
        caller = getattr(self._manager.hook, hook)
        implementations = caller.get_hookimpls()
        if not implementations:
            return []
        # Wrappers come last in this list, and only a wrapper can add an answer or raise.
        wrapper = self._infos[implementations[-1].plugin_name]
        outer, self._sources = self._sources, {}
        try:
            answers = caller(config=None, **arguments)
            if caller.spec.opts["firstresult"]:
                answers = [] if answers is None else [answers]
            return [(self._sources.get(id(answer), wrapper), answer) for answer in answers]
        except JianmuError:
            raise
        except Exception as error:
            text = f"{wrapper.label} failed in {hook}: {describe_error(error)}"
            raise PluginError(text) from error
        finally:
            self._sources = outer

    def collect(self, hook: str, **arguments: Any) -> list[Any]:
        """All the objects that a hook's implementations give."""
        collected: list[Any] = []
        for info, answer in self.call(hook, **arguments):
            if not isinstance(answer, Iterable) or isinstance(answer, Mapping | str):
                raise PluginError(f"{info.label} must return a list from {hook}, not {answer!r}.")
            collected.extend(answer)
        return collected

    def first(self, hook: str, **arguments: Any) -> Any:
        """The first answer to a hook, or None."""
        return next((answer for _, answer in self.call(hook, **arguments)), None)

    def offers(self, hook: str) -> dict[str, Any]:
        """Everything that plugins offer by name through a hook."""
        offered: dict[str, Any] = {}
        sources: dict[str, PluginInfo] = {}
        for info, answer in self.call(hook):
            if not isinstance(answer, Mapping):
                raise PluginError(f"{info.label} must return a dict from {hook}, not {answer!r}.")
            for name in answer:
                if name in sources:
                    other = sources[name].name
                    raise PluginError(f"{info.label} and {other!r} both offer {name!r} in {hook}.")
                sources[name] = info
            offered.update(answer)
        return offered

    def factory(self, hook: str, kind: str, name: str) -> Callable[..., Any]:
        """The function that a plugin offers under *name*, or an error that says what to install."""
        offered = self.offers(hook)
        if name not in offered:
            raise _missing(kind, name, offered)
        return offered[name]  # type: ignore[no-any-return]

    def open_store(self, url: str | None) -> MessageStore:
        """Open the store at *url*. With none, open one that writes no file."""
        if url is None:
            offered = self.offers("jianmu_message_store")
            if "memory" not in offered and "sqlite" not in offered:
                raise ConfigError(
                    "No store is installed. Install jianmu-store-sqlite or jianmu-store-memory."
                )
            url = "memory:" if "memory" in offered else "sqlite:///:memory:"
        store: MessageStore = self.factory("jianmu_message_store", "store", scheme_of(url))(url)
        return store


def scheme_of(url: str) -> str:
    """A URL's scheme. The rest may hold a password, so errors show only this."""
    if match := re.match(r"([A-Za-z][A-Za-z0-9+.-]*):", url):
        return match[1].lower()
    shown = repr(url) if re.fullmatch(r"[\w./~-]*", url) else "That"
    raise ConfigError(
        f"{shown} is not a URL. Use one such as 'sqlite:///team.db', 'memory:' or "
        "'postgresql://host/database'."
    )


def _missing(kind: str, name: str, choices: Iterable[str]) -> ConfigError:
    stock = _STOCK.get(kind, {}).get(name)
    hint = f"It comes with the plugin jianmu-{stock}: install and enable that." if stock else ""
    return unknown_name(kind, name, choices, hint)


def open_store(url: str) -> MessageStore:
    """Open a store to share between sessions. Close it when the last of them has closed."""
    return Plugins().open_store(url)
