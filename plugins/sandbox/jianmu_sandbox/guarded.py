"""The entries of a workspace that steer programs outside the sandbox, and so stay read-only.

All of a `.git` is guarded, and not only its `config` and `hooks`: a new `commondir` file in it, or
a submodule's folder under it, would give git another `config` to read.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from jianmu_sandbox.errors import UnsafeFolderError
from jianmu_sandbox.paths import trail
from jianmu_sandbox.policy import Policy
from jianmu_sandbox.private import STATE_FOLDER

GIT = ".git"
_POINTER_START = "gitdir:"


def names(policy: Policy) -> frozenset[str]:
    """The names that an agent can neither make nor change, at any depth. Compare in lower case."""
    return frozenset({"jianmu.yaml", STATE_FOLDER, *(() if policy.write_git else (GIT,))})


def git_settings(policy: Policy) -> Iterator[Path]:
    """The settings and hooks of each repository that the workspace is, or is in."""
    if policy.read_only or policy.write_git:
        return
    for folder in (policy.workspace, *policy.workspace.parents):
        if os.path.lexists(folder / GIT):
            git = _git_folder(folder / GIT)
            yield from (git, git / "config", git / "hooks")
            with contextlib.suppress(OSError):
                yield from (git / "hooks").iterdir()


def check_git(what: str, policy: Policy) -> None:
    """Refuse a workspace in which git's settings or hooks would go by an unguarded name."""
    for path in git_settings(policy):
        for step in trail(path):
            inside = step.is_relative_to(policy.workspace)
            if inside and GIT not in step.relative_to(policy.workspace).parts:
                raise UnsafeFolderError(
                    f"The {what} holds {step.name}, which git outside the sandbox obeys as its "
                    f"{path.name}. Move that out, or set read_only or write_git."
                )


def _git_folder(entry: Path) -> Path:
    """In a worktree or a submodule, `.git` is a file that names the folder."""
    with contextlib.suppress(OSError, ValueError):
        if entry.is_file():
            with entry.open(encoding="utf-8") as file:
                line = file.readline(4096)
            if line.startswith(_POINTER_START) and "\0" not in line:
                return entry.parent / line.removeprefix(_POINTER_START).strip()
    return entry
