"""What will move a RUNNING tree on."""

from __future__ import annotations

from collections.abc import Iterator

from py_trees import behaviours, decorators, timers
from py_trees.behaviour import Behaviour
from py_trees.composites import Selector, Sequence

from jianmu_core.tree.nodes import RUNNING, AsyncNode, Node
from jianmu_core.tree.position import wall_deadline
from jianmu_core.tree.waiting import WaitForever, WaitMessage

FIRST_POLL = 0.001
SLOWEST_POLL = 0.1

_COUNTING_LOOPS = (decorators.Repeat, decorators.Retry, decorators.ForEach)


def running_nodes(root: Behaviour) -> Iterator[Behaviour]:
    """The RUNNING nodes, parents first."""
    pending = [root]
    while pending:
        node = pending.pop()
        if node.status is not RUNNING:
            continue
        yield node
        if type(node) in (Sequence, Selector) and (child := node.current_child):  # type: ignore[attr-defined]
            pending.append(child)
        else:
            pending.extend(reversed(node.children))


def next_tick(root: Behaviour, progressed: bool) -> tuple[bool, bool, float | None]:
    """Whether to tick again at once, whether to poll, and the earliest deadline."""
    again = poll = False
    deadlines = []
    for node in running_nodes(root):
        if node.children:
            if type(node) in (Sequence, Selector):
                continue
            if isinstance(node, decorators.Timeout):
                deadlines.append(wall_deadline(node))
            if not any(child.status is RUNNING for child in node.children):
                # A loop whose last pass did nothing is waiting for the outside world.
                if progressed or isinstance(node, _COUNTING_LOOPS):
                    again = True
                else:
                    poll = True
        elif isinstance(node, Node):
            if node.tick_at is not None:
                deadlines.append(node.tick_at)
            if node.polled or (isinstance(node, AsyncNode) and node.async_task is None):
                poll = True
        elif isinstance(node, timers.Timer):
            deadlines.append(node.finish_time)
        elif type(node) is not behaviours.Running:
            poll = True
    return again, poll, min(deadlines, default=None)


def waiting_leaves(root: Behaviour) -> Iterator[tuple[Behaviour, str]]:
    """Each RUNNING leaf, and the kind of thing that it waits for."""
    for node in running_nodes(root):
        if node.children:
            continue
        if isinstance(node, WaitMessage):
            yield node, "mail"
        elif isinstance(node, WaitForever) or type(node) is behaviours.Running:
            yield node, "forever"
        elif isinstance(node, AsyncNode):
            yield node, "task"
        elif isinstance(node, timers.Timer):
            yield node, "timer"
        else:
            yield node, "mail" if isinstance(node, Node) and not node.polled else "poll"
