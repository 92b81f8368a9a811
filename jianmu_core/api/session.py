"""One open session: its parts, wired together, and its beginning and end.

No part is given the session. Each gets the collaborators that it needs, so the constructor below is
a map of the kernel.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time

from jianmu_core.contracts.errors import CallRefusedError, ClosedError, JianmuError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.stores import OwnedSession
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.extensions.parts import Extensions
from jianmu_core.extensions.roles import Roles
from jianmu_core.runtime.calls.access import TeamAccess
from jianmu_core.runtime.calls.approvals import Approvals
from jianmu_core.runtime.calls.budgets import Budgets
from jianmu_core.runtime.calls.effects import Effects
from jianmu_core.runtime.calls.functions import NestedCalls
from jianmu_core.runtime.calls.mapping import MapCalls
from jianmu_core.runtime.calls.model_calls import ModelCalls
from jianmu_core.runtime.calls.records import Records
from jianmu_core.runtime.calls.streaming import Streaming
from jianmu_core.runtime.calls.tool_calls import ToolCalls
from jianmu_core.runtime.calls.waits import AskCalls, SleepCalls
from jianmu_core.runtime.engine.building import Builder
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.ids import Ids
from jianmu_core.runtime.engine.lifecycle import Lifecycle
from jianmu_core.runtime.engine.loading import Loader
from jianmu_core.runtime.engine.mail.asks import Asks
from jianmu_core.runtime.engine.mail.backpressure import Backpressure
from jianmu_core.runtime.engine.mail.dead_letters import DeadLetters
from jianmu_core.runtime.engine.mail.inbox import Inbox
from jianmu_core.runtime.engine.mail.post import Post
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.runtime.engine.observer import Relay
from jianmu_core.runtime.engine.runs import Runs
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.engine.spawning import Spawner
from jianmu_core.runtime.engine.supervision import Supervisor
from jianmu_core.runtime.engine.surroundings import Surroundings
from jianmu_core.runtime.outside.commands import Commands
from jianmu_core.runtime.outside.jobs import Jobs
from jianmu_core.runtime.outside.liveness import Liveness
from jianmu_core.runtime.outside.mail import OutsideMail
from jianmu_core.runtime.outside.operations import Operations
from jianmu_core.runtime.outside.stepping import Stepping
from jianmu_core.runtime.outside.watch import Watch
from jianmu_core.storage import layout
from jianmu_core.storage.events import InMemoryEventBus
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.storage.migration import Migrating
from jianmu_core.storage.tables import Tables
from jianmu_core.tree.frame import CURRENT, EffectFrame, Frame
from jianmu_core.tree.protocols import Calls

_CANCEL_GRACE = 1.0
_IDLE_PASSES = 8

logger = logging.getLogger("jianmu")


class Session:
    """Everything that a snapshot's restore replaces."""

    def __init__(
        self,
        options: RuntimeOptions,
        extensions: Extensions,
        roles: Roles,
        bus: InMemoryEventBus,
        owned: OwnedSession,
    ) -> None:
        self._options, self._extensions, self._roles = options, extensions, roles
        self._has_settled = False
        self._quiet_until: float | None = None
        """The deadline for which its tasks waited when it began to close."""
        self._last_wake: tuple[float | None] | None = None
        """When it next has work, as noted before stopping cancelled that work."""
        meta = layout.read_meta(owned, options.session_id)
        if meta is not None and meta["format"] != layout.FORMAT:
            owned = Migrating(owned, meta["format"])
            meta = layout.read_meta(owned, options.session_id)
        self.owned = owned
        self.lifetime = Lifetime(options.session_id, self.stop)
        self.journal = Journal(owned, meta, self.lifetime, bus, options)
        self.tables = Tables(self.journal)
        self._ids = Ids(options.id_factory, extensions.overriding("on_request"))
        self._observer = Relay()
        self._wire_agents()
        self._wire_mail()
        self._wire_lives()
        self._wire_calls(bus)
        self._wire_outside()

    def _wire_agents(self) -> None:
        options, extensions, journal = self._options, self._extensions, self.journal
        self.scheduler = Scheduler(journal, self.lifetime, self._observer, options.ready_order)
        self.surroundings = Surroundings(
            options.session_id,
            journal,
            self.scheduler,
            self.scheduler.tasks,
            extensions.secrets,
            options.auto_start,
            extensions.is_screened,
            options.id_factory,
        )
        self.directory = Directory(
            self.surroundings.loaded,
            journal,
            self.tables,
            self.scheduler,
            self._roles,
            self._observer,
            options.resident_limit,
        )
        self.builder = Builder(self.surroundings, options, extensions, self._roles)
        journal.connect(self.scheduler, self._next_work_at, self.directory.unload_idle)

    def _wire_mail(self) -> None:
        journal, tables, directory, ids = self.journal, self.tables, self.directory, self._ids
        screens = self._extensions.overriding("on_message")
        self._inbox = Inbox(journal, self.lifetime)
        room = self._backpressure = Backpressure(
            directory, self._inbox, self._options.mailbox_limit
        )
        router = self._router = Router(journal, tables, directory, self._inbox, room, ids, screens)
        dead = self._dead_letters = DeadLetters(
            journal, tables.dead_letters, directory, router, room, ids, self._observer
        )
        tasks, outcomes = self.scheduler.tasks, tables.outcomes
        self._asks = Asks(journal, self.lifetime, outcomes, directory, tasks, router, dead, room)
        self.post = Post(journal, self._extensions, router, self._asks, dead, room)
        router.connect(self._asks, dead)
        dead.connect(self._asks)

    def _wire_lives(self) -> None:
        options, journal, lifetime, tables = self._options, self.journal, self.lifetime, self.tables
        directory, scheduler, observer = self.directory, self.scheduler, self._observer
        builder, router, dead, roles = self.builder, self._router, self._dead_letters, self._roles
        screens = self._extensions.overriding("on_spawn")
        self.spawner = Spawner(
            journal, tables, directory, builder, router, roles, self._ids, screens
        )
        supervisor = self.supervisor = Supervisor(
            options,
            journal,
            lifetime,
            directory,
            scheduler,
            self.post,
            self._asks,
            dead,
            self._backpressure,
            observer,
        )
        lifecycle = self.lifecycle = Lifecycle(
            journal,
            lifetime,
            tables,
            directory,
            builder,
            scheduler,
            router,
            supervisor,
            roles,
            observer,
            options.resident_limit,
        )
        runs = Runs(
            options, journal, directory, scheduler, self.post, dead, supervisor, lifecycle, observer
        )
        scheduler.connect(runs)

    def _wire_calls(self, bus: InMemoryEventBus) -> None:
        journal, tables, extensions = self.journal, self.tables, self._extensions
        directory, tasks, asks, ids = self.directory, self.scheduler.tasks, self._asks, self._ids
        kind = (journal, self.lifetime, self.scheduler)
        budgets = Budgets(directory, tasks)
        approvals = self._approvals = Approvals(journal, tables.approvals, directory, tasks, ids)
        streaming = Streaming(self.lifetime, bus, tables.streaming, extensions.may_store_streams)
        team_for = functools.partial(
            TeamAccess,
            options=self._options,
            roles=self._roles,
            dedupe=tables.dedupe,
            directory=directory,
            spawner=self.spawner,
            lifecycle=self.lifecycle,
            router=self._router,
            post=self.post,
            asks=asks,
        )
        asking, timers = AskCalls(*kind, asks), SleepCalls(*kind)
        maps = MapCalls(*kind, directory, self.spawner, self.lifecycle, asking, self._roles, ids)
        tools = ToolCalls(*kind, approvals, asks, ids, budgets, team_for, extensions.tool_layers)
        models = ModelCalls(
            *kind, budgets, streaming if extensions.may_stream else None, extensions.model_layers
        )
        self._records = Records(journal, tasks, asks, self._dead_letters, approvals, maps)
        calls = Calls(
            ask=asking.call,
            sleep=timers.sleep,
            timeout=timers.timeout,
            map=maps.call,
            effect=Effects(*kind, approvals, asks, ids).call,
            nested=NestedCalls(*kind).call,
            tool=tools.call,
            model=models.call,
            spend=budgets.spend,
            wind_up=self._records.wind_up,
            forget=self._records.forget,
        )
        self.surroundings.connect(self.post, calls)
        self._loader = Loader(
            journal,
            directory,
            self.builder,
            self.scheduler,
            asks,
            self._backpressure,
            self.supervisor,
            self._records.adopt,
        )
        directory.connect(self._loader.load)

    def _wire_outside(self) -> None:
        journal, lifetime, tables = self.journal, self.lifetime, self.tables
        directory, scheduler, asks = self.directory, self.scheduler, self._asks
        spawner, lifecycle, auto_start = self.spawner, self.lifecycle, self._options.auto_start
        liveness = self.liveness = Liveness(journal, directory, scheduler)
        watch = self.watch = Watch(
            journal, lifetime, tables, directory, scheduler, asks, self.supervisor, liveness
        )
        self._observer.connect(watch)
        self.stepping = Stepping(journal, lifetime, directory, scheduler, watch)
        self.jobs = Jobs(
            lifetime, directory, scheduler, spawner, lifecycle, liveness, watch, auto_start
        )
        self.mail = OutsideMail(
            journal,
            lifetime,
            tables,
            scheduler,
            self._router,
            self._inbox,
            asks,
            self._backpressure,
            watch,
            auto_start,
        )
        self.operations = Operations(
            directory,
            spawner,
            lifecycle,
            self._router,
            self._dead_letters,
            self._approvals,
            self._records,
            self.jobs,
            self.mail,
        )
        self.commands = Commands(journal, lifetime, tables, scheduler, self.operations)

    def load(self) -> None:
        """Pick up the work that was left. Nothing runs until there is an event loop."""
        self._loader.load_active()
        for agent_id in list(self.tables.streaming.rows):
            self.tables.streaming.pop(agent_id)
        for agent_id in self.tables.retiring.rows:
            self.journal.after_commit(self.lifecycle.retire, agent_id)
        for agent_id in list(self.tables.jobs.rows):
            if (agent := self.directory.find(agent_id)) is not None:
                self.watch.open_job(agent)
            else:
                self.tables.jobs.pop(agent_id)

    def enter(self, reading: bool = False) -> None:
        """Begin a call from outside: check that it may be made, and find the event loop."""
        lifetime, loop = self.lifetime, asyncio._get_running_loop()
        if lifetime.stopped is not None:
            if reading:
                return
            raise lifetime.stopped
        if loop is lifetime.loop:
            return
        if lifetime.loop is not None and lifetime.loop.is_running():
            raise CallRefusedError(
                "A runtime can be used only from the thread of its event loop. From another, "
                "use loop.call_soon_threadsafe or asyncio.run_coroutine_threadsafe."
            )
        if loop is not None:
            lifetime.move_to(loop)
            self.scheduler.change_loop()
            self.commands.listen(self.owned, loop)

    def calling_frame(self) -> Frame | None:
        """The frame of this session's node from which a call comes, if it comes from one."""
        frame = CURRENT.get()
        if frame is None or frame.runner is None or type(frame) is EffectFrame:
            return None
        return frame if frame.runner.agent.surroundings is self.surroundings else None

    @property
    def _has_unfinished_waits(self) -> bool:
        """Whether a job, a command or an ask may be done, with its end yet to be recorded."""
        awaited = self.watch.jobs or self.commands.unfinished or self._asks.answering
        return bool(awaited) and not self._has_settled

    def _next_work_at(self) -> float | None:
        """When a worker should next open the session, which each commit tells the store."""
        if self._last_wake is not None:
            return self._last_wake[0]
        if self._has_unfinished_waits or self.scheduler.tasks.is_waking:
            return 0
        return self._quiet_until or self.scheduler.next_work_at()

    def stop(self, cause: BaseException, release: bool = True) -> None:
        """End at once, as a crash would, and give every waiter the error."""
        lifetime = self.lifetime
        if lifetime.stopped is not None:
            return
        if not isinstance(cause, ClosedError):
            logger.error("Session %r has stopped: %s", lifetime.session_id, describe_error(cause))
        error = cause
        if not isinstance(cause, JianmuError):
            text = f"Session {lifetime.session_id!r} was stopped by {describe_error(cause)}"
            error = ClosedError(text)
            error.__cause__ = cause
        lifetime.mark_stopped(error)
        self._last_wake = (self._next_work_at(),)
        self.scheduler.stop()
        self.commands.stop()
        for agent in list(self.directory.loaded.values()):
            agent.runner.close()
        for call in self.scheduler.tasks.calls_in_flight:
            if call.task is not None:
                call.task.cancel()
        self.watch.stop()
        lifetime.fail_waiters(error)
        if release:
            self.owned.release()

    async def close(self, reason: str, release: bool = True, keep_readable: bool = False) -> None:
        """Stop ticking, let effects in flight end, commit, and stop.

        *keep_readable* is for a session whose store is about to close as well.
        """
        if self.lifetime.stopped is None:
            self.enter()
            try:
                self._has_settled = await self._stays_idle()
                self._quiet_until = self.scheduler.quiet_until()
                self.lifetime.begin_closing()
                await self._drain_effects()
                self.journal.mark_closed()
                await self.journal.flush()
                if keep_readable:
                    self._load_what_is_read_after_closing()
            finally:
                self.stop(ClosedError(reason), release)
        await self.wait_for_cancelled_tasks()

    def _load_what_is_read_after_closing(self) -> None:
        for table in (self.tables.approvals, self.tables.dead_letters, self.tables.jobs):
            _ = table.rows

    async def _stays_idle(self) -> bool:
        """Return True if the session stays idle for a few passes, so no job is about to finish."""
        for _ in range(_IDLE_PASSES if self._has_unfinished_waits else 0):
            if self.scheduler.quiet_until() == 0 or self.watch.sweep_is_due:
                return False
            await asyncio.sleep(0)
        return True

    async def _drain_effects(self) -> None:
        in_flight = self.scheduler.tasks.calls_in_flight
        deadline = time.monotonic() + self._options.close_timeout
        while in_flight and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.watch.next_slice(), deadline - time.monotonic())
        if in_flight:
            names = ", ".join(sorted(call.target or call.kind for call in in_flight))
            logger.warning("Closing cut these calls off after close_timeout: %s.", names)

    async def wait_for_cancelled_tasks(self) -> None:
        """Give cancelled tasks a moment to unwind. One that ignores its cancellation is left."""
        tasks = self.scheduler.tasks.cancelled - {asyncio.current_task()}
        if tasks:
            await asyncio.wait(tasks, timeout=_CANCEL_GRACE)
