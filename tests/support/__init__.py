"""Helpers that tests of several packages share."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JIANMU = str(Path(sys.executable).with_name("jianmu"))


def unavailable(reason):
    """Skip a test that lacks an outside program, except in CI, where that is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    """The path of an outside program."""
    return shutil.which(name) or unavailable(f"{name} is not installed")


def jianmu(*arguments, cwd=None, env=None, **options):
    """Run the command line as a user would."""
    return subprocess.run(
        [JIANMU, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=100,
        **options,
    )


async def until(condition, timeout=30):
    """Wait for a sync or async function to give something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        value = await value if asyncio.iscoroutine(value) else value
        if value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.005)
