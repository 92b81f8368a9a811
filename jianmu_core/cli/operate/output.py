"""Printing for people. All text passes through `safe` here, and nothing is read as markup."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Collection, Sequence
from typing import Any

import typer

from jianmu_core import BudgetSpec, Usage
from jianmu_core.cli import kit

DIM = "bright_black"
STATUS_COLOURS = {
    "running": "blue",
    "live": "green",
    "success": "green",
    "finished": "green",
    "paused": "yellow",
    "held": "yellow",
    "failed": "red",
    "failure": "red",
}

Piece = str | tuple[str, str | None]
"""Text, or text and its colour."""


def show(*pieces: Piece) -> None:
    """Print one line on stdout, in colour if that is a terminal."""
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    line = ""
    for text, colour in map(_with_colour, pieces):
        line += typer.style(kit.safe(text), colour) if colour and coloured else kit.safe(text)
    print(line.rstrip())


def _with_colour(piece: Piece) -> tuple[str, str | None]:
    return (piece, None) if isinstance(piece, str) else piece


def status(name: str) -> Piece:
    """The status of an agent, node or session, in its colour."""
    return name, STATUS_COLOURS.get(name.lower())


def table(
    header: Sequence[str], rows: Sequence[Sequence[Piece]], numbers: Collection[str] = ()
) -> None:
    """Print aligned columns, leaving out empty ones. Those in *numbers* align to the right."""
    # rich's own Table measures and wraps every cell, which takes seconds for thousands of rows.
    from rich.cells import cell_len

    titles: list[Piece] = [(title, DIM) for title in header]
    lines = [[_with_colour(cell) for cell in row] for row in (titles, *rows)]
    sizes = [[cell_len(kit.safe(text)) for text, _ in line] for line in lines]
    widths = {
        column: max(line[column] for line in sizes)
        for column in range(len(header))
        if any(line[column] for line in sizes[1:])
    }
    for line, size in zip(lines, sizes, strict=True):
        pieces: list[Piece] = []
        for column, width in widths.items():
            padding = " " * (width - size[column])
            to_right = header[column] in numbers
            pieces += [padding, line[column], "  "] if to_right else [line[column], padding, "  "]
        show(*pieces)


def block(value: Any, indent: str = "    ") -> None:
    """Print a whole value, indented so that no line of it can pass for one of ours."""
    text = value
    if not isinstance(value, str):
        text = json.dumps(kit.plain(value), ensure_ascii=False, indent=2)
    # Not splitlines, which also breaks at U+2028, in the middle of a JSON string.
    for line in kit.safe(text).removesuffix("\n").split("\n"):
        show(indent, line)


def branch(prefix: str, is_last: bool) -> tuple[str, str]:
    """The lines that lead to a child in a drawn tree, and the prefix of its own children."""
    return (prefix + "└─ ", prefix + "   ") if is_last else (prefix + "├─ ", prefix + "│  ")


def counted(number: int, noun: str) -> str:
    """Such as "1 agent" or "2,000 agents"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def ago(moment: float) -> str:
    """How long ago a Unix time was, roughly."""
    seconds = max(time.time() - moment, 0)
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def spending(usage: Usage, budget: BudgetSpec | None) -> list[tuple[str, float, float | None]]:
    """Each field of a budget, with what has been used of it and its limit."""
    limits = budget or BudgetSpec()
    return [
        ("max_tokens", usage.total_tokens, limits.max_tokens),
        ("max_tool_calls", usage.tool_calls, limits.max_tool_calls),
        ("max_cost", usage.cost or 0, limits.max_cost),
    ]


def amount(number: float) -> str:
    """A count with separators, or a cost with up to four decimals."""
    return f"{number:,.4f}".rstrip("0").rstrip(".")
