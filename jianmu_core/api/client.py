"""`connect`: using a session from a process that does not own it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping
from typing import Any, Self, TypeVar, Unpack

from jianmu_core.api.interface import SessionInterface, polls
from jianmu_core.api.stored_jobs import has_ended
from jianmu_core.contracts.checks import check_name, check_targets, check_timeout
from jianmu_core.contracts.codec import dumps, from_json, to_json
from jianmu_core.contracts.errors import ClosedError, WaitTimeoutError
from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.ids import new_id
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.profiles import SpawnOptions
from jianmu_core.contracts.stores import COMMAND_PREFIX, MessageStore, checked_store
from jianmu_core.contracts.values import json_value, state_value
from jianmu_core.extensions.plugins import open_store
from jianmu_core.runtime.engine.mail.asks import timed_out
from jianmu_core.runtime.outside.jobs import Output, OutputType, RunResult
from jianmu_core.storage.events import is_reply_to_user, reply_event
from jianmu_core.storage.reading import SessionView, call_store, read_session
from jianmu_core.tree.state.manager import StateManager

T = TypeVar("T")

_WARN_AFTER = 5.0

_command_numbers = itertools.count()

logger = logging.getLogger("jianmu")


def connect(store: str | MessageStore, session_id: str = "default") -> Client:
    """Reach a session wherever it runs, or while nobody runs it. Use it with `async with`."""
    return Client(store, session_id)


class Client(SessionInterface):
    """Reads what is committed, and queues commands for the session's owner.

    If the session has an owner, a command returns once the owner has committed it, and raises
    its error. If not, it returns once it is queued, and the next owner applies it. `ask`,
    `stream` and `run` wait for an owner, as does `wait` unless its job has ended.
    """

    def __init__(self, store: str | MessageStore, session_id: str = "default") -> None:
        self.session_id = check_name("session id", session_id)
        self._receiving: list[asyncio.Future[str]] = []
        self._is_closed = False
        self._owns_store = isinstance(store, str)
        self.store = open_store(store) if isinstance(store, str) else checked_store(store)

    async def close(self) -> None:
        """End pending and later calls with `ClosedError`. A store given as a URL is closed too."""
        was_closed, self._is_closed = self._is_closed, True
        if self._owns_store and not was_closed:
            await call_store(self.store, self.store.close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"This client of session {self.session_id!r} is closed.")

    async def _while_open(self, use_store: Callable[..., Awaitable[T]], *args: Any) -> T:
        self._check_open()
        try:
            return await use_store(self.store, *args)
        except Exception:
            # A remote store may have been closed under a call that was in its thread.
            self._check_open()
            raise

    async def _read(self, read: Callable[..., T], *args: Any) -> T:
        return await self._while_open(read_session, self.session_id, read, *args)

    async def is_owned(self) -> bool:
        """Whether a living runtime has the session open."""
        return await self._while_open(call_store, self.store.is_owned, self.session_id)

    # Commands.

    async def _enqueue(self, name: str, **arguments: Any) -> str:
        command_id = f"{time.time_ns():020}-{next(_command_numbers):09}-{new_id()[:8]}"
        command = dumps([name, to_json(state_value(arguments, f"The {name} command"))])
        await self._while_open(
            call_store, self.store.enqueue, self.session_id, COMMAND_PREFIX + command_id, command
        )
        return command_id

    async def _result(self, command_id: str, wait_for_owner: bool) -> Any:
        warned = False
        async for waited in polls():
            owned = await self.is_owned()
            if (result := await self._read(SessionView.row, "result", command_id)) is not None:
                if "error" in result:
                    raise Failure(*result["error"]).error()
                return from_json(result["value"])
            if not (owned or wait_for_owner):
                break
            if not (owned or warned) and waited > _WARN_AFTER:
                warned = True
                logger.warning("Waiting for a process to open session %r.", self.session_id)
        return None

    async def _command(self, name: str, **arguments: Any) -> Any:
        await self._read(SessionView.check_command, name, arguments)
        return await self._result(await self._enqueue(name, **arguments), wait_for_owner=False)

    async def spawn(
        self,
        role: str,
        task: Any = None,
        *,
        agent_id: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> str:
        """Create an agent, with the options of `AgentRuntime.spawn`, and return its id."""
        creation = _creation(role, task, agent_id, options)
        await self._command("spawn", **creation)
        return str(creation["agent_id"])

    async def start(
        self,
        role: str,
        task: Any = None,
        *,
        agent_id: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> str:
        """Begin a job as `run` does, and return its agent's id without waiting for it."""
        creation = _creation(role, task, agent_id, options)
        await self._command("start", **creation)
        return str(creation["agent_id"])

    async def run(
        self,
        role: str,
        task: Any = None,
        *,
        agent_id: str | None = None,
        output_type: OutputType[Output] = None,
        **options: Unpack[SpawnOptions],
    ) -> RunResult[Output]:
        """Begin a job, or attach to *agent_id*, and wait for all the work that it causes."""
        creation = _creation(role, task, agent_id, options)
        command_id = await self._enqueue("run", **creation)
        return await self._end_of_job(command_id, creation["agent_id"], output_type)

    async def wait(
        self, agent_id: str, *, output_type: OutputType[Output] = None
    ) -> RunResult[Output]:
        """Wait for an agent that exists, as `run` does. A job that has ended needs no owner."""
        await self._read(SessionView.check_recipient, agent_id)
        if not await self.is_owned() and await self._read(has_ended, agent_id):
            return await self._stored_result(agent_id, output_type)
        command_id = await self._enqueue("wait", agent_id=agent_id)
        return await self._end_of_job(command_id, agent_id, output_type)

    async def _end_of_job(self, command_id: str, agent_id: str, output_type: Any) -> RunResult:
        last_words = await self._result(command_id, wait_for_owner=True)
        if not last_words:
            return await self._stored_result(agent_id, output_type)
        state, usage = last_words
        return RunResult(agent_id, StateManager(initial=state), usage, output_type)

    async def _stored_result(self, agent_id: str, output_type: Any) -> RunResult:
        state, usage = await self.state(agent_id), await self.usage(agent_id)
        return RunResult(agent_id, StateManager(initial=state), usage, output_type)

    async def send(
        self,
        content: Any,
        *,
        to_agent_id: str | None = None,
        group_id: str | None = None,
        topic: str | None = None,
        metadata: dict[str, Any] | None = None,
        dedupe_key: str | None = None,
    ) -> int | None:
        """Send to one agent, group or topic. Gives the `seq`, or None if it is only queued."""
        check_targets(to_agent_id, group_id, topic)
        if to_agent_id:
            await self._read(SessionView.check_recipient, to_agent_id)
        seq: int | None = await self._command(
            "send",
            content=json_value(content, "The message"),
            route=(to_agent_id, group_id, topic),
            metadata=metadata,
            dedupe_key=new_id() if dedupe_key is None else dedupe_key,
        )
        return seq

    async def ask(
        self,
        content: Any,
        *,
        to_agent_id: str,
        timeout: float | None = None,
        dedupe_key: str | None = None,
    ) -> Message:
        """Send a request, and return its reply. The request outlives a time-out."""
        check_timeout(timeout)
        await self._read(SessionView.check_recipient, to_agent_id)
        command_id = await self._enqueue(
            "ask",
            content=json_value(content, "The message"),
            to_agent_id=to_agent_id,
            dedupe_key=new_id() if dedupe_key is None else dedupe_key,
        )
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                reply: Message = await self._result(command_id, wait_for_owner=True)
                return reply
        raise timed_out(to_agent_id).error()

    async def stream(
        self,
        content: Any,
        *,
        to_agent_id: str,
        timeout: float | None = None,
        dedupe_key: str | None = None,
    ) -> AsyncGenerator[AgentEvent, None]:
        """`ask`, as the logged events of that request. The last is its reply's `message_sent`."""
        key = new_id() if dedupe_key is None else dedupe_key
        last = await self._last_event()
        asking = asyncio.create_task(
            self.ask(content, to_agent_id=to_agent_id, timeout=timeout, dedupe_key=key)
        )
        try:
            async for _ in polls():
                ended = asking.done()
                request = await self._read(SessionView.row, "dedupe", f"ask {key}")
                while request is not None and (events := await self.events(last)):
                    last = events[-1].payload["number"]
                    for event in events:
                        if event.payload["request_id"] == request[1] and not is_reply_to_user(
                            event
                        ):
                            yield event
                    if len(events) < 1000:
                        break
                if ended:
                    break
            yield reply_event(asking.result(), self.session_id)
        finally:
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)

    async def receive(self, timeout: float | None = None) -> Message:
        """Take the next message that an agent sent to `"user"`. It needs an owner."""
        async for waited in polls():
            ready = await self._read(SessionView.has_mail_for_user) and await self.is_owned()
            if ready and not self._receiving:
                self._receiving.append(asyncio.ensure_future(self._enqueue("receive")))
            if self._receiving:
                # A caller who is cancelled leaves its command, and so its message, to the next.
                queued = self._receiving.pop()
                try:
                    message = await self._result(await asyncio.shield(queued), wait_for_owner=True)
                except asyncio.CancelledError:
                    self._receiving.append(queued)
                    raise
                if message is not None:
                    return message  # type: ignore[no-any-return]
            if timeout is not None and waited >= timeout:
                break
        raise WaitTimeoutError(f"No message came within {timeout} s.")


def _creation(role: str, task: Any, agent_id: str | None, options: SpawnOptions) -> dict[str, Any]:
    """The arguments of a command that creates an agent, in forms that can be queued."""
    agent_id = new_id() if agent_id is None else check_name("agent id", agent_id)
    arguments: dict[str, Any] = {"role": role, "task": task, "agent_id": agent_id, **options}
    for name in ("groups", "topics"):
        if isinstance(names := arguments.get(name), Iterable) and not isinstance(names, str):
            arguments[name] = list(names)
    for name in ("state", "metadata", "constraints"):
        if isinstance(arguments.get(name), Mapping):
            arguments[name] = dict(arguments[name])
    return arguments
