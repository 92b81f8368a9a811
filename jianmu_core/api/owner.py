"""Owning a session: opening its store, opening and closing it, and replacing it with a snapshot."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from jianmu_core.api.rehearsal import rehearse
from jianmu_core.api.session import Session
from jianmu_core.contracts.errors import ClosedError, FormatError
from jianmu_core.contracts.explain import Explanation, Wait
from jianmu_core.contracts.records import SortedRecords
from jianmu_core.contracts.stores import (
    Batch,
    MessageStore,
    OwnedSession,
    Readable,
    Record,
    checked_store,
)
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.extensions.parts import Extensions
from jianmu_core.extensions.roles import Roles
from jianmu_core.runtime.engine import saving
from jianmu_core.runtime.engine.building import UNBUILDABLE
from jianmu_core.runtime.outside.commands import final_results
from jianmu_core.storage import snapshots
from jianmu_core.storage.events import InMemoryEventBus
from jianmu_core.storage.reading import call_store
from jianmu_core.tree.replay.arguments import describe

_RECORDED_AS = {"start_agent": "start"}
"""The kinds under which earlier releases recorded a node's operations, where those differ."""


class _UntilReleased:
    """A session whose store closes with it, and so cannot be read once it is released."""

    def __init__(self, owned: OwnedSession, session_id: str) -> None:
        self._owned, self._session_id = owned, session_id
        self._is_released = False
        self.commit, self.watch = owned.commit, owned.watch

    def _readable(self) -> Readable:
        if self._is_released:
            raise ClosedError(
                f"Session {self._session_id!r} is closed, and what was asked for is not in memory. "
                "Read it through connect."
            )
        return self._owned

    def get(self, key: str) -> bytes | None:
        return self._readable().get(key)

    def scan(self, *args: Any, **options: Any) -> list[Record]:
        return self._readable().scan(*args, **options)

    def release(self) -> None:
        self._is_released = True
        self._owned.release()


