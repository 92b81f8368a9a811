"""A job's events as MCP progress notifications."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Awaitable, Callable

from jianmu_core import USER, AgentEvent
from jianmu_core.cli import kit

_HEARTBEAT = 10.0
"""Many clients give a call up unless they hear from it now and then."""
_PAUSE = 0.05
_BACKLOG = 20


class Progress:
    """Describes what agents do. When they are quicker than the client, old lines are dropped."""

    def __init__(self, suggest: Callable[..., str]) -> None:
        self._suggest = suggest
        self._roles: dict[str | None, str] = {}
        self._lines: collections.deque[str] = collections.deque(maxlen=_BACKLOG)
        self._news = asyncio.Event()

    def add(self, line: str) -> None:
        """Queue a line."""
        self._lines.append(line)
        self._news.set()

    def handle(self, event: AgentEvent) -> None:
        """Queue a line for *event*, if a person would care. Contents stay out of it."""
        kind, payload = event.event_type, event.payload
        if kind == "agent_created":
            self._roles[event.agent_id] = payload["role"]
        who = self._roles.get(event.agent_id, event.agent_id)
        if kind == "agent_created":
            self.add(f"{who} started")
        elif kind == "agent_killed":
            self._roles.pop(event.agent_id, None)
        elif kind == "tool_started":
            self.add(f"{who} calls {payload['name']}")
        elif kind == "model_completed":
            self.add(f"{who} heard from its model")
        elif kind == "message_sent" and payload["to_agent_id"] == USER:
            self.add(f"{who}: {kit.one_line(payload['content'], 500)}")
        elif kind == "approval_requested":
            command = self._suggest("approve", payload["id"])
            line = f"{who} waits for a decision on {payload['name']}. To allow it: {command}"
            self.add(line)
            kit.say(line)

    async def report(self, send: Callable[[float, None, str], Awaitable[None]]) -> None:
        """Send the lines until cancelled, repeating the last one while nothing happens."""
        line = ""
        for count in itertools.count(1):
            if not self._lines:
                self._news.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT):
                        await self._news.wait()
            line = self._lines.popleft() if self._lines else line
            await send(count, None, kit.safe(line))
            await asyncio.sleep(_PAUSE)
