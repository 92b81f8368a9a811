"""Parked agents with an `EternalGuard` that has to be asked from time to time."""

from __future__ import annotations

import asyncio
from contextvars import Context

from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.tree.guards import has_fallen
from jianmu_core.tree.wakeups import SLOWEST_POLL


class Guarded:
    """Asking a condition is no tick and no commit, so such an agent still counts as idle."""

    def __init__(self) -> None:
        self.agents: dict[Agent, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, agent: Agent) -> None:
        """Tick *agent* once one of its guards has fallen."""
        self.agents[agent] = None
        self.arm()

    def forget(self, agent: Agent) -> None:
        """Undo `watch`."""
        self.agents.pop(agent, None)

    def arm(self) -> None:
        """Have the running loop ask soon."""
        if self._timer is None and self.agents:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(SLOWEST_POLL, self._ask, context=Context())

    def stop(self) -> None:
        """Cancel the loop's callback."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ask(self) -> None:
        self._timer = None
        for agent in list(self.agents):
            if not agent.gated and has_fallen(agent.runner):
                self.forget(agent)
                agent.signal()
        self.arm()