class Owner:
    """Holds what outlives a session, and the session that is open."""

    def __init__(
        self, options: RuntimeOptions, extensions: Extensions, roles: Roles, bus: InMemoryEventBus
    ) -> None:
        self._options, self._extensions, self._roles, self._bus = options, extensions, roles, bus
        self.current: Session | None = None
        """The session, once anything has opened it. It stays after it has stopped, to be read."""
        self.is_initialized = False
        self._transition: asyncio.Future[None] | None = None
        self._owns_store = options.store is None or isinstance(options.store, str)
        self._store: MessageStore | None = None

    @property
    def store(self) -> MessageStore:
        """The store, which is opened again if closing has closed it."""
        if self._store is None:
            given = self._options.store
            if given is None or isinstance(given, str):
                given = self._extensions.plugins.open_store(given)
            self._store = checked_store(given)
        return self._store

    def session(self, reading: bool = False) -> Session:
        """The open session, which a sync call on a new runtime opens for itself."""
        session = self.current or self._adopt(self._own(self.store))
        session.enter(reading)
        return session

    def _own(self, store: MessageStore) -> OwnedSession:
        owned = store.own(self._options.session_id)
        return _UntilReleased(owned, self._options.session_id) if self._owns_store else owned

    async def opened(self) -> Session:
        """The session, for an async call that may come before `open`."""
        session = self.current
        if not self.is_initialized and (session is None or session.lifetime.stopped is None):
            await self.open()
        return self.session()

    async def committed(self) -> Session:
        """The session, open or stopped, for a read that must show nothing uncommitted."""
        if self.current is None or self.current.lifetime.stopped is None:
            await (await self.opened()).journal.flush()
        return self.session(reading=True)

    def perform(self, name: str, /, **arguments: Any) -> Any:
        """Call the sync method of `Operations` of that name.

        A node's call is recorded, so that a replay does not repeat it. The first argument, such as
        an agent's id, is the target by which the record knows it.
        """
        session = self.session()
        action = functools.partial(session.operations.named(name), **arguments)
        if (frame := session.calling_frame()) is None:
            return action()
        target = str(next(iter(arguments.values()), ""))
        return frame.once(_RECORDED_AS.get(name, name), target, describe(arguments), action)

    async def perform_and_commit(self, name: str, /, **arguments: Any) -> Any:
        """`perform`, and return once that is committed."""
        session = await self.opened()
        result = self.perform(name, **arguments)
        await session.journal.flush()
        return result

    def _adopt(self, owned: OwnedSession) -> Session:
        try:
            # Set before loading, because a role's build_tree may call the runtime.
            session = self.current = self._new_session(owned, self._bus)
            session.load()
        except BaseException:
            self.current = None
            owned.release()
            raise
        return session

    def _new_session(self, owned: OwnedSession, bus: InMemoryEventBus) -> Session:
        return Session(self._options, self._extensions, self._roles, bus, owned)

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

    async def open(self) -> None:
        """Open the session, and start the tool providers."""
        async with self._alone():
            if self.is_initialized:
                return
            if self.current is not None and self.current.lifetime.stopped is not None:
                self.current = None
            try:
                await self._open()
            except BaseException:
                await self._close()
                raise
            self.is_initialized = True

    async def _open(self) -> None:
        owned = None
        if self.current is None:
            owned = await call_store(self.store, self._own, self.store)
        try:
            await self._extensions.start()
            self._roles.check_setup(self._extensions.runtime, started=True)
        except BaseException:
            if owned is not None:
                owned.release()
            raise
        if owned is not None:
            self._adopt(owned)
        self.session().commands.poll()

    async def close(self) -> None:
        """Close the session, the tool providers, and the store if it was opened here."""
        async with self._alone():
            await self._close()

    async def _close(self) -> None:
        try:
            if self.current is not None:
                reason = f"Session {self._options.session_id!r} is closed."
                await self.current.close(reason, keep_readable=self._owns_store)
        finally:
            self.is_initialized = False
            await self._extensions.close()
            if self._owns_store and self._store is not None:
                store, self._store = self._store, None
                store.close()

    async def replace(self, records: dict[str, bytes]) -> None:
        """Put a snapshot's records in place of the session, once its agents have been built."""
        async with self._alone():
            old = self.session()
            self._try_out(records)
            replaced = [profile.id for profile in old.directory.profiles()]
            reason = "A snapshot is replacing the session."
            await old.close(reason, release=False)
            try:
                stored = self.store.reader(self._options.session_id)
                results = final_results(stored, ClosedError(reason))
                batch = snapshots.replacing(stored, records | results)
                if (outcome := old.owned.commit(batch)) is not None:
                    await outcome
            finally:
                self._adopt(old.owned)
            journal, directory = self.session().journal, self.session().directory
            kept = {profile.id for profile in directory.profiles()}
            for agent_id in (each for each in replaced if each not in kept):
                journal.emit_for("agent_stopped", agent_id, None, 0, None)
                journal.emit_for("agent_killed", agent_id, None, 0, None)
            journal.emit("runtime_restored", None, {"agents": journal.agent_count})
            await journal.flush()

    def _try_out(self, records: dict[str, bytes]) -> None:
        readable = SortedRecords()
        readable.apply(Batch(writes=dict(records)))
        try:
            waits = self.held_in(readable, replay=False)
        except (KeyError, TypeError, IndexError) as error:
            raise FormatError(f"The snapshot is damaged: {error!r}") from error
        for wait in waits:
            if UNBUILDABLE in wait.text:
                raise FormatError(f"The snapshot cannot be restored. {wait}")

    def held_in(self, records: Readable, replay: bool) -> list[Wait]:
        """Load a session's *records* on trial, and say which agents today's roles would hold."""
        real = self.current
        trial = self.current = self._new_session(snapshots.Trial(records), InMemoryEventBus())
        # A stopped session never meets the event loop, and can still be read.
        trial.lifetime.mark_stopped(ClosedError("The runtime cannot act while a tree is checked."))
        try:
            trial.load()
            len(trial.tables.dead_letters.rows)
            agents = [trial.directory.get(each.id) for each in trial.directory.profiles()]
            providers = None if self.is_initialized else self._extensions.providers_started
            unchecked = rehearse(trial, agents, providers) if replay else []
            held = map(saving.record_of, trial.supervisor.held)
            return Explanation.of(held, trial.tables.approvals.rows).waits + unchecked
        finally:
            for agent in list(trial.directory.loaded.values()):
                agent.runner.close()
            self.current = real
