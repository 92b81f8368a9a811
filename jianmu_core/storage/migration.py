"""Opening a session that an older release stored."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from jianmu_core.contracts.codec import dumps, loads
from jianmu_core.contracts.records import SortedRecords
from jianmu_core.contracts.stores import (
    COMMAND_PREFIX,
    Batch,
    Changes,
    OwnedSession,
    Record,
)
from jianmu_core.storage import layout


def upgraded(records: list[Record], found: int) -> dict[str, bytes]:
    """A session's records, rewritten from format *found* to the current one."""
    for version in range(found, layout.FORMAT):
        records = list(layout.MIGRATIONS[version](records))
    result = dict(records)
    result[layout.META] = dumps({**loads(result[layout.META]), "format": layout.FORMAT})
    return result


class Migrating:
    """An owned session of an older format, seen in the current one.

    The store is untouched until the first commit, which replaces its records in the same
    transaction. So a crash leaves the session whole in one format or the other.
    """

    def __init__(self, owned: OwnedSession, found: int) -> None:
        self._owned = owned
        stored = [each for each in owned.scan("") if not each[0].startswith(COMMAND_PREFIX)]
        self._old_keys = [key for key, _ in stored]
        self._records: SortedRecords | None = SortedRecords()
        self._records.apply(Batch(writes=dict(upgraded(stored, found))))

    def get(self, key: str) -> bytes | None:
        return (self._records or self._owned).get(key)

    def scan(
        self, prefix: str, *, after: str = "", limit: int | None = None, reverse: bool = False
    ) -> list[Record]:
        source = self._owned if prefix == COMMAND_PREFIX else self._records or self._owned
        return source.scan(prefix, after=after, limit=limit, reverse=reverse)

    def commit(self, changes: Changes) -> Awaitable[None] | None:
        if self._records is None:
            return self._owned.commit(changes)
        return self._commit_whole(self._records, changes.drain())

    async def _commit_whole(self, records: SortedRecords, batch: Batch) -> None:
        records.apply(batch)
        writes = {**dict.fromkeys(self._old_keys), **batch.writes, **dict(records.scan(""))}
        outcome = self._owned.commit(Batch(batch.cleared, writes, batch.wake_at))
        if outcome is not None:
            await outcome
        self._records = None

    def watch(self, on_command: Callable[[], None], on_lost: Callable[[Exception], None]) -> None:
        self._owned.watch(on_command, on_lost)

    def release(self) -> None:
        self._owned.release()
