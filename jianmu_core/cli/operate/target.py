"""The session that a command works on, and the options that choose it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import shlex
import typing
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from jianmu_core import AgentEvent, AgentInfo, Client, ConfigError, connect, unknown_name
from jianmu_core.cli import kit
from jianmu_core.cli.operate.output import DIM, show

AGENT_HELP = "An agent's id, its name in `jianmu ps`, or a role that only it has."
AgentArgument = Annotated[str, typer.Argument(help=AGENT_HELP)]

_OWNER_PATIENCE = 10.0
_SHORTEST_ID = 4


class Roster:
    """A session's agents. One with a generated id goes by its role and the start of that id."""

    def __init__(self, agents: list[AgentInfo]) -> None:
        self.agents = {each.profile.id: each for each in agents}
        self._names = kit.short_names({each.profile.id: each.profile.role for each in agents})

    def learn(self, event: AgentEvent) -> None:
        """Note the name of an agent that is new, or that only the log remembers."""
        agent_id = event.agent_id or ""
        if event.event_type == "agent_created" and agent_id not in self._names:
            self._names |= kit.short_names({agent_id: event.payload["role"]})

    def name(self, agent_id: str) -> str:
        """What people call an agent."""
        return self._names.get(agent_id, agent_id)

    def renamed(self, text: str) -> str:
        """A sentence of the kernel's, with names in place of generated ids."""
        return kit.GENERATED_ID.sub(lambda match: self.name(match[0]), text)

    def find(self, wanted: str) -> AgentInfo:
        """The one agent that has this id, name or role."""
        if wanted in self.agents:
            return self.agents[wanted]
        found = [a for id_, a in self.agents.items() if goes_by(wanted, id_, a.profile.role)]
        if not found:
            raise unknown_name("agent", wanted, map(self.name, self.agents))
        if len(found) > 1:
            some = ", ".join(self.name(each.profile.id) for each in found[:5])
            raise ConfigError(f"{wanted!r} fits {len(found):,} agents. Name one, such as {some}.")
        return found[0]


def goes_by(wanted: str, agent_id: str, role: str) -> bool:
    """Whether what a person typed can mean this agent."""
    if wanted in (agent_id, role):
        return True
    # Only generated ids may be cut short: "worker-1" must never reach "worker-10".
    start = wanted.removeprefix(f"{role}-")
    generated = len(start) >= _SHORTEST_ID and kit.GENERATED_ID.fullmatch(agent_id)
    return bool(generated and agent_id.startswith(start))


@dataclass
class Target:
    """One session, and what the person typed to reach it."""

    client: Client
    project: Path
    store: str | None
    as_json: bool

    @property
    def session(self) -> str:
        """The session's name."""
        return self.client.session_id

    async def roster(self) -> Roster:
        """The agents, as last committed."""
        return Roster(await self.client.agents())

    def suggest(self, command: str, *arguments: str, options: Sequence[object] = ()) -> str:
        """A command that reaches the same session."""
        options = [*options, "--session", self.session]
        if self.project != Path() and command == "resume":
            arguments += (str(self.project),)
        elif self.project != Path():
            options += ["-p", self.project]
        if any(each.startswith("-") for each in arguments):
            # Such an id would be read as an option.
            start = kit.command_line(command, *options, store=self.store)
            return f"{start} -- {shlex.join(arguments)}"
        return kit.command_line(command, *arguments, *options, store=self.store)

    async def note_if_stopped(self) -> None:
        """Say, on stderr, that what was shown will not change by itself."""
        if not await self.client.is_owned():
            resume = self.suggest("resume")
            kit.say(f"Session {self.session!r} is stopped. To continue any work: {resume}")

    async def steer(self, name: str, action: Awaitable[object], done: str, **facts: Any) -> None:
        """Give the owner's command *name*, and say whether it took effect or waits for an owner."""
        # Its first awaits queue it. After that, only a frozen owner can keep us waiting.
        acting = asyncio.ensure_future(action)
        while not (await asyncio.wait([acting], timeout=_OWNER_PATIENCE))[0]:
            if await self._is_queued(name):
                acting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            acting.result()
        applied, live = not await self._is_queued(name), await self.client.is_owned()
        if self.as_json:
            kit.print_json({"session": self.session, "applied": applied, "live": live, **facts})
        elif applied:
            show(done)
        elif live:
            show(done, (" Queued: the session's owner has not answered yet.", DIM))
        else:
            show(done, f" It takes effect when the stopped session {self.session!r} continues:")
            show("  ", (self.suggest("resume"), "cyan"))

    async def _is_queued(self, name: str) -> bool:
        return any(queued == name for queued, _ in await self.client.queued())


def on_session(function: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Make a command of an async function whose first parameter is a `Target`."""

    def command(
        *,
        session: kit.SessionOption = None,
        project: kit.ProjectOption = Path(),
        store: kit.StoreOption = None,
        as_json: kit.JsonOption = False,
        **own: Any,
    ) -> None:
        with kit.opened_store(project, store) as opened:
            client = connect(opened, kit.existing_session(opened, session))
            kit.run_until_signal(function(Target(client, project, store, as_json), **own))

    # typer reads a command's options from its signature and annotations.
    parameters = [*_parameters(function)[1:], *_parameters(command)[:-1]]
    functools.update_wrapper(command, function)
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = inspect.signature(function).parameters.values()
    return [each.replace(annotation=hints[each.name]) for each in parameters]
