"""Running a tree's code outside its ticks: `setup`, `shutdown` and `terminate`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator

from py_trees.behaviour import Behaviour
from py_trees.common import Status

from jianmu_core.tree.frame import CURRENT, Frame, MutedFrame
from jianmu_core.tree.protocols import Runner

logger = logging.getLogger("jianmu")


def is_defined_by(node: Behaviour) -> bool:
    """Whether the node has a `setup` or a `shutdown` of its own."""
    kind = type(node)
    return kind.setup is not Behaviour.setup or kind.shutdown is not Behaviour.shutdown


@contextlib.contextmanager
def muted(runner: Runner) -> Iterator[MutedFrame]:
    """Run code that recurs whenever a tree is loaded, and so must neither write state nor act."""
    frame = MutedFrame()
    frame.runner = runner
    token = CURRENT.set(frame)
    try:
        yield frame
    finally:
        CURRENT.reset(token)


def set_up(runner: Runner) -> None:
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


def shut_down(runner: Runner, nodes: Iterable[Behaviour]) -> None:
    """Shut *nodes* down. One that raises does not stop the rest."""
    with muted(runner):
        for node in nodes:
            try:
                node.shutdown()
            except Exception:
                logger.exception("Node %r of %r raised in shutdown.", node.name, runner.agent.id)


def stop_all(runner: Runner) -> None:
    """Stop the tree in a frame of its own, so that `terminate` may use state and `ctx`."""
    frame = Frame()
    frame.runner = runner
    token = CURRENT.set(frame)
    try:
        # If a node raises, those that it kept from stopping are stopped one by one.
        for node in (runner.root, *reversed(runner.nodes)):
            if node.status is not Status.INVALID:
                try:
                    node.stop(Status.INVALID)
                    frame.finish()
                except Exception:
                    logger.exception("A node of %r raised in terminate.", runner.agent.id)
                    frame.abandon(None)
                node.status = Status.INVALID
    finally:
        frame.runner = None  # type: ignore[assignment]
        CURRENT.reset(token)
