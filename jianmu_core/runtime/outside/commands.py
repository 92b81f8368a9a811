"""Carrying out the operations that other processes queue in the store.

A sync operation commits in one step with the removal of its command and with its result. An async
one, such as an ask, moves to a table first, so that the next owner can carry it out again.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Callable
from contextvars import Context
from typing import Any

from jianmu_core.contracts.codec import dumps, from_json, key_part, loads, to_json
from jianmu_core.contracts.failures import Failure, describe_error
from jianmu_core.contracts.stores import COMMAND_PREFIX, OwnedSession, Readable
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.outside.operations import Operations
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.storage.tables import Tables, read_rows

logger = logging.getLogger("jianmu")


class Commands:
    """Applies each command once, in the order of their keys."""

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        tables: Tables,
        scheduler: Scheduler,
        operations: Operations,
    ) -> None:
        self._journal, self._lifetime = journal, lifetime
        self._accepted, self._results = tables.accepted, tables.results
        self._scheduler, self._operations = scheduler, operations
        self._taken: set[str] = set()
        self.unfinished: dict[str, asyncio.Task[None]] = {}

    def listen(self, owned: OwnedSession, loop: asyncio.AbstractEventLoop) -> None:
        """Apply what is queued now, and from now on whatever arrives."""

        def on_loop(callback: Callable[..., None], *args: Any) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(callback, *args, context=Context())

        owned.watch(lambda: on_loop(self.poll), lambda error: on_loop(self._lifetime.stop, error))
        loop.call_soon(self.poll, context=Context())

    def poll(self) -> None:
        """Apply the queued commands. Their senders are elsewhere, so they have no context."""
        if not self._lifetime.closing:
            with self._lifetime.guarded():
                Context().run(self._poll)

    def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        for command_id, command in list(self._accepted.rows.items()):
            self._start(command_id, command)
        behind_a_task = False
        for key, raw in self._journal.scan(COMMAND_PREFIX):
            if key in self._taken:
                continue
            self._taken.add(key)
            command = loads(raw)
            if behind_a_task and not _is_async(command[0]):
                # An async operation acts when its task begins, which this one must not overtake.
                loop.call_soon(self._take, key, command)
            else:
                self._take(key, command)
            behind_a_task = behind_a_task or _is_async(command[0])
        if self.unfinished:
            # The session is not idle until the loop has begun their tasks.
            self._scheduler.count_outside_work(1)
            loop.call_soon(self._scheduler.count_outside_work, -1)

    def _take(self, key: str, command: list[Any]) -> None:
        if not self._lifetime.closing:
            with self._lifetime.guarded():
                self._journal.delete([key])
                self._journal.after_commit(self._forget, key)
                self._apply(key.removeprefix(COMMAND_PREFIX), command)

    def _forget(self, key: str) -> None:
        # A store that puts off draining still shows the command.
        if not self._journal.is_deleted(key):
            self._taken.discard(key)

    def stop(self) -> None:
        """Leave unfinished commands to the next owner."""
        for task in self.unfinished.values():
            task.cancel()

    def _apply(self, command_id: str, command: list[Any]) -> None:
        name, arguments = command
        if _is_async(name):
            self._accepted.put(command_id, command)
            self._start(command_id, command)
            return
        try:
            result = {"value": to_json(self._operations.named(name)(**from_json(arguments)))}
        except Exception as error:
            result = self._refusal(name, error)
        self._results.put(command_id, result)

    def _refusal(self, name: str, error: Exception) -> dict[str, Any]:
        """The client may have queued the command and left, so the session tells of it too."""
        text = describe_error(error)
        logger.warning("Session %r refused a queued %s: %s", self._lifetime.session_id, name, text)
        self._journal.emit("command_refused", None, {"command": name, "error": text})
        return {"error": list(Failure.of(error))}

    def _start(self, command_id: str, command: list[Any]) -> None:
        if command_id not in self.unfinished:
            self.unfinished[command_id] = asyncio.create_task(self._carry_out(command_id, *command))

    async def _carry_out(self, command_id: str, name: str, arguments: Any) -> None:
        try:
            result = {"value": to_json(await self._operations.named(name)(**from_json(arguments)))}
        except Exception as error:
            # An ask or a run has a client that waits for its error, and a send may not.
            is_told = name != "send" or self._lifetime.closing
            result = {"error": list(Failure.of(error))} if is_told else self._refusal(name, error)
        if self._lifetime.stopped is None:
            self._accepted.pop(command_id)
            self._results.put(command_id, result)
            del self.unfinished[command_id]


def final_results(stored: Readable, error: Exception) -> dict[str, bytes]:
    """The records that answer every client of a session that is being replaced.

    A result that its client may not have read yet is kept, and an unfinished command gets *error*.
    """
    failed = {"error": list(Failure.of(error))}
    unfinished = dict.fromkeys(read_rows(stored.scan("accepted/")), failed)
    results = read_rows(stored.scan("result/")) | unfinished
    # As number 0 they are older than any result to come, and so the first to be dropped.
    return {f"result/{key_part(name)}": dumps([0, name, each]) for name, each in results.items()}


def _is_async(name: str) -> bool:
    return inspect.iscoroutinefunction(getattr(Operations, name, None))
