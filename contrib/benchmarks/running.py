"""Running a benchmark's cases in turns, each in a new process."""

import hashlib
import json
import os
import subprocess
import sys
import venv
from collections.abc import Mapping
from pathlib import Path

from contrib.benchmarks.harness import Figures
from contrib.benchmarks.rows import OURS, Benchmark, Case, Samples

ROOT = Path(__file__).parents[2]
REQUIREMENTS = Path(__file__).with_name("peers") / "requirements.txt"
# Beside the checkout, because the system's temporary folder may be in memory, where a sync is free.
WORK = ROOT / ".nox" / "benchmark-files"

_TIMEOUT = 900
_ERROR_LINES = 5
# None of the caller's keys, endpoints, proxies or interpreter flags reach a measured process.
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH")


class BenchmarkError(Exception):
    """A benchmark could not be measured."""


def peers_python() -> Path:
    """The interpreter of the peers' own environment, which is made on first use."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()
    folder = WORK / f"peers-{digest[:12]}"
    python, complete = folder / "bin" / "python", folder / "complete"
    if not complete.exists():
        print(f"Installing the peers in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if subprocess.run([*install, "--requirement", str(REQUIREMENTS)]).returncode:
            raise BenchmarkError(f"pip could not install {REQUIREMENTS}.")
        complete.touch()
    return python


def run_case(case: Case, python: Path | str, services: Mapping[str, str]) -> Figures:
    """Run one case, and give the figures that it printed."""
    WORK.mkdir(parents=True, exist_ok=True)
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    command = [str(python), "-m", *f"contrib.benchmarks.{case.key}".split()]
    try:
        done = subprocess.run(
            command,
            cwd=ROOT,
            env={**inherited, **services, "TMPDIR": str(WORK)},
            capture_output=True,
            text=True,
            timeout=_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchmarkError(str(error)) from None
    if done.returncode:
        ending = done.stderr.splitlines()[-_ERROR_LINES:]
        raise BenchmarkError("\n".join([f"{' '.join(command)} failed:", *ending]))
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


def run(
    benchmark: Benchmark, runs: int, peers: Path | None, services: Mapping[str, str]
) -> Samples:
    """Run every case *runs* times. The order reverses each time, so that none is always first."""
    cases = benchmark.cases
    samples: dict[str, list[Figures]] = {case.key: [] for case in cases}
    for _ in range(1 if benchmark.once else runs):
        for case in cases:
            python = sys.executable if case.side == OURS else peers
            assert python is not None
            samples[case.key].append(run_case(case, python, services))
        cases.reverse()
    return samples
