"""`jianmu run`, `resume` and `ask`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from jianmu_core import (
    WAITING_LOGGER,
    AgentTeam,
    ConfigError,
    JianmuError,
    MessageStore,
    RunResult,
    connect,
    unknown_name,
)
from jianmu_core.cli import kit
from jianmu_core.cli.deciding import decide_approvals
from jianmu_core.cli.progress import Progress

if TYPE_CHECKING:
    from jianmu_core.config import Project

Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Work = Callable[[AgentTeam], Awaitable[tuple[str, Any]]]
"""Gives the id of the agent that was awaited, and its output."""

_QUESTION = "jianmu-ask"


@dataclass
class _Invocation:
    """What the person typed, from which follow-up commands are suggested."""

    path: Path
    store: str | None
    model: str | None
    as_json: bool
    quiet: bool
    session: str = ""
    opened: bool = False
    ending: dict[str, Any] | None = None
    """What `--json` prints, beside the session's name."""

    @contextlib.contextmanager
    def reported(self) -> Iterator[Self]:
        """With `--json`, keep stdout for one object, however the block ends."""
        if not self.as_json:
            yield self
            return
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield self
        except kit.Interrupted:
            self.end_without_output("interrupted", None)
            raise
        except JianmuError as error:
            is_waiting = kit.exit_code_of(error) is kit.Exit.WAITING
            self.end_without_output("waiting" if is_waiting else "failed", str(error))
            raise
        finally:
            if self.ending is not None:
                kit.print_json({"session": self.session or None, **self.ending})

    def end_without_output(self, status: str, error: str | None) -> None:
        self.ending = {"status": status, "output": None, "error": error}

    def suggest(self, *words: str) -> str:
        where = ["--session", self.session]
        if words[0] == "resume":
            where = [str(self.path), *where, *(["--model", self.model] if self.model else [])]
        elif self.path != Path():
            where += ["--project", str(self.path)]
        return kit.command_line(*words, *where, store=self.store)


def run(
    project: kit.ProjectArgument = Path(),
    task: Annotated[str | None, typer.Argument(help="The task of the entry role.")] = None,
    session: Annotated[
        str | None, typer.Option(help="A session to use. By default, a new one.")
    ] = None,
    store: kit.StoreOption = None,
    model: kit.ModelOption = None,
    role: Annotated[str | None, typer.Option(help="A role to start in place of the entry.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Leave the job to a worker.")] = False,
    as_json: kit.JsonOption = False,
    quiet: Quiet = False,
) -> None:
    """Start a project's entry role on a task, and print its output."""
    name = session or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    with _Invocation(project, store, model, as_json, quiet, name).reported() as call:
        if task is None and " " in str(project) and not os.path.exists(project):  # noqa: PTH110
            raise ConfigError(
                f"There is no project {kit.one_line(str(project), 40)!r}. "
                "If that is the task, name the project first: jianmu run . 'the task'."
            )
        loaded = kit.load_project(project, model)
        options = loaded.options()
        entry = _entry(loaded, role, options["roles"])

        async def work(team: AgentTeam) -> tuple[str, Any]:
            return entry, (await team.run(entry, task, agent_id=entry)).output

        with kit.opened_store(project, store, create=True) as opened:
            if detach:
                _detach(opened, call, entry, task)
            else:
                _attend(loaded, options, opened, call, work)


def resume(
    project: kit.ProjectArgument = Path(),
    session: Annotated[
        str | None, typer.Option(help="By default, the latest unfinished one.")
    ] = None,
    store: kit.StoreOption = None,
    model: kit.ModelOption = None,
    as_json: kit.JsonOption = False,
    quiet: Quiet = False,
) -> None:
    """Continue a session from where it stopped."""

    async def work(team: AgentTeam) -> tuple[str, Any]:
        agent_ids = await team.unfinished()
        if not agent_ids and (key := await _last_question(team)):
            agent_id = key.split(" ", 2)[2]
            return agent_id, (await team.ask(None, to_agent_id=agent_id, dedupe_key=key)).content
        agent_ids = agent_ids or [_first_agent(team)]
        results: list[RunResult] = await asyncio.gather(*map(team.wait, agent_ids))
        return agent_ids[0], results[0].output

    with _Invocation(project, store, model, as_json, quiet, session or "").reported() as call:
        loaded = kit.load_project(project, model)
        options = loaded.options()
        with kit.opened_store(project, store) as opened:
            if session:
                kit.existing_session(opened, session)
            else:
                call.session = asyncio.run(_unfinished(opened))
            _attend(loaded, options, opened, call, work)


def ask(
    words: Annotated[list[str], typer.Argument(metavar="[PROJECT] QUESTION", help="What to ask.")],
    project: kit.ProjectOption = Path(),
    to: Annotated[str | None, typer.Option(help="The agent to ask. By default, the first.")] = None,
    session: Annotated[str | None, typer.Option(help="By default, the latest one.")] = None,
    store: kit.StoreOption = None,
    model: kit.ModelOption = None,
    as_json: kit.JsonOption = False,
    quiet: Quiet = False,
) -> None:
    """Put a follow-up question to an existing session, and print the reply."""
    project, question = Path(words[0]) if len(words) == 2 else project, words[-1]

    async def work(team: AgentTeam) -> tuple[str, Any]:
        agent_id = to or _first_agent(team)
        key = f"{_QUESTION} {os.urandom(8).hex()} {agent_id}"
        return agent_id, (await team.ask(question, to_agent_id=agent_id, dedupe_key=key)).content

    with _Invocation(project, store, model, as_json, quiet, session or "").reported() as call:
        if len(words) > 2:
            raise ConfigError("Put the question in quotes: jianmu ask [PROJECT] 'the question'.")
        loaded = kit.load_project(project, model)
        with kit.opened_store(project, store) as opened:
            call.session = kit.existing_session(opened, session)
            if opened.is_owned(call.session):
                kit.run_until_signal(_ask_owner(opened, call, question, to))
            else:
                _attend(loaded, loaded.options(), opened, call, work)


