"""Putting a running job's approvals to the person at the terminal."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable

from jianmu_core import AgentRuntime, Approval, UnknownNameError
from jianmu_core.cli.kit import plain, safe, say
from jianmu_core.cli.progress import Progress

_POLL = 0.1
_STDERR = 2


class _Keyboard:
    """Lines from the terminal. A thread reads them, so that the team works on meanwhile."""

    def __init__(self) -> None:
        self._lines: asyncio.Queue[str | None] = asyncio.Queue()
        self.closed = False
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._read, args=(loop,), daemon=True).start()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        # `input` would hold stdin's lock while the interpreter shuts down.
        with contextlib.suppress(RuntimeError, OSError):
            while typed := os.read(sys.stdin.fileno(), 65536):
                loop.call_soon_threadsafe(self._lines.put_nowait, os.fsdecode(typed).strip())
            loop.call_soon_threadsafe(self._lines.put_nowait, None)

    async def answer(self, prompt: str) -> str | None:
        """The next line, or None at the end of input. What was typed earlier decides nothing."""
        await asyncio.sleep(_POLL)
        while not self._lines.empty():
            self.closed = self._lines.get_nowait() is None or self.closed
        if self.closed:
            return None
        print(prompt, end="", file=sys.stderr, flush=True)
        line = await self._lines.get()
        self.closed = line is None
        return line


async def decide_approvals(
    runtime: AgentRuntime, progress: Progress, suggest: Callable[..., str]
) -> None:
    """Ask about each approval in turn. With no terminal, say how to decide from elsewhere."""
    keyboard: _Keyboard | None = None
    announced: set[str] = set()
    while True:
        await asyncio.sleep(_POLL)
        for approval in await runtime.approvals():
            if approval.id in announced:
                continue
            # Live progress replaces `sys.stderr` with a proxy, which may deny being a terminal.
            if keyboard is None and sys.stdin.isatty() and os.isatty(_STDERR):
                keyboard = _Keyboard()
            if keyboard is not None and not keyboard.closed:
                with progress.paused():
                    say(_describe(approval))
                    await _ask_until_decided(runtime, keyboard, approval)
                break
            announced.add(approval.id)
            say(f"{_describe(approval)}\nTo decide: {suggest('approve', approval.id)} (or deny)")


def _describe(approval: Approval) -> str:
    arguments = safe(json.dumps(plain(approval.arguments), ensure_ascii=False, indent=2))
    if approval.reason == "outcome_unknown":
        return (
            f"{approval.agent_id} was cut off in {approval.name}, which may have run: {arguments}"
        )
    return f"{approval.agent_id} asks to call {approval.name}: {arguments}"


async def _ask_until_decided(
    runtime: AgentRuntime, keyboard: _Keyboard, approval: Approval
) -> None:
    asking = asyncio.create_task(_ask(runtime, keyboard, approval))
    try:
        while not asking.done():
            await asyncio.wait([asking], timeout=_POLL)
            waiting = {each.id for each in await runtime.approvals()}
            if approval.id not in waiting:
                return
        with contextlib.suppress(UnknownNameError):
            asking.result()
    finally:
        asking.cancel()


async def _ask(runtime: AgentRuntime, keyboard: _Keyboard, approval: Approval) -> None:
    unknown = approval.reason == "outcome_unknown"
    prompt = (
        "Run it again? [y]es, [n]o, or [d]one already: " if unknown else "Allow it? [y]es or [n]o: "
    )
    while (line := await keyboard.answer(prompt)) is not None:
        word, _, rest = line.partition(" ")
        if word.lower() in ("y", "yes"):
            await runtime.approve(approval.id)
        elif word.lower() in ("n", "no"):
            await runtime.deny(approval.id, rest or "the operator said no")
        elif unknown and word.lower() in ("d", "done"):
            await runtime.resolve(approval.id, rest or None)
        else:
            continue
        return
