"""What one agent's sandbox allows: its own settings, narrowed by its parent's."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jianmu_sandbox.errors import OutsideSandboxError
from jianmu_sandbox.spec import SandboxSpec

_DEFAULT_WORKSPACE = ".jianmu/workspaces/{session}"
_RIGHTS = ("enabled", "write_git", "commands", "network", "python")
_LIMITS = ("timeout", "memory", "max_processes", "max_output", "max_file_size")


@dataclass(frozen=True, slots=True)
class Policy:
    """A sandbox's settings in full. Its paths are absolute, and hold no links."""

    workspace: Path
    enabled: bool = True
    read_only: bool = False
    commands: bool = True
    network: bool = False
    python: bool = False
    mounts: tuple[Path, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    pass_env: tuple[str, ...] = ()
    timeout: float = 60.0
    memory: int = 2**30
    max_processes: int = 256
    max_output: int = 32 * 2**10
    max_file_size: int = 256 * 2**20
    write_git: bool = False

    @classmethod
    def of(
        cls,
        spec: SandboxSpec,
        base: Path,
        session_id: str,
        parent: Policy | None,
        session_uid: str | None = None,
    ) -> Policy:
        """Fill in *spec*, whose paths are relative to *base*, and keep it within *parent*."""
        given = spec.model_dump(exclude_none=True)
        if spec.workspace is not None or parent is None:
            path = str(spec.workspace or _DEFAULT_WORKSPACE)
            given["workspace"] = _real(base, _filled_in(path, session_id, session_uid))
        if spec.mounts is not None:
            given["mounts"] = tuple(_real(base, each) for each in spec.mounts)
        if spec.pass_env is not None:
            given["pass_env"] = tuple(spec.pass_env)
        if parent is None:
            return cls(**given)
        return dataclasses.replace(parent, **given)._within(parent)

    def _within(self, parent: Policy) -> Policy:
        # A limit can be lowered to the parent's, but a folder elsewhere has no narrower form.
        _check_inside("workspace", self.workspace, (parent.workspace,))
        for mount in self.mounts:
            _check_inside("mount", mount, (parent.workspace, *parent.mounts))
        lesser = {
            name: min(getattr(self, name), getattr(parent, name)) for name in (*_RIGHTS, *_LIMITS)
        }
        return dataclasses.replace(
            self,
            read_only=self.read_only or parent.read_only,
            env=parent.env | self.env,
            pass_env=tuple(name for name in self.pass_env if name in parent.pass_env),
            **lesser,
        )

    def to_json(self, project: Path | None) -> dict[str, Any]:
        """The stored form. Paths inside *project* are relative, so that it can be moved."""

        def stored(path: Path) -> str:
            inside = project is not None and path.is_relative_to(project)
            return os.path.relpath(path, project) if inside else str(path)

        return dataclasses.asdict(self) | {
            "workspace": stored(self.workspace),
            "mounts": [stored(each) for each in self.mounts],
            "pass_env": list(self.pass_env),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], base: Path) -> Policy:
        """Undo `to_json`. Links are not resolved again: an agent may have made one since."""
        converted = {
            "workspace": base / stored["workspace"],
            "mounts": tuple(base / each for each in stored["mounts"]),
            "pass_env": tuple(stored["pass_env"]),
        }
        return cls(**stored | converted)


def default_workspace(base: Path, session_id: str, session_uid: str | None) -> Path:
    """The folder of a session's agents whose settings name none."""
    return _real(base, _filled_in(_DEFAULT_WORKSPACE, session_id, session_uid))


def _real(base: Path, path: str | Path) -> Path:
    return Path(os.path.realpath(base / Path(path).expanduser()))


def _filled_in(path: str, session_id: str, session_uid: str | None) -> str:
    """A name comes back in another store, or after a deletion, so it is not enough for a folder.

    A session from before there were uids has its files under its bare name.
    """
    name = _folder_name(session_id)
    own = name if session_uid is None else f"{name}.{session_uid}"
    return path.replace("{session}", own).replace("{session_name}", name)


def _folder_name(session_id: str) -> str:
    """A session may have any name, and no two may share a folder even where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", session_id):
        return session_id
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", session_id)[:40]
    return f"{readable}.{hashlib.sha256(session_id.encode()).hexdigest()[:24]}"


def _check_inside(what: str, path: Path, allowed: tuple[Path, ...]) -> None:
    if not any(path.is_relative_to(folder) for folder in allowed):
        raise OutsideSandboxError(
            f"A child's sandbox cannot be wider than its parent's: the {what} {path} is not "
            f"inside {' or '.join(map(str, allowed))}."
        )
