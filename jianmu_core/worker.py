"""A worker: it opens the sessions of a store that have work, and closes them when they are idle."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection
from typing import Any, Protocol, runtime_checkable

from jianmu_core import (
    AgentRuntime,
    ConfigError,
    MessageStore,
    OwnershipLostError,
    SessionOwnedError,
    StoreError,
    check_count,
    check_seconds,
    checked_store,
    describe_error,
)

__all__ = ["DEFAULT_LINGER", "DEFAULT_MAX_SESSIONS", "WorkQueue", "Worker"]

DEFAULT_MAX_SESSIONS = 100
DEFAULT_LINGER = 1.0

# A claim takes a few trips of the event loop. Keeping it small lets a worker whose loop is busy
# fall behind the others, and that is what spreads the load.
_CLAIM_SIZE = 4
_POLL = 0.2
_SHORTEST_PAUSE = 0.01
_STORE_RETRY = 0.5
_FIRST_CHECK, _SLOWEST_CHECK = 0.01, 0.25
# A timer this close keeps its session open. A worker that is full is stricter.
_NEAR, _NEAR_WHEN_FULL = 5.0, 1.0
_FIRST_REST, _LONGEST_REST = 1.0, 60.0
_MOST_RESTING = 1000

logger = logging.getLogger("jianmu.worker")


@runtime_checkable
class WorkQueue(Protocol):
    """What a store may offer, so that workers need not poll it or race for the same sessions."""

    def claim_work(self, limit: int, skip: Collection[str]) -> tuple[list[str], float | None]:
        """Up to *limit* sessions with work, and the seconds until another is due, if any is.

        Those in *skip* count for neither. For a while, the sessions are given to no other caller.
        """

    def watch_work(self, on_work: Callable[[], None]) -> None:
        """Ask to be called, from any thread, when `claim_work` may have a new answer."""


class _Polling:
    """The queue of a store that has none."""

    def __init__(self, store: MessageStore) -> None:
        self._store = store

    def claim_work(self, limit: int, skip: Collection[str]) -> tuple[list[str], float | None]:
        due = self._store.sessions_with_work(limit + len(skip))
        return [name for name in due if name not in skip][:limit], _POLL

    def watch_work(self, on_work: Callable[[], None]) -> None:
        return None


class _Failures:
    """Sessions that failed here, and are left alone for longer each time."""

    def __init__(self) -> None:
        self._rests: dict[str, tuple[float, float]] = {}
        """The end and the length of each one's latest rest."""

    def add(self, session_id: str) -> float:
        _, last = self._rests.get(session_id, (0, _FIRST_REST / 2))
        rest = min(2 * last, _LONGEST_REST)
        self._rests[session_id] = (time.monotonic() + rest, rest)
        return rest

    def resting(self) -> dict[str, float]:
        """The seconds that each has left. One that has stopped failing is forgotten."""
        now = time.monotonic()
        self._rests = {
            name: rest for name, rest in self._rests.items() if now < rest[0] + _LONGEST_REST
        }
        return {name: end - now for name, (end, _) in self._rests.items() if now < end}


class _Stirring:
    """Notices work that begins and ends between two looks at a session.

    It listens for one event after each look, since a subscriber makes every event cost more.
    """

    def __init__(self, runtime: AgentRuntime) -> None:
        self._bus = runtime.event_bus
        self._listen()

    def _listen(self) -> None:
        self._seen = False
        self._unsubscribe = self._bus.subscribe(self._see)

    def _see(self, _event: object) -> None:
        self._seen = True
        self._unsubscribe()

    def since_last_look(self) -> bool:
        if seen := self._seen:
            self._listen()
        return seen


