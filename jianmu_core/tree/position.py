"""Saving, restoring and moving the position in a tree."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence as Many
from typing import Any

from py_trees import behaviours, decorators, timers
from py_trees.behaviour import Behaviour
from py_trees.composites import Composite, Parallel

from jianmu_core.contracts.codec import from_json, to_json
from jianmu_core.contracts.values import state_value
from jianmu_core.tree.nodes import FAILURE, INVALID, RUNNING, SUCCESS, Node, Status

_LETTERS = {INVALID: "-", RUNNING: "R", SUCCESS: "S", FAILURE: "F"}
STATUS_OF_LETTER = {letter: status for status, letter in _LETTERS.items()}

# What each stock class keeps between ticks, beside its status.
_COUNTERS: dict[type, tuple[str, ...]] = {
    decorators.Repeat: ("success",),
    decorators.Retry: ("failures",),
    decorators.Count: (
        "total_tick_count",
        "failure_count",
        "success_count",
        "running_count",
        "interrupt_count",
    ),
    timers.Timer: ("finish_time",),
    behaviours.Periodic: ("count",),
    behaviours.SuccessEveryN: ("count",),
    behaviours.TickCounter: ("counter",),
}
_STATUSES: dict[type[Behaviour], str] = {
    decorators.OneShot: "final_status",
    behaviours.Periodic: "response",
    behaviours.StatusQueue: "current_queue",
}
_kept_by_class: dict[type[Behaviour], tuple[list[str], list[str]]] = {}


def _kept(node: Behaviour) -> tuple[list[str], list[str]]:
    """The names of a node's plain attributes, and of those that hold statuses."""
    kind = type(node)
    if kind not in _kept_by_class:
        _kept_by_class[kind] = (
            [name for base in kind.__mro__ for name in _COUNTERS.get(base, ())],
            [_STATUSES[base] for base in kind.__mro__ if base in _STATUSES],
        )
    return _kept_by_class[kind]


def wall_deadline(timeout: decorators.Timeout) -> float:
    """When a `Timeout` fires. It counts in monotonic time, which a restart resets."""
    return timeout.finish_time - time.monotonic() + time.time()


def shape_of(nodes: Many[Behaviour]) -> list[list[Any]]:
    """The class, name and number of children of each node, parents first."""
    return [[type(node).__name__, node.name, len(node.children)] for node in nodes]


def saves_itself(node: Behaviour) -> bool:
    """Whether the node's hidden state comes from user code, and so may be unstorable."""
    return hasattr(node, "save_state") or isinstance(node, decorators.ForEach)


def own_state(node: Any) -> Any:
    """Capture the hidden state of a node that `saves_itself`."""
    what = f"The saved state of node {node.name!r}"
    if hasattr(node, "save_state"):
        return state_value(node.save_state(), what)
    if node._iterator is None:
        return None
    return state_value([node._current_item, *copy.copy(node._iterator)], what)


def _load_own_state(node: Any, saved: Any) -> None:
    if hasattr(node, "load_state"):
        node.load_state(saved)
    elif isinstance(node, decorators.ForEach) and saved is not None:
        node._iterator = iter(saved)
        node._advance()


def save(nodes: Many[Behaviour], own_states: dict[int, Any] | None) -> dict[str, Any]:
    """The position as JSON data."""
    letters, details = [], {}
    for index, node in enumerate(nodes):
        status = node.status
        letters.append("-" if status is INVALID else status._name_[0])
        counters, statuses = _kept_by_class.get(type(node)) or _kept(node)
        saves_own = own_states is not None and index in own_states
        if status is RUNNING or counters or statuses or saves_own:
            detail = _detail_of(node, counters, statuses)
            if saves_own:
                detail["own"] = to_json(own_states[index])  # type: ignore[index]
            if detail:
                details[str(index)] = detail
    return {"statuses": "".join(letters), "details": details}


def _detail_of(node: Any, counters: list[str], statuses: list[str]) -> dict[str, Any]:
    detail = {name: getattr(node, name) for name in counters}
    for name in statuses:
        detail[name] = _statuses_to_json(getattr(node, name))
    if node.status is not RUNNING:
        return detail
    if getattr(node, "current_child", None) is not None:
        detail["child"] = node.children.index(node.current_child)
    elif getattr(node, "tick_at", None) is not None and isinstance(node, Node):
        detail["tick_at"] = node.tick_at
    elif isinstance(node, decorators.Timeout):
        detail["until"] = wall_deadline(node)
    return detail


def load(nodes: Many[Behaviour], saved: dict[str, Any]) -> None:
    """Put a newly built tree of the same shape at a saved position."""
    for index, (node, letter) in enumerate(zip(nodes, saved["statuses"], strict=True)):
        node.status = STATUS_OF_LETTER[letter]
        detail = saved["details"].get(str(index), {})
        counters, statuses = _kept(node)
        for name in (*counters, "tick_at"):
            if name in detail:
                setattr(node, name, detail[name])
        for name in statuses:
            setattr(node, name, _statuses_from_json(detail[name]))
        if "child" in detail and isinstance(node, Composite):
            node.current_child = node.children[detail["child"]]
        if "until" in detail and isinstance(node, decorators.Timeout):
            node.finish_time = detail["until"] - time.time() + time.monotonic()
        if "own" in detail:
            _load_own_state(node, from_json(detail["own"]))


def _statuses_to_json(value: Status | list[Status] | None) -> Any:
    if isinstance(value, list):
        return [_LETTERS[status] for status in value]
    return None if value is None else _LETTERS[value]


def _statuses_from_json(data: Any) -> Status | list[Status] | None:
    if isinstance(data, list):
        return [STATUS_OF_LETTER[letter] for letter in data]
    return None if data is None else STATUS_OF_LETTER[data]


def point_at(node: Behaviour) -> None:
    """Make the next tick reach *node*, after an exception cut a tick short."""
    while (parent := node.parent) is not None:
        parent.status = RUNNING
        if isinstance(parent, Composite):
            parent.current_child = node
        node = parent


def rewind(target: Behaviour, failed: Behaviour) -> None:
    """Go back from the *failed* node to *target*, stopping everything between the two."""
    point_at(failed)
    above_failed = set()
    ancestor: Behaviour | None = failed
    while ancestor is not None:
        above_failed.add(ancestor)
        ancestor = ancestor.parent
    failed.stop(INVALID)
    target.stop(INVALID)
    node = target
    while node not in above_failed and (parent := node.parent) is not None:
        if isinstance(parent, decorators.Decorator):
            parent.initialise()
        elif not isinstance(parent, Parallel):
            for later in parent.children[parent.children.index(node) + 1 :]:
                if later.status is not INVALID:
                    later.stop(INVALID)
        node = parent
    point_at(target)
