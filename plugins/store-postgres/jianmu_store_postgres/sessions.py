"""The handles of one session: a reader's, and its owner's."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jianmu_core import OwnershipLostError, StoreError
from jianmu_core.stores import COMMAND_PREFIX, Batch, Changes, Record, SortedRecords, prefix_end
from jianmu_store_postgres.commits import Commit, encode
from jianmu_store_postgres.connections import Pool
from jianmu_store_postgres.lease import Lease

# An owner reads on its event loop. So it keeps a copy of a small session, until that outgrows this.
COPY_BYTES = 512 * 1024
COPY_RECORDS = 2000
_RELEASE_PATIENCE = 0.5


class Reader:
    """Reads what is committed."""

    def __init__(self, pool: Pool, session_id: str, timeout: float | None = None) -> None:
        self._query = functools.partial(pool.query, timeout=timeout)
        self._session_id = session_id

    def get(self, key: str) -> bytes | None:
        rows = self._query(
            "SELECT value FROM records WHERE session = $1 AND key = $2", self._session_id, key
        )
        return rows[0][0] if rows else None

    def scan(
        self, prefix: str, *, after: str = "", limit: int | None = None, reverse: bool = False
    ) -> list[Record]:
        return self._query(
            "SELECT key, value FROM records "
            f"WHERE session = $1 AND key {'>' if after >= prefix else '>='} $2 AND key < $3 "
            f"ORDER BY key {'DESC' if reverse else 'ASC'} LIMIT $4",
            self._session_id,
            max(after, prefix),
            prefix_end(prefix),
            limit,
        )


class Owned:
    """A session that is held under a lease."""

    def __init__(self, pool: Pool, lease: Lease, session_id: str) -> None:
        self._lease = lease
        self._session_id = session_id
        # Waiting any longer could not help, since the lease would be over.
        self._stored = Reader(pool, session_id, pool.address.lease)
        self._copy: SortedRecords | None = None
        self._copy_size = 0
        self._copy_lock = threading.Lock()
        self._released = False
        self._on_command: Callable[[], None] | None = None
        self._on_lost: Callable[[Exception], None] | None = None

    def keep_copy(self, records: list[Record], size: int) -> None:
        """Serve reads from *records*, which are the whole session."""
        self._copy, self._copy_size = SortedRecords(), size
        self._copy.apply(Batch(writes=dict(records)))

    def get(self, key: str) -> bytes | None:
        with self._copy_lock:
            if self._copy is not None and not key.startswith(COMMAND_PREFIX):
                return self._copy.get(key)
        return self._server().get(key)

    def scan(
        self, prefix: str, *, after: str = "", limit: int | None = None, reverse: bool = False
    ) -> list[Record]:
        # Commands are the only records that others write.
        meets_commands = prefix.startswith(COMMAND_PREFIX) or COMMAND_PREFIX.startswith(prefix)
        with self._copy_lock:
            if self._copy is not None and not meets_commands:
                return self._copy.scan(prefix, after=after, limit=limit, reverse=reverse)
        return self._server().scan(prefix, after=after, limit=limit, reverse=reverse)

    def _server(self) -> Reader:
        # Otherwise each session of a process that is cut off would wait out its own time-out.
        if not self._released and self._lease.has_ended():
            raise self._lease.lost_error(self._session_id)
        return self._stored

    def commit(self, changes: Changes) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        with self._lease.lock:
            if self._released:
                raise OwnershipLostError(
                    f"Session {self._session_id!r} was released, so its commits are rejected."
                )
            if self._lease.has_ended():
                raise self._lease.lost_error(self._session_id)
            batch, durable = changes.drain(), loop.create_future()
            columns, size = encode(self._session_id, batch)
            done = functools.partial(self._committed, batch, size, durable)
            self._lease.writer.commit(Commit(self._session_id, columns, size, loop, done))
        return durable

    def _committed(
        self, batch: Batch, size: int, durable: asyncio.Future[None], error: StoreError | None
    ) -> None:
        with self._copy_lock:
            if self._copy is not None and error is None:
                self._copy_size += size
                if self._copy_size <= COPY_BYTES:
                    self._copy.apply(batch)
                else:
                    self._copy = None
        if durable.done():
            return
        if self._lease.has_ended():
            # Even if it landed: a process that has just thawed must not go on to start an effect.
            durable.set_exception(self._lease.lost_error(self._session_id))
        elif error is not None:
            durable.set_exception(error)
        else:
            durable.set_result(None)

    def watch(self, on_command: Callable[[], None], on_lost: Callable[[Exception], None]) -> None:
        self._on_command, self._on_lost = on_command, on_lost
        if self._lease.has_ended():
            self.lose()

    def ring(self) -> None:
        """A command was queued."""
        if self._on_command is not None:
            self._on_command()

    def lose(self) -> None:
        """The lease has ended."""
        with self._lease.lock:
            on_lost, self._on_lost = self._on_lost, None
        if on_lost is not None and not self._released:
            on_lost(self._lease.lost_error(self._session_id))

    def erase(self) -> None:
        """Delete the session whole."""
        self._lease.writer.call("SELECT erase_session($1, $2)", self._session_id).result()

    def release(self) -> None:
        lease = self._lease
        with lease.lock:
            if self._released:
                return
            self._released = True
            lease.tenants.pop(self._session_id, None)
            freed = lease.writer.call("SELECT free_session($1, $2)", self._session_id)
        with self._copy_lock:
            self._copy = None
        freed.add_done_callback(self._check_freed)
        # The next owner may be about to ask. But a server that is stuck must not hold up the loop.
        give_up_at = (lease.writer.busy_since or time.monotonic()) + _RELEASE_PATIENCE
        with contextlib.suppress(TimeoutError):
            freed.exception(give_up_at - time.monotonic())

    def _check_freed(self, freed: Future[list[Any]]) -> None:
        # A session that could not be freed would be kept from everyone while the lease lives.
        if (error := freed.exception()) is not None:
            self._lease.end(str(error))
