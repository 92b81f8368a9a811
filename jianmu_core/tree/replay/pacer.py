"""Finding the moments at which a node has gone as far as it can.

A node's tasks and callbacks all carry its frame in their context, so the event loop's own queues
show whether any of them is due. asyncio has no public way to read those, or to move a timer.
On a loop that keeps them elsewhere, such as uvloop, a fixed number of passes stands in.
"""

from __future__ import annotations

import asyncio
import heapq
from contextvars import Context, ContextVar
from typing import Any, Protocol

CURRENT: ContextVar[Any] = ContextVar("jianmu_frame", default=None)
"""The frame in which code is running."""

NEAR = 0.005
"""A timer and an outcome that are closer than this cannot be put in order by their times alone."""

_MOST_PASSES = 32
"""After this many passes of the loop, a node counts as still, even if it has a task that spins."""


class Paced(Protocol):
    """What the pacer serves."""

    frame: Any

    def advance(self) -> None:
        """The node is still."""


class Pacer:
    """Looks at the loop once in each pass, for all the nodes of a session that wait for that."""

    def __init__(self) -> None:
        self._passes: dict[Paced, int] = {}

    def when_still(self, paced: Paced) -> None:
        """Call `paced.advance()` once nothing of its node is due."""
        if not self._passes:
            self._look_soon()
        self._passes.setdefault(paced, 0)

    def forget(self, paced: Paced) -> None:
        """Undo `when_still`."""
        self._passes.pop(paced, None)

    def _look_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._look, context=Context())

    def _look(self) -> None:
        due = getattr(asyncio.get_running_loop(), "_ready", None)
        # A copy, since other threads add to it.
        moving = None if due is None else {_frame_of(handle) for handle in due.copy()}
        waiting, self._passes = self._passes, {}
        still = []
        for paced, passes in waiting.items():
            if passes < _MOST_PASSES and (moving is None or paced.frame in moving):
                self._passes[paced] = passes + 1
            else:
                still.append(paced)
        if self._passes:
            self._look_soon()
        for paced in still:
            paced.advance()


def _frame_of(handle: Any) -> Any:
    return None if handle.cancelled() else handle._context.get(CURRENT)


def is_loop_still() -> bool:
    """Whether it is certain that nothing is due but the code that is running."""
    return not getattr(asyncio.get_running_loop(), "_ready", True)


def timers_by_frame() -> dict[Any, list[asyncio.TimerHandle]] | None:
    """The pending asyncio timers of each frame that has any. None if that cannot be known."""
    scheduled = getattr(asyncio.get_running_loop(), "_scheduled", None)
    if scheduled is None:
        return None
    timers: dict[Any, list[asyncio.TimerHandle]] = {}
    for timer in scheduled:
        if (frame := _frame_of(timer)) is not None:
            timers.setdefault(frame, []).append(timer)
    return timers


def gap_to_next_timer(frame: Any) -> float:
    """The seconds until the next asyncio timer of *frame*, or `NEAR` if that is longer."""
    loop = asyncio.get_running_loop()
    heap, now, gap = getattr(loop, "_scheduled", ()), loop.time(), NEAR
    places = [0]
    for place in places:
        if place < len(heap) and (wait := heap[place].when() - now) < gap:
            if _frame_of(heap[place]) is frame:
                gap = max(wait, 0.0)
            places += (2 * place + 1, 2 * place + 2)
    return gap


def move_timers(moves: list[tuple[Any, float]]) -> None:
    """Give pending timers new loop times. Their owners keep the handles, so those must stay."""
    for timer, when in moves:
        timer._when = when
    if moves:
        heapq.heapify(asyncio.get_running_loop()._scheduled)  # type: ignore[attr-defined]
