"""The store as one simulated process sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from jianmu_core import MessageStore, OwnershipLostError
from jianmu_core.stores import Batch, Changes, OwnedSession

Write = Callable[[Callable[[], object]], "asyncio.Future[None] | None"]
"""Decides whether and when a commit is applied and confirmed, given the call that applies it."""


class ProcessStore:
    """Sends each commit through *write*, and can be cut off as a killed process is."""

    remote = False

    def __init__(self, disk: MessageStore, write: Write) -> None:
        self._disk = disk
        self._write = write
        self._sessions: list[_Session] = []
        self._is_cut_off = False

    @property
    def was_opened(self) -> bool:
        return bool(self._sessions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._disk, name)

    def own(self, session_id: str) -> OwnedSession:
        self._check()
        self._sessions.append(_Session(self._disk.own(session_id), self._write))
        return self._sessions[-1]

    def enqueue(self, session_id: str, key: str, value: bytes) -> None:
        self._check()
        self._disk.enqueue(session_id, key, value)

    def close(self) -> None:
        """The data belongs to the simulation."""

    def cut_off(self) -> None:
        """End this process's ownership of every session, and tell their runtimes."""
        self._is_cut_off = True
        for session in self._sessions:
            if not session.released:
                session.release()
                session.on_lost(_crashed())

    def _check(self) -> None:
        if self._is_cut_off:
            raise _crashed()


class _Session:
    def __init__(self, owned: OwnedSession, write: Write) -> None:
        self._owned = owned
        self._write = write
        self.get, self.scan = owned.get, owned.scan
        self.released = False
        self.on_lost: Callable[[Exception], None] = lambda error: None

    def commit(self, changes: Changes) -> asyncio.Future[None] | None:
        if self.released:
            raise _crashed()
        # Drained now, so that only encoded records reach the next process.
        batch: Batch = changes.drain()
        return self._write(lambda: self._owned.commit(batch))

    def watch(self, on_command: Callable[[], None], on_lost: Callable[[Exception], None]) -> None:
        self.on_lost = on_lost
        self._owned.watch(on_command, on_lost)

    def release(self) -> None:
        self.released = True
        self._owned.release()


def _crashed() -> OwnershipLostError:
    return OwnershipLostError("The simulated process has ended.")
