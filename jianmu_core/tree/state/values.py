"""An agent's committed state, and the rows that store it.

A key is stored as one row. A list that grows by `append` is stored as a row for each item, so a
long transcript costs one small write a step.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jianmu_core.contracts.codec import dumps, from_json, key_part, loads, to_json
from jianmu_core.contracts.stores import Batch, Record

HISTORY = "messages"


class _Log:
    """Which items of an appended list, counted from its very first, the store holds."""

    __slots__ = ("dropped", "stored_end", "stored_start")

    def __init__(self, start: int = 0, end: int = 0) -> None:
        self.dropped = self.stored_start = start
        self.stored_end = end


class StateValues:
    """Values in their stored form. Only lists that are appended to ever change in place."""

    __slots__ = ("_changed", "_logs", "history", "history_limit", "values")

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.history: list[Any] | None = None
        """`values["messages"]`, while it is an appended list."""
        self.history_limit: int | None = None
        self._logs: dict[str, _Log] | None = None
        self._changed: dict[str, bool] | None = None
        """For each changed key, whether all of its old rows must go."""

    def read(self, key: str, default: Any) -> Any:
        """The stored value itself, not a copy."""
        if key == HISTORY and self.history_limit is not None:
            self.trim_history()
        return self.values.get(key, default)

    def set(self, key: str, value: Any) -> None:
        """Replace the value of *key*."""
        self.values[key] = value
        was_log = self._is_log(key)
        if was_log:
            (self._logs or {}).pop(key, None)
            if key == HISTORY:
                self.history = None
        self._mark(key, rewrite=was_log)

    def extend(self, key: str, items: Iterable[Any]) -> None:
        """Append to the list at *key*."""
        if not self._is_log(key):
            old = self.values.get(key)
            if key in self.values:
                self._mark(key, rewrite=True)
            self._log_of(key)
            self.values[key] = list(old or ())
            if key == HISTORY:
                self.history = self.values[key]
        self.values[key].extend(items)
        if key != HISTORY:
            self._mark(key, rewrite=False)

    def extend_history(self, messages: list[Any]) -> None:
        """Add a node's own messages to the history."""
        if self.history is None:
            self.extend(HISTORY, messages)
        else:
            self.history += messages

    def remember(self, message: Any) -> None:
        """Add a received message to the history."""
        history = self.history
        if history is None:
            if HISTORY in self.values:
                self.extend(HISTORY, (message,))
            else:
                self.history = self.values[HISTORY] = [message]
            return
        history.append(message)
        limit = self.history_limit
        # Trimming moves the whole list, so it waits for a few items. Readers trim first.
        if limit is not None and len(history) > limit + 32:
            self.trim_history()

    def trim_history(self) -> None:
        """Drop the messages past the limit."""
        if self.history is None or self.history_limit is None:
            return
        excess = len(self.history) - self.history_limit
        if excess > 0:
            del self.history[:excess]
            self._log_of(HISTORY).dropped += excess

    def _is_log(self, key: str) -> bool:
        return self.history is not None if key == HISTORY else key in (self._logs or ())

    def _log_of(self, key: str) -> _Log:
        """Many a history is never stored or trimmed, so its log is made on demand."""
        if self._logs is None:
            self._logs = {}
        if key not in self._logs:
            self._logs[key] = _Log()
        return self._logs[key]

    def _mark(self, key: str, rewrite: bool) -> None:
        if self._changed is None:
            self._changed = {}
        self._changed[key] = rewrite or self._changed.get(key, False)

    def drain(self, prefix: str, batch: Batch) -> None:
        """Add the changed rows, whose keys start with *prefix*, to *batch*."""
        changed, self._changed = self._changed or {}, None
        if self.history is not None:
            self.trim_history()
            changed.setdefault(HISTORY, False)
        for key, rewrite in changed.items():
            rows = f"{prefix}{key_part(key)}/"
            if rewrite:
                batch.cleared.append(rows)
            if self._is_log(key):
                _drain_log(key, self.values[key], self._log_of(key), rows, batch)
            else:
                batch.writes[rows] = dumps([key, to_json(self.values[key])])

    def load(self, rows: Iterable[Record]) -> None:
        """Take over the rows that `drain` wrote, in key order."""
        logs: dict[str, _Log] = {}
        for row_key, raw in rows:
            key, data = loads(raw)
            position = row_key.rpartition("/")[2]
            if not position:
                self.values[key] = from_json(data)
                continue
            if key not in logs:
                logs[key] = _Log(int(position), int(position))
                self.values[key] = []
            self.values[key].append(from_json(data))
            logs[key].stored_end += 1
        self._logs = logs or None
        self._changed = None
        self.history = self.values[HISTORY] if HISTORY in logs else None


def _drain_log(key: str, items: list[Any], log: _Log, rows: str, batch: Batch) -> None:
    writes = batch.writes
    for position in range(log.stored_start, min(log.dropped, log.stored_end)):
        writes[f"{rows}{position:012}"] = None
    end = log.dropped + len(items)
    for position in range(max(log.stored_end, log.dropped), end):
        writes[f"{rows}{position:012}"] = dumps([key, to_json(items[position - log.dropped])])
    log.stored_start, log.stored_end = log.dropped, end
