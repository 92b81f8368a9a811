"""py_trees' `setup` and `shutdown`, which open and close what a node needs while it is loaded."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from py_trees.behaviour import Behaviour

from jianmu_core.tree.frame import CURRENT, MutedFrame

if TYPE_CHECKING:
    from jianmu_core.tree.runner import ReactiveRunner

logger = logging.getLogger("jianmu")


def is_defined_by(node: Behaviour) -> bool:
    """Whether the node has a `setup` or a `shutdown` of its own."""
    kind = type(node)
    return kind.setup is not Behaviour.setup or kind.shutdown is not Behaviour.shutdown


@contextlib.contextmanager
def muted(runner: ReactiveRunner) -> Iterator[MutedFrame]:
    """Run code that recurs whenever a tree is loaded, and so must neither write state nor act."""
    frame = MutedFrame()
    frame.runner = runner
    token = CURRENT.set(frame)
    try:
        yield frame
    finally:
        CURRENT.reset(token)


def set_up(runner: ReactiveRunner) -> None:
    """Set every node up, children first. If one raises, those before it are shut down again."""
    ready: list[Behaviour] = []
    try:
        with muted(runner):
            for node in runner.root.iterate():
                node.setup()
                ready.append(node)
    except BaseException:
        shut_down(runner, ready)
        raise


def shut_down(runner: ReactiveRunner, nodes: Iterable[Behaviour]) -> None:
    """Shut *nodes* down. One that raises does not stop the rest."""
    with muted(runner):
        for node in nodes:
            try:
                node.shutdown()
            except Exception:
                logger.exception(
                    "Node %r of %r raised in shutdown.", node.name, runner.ctx.agent_id
                )