async def _last_question(team: AgentTeam) -> str | None:
    """The dedupe key of the latest `jianmu ask`, whose reply `resume` then prints."""
    keys = await team.ask_keys()
    return next((key for key in reversed(keys) if key.startswith(f"{_QUESTION} ")), None)


def _entry(project: Project, chosen: str | None, roles: dict[str, Any]) -> str:
    if chosen is not None and chosen not in roles:
        raise unknown_name("role", chosen, roles)
    entry = chosen or project.config.entry or (next(iter(roles)) if len(roles) == 1 else None)
    if entry is None:
        raise ConfigError(
            f"Set `entry` in jianmu.yaml, or pass --role. Roles: {', '.join(roles) or 'none'}."
        )
    return entry


def _first_agent(team: AgentTeam) -> str:
    profiles = team.runtime.list_agents()
    if not profiles:
        raise ConfigError(f"Session {team.session_id!r} has no agents.")
    return profiles[0].id


async def _unfinished(store: MessageStore) -> str:
    with_work = set(store.sessions_with_work(1000))
    for info in store.sessions():
        client = connect(store, info.id)
        pending = info.id in with_work or info.wake_at is not None
        if not info.owned and (pending or await client.unfinished() or await client.approvals()):
            return info.id
    raise ConfigError("No stopped session has unfinished work. `jianmu sessions` lists them all.")


def _detach(store: MessageStore, call: _Invocation, entry: str, task: str | None) -> None:
    if call.model is not None:
        raise ConfigError(
            "--model has no effect with --detach: the worker's project names the model."
        )
    asyncio.run(connect(store, call.session).start(entry, task, agent_id=entry))
    if call.as_json:
        call.ending = {"agent_id": entry, "status": "queued", "output": None}
    else:
        print(kit.safe(call.session))
        kit.say(f"Queued for a worker. To watch: {call.suggest('log', '--follow')}")


async def _ask_owner(store: MessageStore, call: _Invocation, question: str, to: str | None) -> None:
    client = connect(store, call.session)
    agent_id = to or next((profile.id for profile in await client.list_agents()), "")
    reply = await client.ask(question, to_agent_id=agent_id)
    _print_output(call, agent_id, reply.content, await client.usage(agent_id))


def _attend(
    project: Project, options: dict[str, Any], store: MessageStore, call: _Invocation, work: Work
) -> None:
    """Open the session, do *work* in view of the person, and report how it ended."""
    # An approval gets a prompt here and a hold ends the command, so neither needs a log line.
    logging.getLogger("jianmu").addFilter(lambda record: "is held" not in str(record.msg))
    logging.getLogger(WAITING_LOGGER).addFilter(
        lambda record: "approval" not in record.getMessage()
    )
    progress = Progress()

    async def attended() -> None:
        with project.at():
            team = AgentTeam(**{**options, "store": store, "session_id": call.session})
        async with contextlib.AsyncExitStack() as stack:
            if not call.quiet:
                kit.say(f"Session {call.session}")
                await stack.enter_async_context(progress.following(team.runtime))
            await stack.enter_async_context(team)
            call.opened = True
            deciding = asyncio.create_task(decide_approvals(team.runtime, progress, call.suggest))
            stack.callback(deciding.cancel)
            agent_id, output = await work(team)
            usage = await team.usage(agent_id) if team.runtime.exists(agent_id) else None
        if not call.quiet:
            kit.say(f"Done: {progress.summary()}")
        _print_output(call, agent_id, output, usage)

    try:
        kit.run_until_signal(attended())
    except kit.Interrupted:
        if call.opened:
            kit.say(f"\nStopped. Nothing is lost. To continue: {call.suggest('resume')}")
        raise
    except JianmuError as error:
        code = kit.exit_code_of(error)
        if code is not kit.Exit.WAITING or not call.opened:
            raise
        call.end_without_output("waiting", str(error))
        kit.say(
            f"Error: {error}\nNothing is lost. Once that is dealt with: {call.suggest('resume')}"
        )
        raise typer.Exit(code) from None


def _print_output(call: _Invocation, agent_id: str, output: Any, usage: Any) -> None:
    if call.as_json:
        call.ending = {"status": "done", "agent_id": agent_id, "output": output, "usage": usage}
    elif isinstance(output, dict | list):
        import yaml

        text = yaml.safe_dump(kit.plain(output), allow_unicode=True, sort_keys=False, width=200)
        print(kit.safe(text), end="")
    elif output is not None:
        print(kit.safe(output))
    elif not call.quiet:
        kit.say(f"Agent {agent_id} gave no output. To see what it did: {call.suggest('log')}")
