"""Commits.

Memory is the working copy. Whatever a step changes is marked here, and a commit hands all that is
marked to the store as one batch. Steps never interleave with a commit, so each is in a batch whole
or not at all. Wake-ups, events and callbacks are held back until their batch is durable.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any, Protocol

from jianmu_core.contracts.codec import dumps
from jianmu_core.contracts.errors import OwnershipLostError, StoreError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.stores import COMMAND_PREFIX, Batch, OwnedSession, Record
from jianmu_core.storage import layout
from jianmu_core.storage.eventlog import EventLog
from jianmu_core.storage.events import InMemoryEventBus, Note
from jianmu_core.storage.lifetime import Lifetime, resolve

_FIRST_RETRY = 0.02
_SLOWEST_RETRY = 1.0

Callback = tuple[Callable[[Any], object], Any]

logger = logging.getLogger("jianmu")


class Changed(Protocol):
    """Something that has records in the store."""

    def drain(self, batch: Batch) -> None:
        """Add its changed records to *batch*."""


class Source(Protocol):
    """Whom an event is about."""

    id: str
    request_id: str | None
    run: int


class Driver(Protocol):
    """Whoever decides when commits are made, and serves the work that they release."""

    context: Context
    slice_is_due: bool
    is_ticking: bool

    def request_slice(self) -> None: ...

    def overdue(self) -> bool: ...

    def run_after(self, action: Callable[[], None]) -> None: ...

    def schedule_all(self, woken: list[Any]) -> None: ...


class Limits(Protocol):
    """The options that the journal reads."""

    event_log_limit: int
    message_store_gc_min_advance: int
    store_timeout: float


class Journal:
    """One session's uncommitted changes, and its one commit in flight."""

    __slots__ = (
        *("_bus", "_driver", "_lifetime", "_limits", "_next_work_at", "_on_stored", "_owned"),
        *(
            "_created_at",
            "_is_last",
            "_log",
            "_next_clean_up",
            "has_records",
            "times_closed",
            "uid",
        ),
        *("_number", "agent_count", "seq", "visible_seq"),
        *("_cleared", "_deleted", "_unconfirmed", "marked"),
        *("_callbacks", "notes", "pending", "woken"),
        *("_callbacks_in_flight", "_notes_in_flight", "_seq_in_flight", "woken_in_flight"),
        *("_failing_since", "_notes_are_drained", "_retry_delay", "in_flight", "__weakref__"),
    )

    _driver: Driver
    _next_work_at: Callable[[], float | None]
    _on_stored: Callable[[], None]

    def __init__(
        self,
        owned: OwnedSession,
        meta: dict[str, Any] | None,
        lifetime: Lifetime,
        bus: InMemoryEventBus,
        limits: Limits,
    ) -> None:
        self._owned, self._lifetime, self._bus, self._limits = owned, lifetime, bus, limits
        self.has_records = meta is not None
        self.uid: str | None = os.urandom(8).hex() if meta is None else meta.get("uid")
        """What tells the session from others of its name."""
        meta = meta or {}
        self._created_at: float = meta.get("created_at") or time.time()
        self.times_closed: int = meta.get("closed", 0)
        self._is_last = False
        self.seq: int = meta.get("seq", 0)
        """The number of the newest message."""
        self.visible_seq: int = self.seq
        """The number of the newest message that is committed."""
        self.agent_count: int = meta.get("agents", 0)
        self._number: int = meta.get("number", 0)
        first_block = meta.get("first_event_block", 0)
        self._log = EventLog(meta.get("events", 0), first_block, limits.event_log_limit)
        self._next_clean_up = self.seq + limits.message_store_gc_min_advance

        # What the next drain will write.
        self.marked: dict[Changed, None] = {}
        self._cleared: list[str] = []
        self._deleted: dict[str, None] = {}
        self._unconfirmed: Batch | None = None

        # What the next commit will release.
        self.pending = False
        self.woken: list[Any] = []
        self.notes: list[Note] = []
        """Use `emit`. The few events that every message causes are appended directly, by a step
        that has marked its agent, because that saves a tenth of a message's cost."""
        self._callbacks: list[Callback] = []

        # What the commit in flight will release.
        self.in_flight = False
        self.woken_in_flight: list[Any] = []
        self._seq_in_flight = 0
        self._notes_in_flight: list[Note] = []
        self._callbacks_in_flight: list[Callback] = []
        self._notes_are_drained = True

        self._failing_since: float | None = None
        self._retry_delay = _FIRST_RETRY

    def connect(
        self,
        driver: Driver,
        next_work_at: Callable[[], float | None],
        on_stored: Callable[[], None],
    ) -> None:
        """Give it what is made after it. *on_stored* follows each batch that the store took."""
        self._driver, self._next_work_at, self._on_stored = driver, next_work_at, on_stored

    # Counters, which are stored with every batch.

    def number(self, message: Message) -> None:
        """Give a message that is being sent its `seq`, and emit its event."""
        message.seq = self.seq = self.seq + 1
        sender_id, request_id, run = message.sender_id, message.request_id, message.sender_run
        self.notes.append(("message_sent", sender_id, time.time(), request_id, run, message))
        if not self.pending:
            self.changed()

    def next_number(self) -> int:
        """A number that rises through the session's life, to keep things in order."""
        self._number += 1
        return self._number

    def count_agents(self, more: int) -> None:
        """Agents were created or removed."""
        self.agent_count += more

    # Reading.

    def get(self, key: str) -> bytes | None:
        """Read one stored record."""
        return self._owned.get(key) if self.has_records else None

    def scan(self, prefix: str, limit: int | None = None) -> list[Record]:
        """Read the stored records under *prefix*."""
        may_have_some = self.has_records or prefix == COMMAND_PREFIX
        return self._owned.scan(prefix, limit=limit) if may_have_some else []

    def is_deleted(self, key: str) -> bool:
        """Whether a record has been deleted, though the store may still have it."""
        unconfirmed = self._unconfirmed.writes if self._unconfirmed else {}
        return key in self._deleted or not unconfirmed.get(key, True)

    # Marking.

    def mark(self, changed: Changed) -> None:
        """Have *changed* drained into a commit soon."""
        self.marked[changed] = None
        if not self.pending:
            self.changed()

    def unmark(self, changed: Changed) -> None:
        """It no longer has anything to write."""
        self.marked.pop(changed, None)

    def delete(self, keys: Iterable[str], prefixes: Iterable[str] = ()) -> None:
        """Delete records with the next commit, before it writes any."""
        self._deleted.update(dict.fromkeys(keys))
        self._cleared += prefixes
        self.changed()

    def changed(self) -> None:
        """Have a commit made soon."""
        if not self.pending:
            self.pending = True
            if not self._driver.slice_is_due:
                self._driver.request_slice()

    def mark_closed(self) -> None:
        """The next commit is the last of a session that closes in good order."""
        self._is_last = True
        # Even with no change, the store must learn when the session next has work.
        if self.has_records:
            self.changed()

    # What a commit releases.

    def emit(self, event_type: str, source: Source | None, detail: Any = None) -> None:
        """Publish an event once the step that caused it is committed."""
        if source is None:
            self.emit_for(event_type, None, None, 0, detail)
            return
        note = (event_type, source.id, time.time(), source.request_id, source.run, detail)
        self.notes.append(note)
        if not self.pending:
            self.changed()

    def emit_for(
        self, event_type: str, agent_id: str | None, request_id: str | None, run: int, detail: Any
    ) -> None:
        """`emit`, for an event whose request is not the one that its agent is serving."""
        self.notes.append((event_type, agent_id, time.time(), request_id, run, detail))
        if not self.pending:
            self.changed()

    def wake(self, woken: Any) -> None:
        """Hand *woken* to the driver once all that has changed so far is committed."""
        self.woken.append(woken)

    def after_commit(self, callback: Callable[[Any], object], argument: Any) -> None:
        """Call `callback(argument)` once all that has changed so far is committed."""
        self._callbacks.append((callback, argument))
        self.changed()

    # Committing.

    @property
    def is_clean(self) -> bool:
        """Whether everything is committed."""
        return not (self.pending or self.in_flight)

    def commit_now(self) -> bool:
        """Start a commit, and say whether the caller may go on without awaiting `flush`."""
        driver = self._driver
        if self.pending and not driver.is_ticking:
            self.commit()
        return not (self.pending or self.in_flight or self._lifetime.stopped or driver.overdue())

    async def flush(self) -> None:
        """Return once all that has changed so far is committed, if possible without suspending."""
        if self.commit_now():
            return
        if self.is_clean:
            await asyncio.sleep(0)
        else:
            future = self._lifetime.new_waiter()
            callbacks = self._callbacks if self.pending else self._callbacks_in_flight
            callbacks.append((resolve, future))
            await future
        self._lifetime.check()

    async def next_commit(self) -> None:
        """`flush`, with a commit that waits for the driver's next slice."""
        future = self._lifetime.new_waiter()
        self.after_commit(resolve, future)
        await future

    def commit(self) -> None:
        """Start a commit, unless one is in flight."""
        if self.in_flight or self._lifetime.stopped is not None:
            return
        if self.seq >= self._next_clean_up:
            self._clean_up()
        self.in_flight = True
        self.pending = self._notes_are_drained = False
        self._seq_in_flight = self.seq
        self._notes_in_flight, self.notes = self.notes, []
        if self.woken:
            self.woken_in_flight, self.woken = self.woken, []
        if self._callbacks:
            self._callbacks_in_flight, self._callbacks = self._callbacks, []
        self._attempt()

    def _clean_up(self) -> None:
        self._next_clean_up = self.seq + self._limits.message_store_gc_min_advance
        self._log.prune_soon()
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
            future = asyncio.ensure_future(outcome)
            future.add_done_callback(self._ended, context=self._driver.context)

    def _ended(self, outcome: asyncio.Future[None]) -> None:
        error = (
            StoreError("The commit was cancelled.") if outcome.cancelled() else outcome.exception()
        )
        if self._lifetime.stopped is not None:
            return
        if error is not None:
            self._failed(error)
        else:
            self._driver.run_after(self._confirmed)

    def _failed(self, error: BaseException) -> None:
        now = time.monotonic()
        first_failure = self._failing_since is None
        self._failing_since = now if self._failing_since is None else self._failing_since
        if isinstance(error, OwnershipLostError):
            self._lifetime.stop(error)
        elif now - self._failing_since >= self._limits.store_timeout:
            stopped = StoreError(
                f"Session {self._lifetime.session_id!r} stopped, because its store kept failing: "
                f"{describe_error(error).rstrip('.')}. What was committed is safe. Fix the store "
                "and open the session again."
            )
            stopped.__cause__ = error
            self._lifetime.stop(stopped)
        else:
            if first_failure:
                logger.warning("A commit failed, and is being retried: %s", describe_error(error))
            asyncio.get_running_loop().call_later(self._retry_delay, self._retry)
            self._retry_delay = min(self._retry_delay * 2, _SLOWEST_RETRY)

    def _retry(self) -> None:
        if self._lifetime.stopped is None:
            self._driver.run_after(self._attempt)

    def _confirmed(self) -> None:
        # A callback may start the next commit, which replaces these.
        notes = self._notes_in_flight
        callbacks, self._callbacks_in_flight = self._callbacks_in_flight, []
        self.visible_seq, self.in_flight = self._seq_in_flight, False
        if self._failing_since is not None:
            self._failing_since, self._retry_delay = None, _FIRST_RETRY
        if woken := self.woken_in_flight:
            self.woken_in_flight = []
            self._driver.schedule_all(woken)
        if self._unconfirmed is None:
            self._log.waiting.extend(notes)
            self._notes_are_drained = True
        else:
            self._unconfirmed = None
            self._on_stored()
        if notes:
            self._bus.emit_notes(notes)
        for callback, argument in callbacks:
            callback(argument)

    def drain(self) -> Batch:
        """Encode all that has changed, on top of any batch that was not confirmed."""
        batch = Batch(self._cleared, dict(self._deleted), self._next_work_at())
        for changed in self.marked:
            changed.drain(batch)
        self._log.drain([] if self._notes_are_drained else self._notes_in_flight, batch)
        batch.writes[layout.META] = dumps(
            {
                "format": layout.FORMAT,
                "uid": self.uid,
                "created_at": self._created_at,
                "closed": self.times_closed + self._is_last,
                "seq": self.seq,
                "agents": self.agent_count,
                "number": self._number,
                "events": self._log.count,
                "first_event_block": self._log.first_block,
            }
        )
        self.marked.clear()
        self._cleared, self._deleted = [], {}
        self.has_records = self._notes_are_drained = True
        if self._unconfirmed is not None:
            batch = _merged(self._unconfirmed, batch)
        # A store that drains outside a commit lives in this process, and cannot lose the batch.
        self._unconfirmed = batch if self.in_flight else None
        return batch


def _merged(first: Batch, second: Batch) -> Batch:
    """One batch with the effect of two, whether or not the first was applied."""
    gone = tuple(second.cleared)
    writes = {key: value for key, value in first.writes.items() if not key.startswith(gone)}
    return Batch([*first.cleared, *second.cleared], writes | second.writes, second.wake_at)
