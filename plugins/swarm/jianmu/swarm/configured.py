"""A role of `jianmu.yaml` that a model drives."""

from __future__ import annotations

from typing import Any

from jianmu.swarm.provider import team_tools
from jianmu.swarm.roles import SwarmRole
from jianmu_core import ConfigError, Tool, tool, unknown_name
from jianmu_core.config import Project, RoleConfig
from jianmu_react import ProviderTools, SkillNodeConfig, ToolSpec, load_skill
from jianmu_react.output import checked_output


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
    return SwarmRole(
        name,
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
