"""`jianmu sessions`: list, delete, export and import."""

from __future__ import annotations

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from jianmu_core import (
    AgentRuntime,
    ConfigError,
    FormatError,
    MessageStore,
    SessionOwnedError,
    connect,
)
from jianmu_core.cli import kit
from jianmu_core.cli.operate.output import ago, counted, show, status, table
from jianmu_core.cli.operate.target import Target
from jianmu_core.stores import SessionInfo

sessions = typer.Typer()


@sessions.callback(invoke_without_command=True)
@sessions.command("list")
def list_sessions(
    context: typer.Context,
    last: Annotated[int, typer.Option("--last", "-n", min=1, help="How many to list.")] = 50,
    project: kit.ProjectOption = Path(),
    store: kit.StoreOption = None,
    as_json: kit.JsonOption = False,
) -> None:
    """List sessions, the latest first. They can also be deleted, exported and imported."""
    if (subcommand := context.invoked_subcommand) is not None:
        # Otherwise `sessions --store A delete NAME` would delete from another store than A.
        sources = (context.get_parameter_source(name) for name in context.params)
        if any(source is not None and source.name == "COMMANDLINE" for source in sources):
            raise ConfigError(f"Put the options after `jianmu sessions {subcommand}`.")
        return

    async def describe(infos: list[SessionInfo]) -> list[dict[str, Any]]:
        return [await _described(opened, info) for info in infos]

    with kit.opened_store(project, store) as opened:
        every = opened.sessions()
        found = asyncio.run(describe(every[:last]))
    if as_json:
        kit.print_json(found)
    elif found:
        header = ("SESSION", "STATE", "CHANGED", "AGENTS", "APPROVALS", "TASK")
        table(header, [_row(each) for each in found], ("AGENTS", "APPROVALS"))
    else:
        show("The store has no sessions.")
    if len(every) > last:
        kit.say(f"Not shown: {counted(len(every) - last, 'older session')}. --last lists more.")


async def _described(store: MessageStore, info: SessionInfo) -> dict[str, Any]:
    client = connect(store, info.id)
    facts: dict[str, Any] = {"id": info.id, "live": info.owned, "updated_at": info.updated_at}
    try:
        agents = await client.list_agents()
        pending = info.wake_at is not None or await client.unfinished() or await client.queued()
        facts["approvals"] = len(await client.approvals())
    except FormatError as error:
        # One session of a newer release must not hide the others.
        return {**facts, "error": str(error)}
    task = agents[0].task if agents else None
    unfinished = bool(pending or facts["approvals"])
    return {**facts, "unfinished": unfinished, "agents": len(agents), "task": task}


def _row(session: dict[str, Any]) -> list[Any]:
    name, changed = session["id"], ago(session["updated_at"])
    if "error" in session:
        return [name, ("unreadable", "red"), changed, "", "", kit.one_line(session["error"], 200)]
    stopped = ("unfinished", "yellow") if session["unfinished"] else "stopped"
    return [
        name,
        status("live") if session["live"] else stopped,
        changed,
        f"{session['agents']:,}",
        f"{session['approvals']:,}" if session["approvals"] else "",
        "" if session["task"] is None else kit.one_line(session["task"], 50),
    ]


@sessions.command()
def delete(
    names: Annotated[list[str], typer.Argument(help="The sessions to delete.")],
    project: kit.ProjectOption = Path(),
    store: kit.StoreOption = None,
    as_json: kit.JsonOption = False,
) -> None:
    """Delete stopped sessions, with their agents, mail and log. It cannot be undone."""
    names = list(dict.fromkeys(names))
    with kit.opened_store(project, store) as opened:
        for name in names:
            if opened.is_owned(kit.existing_session(opened, name)):
                raise SessionOwnedError(
                    f"Session {name!r} is live, so nothing was deleted. Stop its process first."
                )
        for name in names:
            opened.delete(name)
            if not as_json:
                show(f"Deleted session {name!r}.")
    if as_json:
        kit.print_json({"deleted": names})


@sessions.command()
def export(
    name: Annotated[str | None, typer.Argument(help="By default, the latest session.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file to write, in place of stdout.")
    ] = None,
    session: kit.SessionOption = None,
    project: kit.ProjectOption = Path(),
    store: kit.StoreOption = None,
    as_json: kit.JsonOption = False,
) -> None:
    """Write a snapshot of a session, live or stopped, as JSON."""
    if session is not None:
        if name not in (None, session):
            raise ConfigError(f"Name one session, not {name!r} and {session!r}.")
        name = session
    with kit.opened_store(project, store) as opened:
        client = connect(opened, kit.existing_session(opened, name))
        snapshot, queued = asyncio.run(client.snapshot()), asyncio.run(client.queued())
    if queued:
        kit.say(f"The snapshot leaves out {counted(len(queued), 'queued command')}.")
    if output is None:
        print(json.dumps(snapshot))
        return
    _write_whole(output, json.dumps(snapshot) + "\n")
    if as_json:
        kit.print_json({"session": client.session_id, "file": str(output)})
    else:
        show(f"Exported session {client.session_id!r} to {output}.")


def _write_whole(path: Path, text: str) -> None:
    """Replace a file in one step, with one that only its owner can read."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "snapshot")
            draft.touch(0o600)
            with draft.open("w", encoding="ascii") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None


@sessions.command("import")
def import_session(
    file: Annotated[Path, typer.Argument(help="A snapshot. - reads stdin.")],
    session: Annotated[
        str | None, typer.Option(help="Its new name. By default, the one in the snapshot.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace a session that has this name.")
    ] = False,
    project: kit.ProjectOption = Path(),
    store: kit.StoreOption = None,
    model: kit.ModelOption = None,
    as_json: kit.JsonOption = False,
) -> None:
    """Make a stopped session from a snapshot. The project's roles must be able to build it."""
    snapshot = _read_snapshot(file)
    name = snapshot["session_id"] if session is None else session
    options = kit.load_project(project, model).options(session_id=name, auto_start=False)

    async def restore() -> None:
        async with AgentRuntime(**{**options, "store": opened}) as runtime:
            await runtime.restore_snapshot(snapshot)

    with kit.opened_store(project, store, create=True) as opened:
        existed = any(info.id == name for info in opened.sessions())
        if existed and not replace:
            raise ConfigError(f"Session {name!r} exists. Pass --session NAME, or --replace.")
        try:
            kit.run_until_signal(restore())
        except FormatError:
            if not existed:
                opened.delete(name)
            raise
        resume = Target(connect(opened, name), project, store, as_json).suggest("resume")
    agents = len(snapshot["hosts"])
    if as_json:
        kit.print_json({"session": name, "agents": agents, "resume": resume})
    else:
        show(f"Imported session {name!r}, with {counted(agents, 'agent')}. To continue:")
        show("  ", (resume, "cyan"))


def _read_snapshot(file: Path) -> dict[str, Any]:
    try:
        snapshot = json.loads(sys.stdin.buffer.read() if file == Path("-") else file.read_bytes())
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not JSON: {error}.") from None
    if not isinstance(snapshot, dict) or "session_id" not in snapshot:
        raise ConfigError(f"{file} is not a snapshot. `jianmu sessions export` writes one.")
    return snapshot
