"""What the clients of one process share: rate limits, connections and what servers refused."""

from __future__ import annotations

import asyncio
import functools
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar


class RateLimit:
    """When the next request may go. Safe to share between threads."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._sent: deque[float] = deque()
        self._paused_until = -math.inf

    def pause(self, seconds: float) -> None:
        """Let nothing go for *seconds*."""
        with self._lock:
            self._paused_until = max(self._paused_until, self._clock() + seconds)

    def take(self, rpm: int | None) -> float:
        """Count a request and return 0, or return the seconds to wait before asking again."""
        with self._lock:
            now = self._clock()
            while self._sent and self._sent[0] + 60 <= now:
                self._sent.popleft()
            opens = self._paused_until
            if rpm is not None and len(self._sent) >= rpm:
                opens = max(opens, self._sent[-rpm] + 60)
            if opens > now:
                return opens - now
            self._sent.append(now)
            return 0


@dataclass
class Endpoint:
    """What is known of one model at one URL under one key."""

    limit: RateLimit = field(default_factory=RateLimit)
    has_answered: bool = False
    refused: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=4096)
def shared_endpoint(provider: str, url: str, model: str, key: str) -> Endpoint:
    """The process's one record of this model."""
    return Endpoint()


class Connection:
    """An SDK client, which costs milliseconds to make, for all its users on one event loop."""

    _open: ClassVar[dict[tuple[Any, ...], Connection]] = {}

    def __init__(self, key: tuple[Any, ...], make: Callable[[], Any]) -> None:
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.queues: dict[tuple[str, int | None], asyncio.Lock] = {}
        # Importing an SDK takes up to a second, for which the other agents must not stop.
        self.sdk = asyncio.ensure_future(asyncio.to_thread(make))
        self._lifetime = self._live(key)

    @classmethod
    async def shared(cls, user: object, settings: Any, make: Callable[[], Any]) -> Connection:
        key = (asyncio.get_running_loop(), settings)
        if key not in cls._open:
            cls._open[key] = cls(key, make)
            await anext(cls._open[key]._lifetime)
        cls._open[key].users.add(user)
        return cls._open[key]

    @classmethod
    async def release(cls, user: object) -> None:
        for (loop, _), connection in cls._open.copy().items():
            if loop is asyncio.get_running_loop() and user in connection.users:
                connection.users.discard(user)
                if not connection.users:
                    await connection._lifetime.aclose()

    async def _live(self, key: tuple[Any, ...]) -> AsyncGenerator[None]:
        """A loop closes its generators as it ends, so a client nobody closed leaks no socket."""
        try:
            yield
        finally:
            del self._open[key]
            await asyncio.wait([self.sdk])
            if not self.sdk.cancelled() and self.sdk.exception() is None:
                await self.sdk.result().close()
