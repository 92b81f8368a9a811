"""A project's team as an MCP server. Each call is a job in a session of its own."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from jianmu_core import (
    AgentTeam,
    ConfigError,
    JianmuError,
    MessageStore,
    __version__,
    unknown_name,
)
from jianmu_core.cli import kit
from jianmu_core.config import Project
from jianmu_mcp import results
from jianmu_mcp.names import IDEMPOTENCY_KEY, legal_name
from jianmu_mcp.progress import Progress
from jianmu_mcp.provider import MCPToolProvider

SESSION_KEY = "jianmu/session"
"""The entry of a result's `_meta` that names the job's session."""

_INPUT_SCHEMA = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "What to do, with all it needs."}},
    "required": ["task"],
    "additionalProperties": False,
}


class TeamServer:
    """Offers a tool for each of *roles*, or for the project's entry. Use it with `async with`.

    `server` is the SDK's `Server`, which any of its transports can run.
    """

    def __init__(
        self,
        project: Project,
        store: MessageStore,
        roles: Iterable[str] = (),
        max_jobs: int = 16,
        store_url: str | None = None,
    ) -> None:
        self._project, self._store, self._store_url = project, store, store_url
        self._turns = asyncio.Semaphore(max_jobs)
        self._stopping = False
        self._jobs: set[asyncio.Task[Any]] = set()
        with project.at():
            # The project's own MCP servers are started once, and not again for each job.
            self._provider = MCPToolProvider(project.config.mcp or {}, base_dir=project.dir)
        # Making a team finds the project's mistakes now, rather than in the first call.
        known = self._team("default").runtime.roles
        chosen = list(roles) or [project.config.entry or _only(project.config.roles)]
        for name in set(chosen) - known.keys():
            raise unknown_name("role", name, known)
        self._roles = {legal_name(name): name for name in chosen}
        if len(self._roles) < len(set(chosen)):
            raise ConfigError(f"As tools, these roles need distinct ASCII names: {chosen}.")
        self._tools = [
            types.Tool(
                name=name,
                description=self._description(role, known[role]),
                input_schema=_INPUT_SCHEMA,
            )
            for name, role in self._roles.items()
        ]
        self.server: Server[Any] = Server(
            project.dir.name or "jianmu",
            version=__version__,
            instructions=project.config.description,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )

    async def __aenter__(self) -> Self:
        await self._provider.initialize()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await self._provider.close()

    def stop(self) -> None:
        """Put the jobs away as they are, so that `jianmu resume` can continue them."""
        if not self._stopping:
            self._stopping = True
            for job in self._jobs:
                if not job.cancelling():
                    job.cancel()

    def _team(self, session_id: str) -> AgentTeam:
        shared = {"store": self._store, "mcp": self._provider}
        with self._project.at():
            return AgentTeam(**self._project.options(session_id=session_id, **shared))

    def _description(self, name: str, role: Any) -> str:
        config = self._project.config
        of_team = config.description if name == config.entry else None
        fallback = f"Give a task to the {name} agent of {self._project.dir.name}, for its answer."
        return of_team or getattr(role, "description", None) or fallback

    async def _list_tools(self, *_: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._tools)

    async def _call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in self._roles:
            text = str(unknown_name("tool", params.name, self._roles))
            raise MCPError(types.INVALID_PARAMS, text)
        arguments = params.arguments or {}
        if arguments.keys() != {"task"} or not isinstance(arguments["task"], str):
            return results.to_error("Give exactly one argument, task, which is text.")
        role, task = self._roles[params.name], arguments["task"]
        session_id = _session_id(role, task, dict(context.meta or {}).get(IDEMPOTENCY_KEY))
        progress = Progress(self._suggester(session_id))
        progress.add(f"Session {session_id}")
        # The job has a task of its own, since the SDK cancels a handler again at every await.
        job = asyncio.create_task(self._job(session_id, role, task, progress))
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(progress.report, context.session.report_progress)
                await asyncio.wait([job])
                group.cancel_scope.cancel()
        finally:
            if not job.cancelling():
                job.cancel()
        stopped = f"The server stopped. The job is intact, in session {session_id}."
        result = results.to_error(stopped) if job.cancelled() else job.result()
        result.meta = {SESSION_KEY: session_id}
        return result

    async def _job(
        self, session_id: str, role: str, task: str, progress: Progress
    ) -> types.CallToolResult:
        try:
            async with self._turns:
                team = self._team(session_id)
                team.runtime.subscribe_events(progress.handle)
                async with team:
                    return results.to_result(kit.plain(await self._work(team, role, task)))
        except JianmuError as error:
            kit.say(f"Session {session_id}: {error}")
            return results.to_error(str(error))

    async def _work(self, team: AgentTeam, role: str, task: str) -> Any:
        try:
            if getattr(team.runtime.roles[role], "trigger", None) != "message":
                return (await team.run(role, task, agent_id=role)).output
            team.spawn(role, agent_id=role)
            return (await team.ask(task, to_agent_id=role, dedupe_key="task")).content
        except asyncio.CancelledError:
            if self._stopping:
                command = kit.command_line(
                    "resume", self._project.dir, "--session", team.session_id, store=self._store_url
                )
                kit.say(f"A job was stopped, and nothing is lost. To continue it: {command}")
            else:
                # Closing alone would leave work that a worker or `jianmu resume` would pick up.
                for profile in team.runtime.list_agents():
                    with contextlib.suppress(JianmuError):
                        team.runtime.kill(profile.id)
            raise

    def _suggester(self, session_id: str) -> Callable[..., str]:
        where = ("--session", session_id, "--project", self._project.dir)
        return lambda *words: kit.command_line(*words, *where, store=self._store_url)


def _only(roles: Iterable[str]) -> str:
    if len(names := list(roles)) != 1:
        listed = ", ".join(names) or "none"
        raise ConfigError(f"Set `entry` in jianmu.yaml, or pass --role. Roles: {listed}.")
    return names[0]


def _session_id(role: str, task: str, key: object) -> str:
    """A call that repeats an idempotency key gets the first one's session, and so its job."""
    if key is None:
        return f"mcp-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    return f"mcp-{hashlib.sha256(ascii([role, task, key]).encode()).hexdigest()[:24]}"
