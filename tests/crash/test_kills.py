"""The harness forks, so it gets a process of its own, with none of pytest's threads."""

import subprocess
import sys

import pytest

from tests.crash import checks
from tests.crash.ledger import Entry
from tests.crash.stores import BROKEN
from tests.support import ROOT, postgres


def pytest_generate_tests(metafunc):
    if "durable_url" in metafunc.fixturenames:
        kinds = metafunc.config.getoption("stores").split(",")
        metafunc.parametrize("durable_url", [k for k in kinds if k != "memory"], indirect=True)


@pytest.fixture
def durable_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/team.db"
    return postgres.fresh_url(request.getfixturevalue("postgres_dsn"))


def harness(*arguments):
    command = [sys.executable, "-m", "tests.crash", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.timeout(300)
def test_a_team_that_is_killed_fifty_times_loses_and_repeats_nothing(durable_url):
    done = harness("--kills=50", "--seed=1", f"--store={durable_url}")
    assert done.returncode == 0, done.stderr
    tally = {name: int(n) for name, n in (line.split(": ") for line in done.stdout.splitlines())}
    assert tally["kills"] == 50
    assert tally["kills during a commit"] > 0
    assert tally["unknown outcomes that had happened"] + tally["unknown outcomes that had not"] > 0


@pytest.mark.timeout(300)
@pytest.mark.parametrize("flaw", BROKEN)
def test_the_harness_fails_when_the_commit_is_broken_on_purpose(flaw):
    done = harness("--kills=300", "--seed=1", f"--break-commit={flaw}")
    assert done.returncode == 1
    assert "FAULT. Job 1/" in done.stderr
    assert "in its process 1:" not in done.stderr


@pytest.mark.parametrize(
    ("entries", "fault"),
    [
        ([(0, "pay", "a", ""), (1, "pay", "a", "")], "happened 2 times"),
        ([(0, "received", "m", ""), (1, "received", "m", "")], "happened 2 times"),
        ([(0, "fetch", "a", "k"), (0, "fetch", "a", "k")], "happened 2 times"),
        ([(0, "fetch", "a", "k"), (1, "fetch", "a", "other")], "changed its idempotency key"),
        ([(0, "think", "a", ""), (0, "finished", "a", ""), (1, "think", "a", "")], "repeated"),
    ],
)
def test_each_kind_of_repeat_is_a_fault_even_if_the_outcome_is_right(entries, fault):
    entries = [Entry(*each) for each in entries]
    (found,) = checks.faults(entries, {}, entries[:1], {})
    assert found.startswith(fault)
