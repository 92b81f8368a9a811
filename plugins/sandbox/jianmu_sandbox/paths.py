"""Turning the paths that a model gives into open folders, without leaving the sandbox.

A command may swap a folder for a link between a check and a use. So a path is first resolved and
checked, and then opened one name at a time with links refused.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from jianmu_sandbox.errors import OutsideSandboxError, SandboxError

WORKSPACE = PurePosixPath("/workspace")
SKILLS = PurePosixPath("/skills")
MAX_PATH_LENGTH = 4096
_MAX_LINKS = 40

FileId = tuple[int, int]
"""A file's device and inode, which all its names share."""


@dataclass(frozen=True, slots=True)
class Place:
    """A path that lay inside the sandbox when it was resolved."""

    real: Path
    shown: PurePosixPath
    """What the agent calls it: relative to the workspace, or absolute in a skill's folder."""

    @property
    def in_workspace(self) -> bool:
        return not self.shown.is_absolute()


def locate(path: str, roots: Mapping[PurePosixPath, Path]) -> Place:
    """Resolve *path* within *roots*, which maps what commands see to real folders."""
    if "\0" in path or len(path) > MAX_PATH_LENGTH:
        raise SandboxError(f"A path has at most {MAX_PATH_LENGTH} characters, and no NUL.")
    links = 0
    name, ahead = _split(WORKSPACE / path, {name: name for name in roots})
    behind: list[str] = []
    while name is not None and ahead:
        part = ahead.pop()
        if part == "..":
            name, behind = name if behind else None, behind[:-1]
        elif (target := _link_target(roots[name].joinpath(*behind, part))) is None:
            behind.append(part)
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, "Too many links")
        elif target.is_absolute():
            # A person's link gives the real folder, and a command's gives /workspace.
            aliases = {real: name for name, real in roots.items()} | {name: name for name in roots}
            name, rest = _split(target, aliases)
            ahead, behind = ahead + rest, []
        else:
            ahead += reversed(target.parts)
    root_was_swapped = name is not None and os.path.realpath(roots[name]) != str(roots[name])
    if root_was_swapped or (name is None and links):
        raise OutsideSandboxError(f"{path!r} is a link that leads outside the workspace.")
    if name is None:
        raise OutsideSandboxError(f"{path!r} is outside the workspace. Give a path relative to it.")
    inside = PurePosixPath(*behind)
    return Place(roots[name] / inside, inside if name == WORKSPACE else name / inside)


def _split(
    path: PurePath, names: Mapping[Any, PurePosixPath]
) -> tuple[PurePosixPath | None, list[str]]:
    """The name of the first folder that holds *path*, and the parts below it, last first."""
    for folder, name in names.items():
        if path.is_relative_to(folder):
            return name, list(reversed(path.relative_to(folder).parts))
    return None, []


def trail(path: Path) -> Iterator[Path]:
    """Where each link on the way to the absolute *path* really is, and then where it ends.

    Whoever can change any of these decides what *path* names.
    """
    here, ahead, links = Path(path.anchor), list(reversed(path.parts[1:])), 0
    while ahead and links <= _MAX_LINKS:
        part = ahead.pop()
        step = here.parent if part == ".." else here / part
        if (target := _link_target(step)) is None:
            here = step
        else:
            yield step
            links += 1
            ahead += reversed(target.parts)
    yield here


def linked_files(paths: Iterable[Path]) -> set[FileId]:
    """The ordinary files among *paths* that have more than one name."""
    found = set()
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                found.add((status.st_dev, status.st_ino))
    return found


def _link_target(path: Path) -> Path | None:
    try:
        return path.readlink()
    except OSError:
        return None


@contextlib.contextmanager
def opened_folder(folder: Path, create: bool = False) -> Iterator[int]:
    """A descriptor of the absolute *folder*, reached without following any link."""
    if os.open not in os.supports_dir_fd:
        raise SandboxError("A sandbox needs Linux, macOS or another POSIX system.")
    # O_PATH passes through folders that may be entered but not listed.
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    descriptor = os.open(folder.anchor, flags)
    try:
        for name in folder.parts[1:]:
            try:
                child = os.open(name, flags, dir_fd=descriptor)
            except FileNotFoundError:
                if not create:
                    raise
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
                child = os.open(name, flags, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = child
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explained(path: object) -> Iterator[None]:
    """Report a failure under the agent's name for the path, which hides the machine's own."""
    try:
        yield
    except OSError as error:
        reason = "Too many links" if error.errno == errno.ELOOP else error.strerror
        raise SandboxError(f"{str(path)!r}: {reason}.") from None
    except UnicodeEncodeError:
        raise SandboxError(f"{str(path)!r}: The text is not valid Unicode.") from None
