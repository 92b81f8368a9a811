"""`AgentTeam`: the calling program's view of a session."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

from jianmu_core.contracts.errors import CallRefusedError, StalledError, WaitTimeoutError
from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.messages import USER, Message
from jianmu_core.contracts.models import ModelClient, Usage
from jianmu_core.contracts.profiles import AgentRole
from jianmu_core.contracts.tools import ToolProvider
from jianmu_core.runtime import jobs, stepping
from jianmu_core.runtime.events import reply_event
from jianmu_core.runtime.front import AgentRuntime, node_frame
from jianmu_core.runtime.jobs import RunResult
from jianmu_core.runtime.session import Session
from jianmu_core.runtime.streams import Streams
from jianmu_core.tree.frame import CURRENT


@dataclass(frozen=True, slots=True)
class AgentTeamDefaults:
    """What the team's agents share unless their role says otherwise."""

    model_client: ModelClient | None
    context_builder: Any
    tool_providers: list[ToolProvider]


class AgentTeam:
    """Opens a session, starts work in it and waits for answers.

    It takes the options of `AgentRuntime`, which `runtime` gives for finer control.
    """

    def __init__(self, roles: Any = None, **options: Any) -> None:
        self.runtime = runtime = AgentRuntime(roles, **options)
        self._streams = Streams(runtime.event_bus)
        self.spawn = runtime.spawn
        self.save_snapshot = runtime.save_snapshot
        self.restore_snapshot = runtime.restore_snapshot
        self.defaults = AgentTeamDefaults(
            runtime.default_model_client,
            runtime.context_builder,
            list(runtime.options.tool_providers),
        )

    @classmethod
    def from_config(cls, path: str | os.PathLike[str] = ".", **options: Any) -> Self:
        """Make a team from `jianmu.yaml` or its folder. *options* override the file."""
        from jianmu_core.config import Project

        project = Project.load(path)
        with project.at():
            return cls(**project.options(**options))

    @property
    def session_id(self) -> str:
        """The name of the team's session."""
        return self.runtime.session_id

    async def start(self) -> Self:
        """Open the session, resuming it if it exists."""
        await self.runtime.initialize_async()
        return self

    async def close(self) -> None:
        """Let effects in flight end, commit, and give the session up."""
        await self.runtime.close_async()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _ready_session(self) -> Session | None:
        """The session, if it is open and the caller is plainly not a node."""
        runtime = self.runtime
        return runtime._open_session if runtime._initialized and CURRENT.get() is None else None

    async def _session(self, waiting_call: str) -> Session:
        session = await self.runtime._opened()
        if node_frame(session) is not None:
            raise CallRefusedError(
                f"team.{waiting_call} is for the calling program. In a node, use ctx."
            )
        return session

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
        session = self._ready_session() or await self._session("ask")
        return await session.outside.ask(content, to_agent_id, timeout, dedupe_key)

    async def stream(
        self,
        content: Any,
        *,
        to_agent_id: str,
        timeout: float | None = None,
        dedupe_key: str | None = None,
    ) -> AsyncIterator[AgentEvent]:
        """`ask`, as the events of that request. The last is the `message_sent` of its reply."""
        session = await self._session("stream")
        events: asyncio.Queue[AgentEvent | None] = asyncio.Queue()
        request_ids: list[str | None] = []

        def follow(request_id: str | None) -> None:
            request_ids.append(request_id)
            self._streams.open(request_id, events)

        asking = asyncio.create_task(
            session.outside.ask(content, to_agent_id, timeout, dedupe_key, follow)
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
            async with asyncio.timeout(timeout):
                await session.inbox.wait()
        except TimeoutError:
            why = session.watch.explain_around(())
            raise WaitTimeoutError(f"No message came within {timeout} s.\n{why}") from None
        message = session.inbox.take()
        try:
            await session.journal.flush()
        except asyncio.CancelledError:
            session.inbox.give_back(message)
            raise
        return message

    async def wait_idle(self, timeout: float | None = None) -> bool:
        """Return True once nothing is runnable, in flight or on a timer, or raise on time-out."""
        session = await self._session("wait_idle")
        await session.journal.flush()
        try:
            async with asyncio.timeout(timeout):
                if not await stepping.until_rest(session, or_due=timeout is None):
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
        **options: Any,
    ) -> RunResult:
        """Spawn an agent, or attach to *agent_id*, and wait for all the work that it causes.

        It waits through approvals and pauses. It raises if the agent or its run fails, if it is
        held, or if it is parked with nothing left to wake it. *options* are those of `spawn`.
        """
        session = await self._session("run")
        return await jobs.wait(
            session, jobs.start(session, role, task, agent_id=agent_id, **options)
        )

    async def wait(self, agent_id: str) -> RunResult:
        """Wait for an agent that exists, as `run` does."""
        session = await self._session("wait")
        return await jobs.wait(session, jobs.attach(session, agent_id))

    def run_sync(
        self,
        role: str | AgentRole,
        task: Any = None,
        *,
        agent_id: str | None = None,
        **options: Any,
    ) -> RunResult:
        """Open the team, `run` and close it, from code that has no event loop."""
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()
            raise CallRefusedError("run_sync cannot be used in an event loop. Use await team.run.")

        async def open_and_run() -> RunResult:
            async with self:
                return await self.run(role, task, agent_id=agent_id, **options)

        return asyncio.run(open_and_run())

    async def unfinished(self) -> list[str]:
        """The agents that `run` started, now or before a restart, and whose work goes on."""
        return list((await self.runtime._committed()).tables.jobs.rows)

    async def history(self, agent_id: str) -> list[Message]:
        """The mail that an agent has taken, and for a model-driven one its whole transcript."""
        session = await self.runtime._committed()
        return session.directory.get(agent_id).state.get("messages") or []

    async def usage(self, agent_id: str) -> Usage:
        """What an agent and its descendants have spent."""
        session = await self.runtime._committed()
        return session.directory.get(agent_id).spent()
