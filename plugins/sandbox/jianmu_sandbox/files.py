"""Reading, writing and walking the files of a sandbox."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jianmu_sandbox.paths import Place, opened_folder
from jianmu_sandbox.private import STATE_FOLDER

MAX_DEPTH = 64
_NOT_ENTERED = frozenset({".git", ".hg", ".venv", "__pycache__", "node_modules"})


def open_file(path: Path) -> BinaryIO:
    """Open an ordinary file for reading."""
    with opened_folder(path.parent) as folder:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(path.name, flags, dir_fd=folder)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Is a folder" if stat.S_ISDIR(mode) else "Not an ordinary file")
    return os.fdopen(descriptor, "rb")


def replace_file(path: Path, data: bytes) -> None:
    """Write a file whole or not at all. A hard link's other names keep the old contents."""
    draft = f".jianmu-{secrets.token_hex(8)}"
    with opened_folder(path.parent, create=True) as folder:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                with contextlib.suppress(FileNotFoundError):
                    old = os.stat(path.name, dir_fd=folder, follow_symlinks=False)
                    os.fchmod(descriptor, old.st_mode & 0o777)
                file.write(data)
                file.flush()
                # The call is about to be recorded as done, and will then never run again.
                os.fsync(descriptor)
            os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(draft, dir_fd=folder)
            raise


def walk(start: Place, depth: int = MAX_DEPTH) -> Iterator[tuple[Place, os.stat_result]]:
    """Everything under a folder, in order of name. Links are listed, and not followed."""
    with opened_folder(start.real) as folder:
        descriptor = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        names = sorted(os.listdir(descriptor))  # noqa: PTH208
        for name in names:
            if name.casefold() == STATE_FOLDER:
                continue
            # An entry that has gone, or a folder that is closed to us, does not end the walk.
            with contextlib.suppress(OSError):
                status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                place = Place(start.real / name, start.shown / name)
                yield place, status
                if stat.S_ISDIR(status.st_mode) and depth > 1 and name not in _NOT_ENTERED:
                    yield from walk(place, depth - 1)
    finally:
        os.close(descriptor)
