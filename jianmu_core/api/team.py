"""`AgentTeam`: the calling program's view of a session."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Callable
from typing import Any, Self, TypeVar, Unpack, overload

from jianmu_core.api.interface import SessionInterface
from jianmu_core.api.runtime import AgentRuntime
from jianmu_core.api.session import Session
from jianmu_core.contracts.errors import CallRefusedError, StalledError, WaitTimeoutError
from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.explain import Explanation
from jianmu_core.contracts.messages import USER, DeadLetter, Message
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import AgentRole, SpawnOptions
from jianmu_core.contracts.tools import Approval
from jianmu_core.contracts.values import copy_value
from jianmu_core.extensions.options import GivenRoles, Options
from jianmu_core.extensions.parts import AgentTeamDefaults
from jianmu_core.runtime.outside.jobs import Output, OutputType, RunResult
from jianmu_core.runtime.outside.streams import Streams
from jianmu_core.storage.events import reply_event
from jianmu_core.storage.reading import call_store, read_session
from jianmu_core.tree.frame import CURRENT

T = TypeVar("T")


class AgentTeam(SessionInterface):
    """Opens a session, starts work in it and waits for answers. It has all of `Client`'s calls.

    `RuntimeOptions` documents the keyword arguments, and `runtime` gives finer control.
    """

    def __init__(self, roles: GivenRoles | None = None, **options: Unpack[Options]) -> None:
        self.runtime = runtime = AgentRuntime(roles, **options)
        self.session_id = runtime.session_id
        self._owner = runtime._owner
        self._streams = Streams(runtime.event_bus)
        self.spawn = runtime.spawn
        self.save_snapshot = runtime.save_snapshot
        self.restore_snapshot = runtime.restore_snapshot

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str] = ".",
        *,
        roles: GivenRoles | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Make a team from `jianmu.yaml` or its folder. *roles* and *options* override the file."""
        from jianmu_core.config import Project

        project = Project.load(path)
        with project.at():
            return cls(**project.options(roles=roles, **options))

    @property
    def defaults(self) -> AgentTeamDefaults:
        """What the team's agents share unless their role says otherwise. It may be changed."""
        return self.runtime._extensions.defaults

    @overload
    async def start(self) -> Self: ...

    @overload
    async def start(
        self,
        role: str | AgentRole,
        task: Any = None,
        *,
        agent_id: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> str: ...

    async def start(self, role: Any = None, task: Any = None, **options: Any) -> Self | str:
        """Open the session, resuming it if it exists.

        With a *role*, begin a job as `run` does, and return its agent's id without waiting for it.
        """
        if role is None and task is None and not options:
            await self._owner.open()
            return self
        session = await self._session("start")
        agent_id = session.operations.start(role, task, **options)
        await session.journal.flush()
        return agent_id

    async def close(self) -> None:
        """Let effects in flight end, commit, and give the session up."""
        await self._owner.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def _session(self, waiting_call: str) -> Session:
        owner = self._owner
        session = owner.session() if owner.is_initialized else await owner.opened()
        if CURRENT.get() is not None and session.calling_frame() is not None:
            raise CallRefusedError(
                f"team.{waiting_call} is for the calling program. In a node, use ctx."
            )
        return session

    async def _read(self, read: Callable[..., T], *args: Any) -> T:
        await (await self._owner.opened()).journal.flush()
        return await read_session(self._owner.store, self.session_id, read, *args)

    async def _command(self, name: str, **arguments: Any) -> Any:
        return await self._owner.perform_and_commit(name, **arguments)

    async def is_owned(self) -> bool:
        """Whether this team, or another living runtime, has the session open."""
        session = self._owner.current
        if session is not None and session.lifetime.stopped is None:
            return True
        return await call_store(self._owner.store, self._owner.store.is_owned, self.session_id)

    async def send(
        self,
        content: Any,
        *,
        to_agent_id: str | None = None,
        group_id: str | None = None,
        topic: str | None = None,
        metadata: dict[str, Any] | None = None,
        dedupe_key: str | None = None,
        sender_id: str = USER,
    ) -> int:
        """Send to one agent, group or topic, and return the `seq` once it is committed."""
        return await self.runtime.send_message(
            sender_id, content, to_agent_id, group_id, topic, metadata, dedupe_key=dedupe_key
        )

    async def ask(
        self,
        content: Any,
        *,
        to_agent_id: str,
        timeout: float | None = None,
        dedupe_key: str | None = None,
    ) -> Message:
        """Send a request, and return its reply or raise a named error.

        With a *dedupe_key*, the request outlives a time-out or a crash of its caller, and asking
        again with that key attaches to it.
        """
        session = await self._session("ask")
        return await session.mail.ask(content, to_agent_id, timeout, dedupe_key)

    async def stream(
        self,
        content: Any,
        *,
        to_agent_id: str,
        timeout: float | None = None,
        dedupe_key: str | None = None,
    ) -> AsyncGenerator[AgentEvent, None]:
        """`ask`, as the events of that request. The last is the `message_sent` of its reply."""
        session = await self._session("stream")
        events: asyncio.Queue[AgentEvent | None] = asyncio.Queue()
        request_ids: list[str | None] = []

        def follow(request_id: str | None) -> None:
            request_ids.append(request_id)
            self._streams.open(request_id, events)

        asking = asyncio.create_task(
            session.mail.ask(content, to_agent_id, timeout, dedupe_key, follow)
        )
        asking.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while (event := await events.get()) is not None:
                yield event
            yield reply_event(asking.result(), self.session_id)
        finally:
            for request_id in request_ids:
                self._streams.close(request_id, events)
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)

    async def receive(self, timeout: float | None = None) -> Message:
        """Take the next message that an agent sent to `"user"`, waiting for one if need be."""
        session = await self._session("receive")
        try:
            return await session.mail.receive(timeout)
        except TimeoutError:
            why = session.watch.explain_around(())
            raise WaitTimeoutError(f"No message came within {timeout} s.\n{why}") from None

    async def wait_idle(self, timeout: float | None = None) -> bool:
        """Return True once nothing is runnable, in flight or on a timer, or raise on time-out."""
        session = await self._session("wait_idle")
        await session.journal.flush()
        try:
            async with asyncio.timeout(timeout):
                is_manual = not self.runtime.options.auto_start
                if not await session.stepping.wait_idle(or_due=is_manual and timeout is None):
                    raise StalledError(
                        "Agents in manual mode have work. Step them with run_until_idle."
                    )
        except TimeoutError:
            if session.scheduler.is_idle():
                return True
            why = session.watch.explain_around(())
            raise WaitTimeoutError(f"The team was not idle within {timeout} s.\n{why}") from None
        return True

    async def run(
        self,
        role: str | AgentRole,
        task: Any = None,
        *,
        agent_id: str | None = None,
        output_type: OutputType[Output] = None,
        **options: Unpack[SpawnOptions],
    ) -> RunResult[Output]:
        """Spawn an agent, or attach to *agent_id*, and wait for all the work that it causes.

        It waits through approvals and pauses. It raises if the agent or its run fails, if it is
        held, or if it is parked with nothing left to wake it. With an *output_type*, such as a
        pydantic model, the result's `output` is validated as that. *options* are those of `spawn`.
        """
        session = await self._session("run")
        job = session.jobs.start(role, task, agent_id=agent_id, **options)
        return await session.jobs.wait(job, output_type)

    async def wait(
        self, agent_id: str, *, output_type: OutputType[Output] = None
    ) -> RunResult[Output]:
        """Wait for an agent that exists, as `run` does."""
        session = await self._session("wait")
        return await session.jobs.wait(session.jobs.attach(agent_id), output_type)

    def run_sync(
        self,
        role: str | AgentRole,
        task: Any = None,
        *,
        agent_id: str | None = None,
        output_type: OutputType[Output] = None,
        **options: Unpack[SpawnOptions],
    ) -> RunResult[Output]:
        """Open the team, `run` and close it, from code that has no event loop."""
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()
            raise CallRefusedError("run_sync cannot be used in an event loop. Use await team.run.")

        async def open_and_run() -> RunResult[Output]:
            async with self:
                return await self.run(
                    role, task, agent_id=agent_id, output_type=output_type, **options
                )

        return asyncio.run(open_and_run())

    # These read from memory. So they cost no trip to the store, and still work after `close`.

    async def unfinished(self) -> list[str]:
        return list((await self._owner.committed()).tables.jobs.rows)

    async def state(self, agent_id: str) -> dict[str, Any]:
        state = (await self._owner.committed()).directory.get(agent_id).state
        return {key: copy_value(state.view(key)) for key in state}

    async def history(self, agent_id: str, last: int | None = None) -> list[Message]:
        state = (await self._owner.committed()).directory.get(agent_id).state
        messages = state.view("messages", [])
        return [] if last == 0 else list(map(copy_value, messages[-(last or 0) :]))

    async def usage(self, agent_id: str) -> Usage:
        return (await self._owner.committed()).directory.get(agent_id).spent()

    async def approvals(self) -> list[Approval]:
        return await self.runtime.approvals()

    async def dead_letters(self) -> list[DeadLetter]:
        return await self.runtime.dead_letters()

    async def explain(self) -> Explanation:
        return await self.runtime.explain()
