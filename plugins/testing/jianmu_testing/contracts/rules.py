"""Rules: tests whose failure says which promise was broken."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import pytest

F = TypeVar("F", bound=Callable[..., Any])

PATIENCE = 60.0
"""Seconds after which a rule counts as broken by a hang."""

AWKWARD_TEXT = "建木 🌳 \"quoted\" 'single' \\ \0 \r\n\u2028 %s {0} <b>"


class BrokenRuleError(AssertionError):
    """A plugin broke the rule that the message names."""


def rule(test: F) -> F:
    """Make a test whose docstring states a rule, and is quoted if the test fails."""
    statement = " ".join((inspect.getdoc(test) or "").split())

    @contextlib.contextmanager
    def naming_the_rule() -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except (Exception, pytest.fail.Exception) as error:
            seen = f"{type(error).__name__}: {error}"
            raise BrokenRuleError(f"Broken rule: {statement}\n{seen}") from error

    if not inspect.iscoroutinefunction(test):
        return naming_the_rule()(test)

    @functools.wraps(test)
    async def checked(*args: Any, **kwargs: Any) -> None:
        with naming_the_rule():
            async with asyncio.timeout(PATIENCE):
                await test(*args, **kwargs)

    return cast("F", pytest.mark.asyncio(checked))


class TeamSuite:
    """A suite that tries its subject in real teams."""

    @pytest.fixture
    def team_options(self) -> dict[str, Any]:
        """The options that those teams need, such as `plugin_config`."""
        return {}


def missing_fixture(suite: object, name: str) -> NoReturn:
    """Fail for a suite whose subclass has not said what to test."""
    pytest.fail(f"{type(suite).__name__} needs a fixture named {name!r}.", pytrace=False)


async def settled(outcome: Any) -> Any:
    """The result of a method that may be sync or async."""
    return await outcome if inspect.isawaitable(outcome) else outcome


async def eventually(condition: Callable[[], object], what: str, within: float = 20.0) -> None:
    """Wait for something that a plugin may do in the background."""
    deadline = asyncio.get_running_loop().time() + within
    while not condition():
        assert asyncio.get_running_loop().time() < deadline, f"{what} within {within:g} s"
        await asyncio.sleep(0.005)
