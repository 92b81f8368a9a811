"""Jianmu's side of each benchmark, on default settings and public names."""

import importlib
from collections.abc import Iterator

from contrib.benchmarks.harness import Workload

# The kernel's come first, so that finding one of them imports no model plugin.
_MODULES = (
    "messaging",
    "scale",
    "trees",
    "data",
    "control",
    "callers",
    "stalls",
    "interfaces",
    "models",
)


def workloads() -> Iterator[tuple[str, Workload]]:
    """Every workload with its name. Each module is imported only when it is reached."""
    for module in _MODULES:
        yield from importlib.import_module(f"{__name__}.{module}").WORKLOADS.items()


def find(name: str) -> Workload | None:
    """The workload of that name."""
    return next((workload for each, workload in workloads() if each == name), None)
