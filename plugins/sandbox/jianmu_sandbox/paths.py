"""Turning the paths that a model gives into open folders, without leaving the sandbox.

A command may swap a folder for a link between a check and a use. So a path is first resolved and
checked, and then opened one name at a time with links refused.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from jianmu_sandbox.errors import OutsideSandboxError, SandboxError

WORKSPACE = PurePosixPath("/workspace")
SKILLS = PurePosixPath("/skills")
MAX_PATH_LENGTH = 4096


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
    seen = WORKSPACE / path
    for name, root in roots.items():
        if not seen.is_relative_to(name):
            continue
        relative = seen.relative_to(name)
        if PurePosixPath(posixpath.normpath(relative)).parts[:1] == ("..",):
            break
        real = Path(os.path.realpath(root / relative))
        if not real.is_relative_to(root):
            raise OutsideSandboxError(f"{path!r} is a link that leads outside the workspace.")
        inside = PurePosixPath(real.relative_to(root))
        return Place(real, inside if name == WORKSPACE else name / inside)
    raise OutsideSandboxError(f"{path!r} is outside the workspace. Give a path relative to it.")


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
