"""`jianmu check`: what a deploy of today's code would do to the stored agents."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from jianmu_core import AgentRuntime, Wait
from jianmu_core.cli import kit


def check(
    project: kit.ProjectArgument = Path(),
    session: Annotated[str | None, typer.Option(help="By default, every session.")] = None,
    store: kit.StoreOption = None,
    as_json: kit.JsonOption = False,
) -> None:
    """Check a project, and say which stored agents its code would hold. Changes nothing."""
    loaded = kit.load_project(project)
    options = loaded.options()
    with loaded.at():
        without_store: dict[str, Any] = {**options, "store": None}
        AgentRuntime(**without_store)
    names: list[str] = []
    found: list[tuple[str, Wait]] = []
    if store or loaded.store_url or kit.default_store_file(loaded).exists():
        with kit.opened_store(project, store) as opened:
            names = (
                [kit.existing_session(opened, session)]
                if session
                else [s.id for s in opened.sessions()]
            )
            for name in names:
                runtime = AgentRuntime(**{**options, "store": opened, "session_id": name})
                found += [(name, wait) for wait in runtime.check_stored()]
    rows = [{"session": name, **kit.plain(wait)} for name, wait in found]
    held = [row for row in rows if row["kind"] != "unchecked"]
    unchecked = [row for row in rows if row["kind"] == "unchecked"]
    if as_json:
        kit.print_json(
            {"sessions": len(names), "held": held} | ({"unchecked": unchecked} if unchecked else {})
        )
    else:
        for name, wait in found:
            print(kit.safe(f"Session {name}: {wait}"))
        print(
            f"The project loads. Sessions checked: {len(names)}. "
            f"Agents that would be held: {len(held)}."
            + (f" Not checked: {len(unchecked)}." if unchecked else "")
        )
    if held:
        raise typer.Exit(kit.Exit.FAILED)
