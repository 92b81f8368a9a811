"""Running one tree with no runtime around it: it has state, tasks and timers, but no mail."""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING, Any, NoReturn, Self

from jianmu_core.contracts.errors import CallRefusedError
from jianmu_core.contracts.ids import new_id
from jianmu_core.contracts.messages import Message
from jianmu_core.tree.frame import CURRENT, Frame
from jianmu_core.tree.guards import watched_guards
from jianmu_core.tree.nodes import RUNNING, Status
from jianmu_core.tree.replay.pacer import Pacer
from jianmu_core.tree.replay.secrets import Secrets
from jianmu_core.tree.task_frame import TaskFrame
from jianmu_core.tree.wakeups import FIRST_POLL, SLOWEST_POLL, next_tick

if TYPE_CHECKING:
    from jianmu_core.tree.runner import ReactiveRunner


def _refuse(*_: Any) -> NoReturn:
    raise CallRefusedError("This tree runs alone. Spawn it in an AgentRuntime for this.")


class _NoPost:
    visible_seq = 0
    send = reply = offer_answer = release = _refuse

    def take(self, *_: Any) -> None:
        return None


class Alone:
    """Stands in for both the agent and its session."""

    id = session_id = ""
    request_id: str | None = ""
    own_request = None
    run = 0
    is_screened = has_mail = False
    post: Any = _NoPost()

    def __init__(self) -> None:
        self._signalled = asyncio.Event()
        self.pacer = Pacer()
        self.new_id = new_id

    @property
    def surroundings(self) -> Self:
        return self

    @property
    def tasks(self) -> Self:
        return self

    @property
    def calls(self) -> NoReturn:
        _refuse()

    def secrets_of(self, deps: Any) -> Secrets:
        return Secrets(deps)

    async def step(self, runner: ReactiveRunner) -> Status:
        """Tick once, and let the tasks that it started begin."""
        frame = Frame()
        token = CURRENT.set(frame)
        self._signalled.clear()
        runner.prepare_to_continue()
        try:
            status = runner.tick(frame)
        finally:
            CURRENT.reset(token)
        await asyncio.sleep(0)
        return status

    async def run_to_end(self, runner: ReactiveRunner) -> Status:
        """Tick until the root is no longer RUNNING."""
        poll_delay = FIRST_POLL
        try:
            while (status := await self.step(runner)) is RUNNING:
                again, poll, deadline = next_tick(runner.root, runner.progressed)
                if again:
                    continue
                delays = [] if deadline is None else [deadline - time.time()]
                if poll or watched_guards(runner):
                    delays.append(poll_delay)
                    poll_delay = min(poll_delay * 2, SLOWEST_POLL)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(delays, default=None)):
                        await self._signalled.wait()
        finally:
            runner.cancel_tasks()
            runner.shut_down()
        return status

    def signal(self) -> None:
        self._signalled.set()

    def task_changed(self, frame: TaskFrame) -> None:
        if frame.done:
            self._signalled.set()

    def mark(self) -> None:
        """Nothing is stored."""

    def put_back(self, messages: list[Message]) -> None:
        """No message was taken."""


NOBODY = Alone()
"""The owner of a runner that has neither joined a runtime nor been ticked."""
