"""Any number of sessions in one PostgreSQL schema, for any number of processes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection

from jianmu_core.stores import SessionInfo, owned_error
from jianmu_store_postgres.lease import Lease
from jianmu_store_postgres.schema import open_database
from jianmu_store_postgres.sessions import COPY_BYTES, COPY_RECORDS, Owned, Reader

# The server takes a moment to notice that a killed owner has hung up.
_TAKE_PAUSES = (0.0, 0.02, 0.08, 0.2)


class PostgresStore:
    """The store at a libpq URL, which may also set `schema`, `lease`, `timeout` and `pool`."""

    remote = True

    def __init__(self, url: str) -> None:
        self._pool = open_database(url)
        self._lease: Lease | None = None
        self._lease_lock = threading.Lock()
        self._work_watchers: list[Callable[[], None]] = []

    def _living_lease(self) -> Lease:
        with self._lease_lock:
            self._pool.check_open()
            if self._lease is not None and self._lease.has_ended():
                self._lease = None
                self._pool.forget_idle()
            if self._lease is None:
                self._lease = Lease(self._pool.address, self._announce_work)
            return self._lease

    def own(self, session_id: str) -> Owned:
        lease = self._living_lease()
        owned = Owned(self._pool, lease, session_id)
        with lease.lock:
            if lease.tenants.setdefault(session_id, owned) is not owned:
                raise owned_error(session_id)
        try:
            size, whole = self._take(lease, session_id)
            if whole and size <= COPY_BYTES:
                owned.keep_copy(self.reader(session_id).scan("") if size else [], size)
        except BaseException:
            owned.release()
            raise
        return owned

    def _take(self, lease: Lease, session_id: str) -> tuple[int, bool]:
        for pause in _TAKE_PAUSES:
            time.sleep(pause)
            taken = lease.writer.call(
                "SELECT * FROM take_session($1, $2, $3)", session_id, COPY_RECORDS
            )
            [(size, whole)] = taken.result()
            if size is not None:
                return size, whole
            self._reap()
        raise owned_error(session_id)

    def _reap(self) -> None:
        self._pool.query("SELECT reap(0)")

    def reader(self, session_id: str) -> Reader:
        return Reader(self._pool, session_id)

    def enqueue(self, session_id: str, key: str, value: bytes) -> None:
        self._pool.query("SELECT enqueue($1, $2, $3)", session_id, key, value)

    def sessions(self) -> list[SessionInfo]:
        rows = self._pool.query(
            "SELECT session, date_part('epoch', updated_at), "
            "owner IS NOT NULL AND is_owner_alive(owner), wake_at "
            "FROM sessions WHERE updated_at IS NOT NULL ORDER BY updated_at DESC"
        )
        return [SessionInfo(*row) for row in rows]

    def is_owned(self, session_id: str) -> bool:
        query = "SELECT true FROM sessions WHERE session = $1 AND is_owner_alive(owner)"
        return bool(self._pool.query(query, session_id))

    def sessions_with_work(self, limit: int) -> list[str]:
        self._reap()
        rows = self._pool.query(
            "SELECT session FROM sessions WHERE due_at <= (SELECT unix_now()) "
            "ORDER BY due_at LIMIT $1",
            limit,
        )
        return [name for (name,) in rows]

    def claim_work(self, limit: int, skip: Collection[str]) -> tuple[list[str], float | None]:
        """Sessions with work that no other worker is given, and the seconds until the next."""
        self._living_lease()  # It is what listens for work.
        lease_time = self._pool.address.lease
        [(names, pause)] = self._pool.query(
            "SELECT * FROM claim_work($1, $2, $3)",
            limit,
            list(skip),
            lease_time,
            timeout=lease_time,
        )
        return names, pause

    def watch_work(self, on_work: Callable[[], None]) -> None:
        """Have *on_work* called, from any thread, when `claim_work` may have a new answer."""
        self._work_watchers.append(on_work)

    def _announce_work(self) -> None:
        for on_work in self._work_watchers:
            on_work()

    def delete(self, session_id: str) -> None:
        owned = self.own(session_id)
        try:
            owned.erase()
        finally:
            owned.release()

    def close(self) -> None:
        self._pool.close()
        with self._lease_lock:
            lease, self._lease = self._lease, None
        if lease is not None:
            lease.close()
