"""Commands that other processes queue in the store, and their results.

A quick command commits in one step with its removal and its result. One that waits, such as an
ask, moves to a table first, and is made with a dedupe key so that it can be carried out again
after a crash.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.codec import from_json, loads, to_json
from jianmu_core.contracts.errors import unknown_name
from jianmu_core.contracts.failures import Failure, describe_error
from jianmu_core.contracts.messages import USER
from jianmu_core.contracts.stores import COMMAND_PREFIX
from jianmu_core.contracts.values import state_value
from jianmu_core.runtime import jobs

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session

logger = logging.getLogger("jianmu")


class Commands:
    """Applies each command once, in the order of their keys."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._taken: set[str] = set()
        self.starting = False
        """Commands have been read, and the loop has yet to begin them."""
        self.unfinished: dict[str, asyncio.Task[None]] = {}

    def listen(self, loop: asyncio.AbstractEventLoop) -> None:
        """Apply what is queued now, and from now on whatever arrives."""
        session = self._session

        def on_loop(callback: Callable[..., None], *args: Any) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(callback, *args, context=contextvars.Context())

        session.owned.watch(lambda: on_loop(self.poll), lambda error: on_loop(session.stop, error))
        loop.call_soon(self.poll, context=contextvars.Context())

    def poll(self) -> None:
        """Apply the queued commands. Their senders are elsewhere, so they have no context."""
        contextvars.Context().run(self._poll)

    def _poll(self) -> None:
        session = self._session
        if session.closing:
            return
        with session.guarded():
            for command_id, command in list(session.tables.accepted.rows.items()):
                self._start(command_id, command)
            behind_a_task = False
            for key, raw in session.owned.scan(COMMAND_PREFIX):
                if key in self._taken:
                    continue
                self._taken.add(key)
                command = loads(raw)
                if behind_a_task and command[0] not in _WAITING:
                    # A waiting command acts when its task begins, which this one must not overtake.
                    asyncio.get_running_loop().call_soon(self._take, key, command)
                else:
                    self._take(key, command)
                behind_a_task = behind_a_task or command[0] in _WAITING
            if self.unfinished and not self.starting:
                self.starting = True
                asyncio.get_running_loop().call_soon(self._started)

    def _started(self) -> None:
        self.starting = False
        self._session.scheduler.kick()

    def _take(self, key: str, command: list[Any]) -> None:
        session = self._session
        if not session.closing:
            with session.guarded():
                session.journal.deleted_keys.append(key)
                session.journal.after_commit(self._forget, key)
                self._apply(key.removeprefix(COMMAND_PREFIX), command)

    def _forget(self, key: str) -> None:
        # A store that puts off draining still shows the command.
        if key not in self._session.journal.deleted_keys:
            self._taken.discard(key)

    def stop(self) -> None:
        """Leave unfinished commands to the next owner."""
        for task in self.unfinished.values():
            task.cancel()

    def _apply(self, command_id: str, command: list[Any]) -> None:
        session = self._session
        name, arguments = command
        if name in _WAITING:
            session.tables.accepted.put(command_id, command)
            self._start(command_id, command)
            return
        quick = self._quick_commands()
        try:
            if name not in quick:
                raise unknown_name("command", name, [*quick, *_WAITING])
            result = {"value": to_json(quick[name](**from_json(arguments)))}
        except Exception as error:
            result = self._refusal(name, error)
        session.tables.results.put(command_id, result)

    def _refusal(self, name: str, error: Exception) -> dict[str, Any]:
        """The client may have queued the command and left, so the session tells of it too."""
        session, text = self._session, describe_error(error)
        logger.warning("Session %r refused a queued %s: %s", session.id, name, text)
        session.journal.emit("command_refused", None, {"command": name, "error": text})
        return {"error": list(Failure.of(error))}

    def _quick_commands(self) -> dict[str, Callable[..., Any]]:
        session = self._session
        lifecycle, approvals = session.lifecycle, session.approvals
        return {
            "spawn": lambda **options: lifecycle.spawn(None, **options),
            "start": lambda **options: jobs.start(session, **options).host.id,
            "pause": lifecycle.pause,
            "resume": lifecycle.resume,
            "wake": lifecycle.wake,
            "preempt": lifecycle.preempt,
            "kill": lifecycle.kill,
            "set_budget": lifecycle.set_budget,
            "approve": approvals.approve,
            "deny": approvals.deny,
            "resolve": approvals.resolve,
            "redeliver": session.dead_letters.redeliver,
            "receive": lambda: session.inbox.take() if session.inbox.mailbox.queue else None,
        }

    def _start(self, command_id: str, command: list[Any]) -> None:
        if command_id not in self.unfinished:
            self.unfinished[command_id] = asyncio.create_task(self._carry_out(command_id, *command))

    async def _carry_out(self, command_id: str, name: str, arguments: Any) -> None:
        session = self._session
        try:
            result = {"value": to_json(await _WAITING[name](session, **from_json(arguments)))}
        except Exception as error:
            # An ask or a run has a client that waits for its error, and a send may not.
            is_told = name != "send" or session.closing
            result = {"error": list(Failure.of(error))} if is_told else self._refusal(name, error)
        if session.stopped is None:
            session.tables.accepted.pop(command_id)
            session.tables.results.put(command_id, result)
            del self.unfinished[command_id]


async def _send(session: Session, content: Any, route: Any, metadata: Any, dedupe_key: str) -> int:
    return await session.outside.send(USER, content, route, metadata, dedupe_key)


async def _ask(session: Session, content: Any, to_agent_id: str, dedupe_key: str) -> Any:
    return await session.outside.ask(content, to_agent_id, None, dedupe_key)


async def _run(session: Session, **options: Any) -> Any:
    result = await jobs.wait(session, jobs.start(session, **options))
    # The client reads the agent's own records, unless it has killed itself.
    is_gone = session.directory.find(result.agent_id) is None
    return state_value([result.state, result.usage], "The job's result") if is_gone else None


_WAITING: dict[str, Callable[..., Awaitable[Any]]] = {"send": _send, "ask": _ask, "run": _run}
