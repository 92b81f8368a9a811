"""A runtime's making, opening, closing and snapshots."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from jianmu_core.contracts.errors import ClosedError, ConfigError, FormatError, UnknownNameError
from jianmu_core.contracts.records import SortedRecords
from jianmu_core.contracts.stores import Batch, MessageStore, OwnedSession, Readable
from jianmu_core.runtime import saving, snapshots
from jianmu_core.runtime.directory import UNBUILDABLE
from jianmu_core.runtime.events import InMemoryEventBus, bridge_to
from jianmu_core.runtime.explain import Explanation, Wait
from jianmu_core.runtime.extensions import Extensions
from jianmu_core.runtime.options import RuntimeOptions
from jianmu_core.runtime.rehearsal import rehearse
from jianmu_core.runtime.roles import Roles
from jianmu_core.runtime.session import Session
from jianmu_core.tools import call_in_thread


class RuntimeBase:
    """Holds what outlives a session, and the session that is open."""

    def __init__(self, roles: Any = None, **options: Any) -> None:
        self.options = RuntimeOptions.of({"roles": roles or (), **options})
        self.session_id = self.options.session_id
        self.event_bus = InMemoryEventBus(session_id=self.session_id)
        self._open_session: Session | None = None
        self._initialized = False
        self._transition: asyncio.Future[None] | None = None
        self._extensions = Extensions(self, self.options)
        self._roles = Roles(self.options.roles, self._extensions.plugins.collect("jianmu_roles"))
        self._extensions.collect()
        self._check_roles(started=False)
        given = self.options.store
        self._owns_store = given is None or isinstance(given, str)
        self._store: MessageStore | None = self._open_store()
        for sink in self._extensions.sinks:
            self.event_bus.subscribe(sink.handle)
        if self.options.runtime_event_bus is not None:
            self.event_bus.subscribe(bridge_to(self.options.runtime_event_bus))

    def _check_roles(self, started: bool) -> None:
        for role in self._roles.registered.values():
            if (check := getattr(role, "check_setup", None)) is not None:
                check(self, started)

    def _open_store(self) -> MessageStore:
        given = self.options.store
        if given is None or isinstance(given, str):
            return self._extensions.plugins.open_store(given)
        if not hasattr(given, "own"):
            raise ConfigError(
                f"store must be a URL, such as 'sqlite:///team.db', or a store, not {given!r}."
            )
        return given

    @property
    def store(self) -> MessageStore:
        """The store, which `connect` can share."""
        if self._store is None:
            self._store = self._open_store()
        return self._store

    def _session(self, reading: bool = False) -> Session:
        """The open session, which a sync call on a new runtime opens for itself."""
        session = self._open_session or self._adopt(self.store.own(self.session_id))
        session.enter(reading)
        return session

    def _new_session(self, owned: OwnedSession) -> Session:
        return Session(self, self.options, self._extensions, self._roles, self.event_bus, owned)

    def _adopt(self, owned: OwnedSession) -> Session:
        try:
            # Set before loading, because a role's build_tree may call the runtime.
            session = self._open_session = self._new_session(owned)
            session.load()
        except BaseException:
            self._open_session = None
            owned.release()
            raise
        return session

    @contextlib.asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """One opening or closing at a time. An `asyncio.Lock` would be tied to one event loop."""
        while self._transition is not None:
            await asyncio.shield(self._transition)
        transition = self._transition = asyncio.get_running_loop().create_future()
        try:
            yield
        finally:
            self._transition = None
            transition.set_result(None)

    async def initialize_async(self) -> None:
        """Open the session, resuming it if it exists, and start the tool providers."""
        async with self._alone():
            if self._initialized:
                return
            if self._open_session is not None and self._open_session.stopped is not None:
                self._open_session = None
            try:
                await self._open()
            except BaseException:
                await self._close()
                raise
            self._initialized = True

    async def _open(self) -> None:
        owned = None
        if self._open_session is None:
            own, name = self.store.own, self.session_id
            owned = await asyncio.to_thread(own, name) if self.store.remote else own(name)
        try:
            await self._extensions.start()
            self._check_roles(started=True)
        except BaseException:
            if owned is not None:
                owned.release()
            raise
        if owned is not None:
            self._adopt(owned)
        self._session().commands.poll()

    async def close_async(self) -> None:
        """Let effects in flight end, commit, and give the session up. Its work can be resumed."""
        async with self._alone():
            await self._close()

    async def _close(self) -> None:
        try:
            if self._open_session is not None:
                await self._open_session.close(f"Session {self.session_id!r} is closed.")
        finally:
            self._initialized = False
            await self._extensions.close()
            if self._owns_store and self._store is not None:
                store, self._store = self._store, None
                store.close()

    async def __aenter__(self) -> Self:
        await self.initialize_async()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    async def _opened(self) -> Session:
        """The session, for an async call that may come before `initialize_async`."""
        session = self._open_session
        if not self._initialized and (session is None or session.stopped is None):
            await self.initialize_async()
        return self._session()

    async def save_snapshot(self, thread_id: str | None = None) -> dict[str, Any]:
        """Export the session as JSON data, and give that to the checkpointer if there is one."""
        session = await self._opened()
        session.journal.changed()
        await session.journal.flush()
        snapshot = snapshots.export(self.session_id, self.store.reader(self.session_id).scan(""))
        await self._checkpoint("save_checkpoint", thread_id, snapshot)
        return snapshot

    async def restore_snapshot(self, thread_id: str | dict[str, Any] | None = None) -> None:
        """Replace the session with a snapshot: one that is given, or a thread's newest.

        Nothing is replaced until every agent in the snapshot has been built.
        """
        snapshot: Any = thread_id
        if not isinstance(thread_id, dict):
            if self.options.checkpointer is None:
                raise ConfigError(
                    "There is no checkpointer. Pass one, or pass the snapshot itself."
                )
            if (snapshot := await self._checkpoint("get_checkpoint", thread_id)) is None:
                raise UnknownNameError(
                    f"There is no snapshot of thread {self._thread(thread_id)!r}."
                )
        records = snapshots.records_of(snapshot)
        if not self._initialized:
            await self._opened()
        # A caller that gave up half-way would leave the old session closed, and no new one open.
        await asyncio.shield(self._replace(records, len(snapshot["hosts"])))

    async def _replace(self, records: dict[str, bytes], agents: int) -> None:
        async with self._alone():
            session = self._session()
            self._try_out(records)
            await session.close("A snapshot is replacing the session.", release=False)
            try:
                batch = snapshots.replacing(self.store.reader(self.session_id), records)
                if (outcome := session.owned.commit(batch)) is not None:
                    await outcome
            finally:
                self._adopt(session.owned)
            restored = self._session()
            restored.journal.emit("runtime_restored", None, {"agents": agents})
            await restored.journal.flush()

    def _try_out(self, records: dict[str, bytes]) -> None:
        readable = SortedRecords()
        readable.apply(Batch(writes=dict(records)))
        try:
            waits = self._held_in(readable)
        except (KeyError, TypeError, IndexError) as error:
            raise FormatError(f"The snapshot is damaged: {error!r}") from error
        for wait in waits:
            if UNBUILDABLE in wait.text:
                raise FormatError(f"The snapshot cannot be restored. {wait}")

    def check_stored(self, *, replay: bool = True) -> list[Wait]:
        """Which of the session's stored agents today's roles would hold, and why.

        With *replay*, each node that was interrupted is run through its record of calls, and no
        call acts. That blocks for up to 10 s, and a node that needs longer is listed as
        `unchecked`. It only reads the store, so it is safe while another process runs the session.
        """
        return self._held_in(self.store.reader(self.session_id), replay)

    def _held_in(self, records: Readable, replay: bool = False) -> list[Wait]:
        real, bus = self._open_session, InMemoryEventBus()
        parts = (self.options, self._extensions, self._roles, bus, snapshots.Trial(records))
        trial = self._open_session = Session(self, *parts)
        # A stopped session never meets the event loop, and can still be read.
        trial.stopped = ClosedError("The runtime cannot act while a tree is being checked.")
        try:
            trial.load()
            len(trial.tables.dead_letters.rows)
            hosts = [trial.directory.get(each.id) for each in trial.directory.profiles()]
            unchecked = rehearse(trial, hosts, not self._initialized) if replay else []
            held = map(saving.record_of, trial.watch.held)
            return Explanation.of(held, trial.tables.approvals.rows).waits + unchecked
        finally:
            for host in list(trial.directory.loaded.values()):
                host.runner.close()
            self._open_session = real

    def _thread(self, thread_id: str | None) -> str:
        return thread_id or self.options.checkpoint_thread_id or self.session_id

    async def _checkpoint(self, method: str, thread_id: str | None, *args: Any) -> Any:
        checkpointer = self._extensions.checkpointer()
        if checkpointer is None:
            return None
        call: Callable[..., Any] = getattr(checkpointer, method)
        with contextlib.ExitStack() as cleanup:
            if checkpointer is not self.options.checkpointer and hasattr(checkpointer, "close"):
                cleanup.callback(checkpointer.close)
            if inspect.iscoroutinefunction(call):
                return await call(self._thread(thread_id), *args)
            return await call_in_thread(call, self._thread(thread_id), *args)
