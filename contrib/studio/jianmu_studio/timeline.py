"""A timeline of bounded size: a lane for each box, in which marks too close to tell apart merge."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from jianmu_core.cli.kit import one_line
from jianmu_studio.log_index import Mark

MOST_LANES = 40
_STEPS = 100

Lane = tuple[str, str]
"""An id and a name."""


def timeline_of(
    marks: Iterable[Mark], lane_of: Callable[[str], Lane], window: float | None
) -> dict[str, Any]:
    """The marks of the last *window* seconds of activity, or all, by lane."""
    ordered = sorted(marks, key=lambda mark: mark.start)
    if not ordered:
        return {"start": 0, "end": 0, "lanes": []}
    end = max(mark.end for mark in ordered)
    start = ordered[0].start if window is None else max(ordered[0].start, end - window)
    step = (end - start) / _STEPS
    lanes: dict[Lane, list[dict[str, Any]]] = defaultdict(list)
    latest: dict[tuple[Lane, str], dict[str, Any]] = {}
    for mark in ordered:
        if mark.end < start:
            continue
        lane = lane_of(mark.agent_id)
        span = latest.get((lane, mark.kind))
        if span is not None and mark.start - span["end"] <= step:
            span["end"] = max(span["end"], mark.end)
            span["count"] += 1
            continue
        span = {"kind": mark.kind, "start": max(mark.start, start), "end": mark.end, "count": 1}
        span["label"] = one_line(mark.label, 60)
        latest[lane, mark.kind] = span
        lanes[lane].append(span)
    shown = [{"id": id_, "name": name, "spans": spans} for (id_, name), spans in lanes.items()]
    return {"start": start, "end": end, "lanes": shown[-MOST_LANES:]}
