"""`EternalGuard`s whose condition can change with no mail and no write, such as a clock's."""

from __future__ import annotations

import builtins
import dis
import functools
import types
from typing import Any

from py_trees.decorators import EternalGuard

from jianmu_core.tree.nodes import FAILURE, RUNNING
from jianmu_core.tree.protocols import Runner
from jianmu_core.tree.setup import muted

_READS_STATE = frozenset({"state", "state_manager", "ctx", "get", "view", *dir(builtins)})


def watched_guards(runner: Runner) -> list[EternalGuard]:
    """The RUNNING guards that have to be asked from time to time."""
    return [
        node
        for node in runner.nodes
        if node.status is RUNNING
        and isinstance(node, EternalGuard)
        and _needs_polling(node.condition)
    ]


def has_fallen(runner: Runner) -> bool:
    """Whether a guard's condition no longer holds, or raises. A tick then deals with that."""
    with muted(runner):
        try:
            return any(guard.condition() in (False, FAILURE) for guard in watched_guards(runner))
        except Exception:
            return True


def _needs_polling(condition: Any) -> bool:
    while isinstance(condition, functools.partial):
        condition = condition.func
    code = getattr(condition, "__code__", None)
    return code is None or not _reads_only_own_data(code)


@functools.lru_cache(maxsize=1024)
def _reads_only_own_data(code: types.CodeType) -> bool:
    """Whether it plainly reads nothing but state or the blackboard, whose changes bring a tick."""
    variables = {*code.co_freevars, *code.co_varnames}
    if variables == {"blackboard"}:
        steps = dis.get_instructions(code)
        return all(step.argval in _READS_STATE for step in steps if step.opname == "LOAD_GLOBAL")
    names_state = not {"state", "state_manager"}.isdisjoint({*variables, *code.co_names})
    return len(variables) <= names_state and _READS_STATE.issuperset(code.co_names)
