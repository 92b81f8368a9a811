"""Ownership of sessions: one byte of a lock file each, which is freed when a process dies."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar

_ATTEMPTS = 5
_PAUSE = 0.002

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, offset: int, shared: bool) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _unlock(descriptor: int, offset: int) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int, offset: int, shared: bool) -> None:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.lockf(descriptor, mode | fcntl.LOCK_NB, 1, offset)

    def _unlock(descriptor: int, offset: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def _offset(session_id: str) -> int:
    return int.from_bytes(hashlib.blake2b(session_id.encode(), digest_size=7).digest())


class SessionLocks:
    """The locks of one database file.

    The system does not tell a process's threads apart, and closing any descriptor of a file drops
    all of the process's locks on it. So a process has one of these for each file.
    """

    _by_path: ClassVar[dict[tuple[int, Path], SessionLocks]] = {}
    _guard = threading.RLock()

    def __init__(self, path: Path | None) -> None:
        self._descriptor = None if path is None else os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
        self._held: set[str] = set()
        self._users = 0

    @classmethod
    def of(cls, database: Path | None) -> SessionLocks:
        """The process's locks for a database. Call `close` once for each call of this."""
        with cls._guard:
            if database is None:
                return cls(None)
            key = (os.getpid(), database)
            if key not in cls._by_path:
                cls._by_path[key] = cls(database.with_name(database.name + "-lock"))
            cls._by_path[key]._users += 1
            return cls._by_path[key]

    def _try(self, session_id: str, shared: bool) -> bool:
        if session_id in self._held:
            return False
        try:
            if self._descriptor is not None:
                _lock(self._descriptor, _offset(session_id), shared)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def acquire(self, session_id: str) -> bool:
        """Take a session, and say whether that worked."""
        # Another process's `is_held` has the lock for a few microseconds.
        for _ in range(_ATTEMPTS):
            with self._guard:
                if session_id in self._held:
                    return False
                if self._try(session_id, shared=False):
                    self._held.add(session_id)
                    return True
            time.sleep(_PAUSE)
        return False

    def release(self, session_id: str) -> None:
        """Give a session up."""
        with self._guard:
            self._held.discard(session_id)
            if self._descriptor is not None:
                _unlock(self._descriptor, _offset(session_id))

    def is_held(self, session_id: str) -> bool:
        """Whether any process has the session."""
        with self._guard:
            if not self._try(session_id, shared=True):
                return True
            self.release(session_id)
            return False

    def close(self) -> None:
        """Close the lock file, once its last user in this process has."""
        with self._guard:
            self._users -= 1
            if self._descriptor is not None and not self._users:
                os.close(self._descriptor)
                self._descriptor = None
                for key in [key for key, locks in self._by_path.items() if locks is self]:
                    del self._by_path[key]
