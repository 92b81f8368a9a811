"""`python -m contrib.benchmarks`: measure, print, and with `--write` update the docs."""

import argparse
import contextlib
import sys
import time
from pathlib import Path

import rich.box
import rich.console
import rich.table

from contrib.benchmarks import report, results, running
from contrib.benchmarks.catalog import BENCHMARKS, SUITES
from contrib.benchmarks.chart import chart
from contrib.benchmarks.harness import POSTGRES
from contrib.benchmarks.rows import OURS, Benchmark, Samples
from contrib.benchmarks.services import postgres_version, serving
from jianmu_core import unknown_name

PAGE = running.ROOT / "docs" / "performance.md"
CHART = running.ROOT / "docs" / "images" / "performance.svg"
PUBLISHED_RUNS = 5


def _parse() -> argparse.Namespace:
    listed = (f"{name}: {', '.join(b.name for b in suite)}." for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m contrib.benchmarks",
        description="Run Jianmu and its peers in turns, and check each target.",
        epilog=f"The suites and their benchmarks. {' '.join(listed)}",
    )
    parser.add_argument("names", nargs="*", help="suites or benchmarks (default: all)")
    parser.add_argument("--runs", type=int, default=PUBLISHED_RUNS, help="default: %(default)s")
    parser.add_argument("--peers", type=Path, metavar="VENV", help="where the peers are installed")
    use = parser.add_mutually_exclusive_group()
    use.add_argument(
        "--write", action="store_true", help="update docs/performance.md and its chart"
    )
    use.add_argument("--cpu", action="store_true", help="use CPU time, for a busy machine")
    given = parser.parse_args()
    if given.runs < (least := PUBLISHED_RUNS if given.write else 1):
        parser.error(f"--runs must be {least} or more{' with --write' if given.write else ''}")
    if given.peers and not (given.peers / "bin" / "python").exists():
        parser.error(f"{given.peers} is not a virtual environment")
    for name in given.names:
        if name not in SUITES and name not in BENCHMARKS:
            parser.error(str(unknown_name("suite or benchmark", name, [*SUITES, *BENCHMARKS])))
    return given


def _chosen(names: list[str]) -> list[Benchmark]:
    return [
        benchmark
        for suite, benchmarks in SUITES.items()
        for benchmark in benchmarks
        if not names or suite in names or benchmark.name in names
    ]


def _in_cpu_time(samples: Samples) -> Samples:
    swaps = {"us": "cpu_us", "wall_s": "cpu_s", "stall_ms": "stall_cpu_ms"}
    return {
        key: [{name: run[swaps.get(name, name)] for name in run} for run in runs]
        for key, runs in samples.items()
    }


def _show(measured: results.Results) -> None:
    console = rich.console.Console(markup=False, width=None if sys.stdout.isatty() else 160)
    for table in report.tables(measured).values():
        shown = rich.table.Table(*table.headings, box=rich.box.SIMPLE_HEAD, pad_edge=False)
        for row in table.rows:
            missed = "**missed**" in row
            shown.add_row(*(cell.strip("*") for cell in row), style="red" if missed else None)
        if table.rows:
            console.print(shown)
    verdicts = [row.is_met(samples) for row, samples in report.measured_rows(measured)]
    print(f"Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed.")


def main() -> int:
    """Exit with 1 if a benchmark could not be measured. A missed target is only reported."""
    given = _parse()
    chosen, peers = _chosen(given.names), None
    if any(case.side != OURS for benchmark in chosen for case in benchmark.cases):
        peers = given.peers.absolute() / "bin" / "python" if given.peers else running.peers_python()
    runs = [] if given.runs == PUBLISHED_RUNS else [f"--runs {given.runs}"]
    command = " ".join(["python -m contrib.benchmarks", *given.names, *runs, "--write"])
    setup = results.describe_setup(command, given.runs, peers)
    if given.write and any(benchmark.service == POSTGRES for benchmark in chosen):
        # If there is no server, the benchmarks that need one say so.
        with contextlib.suppress(running.BenchmarkError):
            setup["PostgreSQL"] = postgres_version()
    measured: dict[str, results.Result] = {}
    for benchmark in chosen:
        print(f"{benchmark.name}: ", end="", file=sys.stderr, flush=True)
        started = time.monotonic()
        try:
            with serving(benchmark.service) as services:
                samples = running.run(benchmark, given.runs, peers, services)
        except running.BenchmarkError as error:
            print(f"not measured. {error}", file=sys.stderr)
            continue
        print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
        samples = _in_cpu_time(samples) if given.cpu else samples
        measured[benchmark.name] = {"setup": setup, "samples": samples}
        if given.write:
            # After each one, so that an interrupted run keeps what it has measured.
            everything = results.merge(results.SAVED, measured)
            PAGE.write_text(report.fill_page(PAGE.read_text("utf-8"), everything), "utf-8")
            CHART.write_text(chart(everything), "utf-8")
    _show(measured)
    if failed := [each.name for each in chosen if each.name not in measured]:
        print(f"Not measured: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except running.BenchmarkError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
