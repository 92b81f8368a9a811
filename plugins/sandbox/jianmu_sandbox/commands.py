"""Running one command in isolation, and ending it when it passes a limit."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypedDict

import psutil  # type: ignore[import-untyped]

from jianmu_sandbox import bubblewrap, seccomp, survey
from jianmu_sandbox.errors import NoIsolationError, SandboxError
from jianmu_sandbox.paths import explained
from jianmu_sandbox.policy import Policy
from jianmu_sandbox.private import Private

MAX_COMMAND_BYTES = 100_000
"""Linux refuses an argument of more than 128 KiB."""
RUNAWAY_OUTPUT = 16 * 2**20
_WATCH_INTERVAL = 0.1
_SHORTEST_SECRET = 6
_NOTES_SHOWN = 10


class CommandResult(TypedDict):
    """How a command ended."""

    exit_code: int | None
    """None if the sandbox ended it."""
    stdout: str
    stderr: str
    stopped: str | None
    """The limit at which the sandbox ended it, if it did."""


class _Excerpt:
    """The start and the end of a stream, where commands put what matters."""

    def __init__(self, limit: int) -> None:
        self._head_size, self._tail_size = limit // 2, limit - limit // 2
        self._kept = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._kept += data
        del self._kept[self._head_size : -self._tail_size]

    def text(self) -> str:
        dropped = self.size - len(self._kept)
        gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
        kept = self._kept[: self._head_size] + gap + self._kept[self._head_size :]
        return kept.decode(errors="replace")


class _Running(asyncio.SubprocessProtocol):
    """Collects a command's output, and ends the command."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.output = {1: _Excerpt(policy.max_output), 2: _Excerpt(policy.max_output)}
        self.stopped: str | None = None
        self.ended = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output[fd].add(data)
        limit = max(RUNAWAY_OUTPUT, self._policy.max_output)
        if self.output[fd].size > limit:
            self.stop(f"It wrote more than {limit:,} bytes of output.")

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def stop(self, reason: str) -> None:
        if self._transport.get_returncode() is None:
            self.stopped = self.stopped or reason
            # The group holds the sandbox's first process, whose death takes all the others.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._transport.get_pid(), signal.SIGKILL)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_INTERVAL)
            if excess := await asyncio.to_thread(_excess, self._transport.get_pid(), self._policy):
                self.stop(excess)


async def run(
    program: str,
    policy: Policy,
    roots: Mapping[PurePosixPath, Path],
    private: Private,
    command: list[str],
    timeout: float,
) -> CommandResult:
    """Run *command* under the bubblewrap that *program* names."""
    _check(command)
    executable = bubblewrap.find_bubblewrap(program)
    with explained("."):
        guarded = await asyncio.to_thread(survey.before, policy, roots, private)
    view = bubblewrap.View(roots, list(guarded), private.folders())
    try:
        result = await _isolated(executable, policy, view, command, timeout)
    finally:
        with explained("."):
            # The sweep must happen even if the call is cancelled while it waits for a thread.
            notes = await asyncio.shield(
                asyncio.to_thread(survey.after, policy, set(guarded.values()))
            )
    result["stderr"] += "".join(notes[:_NOTES_SHOWN])
    return result


async def _isolated(
    executable: str, policy: Policy, view: bubblewrap.View, command: list[str], timeout: float
) -> CommandResult:
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        words, descriptors = bubblewrap.options(policy, view, stack)
        # Options go in a file because they hold variables, which `ps` would show to everyone.
        status, options, rules = (stack.enter_context(_memory_file()) for _ in range(3))
        rules.write(seccomp.program())
        rules.seek(0)
        words += ["--json-status-fd", str(status.fileno()), "--seccomp", str(rules.fileno())]
        options.write(b"".join(os.fsencode(word) + b"\0" for word in words))
        options.seek(0)
        transport, running = await loop.subprocess_exec(
            lambda: _Running(policy),
            *(executable, "--args", str(options.fileno()), *bubblewrap.limited(policy, command)),
            stdin=asyncio.subprocess.DEVNULL,
            env={},
            pass_fds=[*descriptors, status.fileno(), options.fileno(), rules.fileno()],
            # With no terminal, the command cannot type into ours.
            start_new_session=True,
        )
        stack.callback(transport.close)
        stack.callback(asyncio.create_task(running.watch()).cancel)
        late = f"It ran for more than {timeout:g} s."
        stack.callback(loop.call_later(timeout, running.stop, late).cancel)
        try:
            await running.ended.wait()
        except asyncio.CancelledError:
            running.stop("It was cancelled.")
            await running.ended.wait()
            raise
        status.seek(0)
        # bubblewrap reports an exit code only for a command that it did start.
        started = b'"exit-code"' in status.read()

    stdout, stderr = (_without_secrets(each.text(), policy) for each in running.output.values())
    exit_code = transport.get_returncode() or 0
    if not started and exit_code > 0:
        raise NoIsolationError(
            f"The command was not run, because bubblewrap could not isolate it: {stderr.strip()} "
            "(It needs version 0.10 or newer, and permission to make user namespaces.)"
        )
    return CommandResult(
        exit_code=None if running.stopped else exit_code,
        stdout=stdout,
        stderr=stderr,
        stopped=running.stopped,
    )


def _check(command: list[str]) -> None:
    try:
        encoded = b" ".join(word.encode() for word in command)
    except UnicodeEncodeError:
        raise SandboxError("The command is not valid Unicode.") from None
    if not command or b"\0" in encoded or len(encoded) > MAX_COMMAND_BYTES:
        raise SandboxError(
            f"A command is 1 to {MAX_COMMAND_BYTES:,} bytes with no NUL. Put more in a file."
        )


def _without_secrets(output: str, policy: Policy) -> str:
    """Output is stored and shown to a model, and a plain `env` or `set -x` prints every value."""
    values = (os.environ.get(name, "").strip() for name in policy.pass_env)
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            output = output.replace(value, "[hidden]")
    return output


def _memory_file() -> BinaryIO:
    """It has no name and stays off the disk. conda-forge's Python lacks `os.memfd_create`."""
    return tempfile.TemporaryFile(dir="/dev/shm")


def _excess(pid: int, policy: Policy) -> str | None:
    """The limit that the processes pass together. The kernel limits memory only for each one."""
    try:
        processes = psutil.Process(pid).children(recursive=True)[1:]
    except psutil.Error:
        return None
    if len(processes) > policy.max_processes:
        return f"It had more than {policy.max_processes} processes."
    # Resident size is quick to read but counts shared pages again for each process.
    if all(_memory(processes, exact) > policy.memory for exact in (False, True)):
        return f"It used more than {policy.memory:,} bytes of memory."
    return None


def _memory(processes: list[psutil.Process], exact: bool) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            size = process.memory_info().rss
            with contextlib.suppress(psutil.AccessDenied):
                size = process.memory_full_info().pss if exact else size
            total += size
    return total
