"""The call records of one tree, and the rows that store them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jianmu_core.contracts.codec import dumps, loads
from jianmu_core.contracts.stores import Batch, Record
from jianmu_core.tree.replay.call import Call
from jianmu_core.tree.replay.record import CallRecord


class NodeRecords(dict[int, CallRecord]):
    """By the index of each record's node."""

    __slots__ = ("_to_clear",)

    def __init__(self) -> None:
        self._to_clear: tuple[int, ...] = ()
        """The nodes whose record is gone, but is still in the store."""

    def calls(self) -> Iterator[Call]:
        """Every call of every node."""
        for record in self.values():
            yield from record.walk()

    def remove(self, index: int) -> CallRecord:
        """Take out a node's record, whose rows the next commit deletes."""
        record = self.pop(index)
        if record.stored:
            self._to_clear += (index,)
        return record

    def drain(self, prefix: str, batch: Batch) -> None:
        """Add the changed rows, whose keys start with *prefix*, to *batch*."""
        if self._to_clear:
            batch.cleared += [f"{prefix}{index}/" for index in self._to_clear]
            self._to_clear = ()
        for index, record in self.items():
            for key, call in record.take_changes().items():
                row = None if call is None else dumps(call.to_json())
                batch.writes[f"{prefix}{index}/{key}"] = row

    @classmethod
    def load(cls, rows: Iterable[Record], mark: Callable[[], None]) -> NodeRecords:
        """Read the rows that `drain` wrote. *mark* is called when a call changes."""
        by_node: dict[int, list[Any]] = {}
        for key, raw in rows:
            by_node.setdefault(int(key.split("/")[3]), []).append(loads(raw))
        records = cls()
        for index, calls in by_node.items():
            records[index] = CallRecord(mark)
            records[index].load(calls)
        return records
