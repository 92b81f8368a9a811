"""A sandbox's settings as people write them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import pydantic

from jianmu_core.config import Section, check_section

Size = Annotated[pydantic.ByteSize, pydantic.Field(gt=0, lt=2**62)]
VariableName = Annotated[str, pydantic.Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Text = Annotated[str, pydantic.Field(pattern=r"^[^\x00]*$", coerce_numbers_to_str=True)]


class SandboxSpec(Section):
    """The value of `Constraints.sandbox`. What is left out is the parent's, or else the default."""

    workspace: Path | None = None
    """The one folder that the agent may use. `{session}` in it is unique to the session."""
    enabled: bool | None = None
    read_only: bool | None = None
    write_git: bool | None = None
    """Whether a `.git` can be made or changed, and with it what git runs outside the sandbox."""
    commands: bool | None = None
    network: bool | None = None
    python: bool | None = None
    """Whether commands see this process's Python and its packages."""
    mounts: list[Path] | None = None
    """More folders that commands may read."""
    env: dict[VariableName, Text] | None = None
    """Variables for commands. They are stored with the agent, so secrets go in `pass_env`."""
    pass_env: list[VariableName] | None = None
    """Variables that commands get from this process's environment."""
    timeout: float | None = pydantic.Field(None, gt=0, lt=1e9)
    memory: Size | None = None
    max_processes: int | None = pydantic.Field(None, ge=1, le=1_000_000)
    max_output: Size | None = None
    max_file_size: Size | None = None


class PluginSection(Section):
    """`plugins.sandbox` in `jianmu.yaml`."""

    bubblewrap: str = "bwrap"


def read_spec(value: Any, *path: str) -> SandboxSpec:
    """Check settings, which may also be `true`, `false` or just the workspace."""
    if isinstance(value, bool):
        value = {"enabled": value}
    elif isinstance(value, str | os.PathLike):
        value = {"workspace": value}
    return check_section(SandboxSpec, value, *path)
