"""Which tools a node offers its model."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from jianmu_core import ConfigError, SetupError, Tool, ToolSet, tool, unknown_name

logger = logging.getLogger("jianmu")


@dataclass(frozen=True, slots=True)
class ProviderTools:
    """The tools of the runtime's providers whose name fits *pattern*, with changed options.

    A pattern is a name or a glob. An MCP tool also goes by `SERVER.TOOL`, and `tag:NAME` stands
    for every tool with that effect tag.
    """

    pattern: str
    needs_approval: bool | Callable[[dict[str, Any]], bool] | None = None
    retry_safe: bool | None = None
    timeout: float | None = None
    required: bool = True
    """Whether it is an error that no tool fits."""

    def fits(self, candidate: Tool) -> bool:
        """Whether the pattern names *candidate*."""
        if self.pattern.startswith("tag:"):
            return self.pattern.removeprefix("tag:") in candidate.effect_tags
        return self.pattern == "*" or any(
            fnmatchcase(name, self.pattern) for name in (candidate.name, _own_name(candidate))
        )

    def missing_from(self, offered: Iterable[Tool]) -> ConfigError:
        """The error for a pattern that fits none of the *offered* tools."""
        return unknown_name("tool", self.pattern, map(_own_name, offered))

    def adjust(self, candidate: Tool) -> Tool:
        """*candidate* with the options that are set here."""
        changes = {
            name: value
            for name in ("needs_approval", "retry_safe", "timeout")
            if (value := getattr(self, name)) is not None
        }
        return dataclasses.replace(candidate, **changes) if changes else candidate


ToolSpec = Tool | ProviderTools | str | Callable[..., Any]


def _own_name(candidate: Tool) -> str:
    tags = (tag for tag in candidate.effect_tags if tag.startswith("mcp:"))
    return next(tags, candidate.name).removeprefix("mcp:")


def _original_name(candidate: Tool) -> str:
    """The tag `alias:NAME` says that a tool is another name for the tool NAME."""
    tags = (tag for tag in candidate.effect_tags if tag.startswith("alias:"))
    return next(tags, candidate.name).removeprefix("alias:")


# A tree is built for each agent, and making a schema takes a millisecond.
_tool_from = functools.lru_cache(maxsize=1024)(tool)


class Toolbox:
    """A node's own tools, and its choice among those of providers. Agents may share one."""

    def __init__(self, specs: Iterable[ToolSpec] = ()) -> None:
        if isinstance(specs, str | Tool):
            raise ConfigError("tools is a list, even if there is only one.")
        self._own: dict[str, Tool] = {}
        self._choices: list[ProviderTools] = []
        for spec in specs:
            if isinstance(spec, str | ProviderTools):
                self._choices.append(ProviderTools(spec) if isinstance(spec, str) else spec)
                continue
            if not callable(spec):
                raise ConfigError(f"A tool is a Tool, a function or a name, not {spec!r}.")
            made = spec if isinstance(spec, Tool) else _tool_from(spec)
            if self._own.setdefault(made.name, made) is not made:
                raise ConfigError(f"Two different tools are named {made.name!r}.")
        self._offered: list[Tool] | None = None
        self._chosen = ToolSet(self._own.values())

    def tools(self, runtime: Any, agent_id: str) -> ToolSet:
        """The agent's tools now. It is the same object until a provider's tools change."""
        if self._choices:
            offered = runtime.get_all_tools(agent_id)
            if offered != self._offered:
                self._chosen = self._choose(offered)
                self._offered = offered
        return self._chosen

    def _choose(self, offered: list[Tool]) -> ToolSet:
        adjusted = {each.name: each for each in offered}
        chosen: list[str] = []
        for choice in self._choices:
            fitting = [each for each in offered if choice.fits(each)]
            # An optional glob that fits nothing is normal, and an optional name may be a typo.
            if not fitting and (choice.required or choice.pattern.isidentifier()):
                problem = str(choice.missing_from(offered))
                if choice.required and self._offered is None:
                    raise SetupError(problem)
                # A server may withdraw a tool, and work in progress should go on without it.
                logger.warning("%s", problem)
            chosen += [each.name for each in fitting]
            originals = set(map(_original_name, fitting))
            for each in offered:
                # Options add up, so neither a wider pattern nor an alias undoes `needs_approval`.
                if _original_name(each) in originals:
                    adjusted[each.name] = choice.adjust(adjusted[each.name])
        return ToolSet([*(adjusted[name] for name in chosen), *self._own.values()])
