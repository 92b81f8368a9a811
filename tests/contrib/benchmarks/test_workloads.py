"""Jianmu's side of every benchmark still runs and passes its own checks. Nothing is timed."""

import asyncio
import gc
import sys
import time

import pytest

from contrib.benchmarks import ours
from contrib.benchmarks.catalog import BENCHMARKS
from contrib.benchmarks.harness import POSTGRES, Meter, WorkNotDoneError, measure
from contrib.benchmarks.rows import OURS, Case
from contrib.benchmarks.running import ROOT, BenchmarkError, run_case
from contrib.benchmarks.services import serving
from jianmu_core import AgentTeam

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.fixture(autouse=True)
def _small_heap():
    """Workloads collect garbage before they measure, which is slow with all of pytest's objects."""
    gc.freeze()
    yield
    gc.unfreeze()


def uses():
    """For each of Jianmu's workloads, the server that it needs and the figures that are shown."""
    found = {}
    for benchmark in BENCHMARKS.values():
        for row in benchmark.rows:
            for case in row.cases:
                if case.side == OURS:
                    found.setdefault(case.workload, (benchmark.service, set()))[1].add(row.figure)
    return found


def test_the_catalog_names_every_workload_and_no_other():
    assert set(uses()) == {name for name, _ in ours.workloads()}


@pytest.mark.parametrize("name", uses())
def test_a_workload_does_its_work_and_gives_the_figures_that_are_shown(name, monkeypatch, request):
    service, shown = uses()[name]
    monkeypatch.chdir(ROOT)
    if service == POSTGRES:
        monkeypatch.setenv(POSTGRES, request.getfixturevalue("postgres_dsn"))
        service = None
    with serving(service) as environment:
        for variable, address in environment.items():
            monkeypatch.setenv(variable, address)
        figures = measure(ours.find(name), 3)
    assert figures["units"] > 0
    assert shown <= figures.keys()


@pytest.mark.parametrize("name", ["pingpong", "fanout", "sqlite_hops", "stepping", "topics"])
def test_a_runtime_that_drops_mail_gets_no_figure(name, monkeypatch):
    async def drop(*_, **__):
        return 0

    monkeypatch.setattr(AgentTeam, "send", drop)
    with pytest.raises(WorkNotDoneError):
        measure(ours.find(name), 3)


@pytest.mark.parametrize("yields_afterwards", [False, True])
async def test_a_blocked_loop_counts_as_a_stall(yields_afterwards):
    meter = Meter()
    with meter.with_stalls():
        time.sleep(0.05)
        if yields_afterwards:
            await asyncio.sleep(0.005)
    assert meter.figures["stall_ms"] >= 45


def test_a_case_runs_in_a_process_of_its_own():
    assert run_case(Case(OURS, "pingpong", 4), sys.executable, {})["units"] == 8


def test_a_case_that_fails_says_why():
    with pytest.raises(BenchmarkError, match="no workload named 'pongping'"):
        run_case(Case(OURS, "pongping", 4), sys.executable, {})
