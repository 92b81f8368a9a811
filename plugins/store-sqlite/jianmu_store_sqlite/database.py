"""The database file: creating it, refusing one that is not ours, and migrating it."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from jianmu_core import FormatError, StoreError

T = TypeVar("T")

IN_MEMORY = ":memory:"
APPLICATION_ID = int.from_bytes(b"JnMu")
BUSY_TIMEOUT = 5.0

# The file's `user_version` is the number of these that have been applied.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE sessions (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            name TEXT NOT NULL UNIQUE,
            updated_at REAL NOT NULL,
            wake_at REAL
        )""",
        "CREATE INDEX sessions_due ON sessions (wake_at) WHERE wake_at IS NOT NULL",
        """CREATE TABLE records (
            session INTEGER NOT NULL,
            key TEXT NOT NULL,
            value BLOB NOT NULL,
            PRIMARY KEY (session, key)
        ) WITHOUT ROWID""",
        "CREATE INDEX commands ON records (session) WHERE key >= 'command/' AND key < 'command0'",
        """CREATE TABLE checkpoints (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            thread TEXT NOT NULL,
            data BLOB NOT NULL
        )""",
        "CREATE INDEX checkpoints_by_thread ON checkpoints (thread, id)",
    ),
]


def is_busy(error: sqlite3.Error) -> bool:
    """Whether another connection holds the lock that was needed."""
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


class Database:
    """One connection that writes and one that reads, each usable from any thread."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = None if path == IN_MEMORY else Path(path).expanduser().resolve()
        self.write_lock = threading.RLock()
        self._read_lock = self.write_lock if self.path is None else threading.RLock()
        self._reader: sqlite3.Connection | None = None
        self.closed = False
        with self.errors():
            if self.path is not None:
                self._create_or_check(self.path)
            # It never waits for a lock by itself, because it may be on the event loop.
            self.writer = self._connect(timeout=0)
            try:
                self.patiently(self._prepare)
            except BaseException:
                self.writer.close()
                raise

    def _connect(self, timeout: float) -> sqlite3.Connection:
        target = self.path or IN_MEMORY
        return sqlite3.connect(
            target, timeout=timeout, isolation_level=None, check_same_thread=False
        )

    def _create_or_check(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite gives its -wal and -shm files the mode of this one.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        # Read-only, since even closing a writable connection can change a stranger's file.
        uri = f"{path.as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, timeout=BUSY_TIMEOUT, uri=True)) as connection:
            self._version_of(connection)

    def _version_of(self, connection: sqlite3.Connection) -> int:
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != APPLICATION_ID and (application or version or tables):
            raise FormatError(f"{self.path} is another program's database. Choose another file.")
        if version > len(MIGRATIONS):
            raise FormatError(
                f"{self.path} has schema version {version}, but this Jianmu reads up to "
                f"{len(MIGRATIONS)}. Upgrade jianmu-store-sqlite."
            )
        return int(version)

    def _prepare(self) -> None:
        self.writer.execute("PRAGMA journal_mode = WAL")
        self.writer.execute("PRAGMA synchronous = FULL")
        # On macOS, a plain fsync stops at the drive's cache.
        self.writer.execute("PRAGMA fullfsync = ON")
        if self._version_of(self.writer) == len(MIGRATIONS):
            return
        with self.transaction() as connection:
            for statements in MIGRATIONS[self._version_of(connection) :]:
                for statement in statements:
                    connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turn SQLite's and the system's errors into ones that name the file."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self.explained(error) from error

    def explained(self, error: Exception) -> StoreError:
        """The error to show for one of SQLite's."""
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            return FormatError(f"{self.path} is corrupt, or not a database ({error}).")
        return StoreError(f"SQLite file {self.path or IN_MEMORY}: {error}.")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Write atomically, or raise at once if another process is writing."""
        with self.write_lock:
            self.writer.execute("BEGIN IMMEDIATE")
            try:
                yield self.writer
                self.writer.execute("COMMIT")
            finally:
                if self.writer.in_transaction:
                    self.writer.execute("ROLLBACK")

    def patiently(self, attempt: Callable[[], T]) -> T:
        """Repeat *attempt* while the database is locked, for up to `BUSY_TIMEOUT` seconds."""
        deadline, delay = time.monotonic() + BUSY_TIMEOUT, 0.0002
        while True:
            try:
                return attempt()
            except sqlite3.Error as error:
                if not is_busy(error) or time.monotonic() > deadline:
                    raise
            time.sleep(delay)
            delay = min(delay * 2, 0.002)

    def write(self, change: Callable[[sqlite3.Connection], object]) -> None:
        """Make *change* in a transaction of its own, waiting for other writers."""

        def attempt() -> None:
            with self.transaction() as connection:
                change(connection)

        with self.errors():
            self.patiently(attempt)

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        """Read what is committed, without waiting for a commit in progress."""
        try:
            with self._read_lock:
                if self._reader is None:
                    shared = self.path is None or self.closed
                    self._reader = self.writer if shared else self._connect(BUSY_TIMEOUT)
                return self._reader.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self.explained(error) from error

    def close(self) -> None:
        """Close both connections. The last process to do so folds the WAL into the file."""
        with self.write_lock, self._read_lock:
            self.closed = True
            if self._reader is not None:
                self._reader.close()
            self.writer.close()
