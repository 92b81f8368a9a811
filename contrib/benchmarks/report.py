"""Results as tables: on a terminal, and between the markers of the performance page."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from contrib.benchmarks.catalog import BENCHMARKS
from contrib.benchmarks.results import Results
from contrib.benchmarks.rows import SIDES, Case, Growth, Reading, Row, Samples, Versus, ratios

_UNITS = {"us": " µs", "s": " s", "ms": " ms", "kb": " KB", "mb": " MB", "growth": "×"}
_VERDICTS = {True: "met", False: "**missed**", None: ""}


@dataclass
class Table:
    """Column headings, and rows of cells in Markdown."""

    headings: tuple[str, ...]
    rows: list[tuple[str, ...]] = field(default_factory=list)

    def markdown(self) -> str:
        if not self.rows:
            return "There are no such results."
        lines = [self.headings, ("---",) * len(self.headings), *self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value: float) -> str:
    """Three significant digits, or all the digits before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def quantity(value: float, figure: str) -> str:
    """A figure with the unit that its name holds."""
    unit = next(_UNITS[part] for part in figure.split("_") if part in _UNITS)
    if unit == " µs" and value >= 10_000:
        return f"{number(value / 1000)} ms"
    return number(value) + unit


def measured_rows(results: Results) -> Iterator[tuple[Row, Samples]]:
    """Each row of the benchmarks that have a result, with its samples."""
    for name, result in results.items():
        for row in BENCHMARKS[name].rows:
            yield row, result["samples"]


def _typical(case: Case, samples: Samples, figure: str) -> str:
    return quantity(median(case.values(samples, figure)), figure)


def _versus(row: Versus, samples: Samples) -> tuple[str, ...]:
    each = ratios(samples, row.figure, row.peer, row.ours)
    return (
        row.title,
        _typical(row.ours, samples, row.figure),
        SIDES[row.peer.side],
        _typical(row.peer, samples, row.figure),
        f"{number(row.value(samples))}× ({number(min(each))} to {number(max(each))})",
        "" if row.target is None else f"{row.target:g}×",
        _VERDICTS[row.is_met(samples)],
    )


def _reading(row: Reading, samples: Samples) -> tuple[str, ...]:
    target = "" if row.target is None else f"at most {quantity(row.target, row.figure)}"
    measured = _typical(row.case, samples, row.figure)
    return row.title, measured, re.sub(r"\.0+\b", "", target), _VERDICTS[row.is_met(samples)]


def _growth(row: Growth, samples: Samples) -> tuple[str, ...]:
    has_stalls = "stall_ms" in samples[row.large.key][0]
    return (
        row.title,
        f"{row.small.n:,}",
        _typical(row.small, samples, row.figure),
        _typical(row.large, samples, row.figure),
        f"{number(row.value(samples))}×",
        f"{row.target:g}×",
        _VERDICTS[row.is_met(samples)],
        _typical(row.large, samples, "stall_ms") if has_stalls else "",
    )


def tables(results: Results) -> dict[str, Table]:
    """The tables of figures, by the names of their markers."""
    peers = Table(("Workload", "Jianmu", "Peer", "Peer's", "Ratio (range)", "Target", "Result"))
    wins = Table(("Workload", "Peer", "Jianmu needs"))
    scale = Table(("What", "Measured", "Target", "Result"))
    growth = Table(("Workload", "n", "At n", "At 10 n", "Growth", "Limit", "Result", "Stall"))
    stalls = Table(("Load", "Worst stall, median of the runs", "Worst of all runs"))
    for row, samples in measured_rows(results):
        if isinstance(row, Versus):
            peers.rows.append(_versus(row, samples))
            if (ratio := row.value(samples)) < 1:
                wins.rows.append((row.title, SIDES[row.peer.side], f"{number(1 / ratio)}× as much"))
        elif isinstance(row, Growth):
            growth.rows.append(_growth(row, samples))
        elif row.figure == "stall_ms":
            worst = quantity(max(row.case.values(samples, row.figure)), row.figure)
            stalls.rows.append((row.title, _typical(row.case, samples, row.figure), worst))
        else:
            scale.rows.append(_reading(row, samples))
    return {"peers": peers, "wins": wins, "scale": scale, "growth": growth, "stalls": stalls}


def _setups(results: Results) -> str:
    """One table for each command whose results are on the page."""
    names: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, result in results.items():
        names.setdefault(tuple(result["setup"].items()), []).append(name)
    shown = []
    for (heading, *rest), made in names.items():
        listed = ", ".join(f"`{name}`" for name in made) if len(names) > 1 else "all on this page"
        shown.append(Table(heading, [*rest, ("Benchmarks", listed)]).markdown())
    return "\n\n".join(shown)


def fill_page(page: str, results: Results) -> str:
    """Replace what stands between each `<!-- table: NAME -->` and its `<!-- end -->`."""
    parts = {name: table.markdown() for name, table in tables(results).items()}
    for name, text in {**parts, "setup": _setups(results)}.items():
        before, marker, rest = page.partition(f"<!-- table: {name} -->")
        _, end, after = rest.partition("<!-- end -->")
        if not end:
            raise ValueError(f"The page has no markers for the table {name!r}.")
        page = f"{before}{marker}\n\n{text}\n\n{end}{after}"
    return page
