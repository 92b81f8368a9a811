"""`ctx.sandbox`: one agent's files and commands."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from jianmu_sandbox import files, guarded, text
from jianmu_sandbox.admission import check_folders
from jianmu_sandbox.errors import NotUtf8Error, OutsideSandboxError, SandboxError
from jianmu_sandbox.paths import SKILLS, WORKSPACE, Place, explained, locate, opened_folder
from jianmu_sandbox.policy import Policy
from jianmu_sandbox.private import STATE_FOLDER, Private
from jianmu_sandbox.spec import read_spec

if TYPE_CHECKING:
    from jianmu_sandbox.commands import CommandResult

_MATCH_SHOWN = 300
_SKIPPED_SHOWN = 5


class Sandbox:
    """Files inside one workspace, and commands that see nothing else of the machine.

    The file methods block, as suits a sync tool or effect, which runs in a thread.
    """

    def __init__(
        self, policy: Policy, bubblewrap: str = "bwrap", private: Private | None = None
    ) -> None:
        self.policy = policy
        self._bubblewrap = bubblewrap
        self._private = private or Private()
        self._roots = {WORKSPACE: policy.workspace}

    @classmethod
    def open(cls, workspace: str | os.PathLike[str], **settings: Any) -> Sandbox:
        """A sandbox that belongs to no agent. *settings* are those of `SandboxSpec`."""
        spec = read_spec({"workspace": workspace, **settings})
        return cls(Policy.of(spec, Path.cwd(), "default", None))

    @property
    def workspace(self) -> Path:
        """The real folder. It is made at first use."""
        return self.policy.workspace

    def mount_skill(self, name: str, folder: str | os.PathLike[str]) -> str:
        """Let the agent read *folder*, and return the path at which it sees it."""
        if not re.fullmatch(r"[^/\0]{1,80}", name) or name in (".", ".."):
            raise SandboxError(f"A skill's name must be usable as a folder's, unlike {name!r}.")
        given = Path(folder).absolute()
        # A link inside the workspace may be a command's work, so it is not followed.
        real = given if given.is_relative_to(self.workspace) and ".." not in given.parts else None
        real = real or given.resolve()
        self._private.check(f"folder of the skill {name!r}", real)
        # A new dict, since a tool in another thread may be reading the old one.
        self._roots = {**self._roots, SKILLS / name: real}
        return str(SKILLS / name)

    def read_bytes(self, path: str, limit: int | None = None) -> bytes:
        """A whole file, which may be no larger than *limit* or `max_file_size`."""
        limit = min(limit or self.policy.max_file_size, self.policy.max_file_size)
        with explained(path), self._open(self._locate(path)) as file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise SandboxError(f"{path!r} is larger than {limit:,} bytes.")
            return file.read(size)

    def read_text(self, path: str) -> str:
        """A whole UTF-8 file, with its line ends as they are."""
        return text.decoded(path, self.read_bytes(path))

    def lines(self, path: str) -> Iterator[str]:
        """A text file's lines, read as they are needed. A very long line comes in pieces."""
        with explained(path), self._open(self._locate(path)) as file:
            yield from text.lines(path, file)

    def write(self, path: str, content: str | bytes) -> None:
        """Create or replace a file, and the folders that lead to it."""
        with explained(path):
            place = self._locate(path)
            if self.policy.read_only or not place.in_workspace:
                raise OutsideSandboxError(f"{path!r} is read-only.")
            if names := _folded(place) & guarded.names(self.policy):
                raise OutsideSandboxError(
                    f"{path!r} is read-only: {min(names)} steers programs outside the sandbox."
                )
            if place.real == self.workspace or path.endswith("/"):
                raise SandboxError(f"{path!r} names a folder. Give a file's path.")
            data = content.encode() if isinstance(content, str) else content
            if len(data) > self.policy.max_file_size:
                raise SandboxError(f"A file has at most {self.policy.max_file_size:,} bytes.")
            files.replace_file(place.real, data)

    def list_files(self, path: str = ".", pattern: str | None = None) -> Iterator[str]:
        """A folder's entries or, with a *pattern* such as `*.py`, the matches at any depth.

        A folder's name ends in `/`.
        """
        with explained(path):
            for place, status in self._walk(self._locate(path), pattern):
                yield f"{_printable(place)}{'/' if stat.S_ISDIR(status.st_mode) else ''}"

    def search(self, expression: str, path: str = ".", pattern: str = "*") -> Iterator[str]:
        """Each line that matches a regular expression, as `path:number: text`.

        A last line in brackets names the text files that were passed over for their encoding.
        """
        skipped: list[str] = []
        search = _compiled(expression)
        deadline = time.monotonic() + self.policy.timeout
        with explained(path):
            for place, number, line in self._numbered_lines(self._locate(path), pattern, skipped):
                if match := self._in_time(search, line, deadline):
                    start = max(0, match.start() - _MATCH_SHOWN // 2)
                    yield f"{_printable(place)}:{number}: {line[start : start + _MATCH_SHOWN]}"
        if skipped:
            more = len(skipped) - _SKIPPED_SHOWN
            names = ", ".join(skipped[:_SKIPPED_SHOWN]) + (f" and {more} more" if more > 0 else "")
            yield f"[Not UTF-8, so not searched in full: {names}.]"

    async def run(
        self, command: str | Sequence[str], timeout: float | None = None
    ) -> CommandResult:
        """Run a shell line, or a program and its arguments, in the workspace.

        *timeout* can only shorten the sandbox's own. Where the command cannot be isolated, this
        raises `NoIsolationError`.
        """
        from jianmu_sandbox import commands

        with explained("."):
            self._prepare()
        if not self.policy.commands:
            raise OutsideSandboxError("This sandbox runs no commands.")
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
        seconds = self.policy.timeout if timeout is None else min(timeout, self.policy.timeout)
        return await commands.run(
            self._bubblewrap, self.policy, self._roots, self._private, words, seconds
        )

    def _prepare(self) -> None:
        if not self.policy.enabled:
            raise OutsideSandboxError("This agent's sandbox is turned off.")
        check_folders(self.policy, self._private)
        with opened_folder(self.workspace, create=True):
            pass

    def _locate(self, path: str) -> Place:
        self._prepare()
        place = locate(path, self._roots)
        if STATE_FOLDER in _folded(place):
            raise OutsideSandboxError(f"{path!r} is hidden: {STATE_FOLDER} holds sessions.")
        return place

    def _open(self, place: Place) -> BinaryIO:
        # Checked unopened: closing any descriptor of the store would drop this process's locks.
        status = place.real.lstat()
        if (
            status.st_nlink > 1
            and stat.S_ISREG(status.st_mode)
            and (status.st_dev, status.st_ino) in self._private.linked()
        ):
            raise OutsideSandboxError(
                f"{_printable(place)!r} is hidden: it is a hard link to a file of Jianmu's own."
            )
        return files.open_file(place.real)

    def _walk(self, start: Place, pattern: str | None) -> Iterator[tuple[Place, os.stat_result]]:
        deadline = time.monotonic() + self.policy.timeout
        wanted = _compiled(_glob_expression(pattern or "*"))
        for place, status in files.walk(start, files.MAX_DEPTH if pattern else 1):
            if self._in_time(wanted, str(place.shown).lstrip("/"), deadline):
                yield place, status

    def _numbered_lines(
        self, start: Place, pattern: str, skipped: list[str]
    ) -> Iterator[tuple[Place, int, str]]:
        if not start.real.is_dir():
            with self._open(start) as file:
                yield from _numbered(start, file)
            return
        for place, _ in self._walk(start, pattern or "*"):
            try:
                with self._open(place) as file:
                    if not text.is_binary(file):
                        yield from _numbered(place, file)
            except NotUtf8Error:
                skipped.append(_printable(place))
            except (OSError, SandboxError):
                # Folders, links and files that are closed to us hold no text to find.
                continue

    def _in_time(self, search: Callable[..., Any], subject: str, deadline: float) -> Any:
        with contextlib.suppress(TimeoutError):
            if (left := deadline - time.monotonic()) > 0:
                return search(subject, timeout=left, concurrent=True)
        raise SandboxError(f"The search took more than {self.policy.timeout:g} s. Narrow it.")


def _numbered(place: Place, file: BinaryIO) -> Iterator[tuple[Place, int, str]]:
    number = 1
    for line in text.lines(_printable(place), file):
        yield place, number, line.rstrip("\n")
        number += line.endswith("\n")


def _compiled(expression: str) -> Callable[..., Any]:
    # Unlike `re`, it can be stopped when an expression backtracks without end.
    import regex  # type: ignore[import-untyped]

    try:
        return regex.compile(expression).search  # type: ignore[no-any-return]
    except (regex.error, RecursionError) as error:
        raise SandboxError(f"{expression!r} is not a regular expression: {error}.") from None


def _glob_expression(pattern: str) -> str:
    """An expression for the paths that end in a match of *pattern*."""
    from wcmatch import glob

    relative = pattern.removeprefix(f"{WORKSPACE}/").removeprefix("./").strip("/")
    try:
        flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB
        return "|".join(glob.translate(f"**/{relative}", flags=flags)[0])
    except Exception as error:  # The error for too many alternatives has no public name.
        raise SandboxError(f"{pattern!r} is not a usable pattern: {error}.") from None


def _folded(place: Place) -> set[str]:
    """The names in a path, as a file system that ignores case would take them."""
    return {name.casefold() for name in place.shown.parts}


def _printable(place: Place) -> str:
    """A file's name need not be UTF-8, but a model's input must be."""
    return os.fsencode(place.shown).decode(errors="replace")
