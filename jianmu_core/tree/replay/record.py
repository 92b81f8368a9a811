"""The calls of one node, kept until that node returns."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jianmu_core.contracts.errors import LimitError
from jianmu_core.tree.replay.arguments import Signature, Unsigned
from jianmu_core.tree.replay.call import AWAITED, SETTLED, Call

MAX_CALLS = 100_000
"""The most calls that one node may make before it returns or saves its progress."""

_INSTANT = 1e-6

PROGRESS = "progress"
RETURNED = "returned"
"""The kind of the progress of a node that has returned, and that no tick has seen yet."""


class CallRecord:
    """A call's key is its number. One inside call 3 is `3/N`, and an item of map 3 is `3.N`.

    The records inside a node's calls share its `changed` and `open`.
    """

    __slots__ = (
        "_epoch",
        "_mark",
        "_prefix",
        "calls",
        "changed",
        "dropped",
        "open",
        "parts",
        "progress",
        "size",
        "stored",
        "turns",
    )

    def __init__(self, mark: Callable[[], None]) -> None:
        self._mark = mark
        self._prefix = ""
        self._epoch = time.monotonic()
        self.calls: list[Call] = []
        """In the order in which they were first made."""
        self.parts: dict[str, Call] = {}
        """The asks of maps, which a map finds by itself."""
        self.progress: Call | None = None
        self.changed: dict[int | str, Call | None] = {}
        self.open: dict[int | str, Call] = {}
        """The calls that have begun or wait for a decision, and are not settled."""
        self.size = self.turns = 0
        self.stored = self.dropped = False

    def add(self, kind: str, target: str, signature: Signature | Unsigned, lane: str = "") -> Call:
        """Record a new call. It is stored with the next commit of its agent."""
        number = self.size
        if number >= MAX_CALLS:
            raise LimitError(
                f"A node made {MAX_CALLS:,} ctx calls without returning. Use ctx.map or "
                "ctx.save_progress, or split the work over several nodes."
            )
        self.size = number + 1
        key = f"{self._prefix}{number}" if self._prefix else number
        call = Call(self, key, kind, target, signature, self.turns, time.monotonic() - self._epoch)
        if lane:
            call.note_lane(lane)
        self.calls.append(call)
        self.changed[call.key] = call
        return call

    def add_part(self, key: str, kind: str, target: str) -> Call:
        """Record a call that another makes on its own behalf."""
        part = self.parts[key] = Call(self, key, kind, target)
        return part

    def inside(self, call: Call) -> CallRecord:
        """The record of the calls that are made inside *call*."""
        if (inner := call.inner) is None:
            call.set_inner(inner := CallRecord(self._mark))
            inner._prefix, inner.changed, inner.open = f"{call.key}/", self.changed, self.open
        return inner

    def save(self, call: Call) -> None:
        """Put *call*, as it is now, into the next commit."""
        if self.dropped:
            return
        self.changed[call.key] = call
        if call.state not in SETTLED:
            self.open[call.key] = call
        elif self.open:
            self.open.pop(call.key, None)
        self._mark()

    def take_changes(self) -> dict[int | str, Call | None]:
        """The calls to write with this commit, by key. None is for one to delete."""
        changes = self.changed.copy()
        self.stored = self.stored or bool(changes)
        self.changed.clear()
        return changes

    def close(self, call: Call) -> None:
        """Nothing waits for *call* any longer, although it is not settled."""
        if self.open.get(call.key) is call:
            del self.open[call.key]

    def remove(self, calls: Iterable[Call]) -> None:
        """Forget some of its calls, and those inside them."""
        gone = set(calls)
        self.calls = [call for call in self.calls if call not in gone]
        for call in gone:
            self.close_inside(call)
            self.changed[call.key] = None
            self.open.pop(call.key, None)

    def close_inside(self, call: Call) -> None:
        """Forget the calls that were made inside *call*."""
        if (inner := call.inner) is not None:
            inner.remove([*inner.calls, *inner.parts.values()])
            inner.dropped = True
            call.set_inner(None)

    def restart(self, progress: Any, kind: str = PROGRESS) -> None:
        """Replace the calls, of which the store must have none, with a node's progress."""
        saved = self.progress or Call(self, PROGRESS, kind, "")
        saved.hold_progress(kind, progress)
        self.progress, self.calls, self.changed = saved, [], {PROGRESS: saved}
        if self.parts:
            self.parts = {}
        self.size = self.turns = 0
        self._mark()

    def drop(self) -> None:
        """Its node has ended. Calls refer to their record, so this spares the collector."""
        for call in self.calls:
            if call.inner is not None:
                call.inner.drop()
        self.dropped, self.progress = True, None
        self.calls, self.parts, self.changed, self.open = [], {}, {}, {}

    @property
    def has_loose_calls(self) -> bool:
        """Whether any call has work to withdraw, or an outcome that its node never got."""
        for call in self.calls:
            if call.cancelled or (call.turn is None and call.kind in AWAITED):
                return True
        return bool(self.open)

    def take_turn(self, call: Call) -> tuple[int, float]:
        """The number and the time of the outcome of *call*, which is being handed over."""
        # It need not be committed before something that the node does next.
        self.changed[call.key] = call
        self.turns += 1
        return self.turns - 1, time.monotonic() - self._epoch

    def clock(self) -> float:
        """The seconds for which the node has run, without replays and the time between them."""
        return time.monotonic() - self._epoch

    def replayed_time(self) -> float:
        """The time of the last thing that a replay has to repeat."""
        calls = (call for call in self.calls if not call.optional)
        return max((max(call.made_at, call.handed_at) for call in calls), default=0.0)

    def set_clock(self) -> None:
        """Go on counting from just after `replayed_time`, also on a clock that is coarse."""
        self._epoch = time.monotonic() - self.replayed_time() - _INSTANT

    def returned(self) -> str | None:
        """The value of the status with which the node has returned, if that is recorded."""
        progress = self.progress
        return progress.value if progress is not None and progress.kind == RETURNED else None

    def walk(self) -> Iterator[Call]:
        """Every call, also the parts and those inside others."""
        yield from self.parts.values()
        for call in self.calls:
            yield call
            if call.inner is not None:
                yield from call.inner.walk()

    def load(self, rows: list[Any]) -> None:
        """Take over the stored forms of calls."""
        by_key: dict[str, Call] = {}
        for data in sorted(rows, key=lambda data: _numbers_in(data[0])):
            key = str(data[0])
            outer, _, own = key.rpartition("/")
            record = by_key[outer].record.inside(by_key[outer]) if outer else self
            call = by_key[key] = Call.from_json(record, data)
            if own == PROGRESS:
                record.progress = call
            elif "." in own:
                record.parts[key] = call
            else:
                record.calls.append(call)
                record.size = int(own) + 1
                record.turns = max(record.turns, call.since, _after(call.turn), _after(call.rank))
            if not call.settled:
                self.open[call.key] = call
        self.stored = True


def _after(turn: int | None) -> int:
    return 0 if turn is None else turn + 1


def _numbers_in(key: int | str) -> list[int]:
    return [] if key == PROGRESS else list(map(int, str(key).replace(".", "/").split("/")))
