"""The tools through which a model uses its sandbox."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field

from jianmu_core import Tool, ToolContext, image_part, tool
from jianmu_sandbox.errors import SandboxError
from jianmu_sandbox.sandbox import Sandbox
from jianmu_sandbox.text import MAX_LINE_LENGTH, decoded

MAX_IMAGE_BYTES = 3 * 2**20
_IMAGE_STARTS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_TAGS = ("sandbox",)
_LINE_END = re.compile(rb"(?>\r\n|\r|\n)")

# Calls run in threads, and two edits of one file must not start from the same contents.
_editing = threading.Lock()


@tool(retry_safe=True, effect_tags=_TAGS)
def read_file(
    ctx: ToolContext,
    path: str,
    start_line: Annotated[int, Field(ge=1)] = 1,
    max_lines: Annotated[int, Field(ge=1)] = 2000,
) -> Any:
    """Read a text file or an image in your workspace.

    Args:
        path: Relative to the workspace.
        start_line: The first line to read, counting from 1.
        max_lines: The most lines to read.
    """
    sandbox = _sandbox(ctx)
    if path.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp")):
        return [_image(path, sandbox.read_bytes(path, MAX_IMAGE_BYTES))]
    kept: list[str] = []
    room, number = sandbox.policy.max_output, 0
    at_line_start = True
    for line in sandbox.lines(path):
        is_new, at_line_start = at_line_start, line.endswith("\n")
        number += is_new
        if number < start_line or not is_new:
            continue
        data = line.encode()
        if kept and (len(data) > room or len(kept) == max_lines):
            return "".join(kept) + f"[The file goes on. Read on with start_line={number}.]"
        if len(data) > room or len(line) == MAX_LINE_LENGTH:
            line = f"{data[:room].decode(errors='ignore')}[The line is cut here.]\n"
        kept.append(line)
        room -= len(data)
    if number and not kept:
        raise SandboxError(f"{path!r} has only {number} lines.")
    return "".join(kept)


@tool(retry_safe=True, effect_tags=_TAGS)
def list_files(ctx: ToolContext, path: str = ".", pattern: str = "") -> str:
    """List a folder of your workspace. Folders' names end in a slash.

    Args:
        path: Relative to the workspace.
        pattern: Such as *.py or src/**/*.{js,ts}, to find the names that match at any depth.
    """
    sandbox = _sandbox(ctx)
    return _bounded(sandbox.list_files(path, pattern), sandbox.policy.max_output) or "No files."


@tool(retry_safe=True, effect_tags=_TAGS)
def search_files(ctx: ToolContext, expression: str, path: str = ".", pattern: str = "*") -> str:
    """Find the lines in your workspace's text files that match a regular expression.

    Args:
        expression: A regular expression. Start it with (?i) to ignore case.
        path: The folder or file to search, relative to the workspace.
        pattern: Such as *.py, to search only the files whose names match.
    """
    sandbox = _sandbox(ctx)
    matches = sandbox.search(expression, path, pattern)
    return _bounded(matches, sandbox.policy.max_output) or "No matches."


@tool(retry_safe=True, effect_tags=_TAGS)
def write_file(ctx: ToolContext, path: str, content: str) -> str:
    """Create or replace a text file in your workspace. Missing folders are made.

    Args:
        path: Relative to the workspace.
        content: The whole text of the file.
    """
    _sandbox(ctx).write(path, content)
    return f"Wrote {len(content):,} characters to {path}."


@tool(effect_tags=_TAGS)
def edit_file(ctx: ToolContext, path: str, old: str, new: str) -> str:
    """Replace one passage of a text file in your workspace.

    Args:
        path: Relative to the workspace.
        old: The exact text to replace. It must occur once in the file.
        new: The text to put in its place.
    """
    sandbox = _sandbox(ctx)
    with _editing:
        data = sandbox.read_bytes(path)
        # UTF-8 put into a file of another encoding would leave it readable in neither.
        decoded(path, data)
        # read_file shows every line end as LF, and the file keeps its own, even if they are mixed.
        passage = _LINE_END.pattern.join(map(re.escape, _LINE_END.split(old.encode())))
        matches = re.finditer(passage, data)
        if not old or (found := next(matches, None)) is None:
            raise SandboxError(f"{path!r} does not contain that text. Read the file again.")
        if more := sum(1 for _ in matches):
            raise SandboxError(f"{path!r} contains that text {more + 1} times. Quote more of it.")
        end = _LINE_END.search(data, found.start()) or _LINE_END.search(data)
        replacement = _LINE_END.sub(end[0] if end else b"\n", new.encode())
        sandbox.write(path, data[: found.start()] + replacement + data[found.end() :])
    return f"Edited {path}."


@tool(effect_tags=_TAGS)
async def run_command(
    ctx: ToolContext, command: str, timeout: Annotated[float, Field(gt=0)] | None = None
) -> Any:
    """Run a shell command in your workspace, /workspace.

    Only files in the workspace outlast the command: /tmp and background processes do not.

    Args:
        command: A line for /bin/sh.
        timeout: Seconds after which to end it, if sooner than the sandbox would.
    """
    return await _sandbox(ctx).run(command, timeout)


def tools_for(policy: Mapping[str, Any]) -> list[Tool]:
    """The tools that a stored policy allows."""
    if not policy["enabled"]:
        return []
    writing = [] if policy["read_only"] else [write_file, edit_file]
    running = [run_command] if policy["commands"] else []
    return [read_file, list_files, search_files, *writing, *running]


def _sandbox(ctx: ToolContext) -> Sandbox:
    if not isinstance(ctx.sandbox, Sandbox):
        raise SandboxError(f"Agent {ctx.agent_id!r} has no sandbox. Give its role one.")
    return ctx.sandbox


def _image(path: str, data: bytes) -> dict[str, str]:
    """A wrongly labelled image would make the provider refuse every later request."""
    for start, kind in _IMAGE_STARTS.items():
        if data.startswith(start):
            return image_part(data, f"image/{kind}")
    raise SandboxError(f"{path!r} is not a PNG, JPEG, GIF or WebP image.")


def _bounded(lines: Iterable[str], room: int) -> str:
    kept = []
    for line in lines:
        room -= len(line.encode()) + 1
        if room < 0:
            kept.append("[There is more. Narrow the path or the pattern.]")
            break
        kept.append(line)
    return "\n".join(kept)
