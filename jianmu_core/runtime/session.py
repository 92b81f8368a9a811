"""One open session: its parts, wired together, and its beginning and end."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Iterator
from typing import Any

from jianmu_core.contracts.errors import CallRefusedError, ClosedError, JianmuError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.requests import RequestId
from jianmu_core.contracts.stores import OwnedSession
from jianmu_core.runtime import layout
from jianmu_core.runtime.asks import Asks
from jianmu_core.runtime.budgets import Budgets
from jianmu_core.runtime.calls.approvals import Approvals
from jianmu_core.runtime.calls.dispatch import SessionCalls
from jianmu_core.runtime.calls.outcomes import Outcomes
from jianmu_core.runtime.calls.records import Records
from jianmu_core.runtime.commands import Commands
from jianmu_core.runtime.dead_letters import DeadLetters
from jianmu_core.runtime.directory import Directory
from jianmu_core.runtime.events import InMemoryEventBus
from jianmu_core.runtime.extensions import Extensions
from jianmu_core.runtime.inbox import Inbox
from jianmu_core.runtime.journal import Journal
from jianmu_core.runtime.lifecycle import Lifecycle
from jianmu_core.runtime.liveness import Liveness
from jianmu_core.runtime.migration import Migrating
from jianmu_core.runtime.options import RuntimeOptions
from jianmu_core.runtime.outside import Outside
from jianmu_core.runtime.roles import Roles
from jianmu_core.runtime.room import Room
from jianmu_core.runtime.router import Router
from jianmu_core.runtime.runs import Runs
from jianmu_core.runtime.scheduler import Scheduler
from jianmu_core.runtime.supervision import Supervisor
from jianmu_core.runtime.tables import Tables
from jianmu_core.runtime.watch import Watch
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.replay.call import Call
from jianmu_core.tree.replay.pacer import Pacer

_CANCEL_GRACE = 1.0
_CALM_TRIPS = 8

logger = logging.getLogger("jianmu")


class Session:
    """Everything that a snapshot's restore replaces. The parts find each other through it."""

    def __init__(
        self,
        front: Any,
        options: RuntimeOptions,
        extensions: Extensions,
        roles: Roles,
        bus: InMemoryEventBus,
        owned: OwnedSession,
    ) -> None:
        self.id = options.session_id
        self.front, self.options, self.extensions = front, options, extensions
        self.roles, self.bus = roles, bus
        self.shapes_history = extensions.context_builder is not None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.closing = self._settled = False
        self.closed_quiet_until: float | None = None
        self.stopped: BaseException | None = None
        self._waiters: list[asyncio.Future[Any]] = []
        self._tidy_above = 16
        self._token = options.id_factory().replace("-", "")[-24:]
        self._ids = 0
        self._request_screens = extensions.overriding("on_request")

        meta = layout.read_meta(owned, self.id)
        if meta is not None and meta["format"] != layout.FORMAT:
            owned = Migrating(owned, meta["format"])
            meta = layout.read_meta(owned, self.id)
        self.owned = owned
        self.pacer = Pacer()
        self.in_flight: set[Call] = set()
        """The effects, tools and model calls that are running."""
        self.liveness = Liveness(self)
        self.scheduler = Scheduler(self)
        self.journal: Journal = Journal(self, owned, meta)
        self.tables = Tables(self.journal)
        self.directory = Directory(self)
        self.inbox = Inbox(self)
        self.room = Room(self)
        self.router = Router(self)
        self.dead_letters = DeadLetters(self)
        self.asks = Asks(self)
        self.outside = Outside(self)
        self.budgets = Budgets(self)
        self.approvals = Approvals(self)
        self.outcomes = Outcomes(self)
        self.records = Records(self)
        self.calls = SessionCalls(self)
        self.supervisor = Supervisor(self)
        self.lifecycle = Lifecycle(self)
        self.runs = Runs(self)
        self.watch = Watch(self)
        self.commands = Commands(self)

    def load(self) -> None:
        """Pick up the work that was left. Nothing runs until there is an event loop."""
        self.directory.load_active()
        for agent_id in list(self.tables.streaming.rows):
            self.tables.streaming.pop(agent_id)
        for agent_id in self.tables.retiring.rows:
            self.journal.after_commit(self.lifecycle.retire, agent_id)
        for agent_id in list(self.tables.jobs.rows):
            if (host := self.directory.find(agent_id)) is not None:
                self.watch.open_job(host)
            else:
                self.tables.jobs.pop(agent_id)

    def open_for_rehearsal(self) -> None:
        """Let a session on trial run nodes on this loop. It is closing, so none of them acts."""
        self.stopped, self.closing, self.loop = None, True, asyncio.get_running_loop()

    def unique_id(self) -> str:
        """An id for a request or an effect, which no other session or restore will give."""
        self._ids += 1
        return f"{self._token}-{self._ids}"

    def new_request_id(self, unique: str | None = None) -> str:
        """The id of a request from outside, as middleware has marked it."""
        request_id = unique or self.unique_id()
        for screen in self._request_screens:
            request_id = screen(request_id)
        context = contextvars.copy_context()
        if len(context) > (CURRENT in context):
            return RequestId.of(request_id, context)
        return request_id

    def short_id(self) -> str:
        """An id that is unique in this session, and short enough to type."""
        self._ids += 1
        return f"{self._token[-6:]}-{self._ids}"

    def enter(self, reading: bool = False) -> None:
        """Begin a call from outside: check that it may be made, and find the event loop."""
        loop = asyncio._get_running_loop()
        if self.stopped is not None:
            if reading:
                return
            raise self.stopped
        if loop is self.loop:
            return
        if self.loop is not None and self.loop.is_running():
            raise CallRefusedError(
                "A runtime can be used only from the thread of its event loop. From another, "
                "use loop.call_soon_threadsafe or asyncio.run_coroutine_threadsafe."
            )
        if loop is not None:
            self.loop = loop
            self.scheduler.change_loop()
            self.commands.listen(loop)

    @property
    def has_loose_ends(self) -> bool:
        """Whether an owner might have yet to end a job, a command or an ask whose work is done."""
        awaited = self.watch.jobs or self.commands.unfinished or self.asks.answering
        return bool(awaited) and not self._settled

    def check_store(self) -> None:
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

    def resolve(self, future: asyncio.Future[None]) -> None:
        """End a wait, unless its caller has gone."""
        if not future.done():
            future.set_result(None)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """For callbacks of the loop, whose errors would otherwise leave waiters hanging."""
        try:
            yield
        except Exception as error:
            self.stop(error)

    def stop(self, cause: BaseException, release: bool = True) -> None:
        """End at once, as a crash would, and give every waiter the error."""
        if self.stopped is not None:
            return
        if not isinstance(cause, ClosedError):
            logger.error("Session %r has stopped: %s", self.id, describe_error(cause))
        error = cause
        if not isinstance(cause, JianmuError):
            error = ClosedError(f"Session {self.id!r} was stopped by {describe_error(cause)}")
            error.__cause__ = cause
        self.stopped = error
        self.closing = True
        self.journal.freeze()
        self.scheduler.timers.disarm()
        self.scheduler.guards.stop()
        self.commands.stop()
        for host in list(self.directory.loaded.values()):
            host.runner.close()
        for call in self.in_flight:
            if call.task is not None:
                call.task.cancel()
        self.watch.stop()
        for future in self._waiters:
            if not future.done():
                future.set_exception(error)
        if release:
            self.owned.release()

    async def close(self, reason: str, release: bool = True) -> None:
        """Stop ticking, let effects in flight land, commit, and stop."""
        if self.stopped is None:
            self.enter()
            try:
                self._settled = await self._stays_calm()
                self.closed_quiet_until = self.scheduler.quiet_until()
                self.closing = True
                await self._drain_effects()
                # Even with no change, the store must learn when the session next has work.
                self.journal.is_last = True
                if self.journal.has_records or self.journal.pending:
                    self.journal.changed()
                await self.journal.flush()
            finally:
                self.stop(ClosedError(reason), release)
        await self.cancelled_tasks()

    async def _stays_calm(self) -> bool:
        """Whether a few trips of the loop pass with nothing to do, so that no end is loose."""
        for _ in range(_CALM_TRIPS if self.has_loose_ends else 0):
            if self.scheduler.quiet_until() == 0 or self.watch.sweep_is_due:
                return False
            await asyncio.sleep(0)
        return True

    async def _drain_effects(self) -> None:
        deadline = time.monotonic() + self.options.close_timeout
        while self.in_flight and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.next_change(), deadline - time.monotonic())
        if self.in_flight:
            names = ", ".join(sorted(call.target or call.kind for call in self.in_flight))
            logger.warning("Closing cut these calls off after close_timeout: %s.", names)

    def next_change(self) -> asyncio.Future[None]:
        """A future that ends after the scheduler's next slice."""
        self.watch.change_waiters.append(self.new_waiter())
        return self.watch.change_waiters[-1]

    async def cancelled_tasks(self) -> None:
        """Give cancelled tasks a moment to unwind. One that ignores its cancellation is left."""
        tasks = self.scheduler.cancelled - {asyncio.current_task()}
        if tasks:
            await asyncio.wait(tasks, timeout=_CANCEL_GRACE)
