"""The fixtures that pytest gains when jianmu-testing is installed. Nothing else is imported."""

from __future__ import annotations

from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import jianmu_testing

if TYPE_CHECKING:
    from jianmu_core import ModelClient

_CHECKS = pytest.StashKey[list[Callable[[], None]]]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """Check the models as part of the test, so that a failed test keeps its own error."""
    __tracebackhide__ = True
    outcome = yield
    for check in item.stash.get(_CHECKS, []):
        check()
    return outcome


@pytest.fixture
def scripted_model(request: pytest.FixtureRequest) -> Callable[..., jianmu_testing.ScriptedModel]:
    """Makes a `ScriptedModel`. The test fails if the script was not used exactly."""
    checks = request.node.stash.setdefault(_CHECKS, [])

    def make(*steps: Any, by_turn: bool = False) -> jianmu_testing.ScriptedModel:
        model = jianmu_testing.ScriptedModel(*steps, by_turn=by_turn)
        checks.append(model.verify)
        return model

    return make


@pytest.fixture
def recorded_model(request: pytest.FixtureRequest) -> Callable[..., jianmu_testing.RecordedModel]:
    """Makes a `RecordedModel` of `recordings/NAME.json`, beside the test's file.

    Its second argument is a function that makes the real client, called only when recording.
    """
    checks = request.node.stash.setdefault(_CHECKS, [])

    def make(
        name: str, make_client: Callable[[], ModelClient] | None = None
    ) -> jianmu_testing.RecordedModel:
        path: Path = request.path.parent / "recordings" / f"{name}.json"
        model = jianmu_testing.RecordedModel(path, make_client)
        checks.append(model.finish)
        return model

    return make
