"""The runtime's own files, which no sandbox may show.

A folder that holds one is refused. Covering the file with a mount would not be enough: SQLite makes
files beside its database at any time, and a mount falls away when an editor replaces its file.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from jianmu_sandbox.errors import UnsafeFolderError
from jianmu_sandbox.paths import FileId, linked_files, trail

STATE_FOLDER = ".jianmu"
_COMPANIONS = ("-wal", "-shm", "-journal", "-lock")
_URL_STARTS = ("sqlite:///", "file:")


@dataclass(frozen=True, slots=True)
class Private:
    """Where a runtime keeps its settings, secrets and sessions. Paths are absolute."""

    project: Path | None = None
    stores: tuple[Path, ...] = ()
    """The files and folders of the store and the checkpointer."""

    @classmethod
    def of(cls, project: Path, *stores: Any) -> Private:
        """*stores* are stores and checkpointers, in any form that a runtime's options take."""
        paths = (path for each in stores if (path := _path_of(each)) is not None)
        return cls(project, tuple(dict.fromkeys(paths)))

    def check(self, what: str, folder: Path) -> None:
        """Refuse a *folder* through which any of it could be read, changed or replaced."""
        for name, path in self._named():
            if any(step.is_relative_to(folder) for step in trail(path)):
                raise UnsafeFolderError(
                    f"The {what} holds {name}, which agents must not reach. Choose a folder "
                    "without it, such as ./work, and copy or clone into that what the agent needs."
                )
        for store in map(os.path.realpath, self.stores):
            # Checkpoints may be kept directly in the project or its .jianmu, beside workspaces.
            is_shared = self.project and (self.project / STATE_FOLDER).is_relative_to(store)
            if folder.is_relative_to(store) and not is_shared:
                raise UnsafeFolderError(
                    f"The {what} is among the checkpoints. Choose another folder."
                )

    def check_not_anothers(self, what: str, folder: Path, own: Path) -> None:
        """Refuse a *folder* in any project's `.jianmu`, unless it is in the session's *own*."""
        assert self.project is not None
        state = self.project / STATE_FOLDER
        ours = (os.path.realpath(state), os.path.realpath(state / "workspaces"))
        for above in (folder, *folder.parents):
            is_state = above.name.casefold() == STATE_FOLDER or str(above) in ours
            if is_state and not (folder.is_relative_to(own) or self.project.is_relative_to(above)):
                raise UnsafeFolderError(
                    f"The {what} is in {STATE_FOLDER}, which holds other sessions' files. Leave "
                    "it out to use the session's own, or choose a folder such as ./work."
                )

    def folders(self) -> set[Path]:
        """The real folders that hold all of it."""
        real = {Path(os.path.realpath(path)) for _, path in self._named()}
        return {path if path.is_dir() else path.parent for path in real if path.exists()}

    def linked(self) -> set[FileId]:
        """Those of the files that have a second name, which could be anywhere."""
        return linked_files(self._files())

    def _named(self) -> Iterator[tuple[str, Path]]:
        if self.project is not None:
            settings = f"the project's own folder, with jianmu.yaml, .env and {STATE_FOLDER}"
            yield settings, self.project
            for name in ("jianmu.yaml", ".env", STATE_FOLDER, f"{STATE_FOLDER}/workspaces"):
                yield f"the project's {name}", self.project / name
        for store in self.stores:
            yield f"the stored sessions in {store.name}", store

    def _files(self) -> Iterator[Path]:
        for _, path in self._named():
            yield path
        if self.project is not None:
            yield from (self.project / STATE_FOLDER).glob("*")
        for store in self.stores:
            yield from (Path(os.path.realpath(store) + end) for end in _COMPANIONS)
            with contextlib.suppress(OSError):
                yield from store.glob("*/*")


def check_holds_no_code(what: str, folder: Path) -> None:
    """Refuse a writable *folder* with code that this process runs, and would run again."""
    start = f"{folder}{os.sep}"
    # Unlike getattr, this wakes no lazy module.
    modules = (object.__getattribute__(each, "__dict__") for each in _modules())
    for path in (sys.prefix + os.sep, *(each.get("__file__") for each in modules)):
        if isinstance(path, str) and path.startswith(start):
            raise UnsafeFolderError(
                f"The {what} holds {path}, which Jianmu runs outside the sandbox. Choose a folder "
                "without it, or set read_only."
            )


def _modules() -> list[object]:
    return [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]


def _path_of(store: Any) -> Path | None:
    url = store.get("use") if isinstance(store, Mapping) else store
    if isinstance(url, str):
        start = next((each for each in _URL_STARTS if url.lower().startswith(each)), None)
        path = start and (url[len(start) :] or f"{STATE_FOLDER}/checkpoints")
    else:
        path = getattr(store, "path", None)
    if not isinstance(path, str | os.PathLike) or path == ":memory:":
        return None
    return Path(path).expanduser().absolute()
