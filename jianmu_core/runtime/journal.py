"""Commits.

Memory is the working copy. Whatever a step changes is marked here, and a commit hands all that is
marked to the store as one batch. Steps never interleave with a commit, so each is in a batch whole
or not at all. Mail, wake-ups and events are held back until their batch is durable.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.codec import dumps, key_part
from jianmu_core.contracts.errors import OwnershipLostError, StoreError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.stores import Batch, OwnedSession, Record
from jianmu_core.runtime import layout, saving
from jianmu_core.runtime.eventlog import EventLog
from jianmu_core.runtime.events import Note

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session
    from jianmu_core.runtime.tables import Table

_FIRST_RETRY = 0.02
_SLOWEST_RETRY = 1.0

Callback = tuple[Callable[[Any], object], Any]

logger = logging.getLogger("jianmu")


class Journal:
    """One session's uncommitted changes, and its one commit in flight."""

    def __init__(self, session: Session, owned: OwnedSession, meta: dict[str, Any] | None) -> None:
        self._session = session
        self._owned = owned
        self.has_records = meta is not None
        self.uid: str | None = os.urandom(8).hex() if meta is None else meta.get("uid")
        meta = meta or {}
        self.created_at: float = meta.get("created_at") or time.time()
        self.times_closed: int = meta.get("closed", 0)
        self.is_last = False
        """The session is closing in good order, which its last commit records."""
        self.seq: int = meta.get("seq", 0)
        self.visible_seq: int = self.seq
        self.agent_count: int = meta.get("agents", 0)
        self._number: int = meta.get("number", 0)
        limit = session.options.event_log_limit
        self.log = EventLog(meta.get("events", 0), meta.get("first_event_block", 0), limit)
        self._next_clean_up = self.seq + session.options.message_store_gc_min_advance

        # What the next drain will write.
        self.hosts: dict[Host, None] = {}
        self.tables: dict[Table[Any], None] = {}
        self.erased: set[str] = set()
        self.deleted_keys: list[str] = []
        self._unconfirmed: Batch | None = None

        # What the next commit will release.
        self.pending = False
        self.notes: list[Note] = []
        self.woken: list[Host] = []
        self._callbacks: list[Callback] = []

        self.in_flight: tuple[int, list[Note], list[Host], list[Callback]] | None = None
        self._undrained_notes: list[Note] = []
        self._failing_since: float | None = None
        self._retry_delay = _FIRST_RETRY
        self._final_wake: tuple[float | None] | None = None

    @property
    def settling(self) -> bool:
        """Whether a call is waiting for a commit, after which it may make more work."""
        callbacks = (*self._callbacks, *(self.in_flight[3] if self.in_flight else ()))
        return any(callback == self._session.scheduler.wake_all for callback, _ in callbacks)

    def next_number(self) -> int:
        """A number that rises through the session's life, to keep things in order."""
        self._number += 1
        return self._number

    def get(self, key: str) -> bytes | None:
        """Read one stored record."""
        return self._owned.get(key) if self.has_records else None

    def scan(self, prefix: str, limit: int | None = None) -> list[Record]:
        """Read the stored records under *prefix*."""
        return self._owned.scan(prefix, limit=limit) if self.has_records else []

    def changed(self) -> None:
        """Have a commit made soon."""
        if not self.pending:
            self.pending = True
            scheduler = self._session.scheduler
            if not scheduler.kicked:
                scheduler.kick()

    def touch_table(self, table: Table[Any]) -> None:
        """Mark a table as changed."""
        self.tables[table] = None
        self.changed()

    def emit(self, event_type: str, host: Host | None, detail: Any = None) -> None:
        """Publish an event once the step that caused it is committed."""
        if host is None:
            self.notes.append((event_type, None, time.time(), None, 0, detail))
        else:
            self.notes.append((event_type, host.id, time.time(), host.request_id, host.run, detail))
        if not self.pending:
            self.changed()

    def after_commit(self, callback: Callable[[Any], object], argument: Any) -> None:
        """Call `callback(argument)` once all that has changed so far is committed."""
        self._callbacks.append((callback, argument))
        self.changed()

    def commit_now(self) -> bool:
        """Start a commit, and say whether the caller may go on without awaiting `flush`."""
        scheduler = self._session.scheduler
        if self.pending and not scheduler.ticking:
            self.commit()
        return not (self.pending or self.in_flight or self._session.stopped or scheduler.overdue())

    async def flush(self) -> None:
        """Return once all that has changed so far is committed, if possible without suspending."""
        if self.commit_now():
            return
        if self.pending or self.in_flight is not None:
            future = self._session.new_waiter()
            callbacks = self._callbacks if self.pending or not self.in_flight else self.in_flight[3]
            callbacks.append((self._session.resolve, future))
            await future
        else:
            await asyncio.sleep(0)
        self._session.check_store()

    async def next_commit(self) -> None:
        """`flush`, with a commit that waits for the scheduler's next slice."""
        future = self._session.new_waiter()
        self.after_commit(self._session.resolve, future)
        await future

    def commit(self) -> None:
        """Start a commit, unless one is in flight."""
        if self.in_flight is not None or self._session.stopped is not None:
            return
        if self.seq >= self._next_clean_up:
            self._clean_up()
        self.in_flight = (self.seq, self.notes, self.woken, self._callbacks)
        self._undrained_notes = self.notes
        self.pending = False
        self.notes, self.woken, self._callbacks = [], [], []
        self._attempt()

    def _clean_up(self) -> None:
        self._next_clean_up = self.seq + self._session.options.message_store_gc_min_advance
        self.log.prune_due = True
        self.emit("message_store_compacted", None, {"dropped": "history", "seq": self.seq})

    def _attempt(self) -> None:
        try:
            outcome = self._owned.commit(self)
        except Exception as error:
            self._failed(error)
            return
        if outcome is None:
            self._confirmed()
        else:
            asyncio.ensure_future(outcome).add_done_callback(
                self._ended, context=self._session.scheduler.context
            )

    def _ended(self, outcome: asyncio.Future[None]) -> None:
        error = (
            StoreError("The commit was cancelled.") if outcome.cancelled() else outcome.exception()
        )
        if self._session.stopped is not None:
            return
        if error is not None:
            self._failed(error)
        else:
            self._session.scheduler.run_after(self._confirmed)

    def _failed(self, error: BaseException) -> None:
        now = time.monotonic()
        first_failure = self._failing_since is None
        self._failing_since = now if self._failing_since is None else self._failing_since
        if isinstance(error, OwnershipLostError):
            self._session.stop(error)
        elif now - self._failing_since >= self._session.options.store_timeout:
            stopped = StoreError(
                f"Session {self._session.id!r} stopped, because its store kept failing: "
                f"{describe_error(error).rstrip('.')}. What was committed is safe. Fix the store "
                "and open the session again."
            )
            stopped.__cause__ = error
            self._session.stop(stopped)
        else:
            if first_failure:
                logger.warning("A commit failed, and is being retried: %s", describe_error(error))
            asyncio.get_running_loop().call_later(self._retry_delay, self._retry)
            self._retry_delay = min(self._retry_delay * 2, _SLOWEST_RETRY)

    def _retry(self) -> None:
        if self._session.stopped is None:
            self._session.scheduler.run_after(self._attempt)

    def _confirmed(self) -> None:
        assert self.in_flight is not None
        session = self._session
        self.visible_seq, notes, woken, callbacks = self.in_flight
        self.in_flight = None
        if self._failing_since is not None:
            self._failing_since, self._retry_delay = None, _FIRST_RETRY
        if woken:
            session.scheduler.schedule_all(woken)
        if self._unconfirmed is None:
            self.log.waiting.extend(notes)
            self._undrained_notes = []
        else:
            self._unconfirmed = None
            session.directory.unload_idle()
        if notes:
            session.bus.emit_notes(notes)
        for callback, argument in callbacks:
            callback(argument)

    def freeze(self) -> None:
        """Note when the session next has work, before stopping it cancels that work."""
        self._final_wake = (self._session.scheduler.next_work_at(),)

    def is_erased(self, agent_id: str) -> bool:
        """Whether the agent was killed, though the store may still have it."""
        unconfirmed = self._unconfirmed.writes if self._unconfirmed else {}
        return agent_id in self.erased or not unconfirmed.get(
            layout.PROFILES + key_part(agent_id), True
        )

    def drain(self) -> Batch:
        """Encode all that has changed, on top of any batch that was not confirmed."""
        (wake_at,) = self._final_wake or (self._session.scheduler.next_work_at(),)
        batch = Batch(wake_at=wake_at)
        for agent_id in self.erased:
            saving.erase(agent_id, batch)
        batch.writes.update(dict.fromkeys(self.deleted_keys))
        for host in self.hosts:
            saving.save(host, batch)
        for table in self.tables:
            table.drain(batch)
        self._session.inbox.mailbox.drain(self._session.inbox.prefix, (), batch)
        self.log.drain(self._undrained_notes, batch)
        batch.writes[layout.META] = dumps(
            {
                "format": layout.FORMAT,
                "uid": self.uid,
                "created_at": self.created_at,
                "closed": self.times_closed + self.is_last,
                "seq": self.seq,
                "agents": self.agent_count,
                "number": self._number,
                "events": self.log.count,
                "first_event_block": self.log.first_block,
            }
        )
        self.hosts.clear()
        self.tables.clear()
        self.erased, self.deleted_keys, self._undrained_notes = set(), [], []
        self.has_records = True
        if self._unconfirmed is not None:
            batch = _merged(self._unconfirmed, batch)
        # A store that drains outside a commit lives in this process, and cannot lose the batch.
        self._unconfirmed = batch if self.in_flight is not None else None
        return batch


def _merged(first: Batch, second: Batch) -> Batch:
    """One batch with the effect of two, whether or not the first was applied."""
    gone = tuple(second.cleared)
    writes = {key: value for key, value in first.writes.items() if not key.startswith(gone)}
    return Batch([*first.cleared, *second.cleared], writes | second.writes, second.wake_at)
