"""Parked agents with an `EternalGuard` that has to be asked from time to time."""

from __future__ import annotations

import asyncio
from contextvars import Context
from typing import TYPE_CHECKING

from jianmu_core.tree.guards import has_fallen
from jianmu_core.tree.wakeups import SLOWEST_POLL

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host


class Guarded:
    """Asking a condition is no tick and no commit, so such an agent still counts as idle."""

    def __init__(self) -> None:
        self.hosts: dict[Host, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, host: Host) -> None:
        """Tick *host* once one of its guards has fallen."""
        self.hosts[host] = None
        self.arm()

    def forget(self, host: Host) -> None:
        """Undo `watch`."""
        self.hosts.pop(host, None)

    def arm(self) -> None:
        """Have the running loop ask soon."""
        if self._timer is None and self.hosts:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(SLOWEST_POLL, self._ask, context=Context())

    def stop(self) -> None:
        """Cancel the loop's callback."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ask(self) -> None:
        self._timer = None
        for host in list(self.hosts):
            if not host.gated and has_fallen(host.runner):
                self.forget(host)
                host.signal()
        self.arm()
