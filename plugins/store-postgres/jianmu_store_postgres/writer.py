"""The thread that makes an owner's changes. Batches that are ready together share a round trip."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from jianmu_core import StoreError
from jianmu_core.stores import Batch
from jianmu_store_postgres.connections import Connection, RefusedError

_LEASE_ENDED = "JM001"
# A group takes no more batches past this size, which bounds the memory of both ends.
_GROUP_BYTES = 16 * 1024 * 1024


class Commit(NamedTuple):
    """One session's batch. `done` is called on `loop`, with the error if there was one."""

    session_id: str
    batch: Batch
    size: int
    loop: asyncio.AbstractEventLoop
    done: Callable[[StoreError | None], None]


class _Call(NamedTuple):
    sql: str
    parameters: tuple[Any, ...]
    rows: Future[list[Any]]


class Writer:
    """Calls *on_broken* when the lease is gone, or the outcome of a statement is unknown."""

    def __init__(
        self, connection: Connection, lease_id: int, on_broken: Callable[[str], None]
    ) -> None:
        self._connection = connection
        self._lease_id = lease_id
        self._on_broken = on_broken
        self._commits: list[Commit] = []
        self._calls: list[_Call] = []
        self._changed = threading.Condition(threading.Lock())
        self._why_stopped: str | None = None
        self.busy_since: float | None = None
        """When the statement in flight was sent."""
        self._thread = threading.Thread(target=self._serve, name="jianmu-writer", daemon=True)
        self._thread.start()

    def commit(self, commit: Commit) -> None:
        """Queue a batch."""
        with self._changed:
            if self._why_stopped is None:
                self._commits.append(commit)
                self._changed.notify()
                return
        _report([commit], StoreError(self._why_stopped))

    def call(self, sql: str, *parameters: Any) -> Future[list[Any]]:
        """Queue a statement, after every batch so far. Its `$1` is the lease's id."""
        call = _Call(sql, parameters, Future())
        with self._changed:
            if self._why_stopped is None:
                self._calls.append(call)
                self._changed.notify()
            else:
                call.rows.set_exception(StoreError(self._why_stopped))
        return call.rows

    def stop(self, why: str) -> None:
        """Fail whatever is queued or in flight."""
        with self._changed:
            self._why_stopped = why
            self._changed.notify()
        self._connection.cut()

    def join(self) -> None:
        """Wait for the thread to end, after `stop`."""
        self._thread.join()

    def _serve(self) -> None:
        stopped = False
        while not stopped:
            with self._changed:
                self._changed.wait_for(lambda: self._commits or self._calls or self._why_stopped)
                commits, calls, stopped = self._commits, self._calls, bool(self._why_stopped)
                self._commits, self._calls = [], []
            for group in _groups(commits):
                self._write(group)
            for call in calls:
                try:
                    call.rows.set_result(self._query(call.sql, *call.parameters))
                except StoreError as error:
                    call.rows.set_exception(error)
        self._connection.close()

    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        if self._why_stopped is not None:
            raise StoreError(self._why_stopped)
        self.busy_since = time.monotonic()
        try:
            return self._connection.query(sql, self._lease_id, *parameters)
        except Exception as error:
            if isinstance(error, RefusedError) and error.sqlstate != _LEASE_ENDED:
                raise
            self._on_broken(str(error))
            raise StoreError(str(error)) from None
        finally:
            self.busy_since = None

    def _write(self, group: list[Commit]) -> None:
        try:
            self._query("SELECT commit_batches($1, $2, $3, $4, $5, $6, $7, $8)", *_columns(group))
        except StoreError as error:
            if isinstance(error, RefusedError) and len(group) > 1:
                # One session's batch must not fail the others'.
                for commit in group:
                    self._write([commit])
            else:
                _report(group, error)
        else:
            _report(group, None)


def _groups(commits: list[Commit]) -> Iterator[list[Commit]]:
    group: dict[str, Commit] = {}
    size = 0
    for commit in commits:
        if commit.session_id in group or size > _GROUP_BYTES:
            yield list(group.values())
            group, size = {}, 0
        group[commit.session_id] = commit
        size += commit.size
    if group:
        yield list(group.values())


def _columns(group: list[Commit]) -> tuple[list[Any], ...]:
    columns: tuple[list[Any], ...] = ([], [], [], [], [], [], [])
    names, wakes, cleared_names, prefixes, written_names, keys, values = columns
    for name, batch, *_ in group:
        names.append(name)
        wakes.append(None if batch.wake_at is None else float(batch.wake_at))
        cleared_names += [name] * len(batch.cleared)
        prefixes += batch.cleared
        written_names += [name] * len(batch.writes)
        keys += batch.writes
        values += batch.writes.values()
    return columns


def _report(group: list[Commit], error: StoreError | None) -> None:
    by_loop = defaultdict(list)
    for commit in group:
        by_loop[commit.loop].append(commit)
    for loop, commits in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_finish, commits, error)


def _finish(commits: list[Commit], error: StoreError | None) -> None:
    for commit in commits:
        commit.done(error)
