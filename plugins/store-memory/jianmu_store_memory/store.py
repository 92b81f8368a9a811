"""A store that lasts as long as its object does."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from jianmu_core import OwnershipLostError
from jianmu_core.stores import (
    COMMAND_PREFIX,
    Batch,
    Changes,
    Record,
    SessionInfo,
    SortedRecords,
    owned_error,
)


class _Session:
    """One session's records, and the changes that have yet to be encoded into them."""

    def __init__(self) -> None:
        self.records: SortedRecords | None = None
        self.postponed: Changes | None = None
        self.owner: _Owned | None = None
        self.wake_at: float | None = None
        self.updated_at = 0.0

    def apply(self, batch: Batch) -> SortedRecords:
        if self.records is None:
            self.records = SortedRecords()
        self.records.apply(batch)
        return self.records

    def current(self) -> SortedRecords:
        changes, self.postponed = self.postponed, None
        batch = Batch(wake_at=self.wake_at) if changes is None else changes.drain()
        self.wake_at = batch.wake_at
        return self.apply(batch)


class _Owned:
    def __init__(self, session: _Session) -> None:
        self._session = session
        self.on_command: Callable[[], None] | None = None

    # The owner needs only what was there when it began, or what it has seen drained.

    def get(self, key: str) -> bytes | None:
        records = self._session.records
        return None if records is None else records.get(key)

    def scan(
        self, prefix: str, *, after: str = "", limit: int | None = None, reverse: bool = False
    ) -> list[Record]:
        records = self._session.records
        return (
            []
            if records is None
            else records.scan(prefix, after=after, limit=limit, reverse=reverse)
        )

    def commit(self, changes: Changes) -> None:
        session = self._session
        if session.owner is not self:
            raise OwnershipLostError("The session was released, so its commits are rejected.")
        session.updated_at = time.time()
        if session.postponed is not changes:
            if session.postponed is not None:
                session.current()
            session.postponed = changes
            if isinstance(changes, Batch):
                session.current()

    def watch(self, on_command: Callable[[], None], on_lost: Callable[[Exception], None]) -> None:
        self.on_command = on_command

    def release(self) -> None:
        if self._session.owner is self:
            self._session.owner = None


class _Reader:
    def __init__(self, sessions: dict[str, _Session], session_id: str) -> None:
        self._sessions = sessions
        self._session_id = session_id

    def _records(self) -> SortedRecords:
        return (self._sessions.get(self._session_id) or _Session()).current()

    def get(self, key: str) -> bytes | None:
        return self._records().get(key)

    def scan(
        self, prefix: str, *, after: str = "", limit: int | None = None, reverse: bool = False
    ) -> list[Record]:
        return self._records().scan(prefix, after=after, limit=limit, reverse=reverse)


class MemoryStore:
    """Commits without suspending, and encodes nothing until a session is read or reopened.

    Read a session that is open only from the thread of its own event loop.
    """

    remote = False

    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}
        self._lock = threading.Lock()

    def own(self, session_id: str) -> _Owned:
        with self._lock:
            session = self._sessions.setdefault(session_id, _Session())
            if session.owner is not None:
                raise owned_error(session_id)
            if session.postponed is not None:
                session.current()
            session.owner = _Owned(session)
            return session.owner

    def reader(self, session_id: str) -> _Reader:
        return _Reader(self._sessions, session_id)

    def enqueue(self, session_id: str, key: str, value: bytes) -> None:
        with self._lock:
            session = self._sessions.setdefault(session_id, _Session())
            session.apply(Batch(writes={key: value}))
            session.updated_at = time.time()
        if session.owner is not None and session.owner.on_command is not None:
            session.owner.on_command()

    def sessions(self) -> list[SessionInfo]:
        infos = []
        for name, session in list(self._sessions.items()):
            if session.updated_at:
                session.current()
                owned = session.owner is not None
                infos.append(SessionInfo(name, session.updated_at, owned, session.wake_at))
        return sorted(infos, key=lambda info: -info.updated_at)

    def is_owned(self, session_id: str) -> bool:
        session = self._sessions.get(session_id)
        return session is not None and session.owner is not None

    def sessions_with_work(self, limit: int) -> list[str]:
        def has_work(session: _Session) -> bool:
            commands = session.current().scan(COMMAND_PREFIX, limit=1)
            return bool(commands) or (
                session.wake_at is not None and session.wake_at <= time.time()
            )

        free = [(name, each) for name, each in self._sessions.items() if each.owner is None]
        return [name for name, session in free if has_work(session)][:limit]

    def delete(self, session_id: str) -> None:
        with self._lock:
            if self.is_owned(session_id):
                raise owned_error(session_id)
            self._sessions.pop(session_id, None)

    def close(self) -> None:
        for session in self._sessions.values():
            session.owner = None


InMemoryMessageStore = MemoryStore
