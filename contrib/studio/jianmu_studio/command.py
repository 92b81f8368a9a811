"""`jianmu studio`."""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

from jianmu_core import MessageStore
from jianmu_core.cli import kit


def studio(
    session: kit.SessionOption = None,
    project: kit.ProjectOption = Path(),
    store: kit.StoreOption = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="A port on 127.0.0.1. 0 is any free one.")
    ] = 0,
    as_json: kit.JsonOption = False,
) -> None:
    """Watch and steer teams in a web page. It prints the link, and runs until Ctrl-C."""

    async def attend(opened: MessageStore) -> None:
        # Every other command loads this module too, and must not pay for the web server.
        from jianmu_studio.server import serve

        async with serve(opened, session and kit.existing_session(opened, session), port) as link:
            if as_json:
                kit.print_json({"url": link})
            else:
                kit.say("Studio is running. Whoever has this link can steer your teams:")
                print(link)
            sys.stdout.flush()
            await asyncio.Event().wait()

    with kit.opened_store(project, store, create=True) as opened:
        kit.run_until_signal(attend(opened))
