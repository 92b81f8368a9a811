"""Whether a session is open, closing or stopped, and the callers who must hear if it stops."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any


class Lifetime:
    """Every part of a session reads this. Only the session itself moves it on."""

    def __init__(self, session_id: str, stop: Callable[[BaseException], None]) -> None:
        self.session_id = session_id
        self.stop = stop
        """End the session at once, as a crash would."""
        self.loop: asyncio.AbstractEventLoop | None = None
        self.closing = False
        """No agent is ticked any more, and no new call acts."""
        self.stopped: BaseException | None = None
        """What every further call raises."""
        self._waiters: list[asyncio.Future[Any]] = []
        self._tidy_above = 16

    def move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        """The session runs on *loop* from now on."""
        self.loop = loop

    def begin_closing(self) -> None:
        """Stop ticking agents."""
        self.closing = True

    def mark_stopped(self, error: BaseException) -> None:
        """Have every further call raise *error*."""
        self.stopped, self.closing = error, True

    def open_for_trial(self) -> None:
        """Let a stopped session's nodes run. It is still closing, so no call of theirs acts."""
        self.stopped, self.loop = None, asyncio.get_running_loop()

    def fail_waiters(self, error: BaseException) -> None:
        """Give *error* to all who still wait."""
        for future in self._waiters:
            if not future.done():
                future.set_exception(error)

    def check(self) -> None:
        """Raise if the session has stopped."""
        if self.stopped is not None:
            raise self.stopped

    def new_waiter(self) -> asyncio.Future[Any]:
        """A future that gets the error if the session stops first."""
        future = asyncio.get_running_loop().create_future()
        self.protect(future)
        return future

    def protect(self, future: asyncio.Future[Any]) -> None:
        """Give *future* the error if the session stops first."""
        if self.stopped is not None:
            future.set_exception(self.stopped)
            return
        if len(self._waiters) > self._tidy_above:
            self._waiters = [each for each in self._waiters if not each.done()]
            self._tidy_above = 2 * len(self._waiters) + 16
        self._waiters.append(future)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """For callbacks of the loop, whose errors would otherwise leave waiters hanging."""
        try:
            yield
        except Exception as error:
            self.stop(error)


def resolve(future: asyncio.Future[None]) -> None:
    """End a wait, unless its caller has gone."""
    if not future.done():
        future.set_result(None)
