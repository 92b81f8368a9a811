"""`EternalGuard`s whose condition can change with no mail and no write, such as a clock's."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

from py_trees.decorators import EternalGuard

from jianmu_core.tree.nodes import FAILURE, RUNNING
from jianmu_core.tree.setup import muted

if TYPE_CHECKING:
    from jianmu_core.tree.runner import ReactiveRunner

_AGENTS_OWN = frozenset({"state", "state_manager", "blackboard", "Blackboard"})
_CLOCKS = frozenset({"time", "time_ns", "monotonic", "perf_counter", "now", "utcnow", "today"})


def watched_guards(runner: ReactiveRunner) -> list[EternalGuard]:
    """The RUNNING guards that have to be asked from time to time."""
    return [
        node
        for node in runner.nodes
        if node.status is RUNNING and isinstance(node, EternalGuard) and _looks_out(node.condition)
    ]


def has_fallen(runner: ReactiveRunner) -> bool:
    """Whether a guard's condition no longer holds, or raises. A tick then deals with that."""
    with muted(runner):
        try:
            return any(guard.condition() in (False, FAILURE) for guard in watched_guards(runner))
        except Exception:
            return True


def _looks_out(condition: Any) -> bool:
    """A condition that names nothing, or the agent's own state and no clock, is ticked in time."""
    while isinstance(condition, functools.partial):
        condition = condition.func
    code = getattr(condition, "__code__", None)
    return code is None or _code_looks_out(code)


@functools.lru_cache(maxsize=1024)
def _code_looks_out(code: types.CodeType) -> bool:
    names = {*code.co_names, *code.co_freevars, *code.co_varnames}
    return bool(names & _CLOCKS) or bool(names and not names & _AGENTS_OWN)
