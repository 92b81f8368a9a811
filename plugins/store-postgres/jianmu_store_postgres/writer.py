"""Makes an owner's changes, in order, on one connection.

Batches that are ready together share a round trip. The event loop sends them and watches for the
answer without blocking, because a hand-over to a thread costs a third as much again as a commit.
A thread does all that may have to wait, and takes a group over if anything about it is unusual.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from jianmu_core import StoreError
from jianmu_store_postgres import commits
from jianmu_store_postgres.commits import Commit
from jianmu_store_postgres.connections import Connection, RefusedError

_LEASE_ENDED = "JM001"
# The thread looks this often for a group whose answer is late, or whose event loop has stopped.
_PATROL = 1.0


class _Call(NamedTuple):
    sql: str
    parameters: tuple[Any, ...]
    rows: Future[list[Any]]


class _Flight:
    """A group that an event loop has sent."""

    def __init__(self, group: list[Commit], loop: asyncio.AbstractEventLoop) -> None:
        self.group, self.loop = group, loop
        self._socket: socket.socket | None = None

    def watch(self, copy: socket.socket, on_readable: Callable[[_Flight], None]) -> bool:
        self._socket = copy
        try:
            self.loop.add_reader(copy.fileno(), on_readable, self)
        except NotImplementedError:  # Windows' default loop.
            self._socket = None
            copy.close()
        return self._socket is not None

    def unwatch(self) -> None:
        if self._socket is not None:
            self.loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket = None

    def unwatch_from_thread(self) -> None:
        try:
            self.loop.call_soon_threadsafe(self.unwatch)
        except RuntimeError:  # The loop has closed.
            self.unwatch()


class Writer:
    """Calls *on_broken* when the lease is gone, or the outcome of a statement is unknown."""

    def __init__(
        self, connection: Connection, lease_id: int, on_broken: Callable[[str], None]
    ) -> None:
        connection.query(commits.PREPARE)
        self._connection = connection
        self._lease_id = lease_id
        self._on_broken = on_broken
        self._lock = threading.Condition(threading.Lock())
        self._commits: list[Commit] = []
        self._calls: list[_Call] = []
        self._flight: _Flight | None = None
        self._threads_turn = False
        """While this is set, event loops leave the connection and the queues to the thread."""
        self._why_stopped: str | None = None
        self.busy_since: float | None = None
        """Since when the thread has been waiting for the server."""
        self._thread = threading.Thread(target=self._serve, name="jianmu-writer", daemon=True)
        self._thread.start()

    def commit(self, commit: Commit) -> None:
        """Queue a batch, from its event loop. Others from this trip of the loop will join it."""
        with self._lock:
            if self._why_stopped is None:
                self._commits.append(commit)
                commit.loop.call_soon(self._launch, commit.loop)
                return
        commits.report([commit], StoreError(self._why_stopped))

    def call(self, sql: str, *parameters: Any) -> Future[list[Any]]:
        """Queue a statement, after every batch so far. Its `$1` is the lease's id."""
        call = _Call(sql, parameters, Future())
        with self._lock:
            if self._why_stopped is None:
                self._calls.append(call)
                self._hand_to_thread()
            else:
                call.rows.set_exception(StoreError(self._why_stopped))
        return call.rows

    def stop(self, why: str) -> None:
        """Fail whatever is queued or in flight."""
        with self._lock:
            self._why_stopped = why
            self._hand_to_thread()
        self._connection.cut()

    def join(self) -> None:
        """Wait for the thread to end, after `stop`."""
        self._thread.join()

    def _hand_to_thread(self) -> None:
        self._threads_turn = True
        self._lock.notify()

    # On an event loop.

    def _launch(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            if self._threads_turn or not self._commits:
                return
            if self._flight is not None:
                if self._flight.loop is not loop:
                    self._hand_to_thread()  # That loop may be busy, or gone.
                return
            flight = self._flight = _Flight(commits.take_group(self._commits), loop)
            if not (
                self._send(flight.group) and flight.watch(self._connection.watchable(), self._land)
            ):
                self._hand_to_thread()

    def _send(self, group: list[Commit]) -> bool:
        return self._connection.send(commits.STATEMENT, commits.parameters(self._lease_id, group))

    def _land(self, flight: _Flight) -> None:
        with self._lock:
            succeeded: bool | None = False
            if self._flight is flight and not self._threads_turn:
                if (succeeded := self._connection.poll()) is None:
                    return
                if succeeded:
                    self._flight = None
                else:
                    self._hand_to_thread()
        flight.unwatch()
        if succeeded:
            commits.report(flight.group, None, here=flight.loop)
            self._launch(flight.loop)

    # On the thread.

    def _serve(self) -> None:
        stopped = False
        while not stopped:
            with self._lock:
                if not (self._commits or self._calls or self._flight or self._why_stopped):
                    self._threads_turn = False
                    self._lock.wait(_PATROL)
                self._threads_turn = True
                flight, queue, calls = self._flight, self._commits, self._calls
                self._flight, self._commits, self._calls = None, [], []
                stopped = self._why_stopped is not None
            if flight is not None:
                flight.unwatch_from_thread()
                self._write(flight.group, sent=True)
            while queue:
                self._write(commits.take_group(queue))
            for call in calls:
                try:
                    with self._statement():
                        rows = self._connection.query(call.sql, self._lease_id, *call.parameters)
                except StoreError as error:
                    call.rows.set_exception(error)
                else:
                    call.rows.set_result(rows)
        self._connection.close()

    @contextlib.contextmanager
    def _statement(self) -> Iterator[None]:
        if self._why_stopped is not None:
            raise StoreError(self._why_stopped)
        self.busy_since = time.monotonic()
        try:
            yield
        except Exception as error:
            if isinstance(error, RefusedError) and error.sqlstate != _LEASE_ENDED:
                raise
            self._on_broken(str(error))
            raise StoreError(str(error)) from None
        finally:
            self.busy_since = None

    def _write(self, group: list[Commit], sent: bool = False) -> None:
        try:
            with self._statement():
                if not sent:
                    self._send(group)
                self._connection.finish()
        except StoreError as error:
            if isinstance(error, RefusedError) and len(group) > 1:
                # One session's batch must not fail the others'.
                for commit in group:
                    self._write([commit])
            else:
                commits.report(group, error)
        else:
            commits.report(group, None)
