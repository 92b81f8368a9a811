"""One session's records in memory: the plainest statement of what a store does with a batch."""

from __future__ import annotations

from typing import Any

from jianmu_core.contracts.stores import Batch, Record, prefix_end


class SortedRecords:
    """An ordered map that applies batches and is `Readable`."""

    def __init__(self) -> None:
        from sortedcontainers import SortedDict

        self._records: Any = SortedDict()

    def apply(self, batch: Batch) -> None:
        """Clear the batch's prefixes, and then make its writes."""
        for prefix in batch.cleared:
            for key, _ in self.scan(prefix):
                del self._records[key]
        for key, value in batch.writes.items():
            if value is None:
                self._records.pop(key, None)
            else:
                self._records[key] = value

    def get(self, key: str) -> bytes | None:
        """One record's value."""
        return self._records.get(key)  # type: ignore[no-any-return]

    def scan(
        self, prefix: str, *, after: str = "", limit: int | None = None, reverse: bool = False
    ) -> list[Record]:
        """The records under *prefix* whose key is above *after*."""
        found: list[Record] = []
        for key in self._records.irange(max(prefix, after), prefix_end(prefix), reverse=reverse):
            if len(found) == limit:
                break
            if key != after:
                found.append((key, self._records[key]))
        return found
