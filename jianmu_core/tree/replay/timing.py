"""How fast a replay may go, and how long it waits for a node that does not move.

A replay normally takes no time. But asyncio's timers run in real time, and one that fired has to
be waited out again. Other timers must not be started early meanwhile, or they would fire although
they did not at first. So around such a timer, outcomes keep their first pace.
"""

from __future__ import annotations

import asyncio
import bisect
import math
from typing import Any, NamedTuple

from jianmu_core.tree.replay.call import Call
from jianmu_core.tree.replay.pacer import timers_by_frame
from jianmu_core.tree.replay.record import CallRecord

PATIENCE = 2.0
"""The seconds for which a node may wait on something that cannot be seen, such as a socket."""

_AT_ONCE = 0.001
"""What a node does within this time of an outcome is taken to follow from that outcome."""

_LONGEST_CHAIN = 3
"""How many timers in a row, each started by the one before, are waited out on their times alone."""


class _Timer(NamedTuple):
    """One of the node's asyncio timers."""

    recorded_time: float
    """When it is due, by the record's clock."""
    place: int
    """How many timers led up to it since the last outcome."""
    handle: asyncio.TimerHandle


class Timing:
    """The times of one replay."""

    def __init__(self, frame: Any, record: CallRecord) -> None:
        self._frame, self._record = frame, record
        self._now = asyncio.get_running_loop().time
        self._began = self._last_handed = self._last_moved = self._now()
        self._made: dict[Call, float] = {}
        self._handed: dict[Call, float] = {}
        self._last_recorded = 0.0
        self._timers: dict[int, _Timer] = {}
        self._chain = 0
        self._unprompted = _unprompted_moments(record)

    def delay_of(self, call: Call) -> float:
        """The seconds for which the next outcome should still be kept back."""
        return self._delay_for_pace(call) or self._delay_for_timers(call)

    def _delay_for_pace(self, call: Call) -> float:
        at = bisect.bisect_left(self._unprompted, call.handed_at)
        if at == len(self._unprompted):
            return 0.0
        timers, now = timers_by_frame(), self._now()
        due = [math.inf] if timers is None else [t.when() for t in timers.get(self._frame, ())]
        last_timer = max(due, default=now) - now
        to_be_in_step = last_timer - (self._unprompted[at] - call.handed_at)
        delay = min(self._first_pace(call) - self._now(), to_be_in_step) - _AT_ONCE
        return max(delay, 0.0)

    def _delay_for_timers(self, call: Call) -> float:
        """The seconds until the node's next timer, if that had fired before *call*'s outcome.

        A timer that ends an `asyncio.wait` cancels no call, so only its time shows that it fired.
        """
        if not self._frame.is_concurrent:
            return 0.0
        offset = self._last_recorded - self._last_moved
        pending = (timers_by_frame() or {}).get(self._frame, ())
        known, self._timers = self._timers, {}
        for timer in pending:
            new = _Timer(timer.when() + offset, self._chain, timer)
            self._timers[id(timer)] = known.get(id(timer), new)
        # A task that only sleeps in a loop must not be led through all its rounds.
        counted = (each for each in self._timers.values() if each.place < _LONGEST_CHAIN)
        first = min(counted, key=lambda each: each.recorded_time, default=None)
        if first is None or first.recorded_time >= call.handed_at:
            return 0.0
        self._last_handed, self._last_recorded = first.handle.when(), first.recorded_time
        self._last_moved, self._chain = self._last_handed, first.place + 1
        # The gap lets a later replay tell, too, that the timer came first.
        return max(self._last_handed - self._now(), 0.0) + 5 * _AT_ONCE

    def handed(self, call: Call) -> None:
        """The node has been given an outcome."""
        # Timers fire a little late, and that must not add up.
        self._last_handed = min(self._now(), self._first_pace(call))
        self._last_recorded, self._chain = call.handed_at, 0
        self._last_moved = self._now()
        self._handed[call] = self._last_moved - self._began

    def made(self, call: Call) -> None:
        """The node has made a call."""
        self._made[call] = self._now() - self._began

    def end(self) -> None:
        """The replay is over. Timers that it started go on, so its times are now the true ones."""
        if not self.has_timers():
            self._record.set_clock()
            return
        for call, made_at in self._made.items():
            call.retime(made_at, self._handed.get(call))
        self._record.set_clock(self._now() - self._began)

    def _first_pace(self, call: Call) -> float:
        return self._last_handed + call.handed_at - self._last_recorded

    def has_timers(self) -> bool:
        """Whether an asyncio timer may yet move the node on."""
        timers = timers_by_frame()
        return timers is None or self._frame in timers

    def patience_for(self, call: Call, was_made: bool) -> float:
        """The seconds to wait for the node to make *call*, or else to await or cancel it."""
        at = call.handed_at if was_made else call.made_at
        if (was_made and call.cancelled) or self.has_timers():
            # No timer that fired by then can be longer than the node had run.
            return PATIENCE + max(at, 0.0)
        return PATIENCE + (0.0 if was_made else 2 * max(at - self._last_recorded, 0.0))


def _unprompted_moments(record: CallRecord) -> list[float]:
    """When the node made or cancelled a call that no outcome had just prompted."""
    handed = {call.turn: call.handed_at for call in record.calls if call.turn is not None}
    turns = sorted(handed)

    def is_unprompted(moment: float, turn: int) -> bool:
        before = bisect.bisect_left(turns, turn)
        return moment - (handed[turns[before - 1]] if before else first) > _AT_ONCE

    first = min((call.made_at for call in record.calls), default=0.0)
    moments = [(call.made_at, call.since) for call in record.calls if call.is_required]
    moments += [(call.handed_at, call.turn or 0) for call in record.calls if call.cancelled]
    return sorted(moment for moment, turn in moments if is_unprompted(moment, turn))
