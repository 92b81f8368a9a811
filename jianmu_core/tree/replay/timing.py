"""How fast a replay may go, and how long it waits for a node that does not move.

A replay normally takes no time. But asyncio's timers run in real time, and one that fired has to
be waited out again. Other timers must not be started early meanwhile, or they would fire although
they did not at first. So around such a timer, outcomes keep their first pace.
"""

from __future__ import annotations

import asyncio
import bisect
import math
from typing import Any

from jianmu_core.tree.replay.call import Call
from jianmu_core.tree.replay.pacer import own_timers
from jianmu_core.tree.replay.record import CallRecord

PATIENCE = 2.0
"""The seconds for which a node may wait on something that cannot be seen, such as a socket."""

_AT_ONCE = 0.001
"""What a node does within this time of an outcome is taken to follow from that outcome."""


class Timing:
    """The times of one replay."""

    def __init__(self, frame: Any, record: CallRecord) -> None:
        self._frame, self._record = frame, record
        self._now = asyncio.get_running_loop().time
        self._began = self._last_handed = self._now()
        self._made: dict[Call, float] = {}
        self._handed: dict[Call, float] = {}
        self._last_recorded = 0.0
        self._unprompted = _unprompted_moments(record)

    def delay_of(self, call: Call) -> float:
        """The seconds for which the next outcome should still be kept back."""
        at = bisect.bisect_left(self._unprompted, call.handed_at)
        if at == len(self._unprompted):
            return 0.0
        timers = own_timers()
        last_timer = math.inf if timers is None else timers.get(self._frame, 0.0)
        to_be_in_step = last_timer - (self._unprompted[at] - call.handed_at)
        delay = min(self._first_pace(call) - self._now(), to_be_in_step) - _AT_ONCE
        return max(delay, 0.0)

    def handed(self, call: Call) -> None:
        """The node has been given an outcome."""
        # Timers fire a little late, and that must not add up.
        self._last_handed = min(self._now(), self._first_pace(call))
        self._last_recorded = call.handed_at
        self._handed[call] = self._now() - self._began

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
        timers = own_timers()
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
