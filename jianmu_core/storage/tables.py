"""The session's small tables. Each is read from the store on first use, and written by row."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import Any, Generic, TypeVar

from jianmu_core.contracts.codec import dumps, key_part, loads, message_from_json, message_to_json
from jianmu_core.contracts.messages import DeadLetter
from jianmu_core.contracts.stores import Batch, Record
from jianmu_core.contracts.tools import Approval
from jianmu_core.storage.journal import Journal

T = TypeVar("T")
Forms = tuple[Callable[[Any], Any], Callable[[Any], Any]]

DEAD_LETTER_LIMIT = 10_000
KILLED_LIMIT = 10_000
DEDUPE_LIMIT = 100_000
OUTCOME_LIMIT = 10_000

_AS_IT_IS: Forms = (lambda value: value, lambda data: data)
APPROVAL_FORMS: Forms = (astuple, lambda data: Approval(*data))
DEAD_LETTER_FORMS: Forms = (
    lambda dead: [
        dead.id,
        dead.agent_id,
        message_to_json(dead.message),
        dead.reason,
        dead.created_at,
    ],
    lambda data: DeadLetter(data[0], data[1], message_from_json(data[2]), data[3], data[4]),
)


def read_rows(records: Iterable[Record], forms: Forms = _AS_IT_IS) -> dict[str, Any]:
    """A table's rows by name, oldest first."""
    rows = sorted((loads(raw) for _, raw in records), key=lambda row: row[0])
    return {name: forms[1](data) for _, name, data in rows}


class Table(Generic[T]):
    """Rows by name, oldest first. Past its limit, the oldest is dropped with an event."""

    __slots__ = ("_changed", "_forms", "_journal", "_limit", "_rows", "prefix")

    def __init__(
        self, journal: Journal, prefix: str, limit: int | None = None, forms: Forms = _AS_IT_IS
    ) -> None:
        self.prefix = prefix
        self._journal = journal
        self._limit = limit
        self._forms = forms
        self._rows: dict[str, T] | None = None
        self._changed: dict[str, bool] = {}
        """For each changed row, whether the store has it."""

    @property
    def rows(self) -> dict[str, T]:
        """All rows. Change them only through `put` and `pop`."""
        if self._rows is None:
            rows = read_rows(self._journal.scan(self.prefix), self._forms)
            # A plain dict gets slow at finding its first key when that is always the one removed.
            self._rows = rows if self._limit is None else OrderedDict(rows)
        return self._rows

    @property
    def unused(self) -> bool:
        """Whether it is empty, here and in the store."""
        return not self._rows and not self._changed

    def put(self, name: str, value: T) -> None:
        """Add or replace a row."""
        rows = self.rows
        self._changed.setdefault(name, name in rows)
        rows[name] = value
        self._journal.mark(self)
        if self._limit is not None and len(rows) > self._limit:
            oldest = next(iter(rows))
            self.pop(oldest)
            what = {"dropped": self.prefix.rstrip("/"), "id": oldest, "limit": self._limit}
            self._journal.emit("message_store_compacted", None, what)

    def pop(self, name: str) -> T | None:
        """Remove a row, and return it."""
        rows = self.rows
        if name not in rows:
            return None
        if not self._changed.setdefault(name, True):
            del self._changed[name]
        self._journal.mark(self)
        return rows.pop(name)

    def drain(self, batch: Batch) -> None:
        """Add the changed rows to *batch*."""
        rows, write = self.rows, self._forms[0]
        for name in self._changed:
            row = None
            if name in rows:
                row = dumps([self._journal.next_number(), name, write(rows[name])])
            batch.writes[self.prefix + key_part(name)] = row
        self._changed = {}


class Sets:
    """Named sets of agents: the members of groups or topics, or the children of parents."""

    def __init__(self, journal: Journal, prefix: str) -> None:
        self._journal = journal
        self._prefix = prefix
        self._tables: dict[str, Table[None]] = {}

    def _table(self, name: str) -> Table[None]:
        table = self._tables.get(name)
        return table or Table(self._journal, f"{self._prefix}{key_part(name)}/")

    def members(self, name: str) -> dict[str, None]:
        """The ids in one set, in the order in which they were added."""
        table = self._table(name)
        if table.rows:
            self._tables[name] = table
        return table.rows

    def add(self, name: str, agent_id: str) -> None:
        """Add an agent to a set."""
        table = self._tables[name] = self._table(name)
        table.put(agent_id, None)

    def remove(self, name: str, agent_id: str) -> None:
        """Remove an agent from a set."""
        table = self._tables[name] = self._table(name)
        table.pop(agent_id)
        if table.unused:
            self._journal.unmark(table)
        if not table.rows:
            self._journal.after_commit(self._forget_if_unused, name)

    def _forget_if_unused(self, name: str) -> None:
        if name in self._tables and self._tables[name].unused:
            del self._tables[name]


class Tables:
    """Every table of one session."""

    def __init__(self, journal: Journal) -> None:
        self.groups = Sets(journal, "group/")
        self.topics = Sets(journal, "topic/")
        self.children = Sets(journal, "children/")
        self.dead_letters = Table[DeadLetter](
            journal, "dead/", DEAD_LETTER_LIMIT, DEAD_LETTER_FORMS
        )
        self.approvals = Table[Approval](journal, "approval/", forms=APPROVAL_FORMS)
        self.killed = Table[None](journal, "killed/", KILLED_LIMIT)
        """Agents that once existed, so that mail to them is a dead letter and not a typo."""
        self.dedupe = Table[Any](journal, "dedupe/", DEDUPE_LIMIT)
        self.outcomes = Table[Any](journal, "outcome/", OUTCOME_LIMIT)
        """How each ask with a `dedupe_key` ended, or None while it is open."""
        self.jobs = Table[Any](journal, "job/")
        """The agents that `run` started and has not seen to the end."""
        self.retiring = Table[None](journal, "retiring/")
        """The workers of maps that are to be killed once they and their descendants rest."""
        self.streaming = Table[str](journal, "streaming/")
        """The text so far of each agent's model call, if it has lasted a while."""
        self.accepted = Table[Any](journal, "accepted/")
        """Other processes' commands that are still being carried out."""
        self.results = Table[Any](journal, "result/", OUTCOME_LIMIT)
