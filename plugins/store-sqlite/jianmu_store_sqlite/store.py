"""Any number of sessions in one SQLite file."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable

from jianmu_core import StoreError
from jianmu_core.stores import Changes, Record, SessionInfo, owned_error, prefix_end
from jianmu_store_sqlite.commits import GroupCommitter, Lease, released_error, session_row
from jianmu_store_sqlite.database import Database
from jianmu_store_sqlite.locks import SessionLocks

_COMMAND_POLL = 0.02
_OF_SESSION = "FROM records WHERE session = (SELECT id FROM sessions WHERE name = ?)"
_WITH_COMMANDS = (
    "SELECT name FROM sessions WHERE id IN (SELECT session FROM records INDEXED BY commands "
    "WHERE key >= 'command/' AND key < 'command0')"
)


class _Reader:
    def __init__(self, database: Database, session_id: str) -> None:
        self._database = database
        self._session_id = session_id

    def get(self, key: str) -> bytes | None:
        rows = self._database.query(
            f"SELECT value {_OF_SESSION} AND key = ?", self._session_id, key
        )
        return rows[0][0] if rows else None

    def scan(
        self, prefix: str, *, after: str = "", limit: int | None = None, reverse: bool = False
    ) -> list[Record]:
        return self._database.query(
            f"SELECT key, value {_OF_SESSION} AND key {'>' if after >= prefix else '>='} ? "
            f"AND key < ? ORDER BY key {'DESC' if reverse else 'ASC'} LIMIT ?",
            self._session_id,
            max(after, prefix),
            prefix_end(prefix),
            -1 if limit is None else limit,
        )


class _Owned(_Reader):
    def __init__(self, store: SqliteStore, session_id: str) -> None:
        super().__init__(store._database, session_id)
        self._store = store
        self._lease = Lease(session_id)
        self.on_command: Callable[[], None] | None = None

    def commit(self, changes: Changes) -> asyncio.Future[None]:
        if self._lease.released:
            raise released_error(self._lease)
        return self._store._committer.submit(self._lease, changes.drain())

    def watch(self, on_command: Callable[[], None], on_lost: Callable[[Exception], None]) -> None:
        self.on_command = on_command
        self._store._watch_for_commands()

    def release(self) -> None:
        # Under the write lock, so that no commit of this owner can land after the next has begun.
        with self._database.write_lock:
            if not self._lease.released:
                self._lease.released = True
                del self._store._owned[self._session_id]
                self._store._locks.release(self._session_id)


class SqliteStore:
    """A file in WAL mode with `synchronous=FULL`, on a local disk. `":memory:"` writes no file."""

    remote = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._database = Database(path)
        self.path = self._database.path
        with self._database.errors():
            self._locks = SessionLocks.of(self.path)
        self._committer = GroupCommitter(self._database)
        self._owned: dict[str, _Owned] = {}
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()

    def own(self, session_id: str) -> _Owned:
        if self._closed.is_set():
            raise StoreError(f"The store {self.path} is closed.")
        if not self._locks.acquire(session_id):
            raise owned_error(session_id)
        owned = self._owned[session_id] = _Owned(self, session_id)
        return owned

    def reader(self, session_id: str) -> _Reader:
        return _Reader(self._database, session_id)

    def enqueue(self, session_id: str, key: str, value: bytes) -> None:
        def insert(connection: sqlite3.Connection) -> None:
            row = (session_row(connection, session_id, time.time()), key, value)
            connection.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", row)

        self._database.write(insert)
        self._ring(session_id)

    def _ring(self, session_id: str) -> None:
        owned = self._owned.get(session_id)
        if owned is not None and owned.on_command is not None:
            owned.on_command()

    def _watch_for_commands(self) -> None:
        if self._watcher is None and self.path is not None:
            self._watcher = threading.Thread(target=self._poll, name="jianmu-commands", daemon=True)
            self._watcher.start()

    def _poll(self) -> None:
        """SQLite cannot notify, but `data_version` says cheaply whether others have written."""
        database, seen = self._database, None
        while not self._closed.wait(_COMMAND_POLL):
            with contextlib.suppress(sqlite3.Error, StoreError):
                with database.write_lock:
                    (version,) = database.writer.execute("PRAGMA data_version").fetchone()
                if version != seen:
                    for (session_id,) in database.query(_WITH_COMMANDS):
                        self._ring(session_id)
                    seen = version

    def sessions(self) -> list[SessionInfo]:
        rows = self._database.query(
            "SELECT name, updated_at, wake_at FROM sessions ORDER BY updated_at DESC"
        )
        return [SessionInfo(name, at, self.is_owned(name), wake_at) for name, at, wake_at in rows]

    def is_owned(self, session_id: str) -> bool:
        return self._locks.is_held(session_id)

    def sessions_with_work(self, limit: int) -> list[str]:
        due = f"{_WITH_COMMANDS} UNION SELECT name FROM sessions WHERE wake_at <= ?"
        names = (name for (name,) in self._database.query(due, time.time()))
        return [name for name in names if not self.is_owned(name)][:limit]

    def delete(self, session_id: str) -> None:
        def erase(connection: sqlite3.Connection) -> None:
            connection.execute(f"DELETE {_OF_SESSION}", (session_id,))
            connection.execute("DELETE FROM sessions WHERE name = ?", (session_id,))

        owned = self.own(session_id)
        try:
            self._database.write(erase)
        finally:
            owned.release()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        if self._watcher is not None:
            self._watcher.join()
        self._committer.close()
        for owned in list(self._owned.values()):
            owned.release()
        self._locks.close()
        self._database.close()
