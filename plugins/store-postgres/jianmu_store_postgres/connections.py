"""Connections that never wait for ever, and a bounded pool of them."""

from __future__ import annotations

import contextlib
import selectors
import socket
import threading
import time
from collections.abc import Generator, Iterator
from typing import Any

import psycopg
from psycopg.pq import ExecStatus, Format

from jianmu_core import StoreError
from jianmu_store_postgres.address import Address

# Every statement finds its rows by key. Plans are kept for the connection's life, so one that
# suits a table while it is nearly empty must not be chosen.
_SETTINGS = {
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "default_transaction_isolation": "read committed",
    "idle_session_timeout": "0",
}
_CONFIGURE = (
    "SELECT set_config(name, value, false) FROM unnest($1::text[], $2::text[]) _(name, value)"
)
_NO_ANSWER = "the server did not answer in time"


class _Driver(psycopg.Connection[Any]):
    """psycopg's connection, with a deadline. TCP alone never notices a server that is frozen."""

    deadline = 0.0

    def wait(self, gen: Generator[Any, Any, Any], *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._in_time(gen), *args, **kwargs)

    def _in_time(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        try:
            wanted = next(steps)
            while (ready := (yield wanted)) or time.monotonic() < self.deadline:
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value
        raise psycopg.OperationalError(_NO_ANSWER)


class RefusedError(StoreError):
    """The server answered with an error, so the statement changed nothing."""

    sqlstate = ""


class Connection:
    """Runs one statement at a time, each as its own transaction.

    No lock is held between round trips, so a frozen process holds nobody up.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._failure: psycopg.Error | None = None
        self._unsent = False
        self._awaited = False
        with self._errors():
            self._driver = _Driver.connect(
                address.conninfo,
                autocommit=True,
                prepare_threshold=1,
                cursor_factory=psycopg.RawCursor,
            )
        self._cursor = self._driver.cursor()
        # A copy that stays valid whatever libpq does with its own, so any thread may `cut` it.
        self._socket = socket.socket(fileno=socket.dup(self._driver.fileno()))
        # All copies share this mode, and Python sets it anew on each copy that it makes.
        self._socket.setblocking(False)
        settings = {
            **_SETTINGS,
            "search_path": f'"{address.schema}"',
            "statement_timeout": f"{address.timeout:.0f}s",
        }
        try:
            self.query(_CONFIGURE, list(settings), list(settings.values()))
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # A failed connection's traceback holds the password, so the cause is left out.
            raise self._explained(error) from None

    def _explained(self, error: psycopg.Error) -> StoreError:
        reason = " ".join((error.diag.message_primary or str(error)).split())
        text = f"{self._address.label}: {reason.rstrip('.?')}."
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            text += (
                f" The role must own the schema {self._address.schema!r}, or be able to create it, "
                "or have USAGE on it and SELECT, INSERT, UPDATE and DELETE on its tables."
            )
        if error.diag.severity_nonlocalized != "ERROR":
            return StoreError(text)
        refused = RefusedError(text)
        refused.sqlstate = error.sqlstate or ""
        return refused

    def query(self, sql: str, *parameters: Any, deadline: float | None = None) -> list[Any]:
        """The statement's rows. *deadline* is on the monotonic clock."""
        self._driver.deadline = deadline or self._usual_deadline()
        with self._errors():
            cursor = self._cursor.execute(sql, parameters or None, binary=bool(parameters))
            return cursor.fetchall() if cursor.rownumber is not None else []

    def _usual_deadline(self) -> float:
        # The extra second lets the server's own time-out, which is the cleaner end, come first.
        return time.monotonic() + self._address.timeout + 1

    def send(self, prepared: bytes, parameters: list[bytes]) -> bool:
        """Begin a prepared statement without waiting. Says whether only its answer is left.

        This and the next two methods are `query` in steps, at a third of the CPU time.
        """
        libpq = self._driver.pgconn
        self._failure, self._awaited = None, True
        try:
            libpq.send_query_prepared(prepared, parameters, [Format.BINARY] * len(parameters))
            self._unsent = bool(libpq.flush())
        except psycopg.Error as error:
            self._failure, self._awaited = error, False
        return self._awaited and not self._unsent

    def poll(self) -> bool | None:
        """Whether the statement succeeded, or None if its answer is not complete. Never waits."""
        libpq = self._driver.pgconn
        try:
            if self._awaited:
                self._unsent = self._unsent and bool(libpq.flush())
                libpq.consume_input()
            while self._awaited:
                if libpq.is_busy():
                    return None
                if (result := libpq.get_result()) is None:
                    self._awaited = False
                elif result.status == ExecStatus.FATAL_ERROR:
                    self._failure = psycopg.errors.error_from_result(result)
        except psycopg.Error as error:
            self._failure, self._awaited = error, False
        return self._failure is None

    def finish(self) -> None:
        """Wait for the statement's end, and raise its error."""
        deadline = self._usual_deadline()
        while self.poll() is None:
            if not self._is_ready(deadline - time.monotonic(), self._unsent):
                raise self._explained(psycopg.OperationalError(_NO_ANSWER))
        if self._failure is not None:
            raise self._explained(self._failure)

    def _is_ready(self, timeout: float, or_to_write: bool = False) -> bool:
        with selectors.DefaultSelector() as selector:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if or_to_write else 0)
            selector.register(self._socket, events)
            return bool(selector.select(timeout))

    def watchable(self) -> socket.socket:
        """A copy of the socket, which the caller may wait on and must close."""
        return self._socket.dup()

    def notifications(self, seconds: float) -> Iterator[psycopg.Notify]:
        """Yield what is sent to the channels that this listens to, for so many seconds."""
        self._driver.deadline = float("inf")
        with self._errors():
            yield from self._driver.notifies(timeout=seconds)

    def is_stale(self) -> bool:
        """Whether the server hung up while this was idle. It says nothing else unasked."""
        return self._is_ready(0)

    def cut(self) -> None:
        """Hang up, from any thread. Whoever is waiting on the connection gets an error."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Hang up, from the thread that uses the connection."""
        self._driver.close()
        self._socket.close()


class Pool:
    """Connects on demand, up to a limit. A caller gets the server's own reason for a refusal."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.closed = False
        self._idle: list[Connection] = []
        self._lock = threading.Lock()
        self._room = threading.Semaphore(address.pool)

    def check_open(self) -> None:
        """Raise if the pool was closed."""
        if self.closed:
            raise StoreError(f"The store on {self.address.label} is closed.")

    def query(self, sql: str, *parameters: Any, timeout: float | None = None) -> list[Any]:
        """Run a statement once. It is never repeated, since a lost answer hides its outcome."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self._room.acquire(timeout=timeout or self.address.timeout):
            raise StoreError(f"{self.address.label}: all {self.address.pool} connections are busy.")
        try:
            connection = self._take()
            try:
                rows = connection.query(sql, *parameters, deadline=deadline)
            except BaseException:
                connection.close()
                raise
            self._give_back(connection)
            return rows
        finally:
            self._room.release()

    def _take(self) -> Connection:
        self.check_open()
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if not connection.is_stale():
                    return connection
                connection.close()
        return Connection(self.address)

    def _give_back(self, connection: Connection) -> None:
        with self._lock:
            if self.closed:
                connection.close()
            else:
                self._idle.append(connection)

    def forget_idle(self) -> None:
        """Close the idle connections, which a broken network may have left dead without a word."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def close(self) -> None:
        """Close every connection, each as soon as it is idle."""
        self.closed = True
        self.forget_idle()
