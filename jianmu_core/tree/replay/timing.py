"""A node's own asyncio timers during a replay.

A replay takes no time, so real timers would fire at the wrong points in it. They are put off, and
each is fired where the record's clock says that it first did. One that had not fired starts afresh
when the replay is over. On a loop whose timers cannot be seen, such as uvloop, they run in real
time, and outcomes keep their first pace instead.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any

from jianmu_core.tree.replay.call import ALONE, Call
from jianmu_core.tree.replay.pacer import NEAR, is_loop_still, move_timers, timers_by_frame
from jianmu_core.tree.replay.record import CallRecord

PATIENCE = 2.0
"""The seconds for which a node may wait on something that cannot be seen, such as a socket."""

_AT_ONCE = 0.001
"""What a node does within this time of an outcome is taken to follow from that outcome."""
_PUT_OFF = 1e6
_LONGEST_CHAIN = 16
"""How many timers in a row, each started by the one before, are fired on their times alone."""


@dataclass(slots=True)
class _Timer:
    handle: asyncio.TimerHandle
    length: float
    due: float
    """By the record's clock."""
    place_in_chain: int


class Timing:
    """The clock of one replay."""

    def __init__(self, frame: Any, record: CallRecord) -> None:
        self._frame, self._record = frame, record
        self._real_time = asyncio.get_running_loop().time
        self._now = 0.0
        """The record's time of the last outcome or timer that moved the node."""
        self._moved_at = self._real_time()
        self._timers: dict[int, _Timer] = {}
        self._chain = 0
        self._are_put_off = True
        self._restarts = list(record.calls[0].timer_restarts)
        self._keep_pace_until = 0.0 if timers_by_frame() is not None else _last_unprompted(record)

    def delay_of(self, call: Call) -> float:
        """The seconds for which the next outcome should still be kept back."""
        if call.handed_at >= self._keep_pace_until:
            return 0.0
        return max(self._moved_at + call.handed_at - self._now - self._real_time() - _AT_ONCE, 0.0)

    def may_be_overtaken(self, call: Call) -> bool:
        """Whether a task that makes no calls may have to go first, as it did while *call* ran."""
        return call.handed_at - call.made_at > _AT_ONCE and not is_loop_still()

    def timer_before(self, call: Call) -> _Timer | None:
        """The node's next timer, if it had fired before the outcome of *call* was handed over."""
        gap = 0.0 if call.batch == ALONE else call.timer_gap
        timers = (
            each for each in self._look(call.handed_at) if each.place_in_chain < _LONGEST_CHAIN
        )
        first = min(timers, key=_due, default=None)
        return first if first and first.due < call.handed_at + gap - NEAR / 2 else None

    def timer_behind(self, call: Call, was_made: bool) -> _Timer | None:
        """The node's next timer, if that may be what led it to make, await or cancel *call*."""
        moment = call.handed_at if was_made else call.made_at
        first = min(self._look(moment), key=_due, default=None)
        return first if first and first.due < moment + NEAR else None

    def fire(self, timer: _Timer) -> None:
        """Have the loop run *timer* in its next pass, with those that were due at the same time."""
        together = [each for each in self._timers.values() if each.due < timer.due + _AT_ONCE]
        for each in together:
            del self._timers[id(each.handle)]
        self._now, self._moved_at = max(self._now, timer.due), self._real_time()
        self._chain = timer.place_in_chain + 1
        just_now = self._moved_at - _AT_ONCE
        move_timers([(each.handle, just_now + each.due - timer.due) for each in together])

    def handed(self, call: Call) -> None:
        """The node has been given an outcome."""
        self._now, self._moved_at, self._chain = call.handed_at, self._real_time(), 0

    def _look(self, moment: float) -> list[_Timer]:
        """The node's timers, as they stand on the way to the record's time *moment*."""
        known, self._timers = self._timers, {}
        moved = []
        for handle in (timers_by_frame() or {}).get(self._frame, ()):
            timer = known.get(id(handle))
            if timer is None:
                length = handle.when() - self._moved_at
                timer = _Timer(handle, length, self._now + length, self._chain)
            if id(handle) not in known or not self._are_put_off:
                moved.append((handle, self._moved_at + _PUT_OFF))
            self._timers[id(handle)] = timer
        move_timers(moved)
        self._are_put_off = True
        while self._restarts and self._restarts[0] < moment:
            restarted_at = self._restarts.pop(0)
            for timer in self._timers.values():
                timer.due = restarted_at + timer.length
        return list(self._timers.values())

    def let_timers_run(self) -> None:
        """Start the node's timers afresh, in real time."""
        if self._are_put_off:
            self._are_put_off, now = False, self._real_time()
            move_timers([(each.handle, now + each.length) for each in self._timers.values()])

    def end(self) -> None:
        """The replay is over. A later one must know that its timers started afresh here."""
        record = self._record
        record.set_clock()
        now = record.replayed_time()
        has_timers = bool(self._look(now))
        self.let_timers_run()
        first = record.calls[0]
        restarts = [each for each in first.timer_restarts if each < now] + [now] * has_timers
        if restarts != list(first.timer_restarts):
            first.note_timer_restarts(restarts)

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
        return PATIENCE + (0.0 if was_made else 2 * max(at - self._now, 0.0))


def _due(timer: _Timer) -> float:
    return timer.due


def _last_unprompted(record: CallRecord) -> float:
    """When the node last made or cancelled a call that no outcome had just prompted."""
    handed = {call.turn: call.handed_at for call in record.calls if call.turn is not None}
    moments = [(call.made_at, call.since) for call in record.calls if call.is_required]
    moments += [(call.handed_at, call.turn or 0) for call in record.calls if call.cancelled]
    unprompted = (at for at, turn in moments if at - handed.get(turn - 1, 0.0) > _AT_ONCE)
    return max(unprompted, default=0.0)
