"""Looking through a sandbox's folders before a command, and after it.

A mount can guard only what exists. So a guarded name that a command makes is changed afterwards.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from jianmu_sandbox import guarded
from jianmu_sandbox.errors import UnsafeFolderError
from jianmu_sandbox.paths import MAX_PATH_LENGTH, FileId, linked_files, opened_folder
from jianmu_sandbox.policy import Policy
from jianmu_sandbox.private import STATE_FOLDER, Private

_Found = tuple[Path, os.DirEntry[str]]


def before(
    policy: Policy, roots: Mapping[PurePosixPath, Path], private: Private
) -> dict[Path, FileId]:
    """The guarded entries of the workspace. It refuses folders that no mount could make safe."""
    linked = private.linked()
    for root in {*policy.mounts, *roots.values()} - {policy.workspace}:
        # A mount may be a large data set, so it is searched in depth only for a known hard link.
        for folder, entry in _entries(root, deep=bool(linked)):
            _check(str(folder / entry.name), entry, linked)
    names = guarded.names(policy)
    steering = linked_files(guarded.git_settings(policy))
    found = {}
    for folder, entry in _entries(policy.workspace, reopen=not policy.read_only):
        is_guarded = entry.name.casefold() in names
        if not (is_guarded or linked or steering):
            continue
        path = folder / entry.name
        inside = path.relative_to(policy.workspace)
        _check(str(inside), entry, linked if guarded.GIT in inside.parts else linked | steering)
        if is_guarded and not policy.read_only:
            if entry.is_symlink():
                raise UnsafeFolderError(
                    f"No command can run while {str(inside)!r} is a link, which cannot be made "
                    "read-only. Put what it leads to in its place."
                )
            found[path] = _id_of(entry)
    return {path: found[path] for path in found if found.keys().isdisjoint(path.parents)}


def after(policy: Policy, known: Collection[FileId]) -> list[str]:
    """Rename the guarded entries that were not *known* before a command, and say so.

    A path would not do to know one by: another command's sweep may have freed it meanwhile.
    """
    if policy.read_only:
        return []
    names, notes = guarded.names(policy), []
    kept: set[Path] = set()
    for folder, entry in _entries(policy.workspace, reopen=True):
        if entry.name.casefold() not in names or not kept.isdisjoint((folder, *folder.parents)):
            continue
        with contextlib.suppress(FileNotFoundError):
            if _id_of(entry) in known:
                kept.add(folder / entry.name)
            else:
                new = _disable(folder, entry.name)
                shown = str(folder.relative_to(policy.workspace) / entry.name)
                notes.append(f"[{shown!r} was renamed {new}: this sandbox cannot make one.]\n")
    return notes


def _disable(folder: Path, name: str) -> str:
    new = f"{name}.disabled-{secrets.token_hex(4)}"
    with opened_folder(folder) as descriptor:
        _give_back_rights(descriptor)
        os.rename(name, new, src_dir_fd=descriptor, dst_dir_fd=descriptor)
    return new


def _id_of(entry: os.DirEntry[str]) -> FileId:
    status = entry.stat(follow_symlinks=False)
    return status.st_dev, status.st_ino


def _check(shown: str, entry: os.DirEntry[str], linked: set[FileId]) -> None:
    if entry.name.casefold() == STATE_FOLDER:
        raise UnsafeFolderError(
            f"No command can run while it would see {shown!r}, where a project keeps its "
            "sessions. Move that out, or choose another folder."
        )
    if linked:
        with contextlib.suppress(FileNotFoundError):
            if _id_of(entry) in linked:
                raise UnsafeFolderError(
                    f"No command can run while {shown!r} is a hard link to a file of Jianmu's or "
                    "git's own. Delete it, or put a copy in its place."
                )


def _entries(root: Path, deep: bool = True, reopen: bool = False) -> Iterator[_Found]:
    """Each entry under *root*, with its folder. No link is followed."""
    folders = [root]
    while folders:
        folder = folders.pop()
        for entry in _listing(folder, reopen):
            is_folder = entry.is_dir(follow_symlinks=False)
            yield folder, entry
            # No program reaches what is deeper by its path, and a command can nest without end.
            if deep and is_folder and len(str(folder)) < MAX_PATH_LENGTH:
                folders.append(folder / entry.name)


def _listing(folder: Path, reopen: bool) -> Iterator[os.DirEntry[str]]:
    # What has gone, or is another user's and closed to us, is out of a command's reach too.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        with opened_folder(folder) as handle:
            # A command could otherwise hide a folder's entries by taking away its own rights.
            if reopen and ~os.fstat(handle).st_mode & (stat.S_IRUSR | stat.S_IXUSR):
                _give_back_rights(handle)
            descriptor = os.open(".", os.O_RDONLY, dir_fd=handle)
        try:
            # Listed whole, since the caller may rename entries.
            yield from list(os.scandir(descriptor))
        finally:
            os.close(descriptor)


def _give_back_rights(folder: int) -> None:
    mode = stat.S_IMODE(os.fstat(folder).st_mode)
    if ~mode & stat.S_IRWXU:
        # fchmod does not take a descriptor that was opened with O_PATH.
        with contextlib.suppress(PermissionError):
            Path(f"/proc/self/fd/{folder}").chmod(mode | stat.S_IRWXU)
