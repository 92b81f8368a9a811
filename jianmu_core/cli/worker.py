"""`jianmu worker`, and its health check."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import logging
import os
import re
import sys
import threading
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

import typer

from jianmu_core import ConfigError
from jianmu_core.cli import kit
from jianmu_core.worker import DEFAULT_LINGER, DEFAULT_MAX_SESSIONS, Worker

_REQUEST_TIMEOUT = 5.0
_THREAD_GRACE = 2.0


def worker(
    project: kit.ProjectArgument = Path(),
    store: kit.StoreOption = None,
    model: kit.ModelOption = None,
    max_sessions: Annotated[
        int, typer.Option(min=1, help="The most sessions to host at once.")
    ] = DEFAULT_MAX_SESSIONS,
    linger: Annotated[
        float, typer.Option(min=0, help="Seconds for which an idle session stays open.")
    ] = DEFAULT_LINGER,
    health: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve GET /health, by default on 127.0.0.1."),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log each session's opening and closing.")
    ] = False,
) -> None:
    """Run the sessions of a store that have work, until stopped. Start as many as you need."""
    address = None if health is None else _address(health)
    loaded = kit.load_project(project, model)
    options = loaded.options()
    del options["store"]
    if (store or loaded.store_url or "").lower().startswith(("memory:", "sqlite:///:memory:")):
        raise ConfigError(
            "No other process can reach a store in memory, so this worker would never get work. "
            "Pass --store with a SQLite file or a PostgreSQL URL."
        )
    logging.getLogger("jianmu.worker").setLevel(logging.DEBUG if verbose else logging.INFO)
    with (
        kit.opened_store(project, store, create=True) as opened,
        loaded.at(),
        # A signal is how a worker is meant to end, so that is a success.
        contextlib.suppress(kit.Interrupted),
    ):
        host = Worker(opened, max_sessions=max_sessions, linger=linger, **options)
        kit.run_until_signal(_serve(host, address))
    kit.say("Stopped. Unfinished sessions are left for the next worker.")


def _address(text: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:\[?(.+?)\]?:)?([0-9]{1,5})", text)
    if parts is None or int(parts[2]) > 65535:
        raise ConfigError(f"--health takes a port or HOST:PORT, such as 8080, not {text!r}.")
    return parts[1] or "127.0.0.1", int(parts[2])


async def _serve(host: Worker, address: tuple[str, int] | None) -> None:
    with contextlib.ExitStack() as stack:
        if address is not None:
            try:
                server = await asyncio.start_server(functools.partial(_answer, host), *address)
            except OSError as error:
                raise ConfigError(f"The health check cannot listen: {error.strerror}.") from None
            stack.callback(server.close)
            name, port = server.sockets[0].getsockname()[:2]
            kit.say(f"Health check: http://{f'[{name}]' if ':' in name else name}:{port}/health")
        kit.say(f"Worker {os.getpid()} is taking up to {host.max_sessions} sessions at once.")
        try:
            await host.run()
        except asyncio.CancelledError:
            timer = threading.Timer(_THREAD_GRACE, _abandon_threads)
            timer.daemon = True
            timer.start()
            raise


def _abandon_threads() -> None:
    """Python waits at exit for a sync call that was cut off, though its session has moved on."""
    main = threading.main_thread()
    if any(each is not main and not each.daemon for each in threading.enumerate()):
        kit.say("Stopped, without waiting for the calls that still run in threads.")
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(kit.Exit.OK)


async def _answer(host: Worker, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """It runs on the sessions' own event loop, so a node that blocks the loop fails the check."""
    with (
        contextlib.closing(writer),
        contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError),
    ):
        request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_TIMEOUT)
        code, body = HTTPStatus.NOT_FOUND, json.dumps({"error": "Only GET /health is served."})
        if re.match(rb"(GET|HEAD) /health[ ?]", request):
            code = HTTPStatus.OK if host.status == "ok" else HTTPStatus.SERVICE_UNAVAILABLE
            load = {"sessions": len(host.sessions), "max_sessions": host.max_sessions}
            body = json.dumps({"status": host.status, **load, "failing": len(host.failing)})
        head = (
            f"HTTP/1.1 {code.value} {code.phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body) + 1}\r\nConnection: close\r\n\r\n"
        )
        writer.write((head if request.startswith(b"HEAD ") else f"{head}{body}\n").encode())
