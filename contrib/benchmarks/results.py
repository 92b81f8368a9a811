"""Saved measurements, each with the command, machine and versions that made it."""

import datetime
import json
import os
import platform
import re
import sqlite3
import subprocess
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import TypedDict

from contrib.benchmarks.catalog import BENCHMARKS
from contrib.benchmarks.rows import Samples
from contrib.benchmarks.running import REQUIREMENTS, BenchmarkError

SAVED = Path(__file__).with_name("results.json")

_OUR_PACKAGES = ("jianmu-core", "py-trees", "openai")
_PEER_PACKAGES = (
    "agent-framework-core",
    "autogen-agentchat",
    "autogen-core",
    "dbos",
    "langgraph",
    "pykka",
)
_PRINT_VERSIONS = """
import platform, sys
from importlib.metadata import version
print(*(f"{name} {version(name)}" for name in sys.argv[1:]), sep=", ", end=" ")
print("on Python", platform.python_version())
"""


class Result(TypedDict):
    """One benchmark's samples, and how they were made."""

    setup: dict[str, str]
    samples: Samples


Results = Mapping[str, Result]


def describe_setup(command: str, runs: int, peers: Path | None) -> dict[str, str]:
    """What someone would need in order to repeat this measurement."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _OUR_PACKAGES)
    setup = {
        "Command": f"`{command}`",
        "Date": datetime.date.today().isoformat(),
        "Runs": str(runs),
        "Machine": (
            f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
            f"{memory:.0f} GiB, {platform.system()} {platform.release().partition('-')[0]}"
        ),
        "Jianmu": (
            f"{versions}, SQLite {sqlite3.sqlite_version} on Python {platform.python_version()}"
        ),
    }
    if peers is not None:
        asking = [str(peers), "-c", _PRINT_VERSIONS, *_PEER_PACKAGES]
        answer = subprocess.run(asking, capture_output=True, text=True)
        if answer.returncode:
            missing = answer.stderr.splitlines()[-1]
            raise BenchmarkError(f"{missing}. Install {REQUIREMENTS} for {peers}.")
        setup["Peers"] = answer.stdout.strip()
    return setup


def merge(path: Path, new: Results) -> Results:
    """Save *new* over the results at *path*, and give them all in the catalog's order.

    A saved result is dropped if its benchmark no longer has the same cases.
    """
    known = {**(json.loads(path.read_text()) if path.exists() else {}), **new}
    merged = {
        name: known[name]
        for name, benchmark in BENCHMARKS.items()
        if name in known and known[name]["samples"].keys() == {c.key for c in benchmark.cases}
    }
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in merged.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return merged
