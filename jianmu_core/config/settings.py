"""The shape of `jianmu.yaml`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from jianmu_core.contracts.errors import ConfigError, unknown_name

M = TypeVar("M", bound=pydantic.BaseModel)


class Section(pydantic.BaseModel):
    """A part of the configuration, in which an unknown key is an error. Plugins may subclass it."""

    model_config = pydantic.ConfigDict(extra="forbid", defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        names = [field.alias or name for name, field in cls.model_fields.items()]
        if isinstance(data, Mapping) and cls.model_config.get("extra") == "forbid":
            for key in data:
                if key not in names:
                    raise ConfigError(str(unknown_name("key", key, names)), (key,))
        return data


def check_section(model: type[M], data: Any, *path: str | int) -> M:
    """Validate *data*, which stands at *path* in `jianmu.yaml`, so that an error gets its line."""
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as invalid:
        # The text leaves the value out, since it may be a secret from the environment.
        first = invalid.errors()[0]
        place = (*path, *first["loc"])
        cause = first.get("ctx", {}).get("error")
        text = str(cause) if isinstance(cause, ValueError) else f"{first['msg']}."
        where = f"In {'.'.join(map(str, place))}: " if place else ""
        raise ConfigError(where + text, (*place, *getattr(cause, "path", ()))) from None


def _named(value: Any) -> Any:
    return {"use": value} if isinstance(value, str) else value


class Choice(Section):
    """Something that a plugin makes: `use` names it, and the other keys are its options."""

    model_config = pydantic.ConfigDict(extra="allow")

    use: str


class ToolConfig(Section):
    """A tool of a role: `module:name`, or the name or pattern of tools that providers offer."""

    use: str
    needs_approval: bool | None = None
    retry_safe: bool | None = None
    timeout: float | None = pydantic.Field(None, gt=0)


class BudgetConfig(Section):
    """The most that an agent of the role and its descendants may spend."""

    max_tokens: int | None = pydantic.Field(None, ge=0)
    max_tool_calls: int | None = pydantic.Field(None, ge=0)
    max_cost: float | None = pydantic.Field(None, ge=0)


NamedChoice = Annotated[Choice, pydantic.BeforeValidator(_named)]


class RoleConfig(Section):
    """A role in Python, which `use` names, or else one that a model drives."""

    use: str | None = None
    description: str | None = None
    budget: BudgetConfig | None = None
    sandbox: Any = None

    system_prompt: str | None = None
    model: NamedChoice | None = None
    trigger: Literal["once", "message", "always"] | None = None
    can_create: list[str] | None = None
    tools: list[Annotated[ToolConfig, pydantic.BeforeValidator(_named)]] = []
    runtime_tool_names: list[str] | None = None
    max_iterations: int | None = pydantic.Field(None, ge=1)
    output: str | None = None
    context_builder: NamedChoice | None = None
    skills_dir: str | None = None
    enabled_skills: list[str] | None = None
    skill_files: list[str] = []
    skill_prompt_mode: Literal["summary", "full"] | None = None


class CheckpointConfig(Section):
    """Where snapshots go, how many of each thread are kept, and the default thread."""

    use: str = "file:.jianmu/checkpoints"
    keep: int | None = pydantic.Field(None, ge=1)
    thread_id: str | None = None


class ProjectConfig(Section):
    """The whole file."""

    entry: str | None = None
    description: str | None = None
    store: str | None = None
    model: NamedChoice | None = None
    context_builder: NamedChoice | None = None
    deps: str | None = None
    roles: dict[str, Annotated[RoleConfig, pydantic.BeforeValidator(_named)]] = {}
    mcp: dict[str, Any] | str | None = None
    checkpoint: Annotated[CheckpointConfig, pydantic.BeforeValidator(_named)] | None = None
    runtime: dict[str, int | float | str] = {}
    plugins: dict[str, dict[str, Any] | bool | None] = {}
