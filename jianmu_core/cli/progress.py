"""Showing a team's work on stderr: live on a terminal, and as plain lines in a pipe."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from jianmu_core import USER, AgentEvent, AgentRuntime
from jianmu_core.cli.kit import one_line, safe, say, short_names

_LINES_A_SECOND = 20
_LINES_HELD_BACK = 200
_SECONDS_BETWEEN_TOTALS = 2.0
_STREAMS_SHOWN = 4
_STREAMED_TEXT = 300


class Progress:
    """Prints what matters as it happens, and keeps totals of the rest."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._names: dict[str, str] = {}
        self._streams: dict[str, str] = {}
        self._started = time.monotonic()
        self._second, self._lines_this_second = 0, 0
        self._live: Any = None
        self._held_back: deque[str] | None = None

    @contextlib.asynccontextmanager
    async def following(self, runtime: AgentRuntime) -> AsyncIterator[None]:
        """Show the runtime's events for the length of the block."""
        unsubscribe = runtime.subscribe_events(self._handle)
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True)
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()
        ticker = asyncio.create_task(self._keep_showing())
        try:
            yield
        finally:
            unsubscribe()
            ticker.cancel()
            if self._live is not None:
                self._live.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the terminal to a prompt, so that no agent's words can pass for part of it."""
        held_back = self._held_back = deque(maxlen=_LINES_HELD_BACK)
        if self._live is not None:
            self._live.stop()
        try:
            yield
        finally:
            self._held_back = None
            for line in held_back:
                say(line)
            if self._live is not None:
                self._live.start()

    def _say(self, line: str) -> None:
        if self._held_back is None:
            say(line)
        else:
            self._held_back.append(line)

    def summary(self) -> str:
        """The totals so far."""
        totals = self._totals
        counts = [f"{n:,} {what}{'s' * (n != 1)}" for what, n in totals.items() if n]
        return ", ".join([f"{time.monotonic() - self._started:.1f} s", *counts])

    async def _keep_showing(self) -> None:
        shown = self._totals.copy()
        while True:
            await asyncio.sleep(0.1 if self._live else _SECONDS_BETWEEN_TOTALS)
            if self._live is not None:
                self._draw()
            elif shown != self._totals:
                shown = self._totals.copy()
                self._say(f"Working: {self.summary()}")

    def _draw(self) -> None:
        from rich.console import Group
        from rich.spinner import Spinner
        from rich.text import Text

        streams = list(self._streams.items())[-_STREAMS_SHOWN:]
        lines = [
            Text.assemble((f"{self._name(agent_id)}: ", "cyan"), " ".join(safe(text).split()))
            for agent_id, text in streams
        ]
        spinner = Spinner("dots", Text(self.summary(), "dim"))
        spinner.start_time = 0
        self._live.update(Group(*lines, spinner), refresh=True)

    def _name(self, agent_id: str | None) -> str:
        return safe(self._names.get(agent_id or "", agent_id))

    def _handle(self, event: AgentEvent) -> None:
        kind, payload, agent_id = event.event_type, event.payload, event.agent_id or ""
        if kind == "message_sent":
            self._totals["message"] += 1
            if payload["to_agent_id"] == USER and not payload["reply_to"]:
                self._say(f"{self._name(agent_id)} to you: {one_line(payload['content'], 2000)}")
        elif kind == "agent_created":
            self._totals["agent"] += 1
            self._names |= short_names({agent_id: payload["role"]})
            if payload["parent_id"] and payload["task"] is not None:
                self._line(agent_id, f"started on {one_line(payload['task'])}")
        elif kind == "agent_killed":
            self._names.pop(agent_id, None)
        elif kind == "model_delta":
            so_far = self._streams.get(agent_id, "") + payload["text"]
            self._streams[agent_id] = so_far[-_STREAMED_TEXT:]
        elif kind == "model_reset":
            self._streams.pop(agent_id, None)
        elif kind == "model_completed":
            self._streams.pop(agent_id, None)
            self._totals["token"] += payload["input_tokens"] + payload["output_tokens"]
            if payload["content"]:
                self._line(agent_id, one_line(payload["content"], 400))
        elif kind == "tool_started" and payload["kind"] == "tool":
            self._totals["tool call"] += 1
            self._line(agent_id, f"calls {safe(payload['name'])} {one_line(payload['arguments'])}")
        elif kind == "tool_finished" and payload["error"] and payload["kind"] == "tool":
            self._line(
                agent_id, f"{safe(payload['name'])} failed: {one_line(payload['error'], 200)}"
            )
        elif kind == "agent_restart_scheduled":
            self._line(agent_id, f"tries again, after {one_line(payload['error'], 200)}")
        elif kind == "message_dead_letter":
            self._totals["dead letter"] += 1

    def _line(self, agent_id: str, text: str) -> None:
        second = int(time.monotonic())
        if second != self._second:
            self._second, self._lines_this_second = second, 0
        self._lines_this_second += 1
        if self._lines_this_second <= _LINES_A_SECOND:
            self._say(f"{self._name(agent_id)}: {text}")
        elif self._lines_this_second == _LINES_A_SECOND + 1:
            self._say("(Some lines are left out. `jianmu log` has them all.)")
