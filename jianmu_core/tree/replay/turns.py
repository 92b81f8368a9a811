"""Handing a node the outcomes of its calls, one at a time.

Each is handed over only when the node has gone as far as it can with the one before. That holds
live as well as in a replay, so the order of outcomes is all that a replay needs to lead `gather`,
`wait` or a `TaskGroup` the same way again.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import math
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol

from jianmu_core.tree.replay.call import ALONE, IN_HANDLER, Call, Missed
from jianmu_core.tree.replay.matching import Replay
from jianmu_core.tree.replay.pacer import Pacer, gap_to_next_timer
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.replay.timing import Timing

_BACKLOG = 32
"""Past this many, ready outcomes go together, so that a busy loop cannot keep them waiting."""


class Attempt(Protocol):
    """The frame whose outcomes are handed over."""

    record: CallRecord
    task: asyncio.Task[Any]
    awaited: dict[Call, asyncio.Task[Any]]
    is_concurrent: bool
    is_rehearsal: bool

    def set_busy(self, busy: bool) -> None: ...

    def diverge(self, expected: Call, instead: str, missed: Missed = "call") -> Any: ...

    def end(self, result: Any, error: BaseException | None) -> None: ...


class Turns:
    """The order of one attempt's outcomes."""

    def __init__(self, frame: Attempt, pacer: Pacer, replay: Replay | None) -> None:
        self.frame = frame
        self._pacer = pacer
        self._replay = replay
        self._script: deque[Call] = deque() if replay is None else replay.script
        """Outcomes whose turn is fixed: recorded ones, and then cancellations as they happen."""
        self._ready: list[tuple[float, int, Call]] = []
        self._arrivals = itertools.count()
        self._receivers: dict[Call, asyncio.Future[None]] = {}
        self._cancelled_again: set[Call] = set()
        self._kept_back: dict[Call, asyncio.Future[None]] = {}
        """Calls that may not act until the replay is over."""
        self._timing = None if replay is None else Timing(frame, frame.record)
        self._alarm: asyncio.TimerHandle | None = None
        self._is_busy = self._is_closed = False
        self._set_busy(replay is not None)

    @property
    def is_replaying(self) -> bool:
        """Whether calls that would act are still kept back."""
        return self._replay is not None

    # The node's side.

    def passes_alone(self, call: Call) -> bool:
        """Hand over the outcome of the only call that the node's own task awaits, if it is due."""
        if self._replay is None:
            if self._script or self._receivers:
                return False
            call.hand_over(ALONE)
            return True
        timing, is_next = self._timing, call.batch == ALONE and self._script[0] is call
        if timing is None or not is_next or self._replay.missing(call.turn):
            return False
        if timing.may_be_overtaken(call) or timing.delay_of(call) or timing.timer_before(call):
            return False
        self._hand_next()
        return True

    def expect(self, call: Call) -> asyncio.Future[None]:
        """A future that ends when it is the turn of a call that is settled, or was cancelled."""
        future = self._receivers[call] = self._new_future()
        if call.turn is None:
            heapq.heappush(self._ready, (_urgency(call), next(self._arrivals), call))
        self.moved()
        return future

    async def until_live(self, call: Call) -> None:
        """Wait until the replay is over."""
        self._kept_back[call] = future = self._new_future()
        self.moved()
        try:
            await future
        finally:
            self._kept_back.pop(call, None)

    async def cancelled(self, call: Call, cancellation: BaseException, was_recorded: bool) -> None:
        """Record that the node cancelled *call*, and wait until it may be told."""
        replay = self._replay
        if was_recorded and not (replay and call.cancelled):
            awaited = None if replay is None or replay.is_used_up else replay.expected()
            if replay and awaited and (awaited.cancelled or awaited.unwinding):
                # A timer ran out while the replay waited for clean-up, which may never come.
                self._give_up(replay, awaited, awaited not in replay.unmade)
            else:
                self.frame.diverge(call, "it cancelled that call, which had had its outcome")
            return
        if replay is not None and was_recorded:
            replay.due -= 1
            call.note_error(cancellation)
        elif replay is not None and not replay.is_used_up:
            # The first attempt had cancelled it before it could notice.
            return
        else:
            call.cancel(cancellation, gap_to_next_timer(self.frame))
            self._script.append(call)
        self._cancelled_again.add(call)
        while call in self._cancelled_again and not self._is_closed:
            # A second cancellation, such as an outer time-out's, changes nothing.
            with contextlib.suppress(asyncio.CancelledError):
                await self.expect(call)

    def withdraw(self, call: Call) -> None:
        """Nobody awaits *call* any longer."""
        self._receivers.pop(call, None)

    def moved(self) -> None:
        """The node has done something, so the next outcome may be due."""
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        if (self._receivers or self._replay is not None) and not self._is_closed:
            self._follow()

    def close(self, go_on: bool = False) -> None:
        """No more outcomes are handed over. Calls that were kept back *go_on*, or are cancelled."""
        if self._timing is not None:
            self._timing.let_timers_run()
        self._is_closed, self._replay, self._timing = True, None, None
        self.moved()
        self._pacer.forget(self)
        if go_on:
            self._let_calls_act()
        for future in (*self._receivers.values(), *self._kept_back.values()):
            future.cancel()
        self._set_busy(False)

    def _new_future(self) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        if self._is_closed:
            future.cancel()
        return future

    # The pacer's side.

    def advance(self) -> None:
        """The node is still: hand it its next outcome, or find out why there is none."""
        if self._is_closed:
            return
        replay = self._replay
        if replay is not None and replay.is_used_up and self.frame.is_rehearsal:
            self.frame.end(None, None)
        elif self._script:
            self._advance_script()
        elif self._hand_ready(only_unordered=replay is not None and not replay.is_used_up):
            self._follow()
        elif replay is None:
            self._set_busy(False)
        elif replay.is_used_up:
            self._go_live()
        else:
            self._wait_for_node(replay)

    def _advance_script(self) -> None:
        first, replay = self._script[0], self._replay
        if not self._can_hand(first) or (replay is not None and replay.missing(first.turn)):
            assert replay is not None
            self._wait_for_node(replay)
        elif self._timing is not None and (delay := self._timing.delay_of(first)):
            self._set_alarm(delay, self.moved)
        elif self._timing is not None and (timer := self._timing.timer_before(first)):
            self._timing.fire(timer)
            self._follow()
        else:
            is_backlog = first.cancelled and len(self._cancelled_again) > _BACKLOG
            self._hand_next()
            while self._script and self._can_hand(following := self._script[0]):
                is_with_first = first.batch == first.turn == following.batch
                if not (is_with_first or (is_backlog and following.cancelled)):
                    break
                self._hand_next()
            self._follow()

    def _can_hand(self, call: Call) -> bool:
        is_awaited = call in self._receivers and not self._receivers[call].done()
        return call in self._cancelled_again if call.cancelled else is_awaited

    def _hand_next(self) -> None:
        call = self._script.popleft()
        if self._replay is not None:
            self._replay.due -= not call.cancelled
        if self._timing is not None:
            self._timing.handed(call)
        self._cancelled_again.discard(call)
        self._release(call)

    def _hand_ready(self, only_unordered: bool) -> bool:
        """Give the outcomes that have no turn yet the next ones, and say whether there was any."""
        ready, record = self._ready, self.frame.record
        batch = record.turns if len(ready) > _BACKLOG else None
        has_handed = False
        while ready and not (only_unordered and ready[0][0] >= 0):
            call = heapq.heappop(ready)[2]
            if call.turn is None and self._can_hand(call):
                if not only_unordered:
                    self._end_timing()
                call.hand_over(batch, gap_to_next_timer(self.frame))
                self._release(call)
                has_handed = True
                if batch is None:
                    break
        return has_handed

    def _release(self, call: Call) -> None:
        frame, future = self.frame, self._receivers.pop(call, None)
        if future is not None and not future.done():
            future.set_result(None)
        if len(frame.awaited) == 1 and frame.awaited.get(call) is frame.task:
            frame.is_concurrent = False

    def _go_live(self) -> None:
        self._end_timing()
        self._replay = None
        self._let_calls_act()
        self._follow()

    def _end_timing(self) -> None:
        if self._timing is not None:
            self._timing.end()
            self._timing = None

    def _let_calls_act(self) -> None:
        for future in self._kept_back.values():
            if not future.done():
                future.set_result(None)

    def _wait_for_node(self, replay: Replay) -> None:
        """The record wants something that the node has not done. It may yet, or never."""
        assert self._timing is not None
        frame, expected = self.frame, replay.expected()
        was_made = expected not in replay.unmade
        if timer := self._timing.timer_behind(expected, was_made):
            self._timing.fire(timer)
            self.moved()
            return
        self._timing.let_timers_run()
        if not frame.awaited or self._alarm is not None:
            return
        is_certain = (
            not (was_made or expected.lane.strip(IN_HANDLER) or frame.is_concurrent)
            and frame.task in frame.awaited.values()
            and not any(call.cancelled for call in frame.awaited)
            and not self._timing.has_timers()
        )
        patience = 0.0 if is_certain else self._timing.patience_for(expected, was_made)
        self._set_alarm(patience, lambda: self._give_up(replay, expected, was_made))

    def _give_up(self, replay: Replay, expected: Call, was_made: bool) -> None:
        new = [call for call in self._kept_back if call not in replay.recorded]
        alike = [call for call in new if call.has_name_of(expected)]
        if new:
            text = f"it made the call {(alike or new)[0]}"
        elif was_made:
            text = f"it did not {'cancel' if expected.cancelled else 'await'} that call"
        else:
            text = f"it waited for {next(iter(self.frame.awaited), 'something else')}"
        self.frame.diverge(expected, text, "arguments" if alike else "call")

    def _set_alarm(self, delay: float, callback: Callable[[], None]) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_later(delay, callback, context=Context())

    def _follow(self) -> None:
        self._set_busy(True)
        self._pacer.when_still(self)

    def _set_busy(self, busy: bool) -> None:
        if busy != self._is_busy:
            self._is_busy = busy
            self.frame.set_busy(busy)


def _urgency(call: Call) -> float:
    """Where an outcome with no turn goes among those that are ready."""
    if call.position is not None:
        # Format 1 kept no order, so it is due as soon as it is asked for.
        return -1
    if call.rank is not None:
        return call.rank
    # A result that came before a restart was in time, even if its deadline has passed since.
    return math.inf if call.kind == "timeout" else sys.maxsize
