"""Snapshots as JSON files: a folder for each thread, and a numbered file for each snapshot."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jianmu_core import ConfigError, FormatError, StoreError
from jianmu_core.stores import dumps

DEFAULT_FOLDER = ".jianmu/checkpoints"
DEFAULT_KEEP = 10
FORMAT = 1

_MARK = "jianmu_checkpoint"
# The random part keeps apart two processes that take the same number.
_NAME = re.compile(r"([0-9]{10})-[0-9a-f]{8}\.json")
_PARTIAL = ".partial"
_ABANDONED_AFTER = 3600
_READABLE_PART = 40


class FileCheckpointer:
    """Keeps the newest *keep* snapshots of each thread under the folder *path*."""

    def __init__(
        self, path: str | os.PathLike[str] = DEFAULT_FOLDER, keep: int = DEFAULT_KEEP
    ) -> None:
        if type(keep) is not int or keep < 1:
            raise ConfigError(f"keep must be 1 or more, not {keep!r}.")
        self.path = Path(path).expanduser().absolute()
        self._keep = keep

    def save_checkpoint(self, thread_id: str, checkpoint: dict[str, Any]) -> None:
        """Store *checkpoint* as the newest of its thread, whole or not at all."""
        data = dumps({_MARK: FORMAT, "thread_id": thread_id, "checkpoint": checkpoint})
        folder = self._folder_of(thread_id)
        with self._explained("saved in"):
            _make_private_folder(folder)
            older = _saved_in(folder)
            number = int(older[0].name.partition("-")[0]) + 1 if older else 1
            _write_whole(folder / f"{number:010}-{os.urandom(4).hex()}.json", data)
        _tidy(folder, expired=older[self._keep - 1 :])

    def get_checkpoint(self, thread_id: str) -> dict[str, Any] | None:
        """The newest checkpoint of the thread, or None."""
        return next(iter(self.history(thread_id, 1)), None)

    def history(self, thread_id: str, limit: int | None = None) -> list[dict[str, Any]]:
        """The thread's kept checkpoints, newest first."""
        folder = self._folder_of(thread_id)
        with self._explained("read from"):
            while True:
                files = _saved_in(folder)
                try:
                    return [_read(file) for file in files[:limit]]
                except FileNotFoundError:
                    # If the list has changed, a newer save has replaced the file meanwhile.
                    if files == _saved_in(folder):
                        raise

    def close(self) -> None:
        """Nothing stays open between calls. This lets it stand in for any other checkpointer."""

    def _folder_of(self, thread_id: str) -> Path:
        """One path segment for any id. The digest tells apart ids that a file system would not."""
        readable = re.sub(r"[^A-Za-z0-9_-]", "_", thread_id[:_READABLE_PART])
        return self.path / f"{readable}-{hashlib.sha256(dumps(thread_id)).hexdigest()[:32]}"

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"A snapshot could not be {action} {self.path}: {error}.") from error


def _saved_in(folder: Path) -> list[Path]:
    """A thread's files, newest first."""
    if not folder.exists():
        return []
    return sorted((file for file in folder.iterdir() if _NAME.fullmatch(file.name)), reverse=True)


def _read(file: Path) -> dict[str, Any]:
    advice = "It was left as it is. Move it away to use the thread's other snapshots."
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is cut short, or is not JSON: {error}. {advice}") from error
    if isinstance(document, dict) and document.get(_MARK, FORMAT) != FORMAT:
        raise FormatError(
            f"{file} has format {document[_MARK]!r}, but this Jianmu reads format {FORMAT}. "
            "Upgrade jianmu-checkpoint-file."
        )
    if not (isinstance(document, dict) and {_MARK, "checkpoint"} <= document.keys()):
        raise FormatError(f"{file} is not a Jianmu checkpoint. {advice}")
    checkpoint: dict[str, Any] = document["checkpoint"]
    return checkpoint


def _make_private_folder(folder: Path) -> None:
    # `mkdir(parents=True)` would give the parents the default mode.
    if not folder.is_dir():
        _make_private_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        _sync_names_in(folder.parent)


def _write_whole(file: Path, data: bytes) -> None:
    partial = file.with_suffix(_PARTIAL)
    try:
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    _sync_names_in(file.parent)


def _sync_names_in(folder: Path) -> None:
    """Make a new name survive a power cut. Windows cannot open a folder to do that."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _tidy(folder: Path, expired: list[Path]) -> None:
    """Delete old snapshots, and what killed writers left. Never a file that we could not read."""
    for file in expired:
        with contextlib.suppress(FormatError, OSError):
            _read(file)
            file.unlink()
    for file in folder.glob(f"*{_PARTIAL}"):
        with contextlib.suppress(OSError):
            if time.time() - file.stat().st_mtime > _ABANDONED_AFTER:
                file.unlink()
