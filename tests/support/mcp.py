"""Servers and clients for the tests of jianmu-mcp."""

import asyncio
import contextlib
import dataclasses
import fcntl
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from jianmu_core import ToolContext
from tests.support import ROOT, program, unavailable, until

STUB = [sys.executable, "-I", "-S", str(Path(__file__).with_name("mcp_stub.py"))]
_NPM_PROJECT = ROOT / "tests/plugins/mcp"


def npm_program(name):
    """The path of a program in package.json, which is installed if need be."""
    npm, lock_file = program("npm"), _NPM_PROJECT / "package-lock.json"
    stamp = _NPM_PROJECT / "node_modules/.installed"
    with lock_file.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        wanted = lock.read()
        if not (stamp.exists() and stamp.read_text() == wanted):
            quiet = ["--no-audit", "--no-fund", "--no-update-notifier"]
            command = [npm, "ci", "--ignore-scripts", *quiet]
            done = subprocess.run(command, cwd=_NPM_PROJECT, capture_output=True, text=True)
            if done.returncode:
                unavailable(f"npm ci failed: {done.stderr[-500:]}")
            stamp.write_text(wanted)
    return str(_NPM_PROJECT / "node_modules/.bin" / name)


def tool_named(provider, name, **changes):
    [found] = [tool for tool in provider.get_tools() if tool.name == name]
    return dataclasses.replace(found, **changes)


def names(provider):
    return [tool.name for tool in provider.get_tools()]


async def use(provider, tool_name, /, **arguments):
    """Call a tool with no team around it."""
    tool = tool_named(provider, tool_name)
    return await tool.run(tool.parse(arguments), ToolContext("agent", "key-1"))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.asynccontextmanager
async def serving(app, port=0):
    """Serve an ASGI app on loopback, and give its port."""
    import uvicorn

    class Server(uvicorn.Server):
        capture_signals = contextlib.nullcontext

    server = Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0.1, ws="none"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await task
