"""The mail that a run has taken and is still handling, by the node that took it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from py_trees.behaviour import Behaviour
from py_trees.composites import Parallel

from jianmu_core.contracts.messages import Message

Hand = tuple[Any, list[Message]]
"""The node that took some messages, and those messages. None stands for the run itself."""


def newest_for(
    hands: Sequence[Hand], node: Behaviour | None, unseen: Container[int]
) -> Hand | None:
    """The newest hand that is not *unseen*, nor in another branch of a `Parallel` than *node*."""
    branch = branch_of(node)
    for hand in reversed(hands):
        if hand[1] and hand[1][0].seq in unseen:
            continue
        if all(branch.get(fork, side) is side for fork, side in branch_of(hand[0]).items()):
            return hand
    return None


def split_off(
    hands: Sequence[Hand], holder: Any, only: Container[int] | None
) -> tuple[list[Message], tuple[Hand, ...]]:
    """What *holder* took, and the other hands. *only* picks hands by their first `seq`."""
    messages: list[Message] = []
    others = []
    for hand in hands:
        if hand[0] is holder and (only is None or hand[1][0].seq in only):
            messages += hand[1]
        else:
            others.append(hand)
    return messages, tuple(others)


def branch_of(node: Behaviour | None) -> dict[Behaviour, Behaviour]:
    """For each `Parallel` above *node*, the child under which it lies."""
    branch: dict[Behaviour, Behaviour] = {}
    while node is not None and (parent := node.parent) is not None:
        if isinstance(parent, Parallel):
            branch[parent] = node
        node = parent
    return branch
