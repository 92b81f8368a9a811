"""A group of sessions' batches, as the parameters of one statement."""

from __future__ import annotations

import asyncio
import contextlib
import struct
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from jianmu_core import StoreError
from jianmu_core.stores import Batch

STATEMENT = b"commit_group"
PREPARE = "PREPARE commit_group AS SELECT commit_batches($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"

# The server hangs up on a message of 1 GB, and that would cost every session of the lease.
MAX_BATCH_BYTES = 512 * 1024 * 1024
# A group takes no more batches past this size, which bounds the memory of both ends.
_GROUP_BYTES = 16 * 1024 * 1024

_BYTEA, _TEXT, _FLOAT8 = 17, 25, 701
_COLUMN_TYPES = (_TEXT, _FLOAT8, *[_TEXT] * 6, _BYTEA)
_array_head = struct.Struct("!5i").pack
_length = struct.Struct("!i").pack
_NULL = _length(-1)

Columns = tuple[list[bytes], ...]


class Commit(NamedTuple):
    """One session's batch. `done` is called on `loop`, with the error if there was one."""

    session_id: str
    columns: Columns
    size: int
    loop: asyncio.AbstractEventLoop
    done: Callable[[StoreError | None], None]


def encode(session_id: str, batch: Batch) -> tuple[Columns, int]:
    """A batch's items for each array of `commit_batches`, and their size in bytes."""
    name = _item(session_id.encode())
    wake = _NULL if batch.wake_at is None else _item(struct.pack("!d", batch.wake_at))
    prefixes = [_item(prefix.encode()) for prefix in batch.cleared]
    deleted, written, values = [], [], []
    for key, value in batch.writes.items():
        if value is None:
            deleted.append(_item(key.encode()))
        else:
            written.append(_item(key.encode()))
            values.append(_item(value))
    keys = prefixes + deleted + written
    size = sum(map(len, keys)) + len(name) * len(keys) + sum(map(len, values))
    if size > MAX_BATCH_BYTES:
        raise StoreError(f"A commit of {size:,} bytes is over the limit of {MAX_BATCH_BYTES:,}.")
    return (
        [name], [wake],
        [name] * len(prefixes), prefixes,
        [name] * len(deleted), deleted,
        [name] * len(written), written, values,
    ), size  # fmt: skip


def _item(data: bytes) -> bytes:
    return _length(len(data)) + data


def take_group(queue: list[Commit]) -> list[Commit]:
    """Remove from the front of *queue* the commits that can share a statement."""
    group: dict[str, Commit] = {}
    size = 0
    for commit in queue:
        if commit.session_id in group or size > _GROUP_BYTES:
            break
        group[commit.session_id] = commit
        size += commit.size
    del queue[: len(group)]
    return list(group.values())


def parameters(lease_id: int, group: list[Commit]) -> list[bytes]:
    """The arguments of `commit_batches`, in PostgreSQL's binary form."""
    arguments = [struct.pack("!q", lease_id)]
    for index, element_type in enumerate(_COLUMN_TYPES):
        items = [item for commit in group for item in commit.columns[index]]
        # One dimension, which may hold nulls, and whose first index is 1.
        arguments.append(_array_head(1, 1, element_type, len(items), 1) + b"".join(items))
    return arguments


def report(
    group: list[Commit], error: StoreError | None, here: asyncio.AbstractEventLoop | None = None
) -> None:
    """Tell each commit's own event loop how it ended. *here* is the caller's, if it has one."""
    by_loop = defaultdict(list)
    for commit in group:
        by_loop[commit.loop].append(commit)
    for loop, commits in by_loop.items():
        if loop is here:
            _finish(commits, error)
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_finish, commits, error)


def _finish(commits: list[Commit], error: StoreError | None) -> None:
    for commit in commits:
        commit.done(error)