class Worker:
    """Hosts up to *max_sessions* sessions of *store*, each as an `AgentRuntime` with *options*.

    A session is closed once it has been idle for *linger* seconds, or sooner if room is short.
    """

    def __init__(
        self,
        store: MessageStore,
        *,
        max_sessions: int = DEFAULT_MAX_SESSIONS,
        linger: float = DEFAULT_LINGER,
        **options: Any,
    ) -> None:
        if isinstance(store, str):
            raise ConfigError("A worker takes a store object. open_store(url) gives one.")
        checked_store(store)
        check_count("max_sessions", max_sessions)
        check_seconds("linger", linger)
        if "session_id" in options or options.get("auto_start") is False:
            raise ConfigError("A worker chooses session_id itself, and needs auto_start.")
        self.max_sessions = max_sessions
        self.status = "starting"
        """Then `"ok"`, `"store failing"`, `"draining"` or `"stopped"`."""
        self._queue = store if isinstance(store, WorkQueue) else _Polling(store)
        self._linger = linger
        self._options = {**options, "store": store}
        self._hosted: dict[str, asyncio.Task[None]] = {}
        self._failures = _Failures()
        self._look_again = asyncio.Event()
        self._draining = asyncio.Event()

    @property
    def sessions(self) -> list[str]:
        """The sessions that are hosted now."""
        return list(self._hosted)

    @property
    def failing(self) -> list[str]:
        """The sessions that failed here, and wait to be tried again."""
        return list(self._failures.resting())

    async def run(self) -> None:
        """Work until cancelled. Then let effects in flight end, and hand every session over."""
        # A mistake in the options ends the worker now, rather than failing each session later.
        await AgentRuntime(**self._options).close_async()
        loop = asyncio.get_running_loop()
        # New ones for each run: an earlier run has left these set, or tied to its event loop.
        self._look_again, self._draining = asyncio.Event(), asyncio.Event()

        def on_work() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._look_again.set)

        self._queue.watch_work(on_work)
        try:
            while True:
                self._look_again.clear()
                if (pause := await self._take_work()) != 0:
                    await _wait(self._look_again, pause)
        finally:
            self.status = "draining"
            self._draining.set()
            if self._hosted:
                logger.info("Handing over %d session(s).", len(self._hosted))
                await asyncio.wait(self._hosted.values())
            self.status = "stopped"

    async def _take_work(self) -> float | None:
        """Begin hosting what is due. Returns the seconds after which to look again unprompted."""
        resting = self._failures.resting()
        pauses = list(resting.values())
        room = self.max_sessions - len(self._hosted)
        if room and len(resting) < _MOST_RESTING:
            limit = min(room, _CLAIM_SIZE)
            names, pause = await self._claim(limit, {*resting, *self._hosted})
            for name in names:
                self._hosted[name] = asyncio.create_task(self._host(name), name=f"session {name}")
            if len(names) == limit:
                return 0
            if pause is not None:
                # One that is due and was not given is locked for a moment by someone else.
                pauses.append(max(pause, _SHORTEST_PAUSE))
        return min(pauses, default=None)

    async def _claim(self, limit: int, skip: set[str]) -> tuple[list[str], float | None]:
        try:
            claimed = await asyncio.to_thread(self._queue.claim_work, limit, skip)
        except StoreError as error:
            if self.status != "store failing":
                logger.warning("The store is failing, and is being retried: %s", error)
            self.status = "store failing"
            await asyncio.sleep(_STORE_RETRY)
            return [], 0
        if self.status == "store failing":
            logger.info("The store works again.")
        self.status = "ok"
        return claimed

    async def _host(self, session_id: str) -> None:
        try:
            async with AgentRuntime(**self._options, session_id=session_id) as runtime:
                logger.debug("Opened session %r.", session_id)
                await self._until_idle(runtime)
            logger.debug("Closed session %r.", session_id)
        except (SessionOwnedError, OwnershipLostError):
            logger.debug("Session %r is left to another owner.", session_id)
        except Exception as error:
            logger.error(
                "Session %r failed, and is left alone for %g s: %s",
                session_id,
                self._failures.add(session_id),
                describe_error(error),
            )
        finally:
            del self._hosted[session_id]
            self._look_again.set()

    async def _until_idle(self, runtime: AgentRuntime) -> None:
        delay, worked, busy_at = _FIRST_CHECK, False, time.monotonic()
        stirring = _Stirring(runtime)
        while not self._draining.is_set():
            if stirring.since_last_look():
                worked, busy_at = True, time.monotonic()
            full = len(self._hosted) >= self.max_sessions
            work_at = runtime.next_work_at()
            if work_at is not None and work_at < time.time() + (_NEAR_WHEN_FULL if full else _NEAR):
                worked, busy_at = True, time.monotonic()
            elif not worked:
                # The store said that it was due, and will say so again at once: its clock is
                # ahead of ours. Waiting keeps that from becoming a spin.
                if time.monotonic() - busy_at >= _FIRST_REST:
                    return
            elif full or time.monotonic() - busy_at >= self._linger:
                return
            await _wait(self._draining, delay)
            delay = min(delay * 1.5, _SLOWEST_CHECK)


async def _wait(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
