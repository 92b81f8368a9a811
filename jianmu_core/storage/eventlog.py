"""The stored log of events, which other processes read."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from jianmu_core.contracts.codec import dumps, loads
from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.stores import Batch, Readable, Record
from jianmu_core.storage import layout
from jianmu_core.storage.events import EVENT_BUFFER, Note, detail_of

LOGGED_TEXT = 4000
"""The most characters of a content, argument list or result that the log keeps."""

_BLOCK = 1000
_ROW = 100
# The scheduler's bookkeeping would be most of the log, and tells an operator nothing.
_NOT_LOGGED = frozenset(
    {"agent_step_completed", "agent_mailbox_continue", "mailbox_drained", "message_received"}
)
_BULKY = frozenset({"content", "arguments", "result", "task", "tool_calls", "metadata"})


def _key(number: int) -> str:
    return f"{layout.EVENTS}{number // _BLOCK:09}/{number:012}"


class EventLog:
    """Numbers a session's events from 1, and writes them in rows."""

    def __init__(self, count: int, first_block: int, limit: int) -> None:
        self.count = count
        self.first_block = first_block
        self.waiting: deque[Note] = deque(maxlen=EVENT_BUFFER)
        """Committed notes, of which a store that puts off draining gets only the newest."""
        self._prune_due = False
        self._limit = limit

    def prune_soon(self) -> None:
        """Drop the events past the limit with the next batch."""
        self._prune_due = True

    def drain(self, committing: list[Note], batch: Batch) -> None:
        """Add the waiting notes and those of the commit in hand to *batch*."""
        notes = (*self.waiting, *committing) if self._limit else ()
        entries = [_entry(note) for note in notes if note[0] not in _NOT_LOGGED]
        self.waiting.clear()
        for start in range(0, len(entries), _ROW):
            row = entries[start : start + _ROW]
            self.count += len(row)
            # A row goes by its last number, so a scan after any number starts in the right one.
            batch.writes[_key(self.count)] = dumps(row)
        if self._prune_due:
            self._prune_due = False
            while (self.first_block + 1) * _BLOCK <= self.count - self._limit:
                batch.cleared.append(f"{layout.EVENTS}{self.first_block:09}/")
                self.first_block += 1


def _entry(note: Note) -> list[Any]:
    fields = detail_of(note[5])
    for name in _BULKY.intersection(fields):
        value = fields[name]
        if not value:
            continue
        text = value if type(value) is str else dumps(value).decode("utf-8", "surrogatepass")
        if len(text) > LOGGED_TEXT:
            fields = {**fields, name: text[:LOGGED_TEXT], "truncated": True}
    event_type, agent_id, created_at, request_id, run, _ = note
    # A job's request usually goes by its agent's id, which is a tenth of an entry.
    request = request_id == agent_id or request_id
    return [event_type, agent_id, round(created_at, 6), request, run, fields]


def read_events(
    records: Readable, session_id: str, after: int | None, limit: int
) -> list[AgentEvent]:
    """Up to *limit* events numbered above *after*, or with None the newest ones."""
    events: list[AgentEvent] = []
    if after is None:
        newest = records.scan(layout.EVENTS, limit=1, reverse=True)
        after = max(_last_number(newest[0]) - limit, 0) if newest else 0
    while len(events) < limit:
        rows = records.scan(layout.EVENTS, after=_key(after), limit=min(limit, _ROW))
        if not rows:
            break
        events += _events_in(rows, session_id, after)
        after = _last_number(rows[-1])
    return events[:limit]


def _last_number(row: Record) -> int:
    return int(row[0].rpartition("/")[2])


def _events_in(rows: list[Record], session_id: str, after: int) -> Iterable[AgentEvent]:
    for row in rows:
        entries = loads(row[1])
        for number, entry in enumerate(entries, _last_number(row) - len(entries) + 1):
            if number > after:
                event_type, agent_id, created_at, request_id, run, payload = entry
                payload.update(session_id=session_id, agent_id=agent_id, number=number)
                payload.update(request_id=agent_id if request_id is True else request_id, run=run)
                yield AgentEvent(
                    event_type, agent_id, payload, created_at, f"{session_id}:{number}"
                )
