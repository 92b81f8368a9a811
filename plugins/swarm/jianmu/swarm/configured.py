"""A role of `jianmu.yaml` that a model drives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from jianmu.swarm.provider import team_tools
from jianmu.swarm.roles import SwarmRole
from jianmu_core import AgentProfile, ConfigError, Constraints, Tool, ToolSet, tool, unknown_name
from jianmu_core.config import Project, RoleConfig
from jianmu_react import ProviderTools, SkillNodeConfig, Summarise, ToolSpec, load_skill
from jianmu_react.output import checked_output


class ConfiguredRole(SwarmRole):
    """Knows its place in the file, so that a name which only a runtime can check gets its line."""

    def __init__(self, name: str, project: Project, **options: Any) -> None:
        super().__init__(name, **options)
        self._project = project
        self._patterns = {
            number: each
            for number, each in enumerate(options["tools"])
            if isinstance(each, ProviderTools)
        }

    def check_setup(self, runtime: Any, started: bool) -> None:
        """Refuse a wrong model, context builder or tool pattern before anything is spent."""
        if not started:
            self._check_choices(runtime)
        if self._patterns and _tools_are_known(runtime, started):
            self._check_patterns(runtime)

    def _check_choices(self, runtime: Any) -> None:
        if self.model_client is not None:
            with self._at("roles", self.name, "model"):
                runtime.resolve_model(self.model_client)
        builder, place = runtime.context_builder, ["context_builder"]
        if self.config.context_builder is not None:
            place = ["roles", self.name, *place]
            with self._at(*place):
                builder = runtime.resolve_context_builder(self.config.context_builder)
        if isinstance(builder, Summarise) and builder.model is not None:
            with self._at(*place, "model"):
                runtime.resolve_model(builder.model)

    def _check_patterns(self, runtime: Any) -> None:
        offered = ToolSet(
            each
            for profile in self._stand_ins(runtime)
            for provider in runtime.tool_providers
            for each in provider.get_tools(profile)
        )
        for number, choice in self._patterns.items():
            if not any(map(choice.fits, offered)):
                with self._at("roles", self.name, "tools", number):
                    raise choice.missing_from(offered)

    def _stand_ins(self, runtime: Any) -> Iterator[AgentProfile]:
        """An agent of this role under each role's constraints, since a sandbox is inherited."""
        yield AgentProfile(self.name, self.name)
        for role in runtime.roles.values():
            if (given := getattr(role, "constraints", None)) is not None:
                metadata = {"constraints": Constraints.of(given).to_dict()}
                yield AgentProfile(self.name, self.name, metadata=metadata)

    @contextlib.contextmanager
    def _at(self, *path: str | int) -> Iterator[None]:
        """An option's error knows only its own key, which other roles may have too."""
        with self._project.at():
            try:
                yield
            except ConfigError as error:
                raise ConfigError(str(error), (*path, *error.path[-1:])) from error


def _tools_are_known(runtime: Any, started: bool) -> bool:
    """A program's own providers may choose by more than the role, so they need a real agent."""
    if runtime.options.tool_providers:
        return False
    must_start = any(hasattr(each, "initialize") for each in runtime.tool_providers)
    return started == must_start


def configured_role(name: str, definition: RoleConfig, project: Project) -> SwarmRole:
    """Make the role. An error names the line of the key that caused it."""
    given: dict[str, Any] = definition.model_dump(
        exclude_none=True,
        include={
            "description",
            "system_prompt",
            "trigger",
            "can_create",
            "max_iterations",
            "skill_prompt_mode",
        },
    )
    if definition.model is not None:
        given["model_client"] = definition.model.model_dump()
    if definition.context_builder is not None:
        given["context_builder"] = definition.context_builder.model_dump()
    if definition.output is not None:
        with project.at("roles", name, "output"):
            given["output"] = checked_output(project.load_object(definition.output))
    tools = []
    for number, entry in enumerate(definition.tools):
        with project.at("roles", name, "tools", number):
            tools.append(_tool(entry, project))
    with project.at("roles", name, "runtime_tool_names"):
        allowed = _team_tool_names(definition)
    return ConfiguredRole(
        name,
        project,
        tools=tools,
        runtime_tool_names=[*allowed, "tag:sandbox"],
        constraints=project.constraints(definition),
        skill_files=_skills(name, definition, project),
        **given,
    )


def _tool(entry: Any, project: Project) -> ToolSpec:
    choice = ProviderTools(entry.use, entry.needs_approval, entry.retry_safe, entry.timeout)
    if ":" not in entry.use or entry.use.startswith("tag:"):
        return choice
    found = project.load_object(entry.use)
    if not callable(found):
        raise ConfigError(f"{entry.use} must be a tool or a function, not {type(found).__name__}.")
    return choice.adjust(found if isinstance(found, Tool) else tool(found))


def _team_tool_names(definition: RoleConfig) -> list[str]:
    tools = team_tools()
    names = [each.name for each in tools]
    if definition.runtime_tool_names is None:
        return names
    for pattern in definition.runtime_tool_names:
        if not any(map(ProviderTools(pattern).fits, tools)):
            raise unknown_name("team tool", pattern, names, "List other tools under `tools`.")
    choices = [ProviderTools(pattern) for pattern in definition.runtime_tool_names]
    return [each.name for each in tools if any(choice.fits(each) for choice in choices)]


def _skills(name: str, definition: RoleConfig, project: Project) -> list[Any]:
    files = []
    for number, path in enumerate(definition.skill_files):
        with project.at("roles", name, "skill_files", number):
            files.append(load_skill(project.dir / path))
    folder, enabled = definition.skills_dir, definition.enabled_skills
    with project.at("roles", name, "skills_dir" if enabled is None else "enabled_skills"):
        config = SkillNodeConfig(None if folder is None else project.dir / folder, enabled, files)
    return list(config.skills.values())
