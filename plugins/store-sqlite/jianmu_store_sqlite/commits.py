"""Group commit: the batches of all sessions that are ready together share one transaction."""

from __future__ import annotations

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from jianmu_core import OwnershipLostError
from jianmu_core.stores import Batch, prefix_end
from jianmu_store_sqlite.database import Database, is_busy

# Handing a commit to a thread costs half as much again as a quick commit does. So a small one is
# made on the event loop, but only while the disk has been that quick.
_QUICK = 0.002
_SMALL_WRITES = 1000
_SMALL_BYTES = 512 * 1024
_STAMP_EVERY = 0.05


@dataclass(slots=True, eq=False)
class Lease:
    """What commits need to know about one owned session."""

    name: str
    released: bool = False
    row_id: int | None = None
    wake_at: float | None = None
    stamped_at: float = 0.0


Entry = tuple[Lease, Batch, asyncio.Future[None]]


def session_row(connection: sqlite3.Connection, name: str, now: float) -> int:
    """Create a session's row or mark it as changed, and return its id."""
    return int(
        connection.execute(
            "INSERT INTO sessions (name, updated_at) VALUES (?, ?) "
            "ON CONFLICT (name) DO UPDATE SET updated_at = excluded.updated_at RETURNING id",
            (name, now),
        ).fetchall()[0][0]
    )


class GroupCommitter:
    """Has one transaction in flight for each event loop that uses the store."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._queues: dict[asyncio.AbstractEventLoop, list[Entry]] = {}
        self._thread = ThreadPoolExecutor(1, "jianmu-sqlite")
        self._usual_duration = 0.0 if database.path is None else _QUICK
        self._last_lease: Lease | None = None

    def submit(self, lease: Lease, batch: Batch) -> asyncio.Future[None]:
        """Queue a batch. The future ends when it is durable."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if loop not in self._queues:
            self._queues[loop] = []
            loop.call_soon(self._start, loop)
        self._queues[loop].append((lease, batch, future))
        return future

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        entries, self._queues[loop] = self._queues[loop], []
        database = self._database
        inline = database.path is None or (self._usual_duration < _QUICK and _is_small(entries))
        try:
            if inline and self._write_now(entries):
                self._finish(loop, entries, None)
                return
            written = loop.run_in_executor(
                self._thread, database.patiently, lambda: self._write(entries)
            )
        except Exception as error:
            self._finish(loop, entries, error)
        else:
            written.add_done_callback(lambda done: self._finish(loop, entries, done.exception()))

    def _write_now(self, entries: list[Entry]) -> bool:
        lock = self._database.write_lock
        if not lock.acquire(blocking=self._database.path is None):
            return False
        try:
            self._write(entries)
        except sqlite3.Error as error:
            if is_busy(error):
                return False
            raise
        finally:
            lock.release()
        return True

    def _write(self, entries: list[Entry]) -> None:
        now = time.time()
        try:
            with self._database.transaction() as connection:
                for lease, batch, _ in entries:
                    if not lease.released:
                        self._apply(connection, lease, batch, now)
                started = time.perf_counter()
        except BaseException:
            for lease, _, _ in entries:
                lease.row_id = None
            raise
        if self._database.path is not None:
            self._usual_duration += (time.perf_counter() - started - self._usual_duration) / 4

    def _apply(
        self, connection: sqlite3.Connection, lease: Lease, batch: Batch, now: float
    ) -> None:
        # The session's row is one more page to write, so a lone busy session skips it.
        stale = lease is not self._last_lease or not 0 <= now - lease.stamped_at < _STAMP_EVERY
        if lease.row_id is None:
            lease.row_id, stale = session_row(connection, lease.name, now), True
        session = lease.row_id
        if stale or batch.wake_at != lease.wake_at:
            connection.execute(
                "UPDATE sessions SET updated_at = ?, wake_at = ? WHERE id = ?",
                (now, batch.wake_at, session),
            )
            lease.wake_at, lease.stamped_at, self._last_lease = batch.wake_at, now, lease
        if batch.cleared:
            connection.executemany(
                "DELETE FROM records WHERE session = ? AND key >= ? AND key < ?",
                [(session, prefix, prefix_end(prefix)) for prefix in batch.cleared],
            )
        writes = batch.writes.items()
        connection.executemany(
            "DELETE FROM records WHERE session = ? AND key = ?",
            [(session, key) for key, value in writes if value is None],
        )
        connection.executemany(
            "INSERT OR REPLACE INTO records VALUES (?, ?, ?)",
            [(session, key, value) for key, value in writes if value is not None],
        )

    def _finish(
        self, loop: asyncio.AbstractEventLoop, entries: list[Entry], error: BaseException | None
    ) -> None:
        if isinstance(error, sqlite3.Error):
            error = self._database.explained(error)
        for lease, _, future in entries:
            if future.done():
                continue
            if lease.released:
                future.set_exception(released_error(lease))
            elif error is not None:
                future.set_exception(error)
            else:
                future.set_result(None)
        if self._queues[loop]:
            loop.call_soon(self._start, loop)
        else:
            del self._queues[loop]

    def close(self) -> None:
        """Wait for the transaction in flight."""
        self._thread.shutdown()


def released_error(lease: Lease) -> OwnershipLostError:
    """The error for a commit after its session was given up."""
    return OwnershipLostError(f"Session {lease.name!r} was released, so its commits are rejected.")


def _is_small(entries: list[Entry]) -> bool:
    if sum(len(batch.writes) + len(batch.cleared) for _, batch, _ in entries) > _SMALL_WRITES:
        return False
    values = (filter(None, batch.writes.values()) for _, batch, _ in entries)
    return sum(sum(map(len, each)) for each in values) <= _SMALL_BYTES
