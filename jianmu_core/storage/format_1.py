"""From format 1 to 2, in which a recorded call has a signature and a turn.

Format 1 knew a call by its position among its node's calls, and kept neither its arguments nor the
order of outcomes. Such a call stays known that way until its node returns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from jianmu_core.contracts.codec import dumps, loads
from jianmu_core.contracts.stores import Record

_WHILE_UNSETTLED = ("token", "deadline", "retry_safe", "arguments", "approval_id", "raised_at")


def upgraded(records: Iterable[Record]) -> Iterator[Record]:
    """A session's records in format 2."""
    by_node: dict[str, list[Any]] = defaultdict(list)
    for key, raw in records:
        parts = key.split("/")
        if parts[0] == "data" and parts[2] == "call":
            by_node[key.rpartition("/")[0]].append(loads(raw))
        else:
            yield key, raw
    for prefix, rows in by_node.items():
        for row in _without_cleanup(rows):
            yield f"{prefix}/{row[0]}", dumps(_call(row))


def _without_cleanup(rows: list[Any]) -> list[Any]:
    """Calls that followed an error which is being retried were to be dropped on its success."""
    retried = [row[-1] for row in rows if len(row) > 5 and row[3] != "failed" and row[-1]]
    first = min((number for number in retried if number > 0), default=None)
    return [
        row
        for row in rows
        if first is None
        or row[0] == "progress"
        or int(str(row[0]).partition(".")[0]) < first
        or row[3] == "waiting"
    ]


def _call(row: list[Any]) -> list[Any]:
    key, kind, target, state, value, *rest = row
    fields = {name: each for name, each in zip(_WHILE_UNSETTLED, rest, strict=False) if each}
    fields.pop("raised_at", None)
    if rest and rest[3] is not None:
        fields["arguments"] = rest[3]
    fields["began"] = state == "done" or "token" in fields
    if type(key) is int:
        fields |= {"position": key, "is_unplaced": True}
    if kind == "map":
        target = target.rpartition(" over ")[0]
    if kind == "tool" and state == "started" and value is not None:
        fields["inline_result"], value = value, None
    return [key, kind, target, state, value, [None, None, ""], fields]
