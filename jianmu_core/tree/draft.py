"""A node's state writes, which are private until it returns."""

from __future__ import annotations

from typing import Any


class Draft:
    """Values are in their stored form, except the lent ones."""

    __slots__ = ("appends", "deltas", "lent", "writes")

    def __init__(self) -> None:
        self.writes: dict[str, Any] = {}
        self.appends: dict[str, list[Any]] = {}
        self.deltas: dict[str, list[Any]] = {}
        """Updates of reducer keys, folded again into whatever the key holds by then."""
        self.lent: dict[Any, tuple[Any, Any]] = {}
        """For each key that the node read, its editable copy and what that was copied from."""
