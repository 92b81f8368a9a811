"""What must be remembered of a tick, in a tree whose ticks go over finished nodes again.

That is so under a `Parallel`, an `EternalGuard` or a composite with no memory.
"""

from __future__ import annotations

from py_trees.common import Status


class LookBack:
    """Other trees continue straight at their RUNNING leaf, and have none of this."""

    __slots__ = ("finished", "readers", "repeats", "stale", "standing")

    def __init__(self) -> None:
        self.readers: dict[str, object] = {}
        """For each state key that the last tick read, the first node to do so."""
        self.stale = False
        """A node has since changed what another had read, so the tree is due another tick."""
        self.repeats = 0
        self.finished: dict[int, Status] = {}
        """The leaves that have ended in this tick."""
        self.standing: dict[int, Status] = {}
        """Those of a tick that an exception cut short. The retry must not run them again."""

    def begin_tick(self) -> None:
        """Start afresh, after counting ticks in a row that only staleness caused."""
        self.repeats = self.repeats + 1 if self.stale else 0
        self.readers, self.finished, self.stale = {}, {}, False

    def changed(self, key: str, writer: object) -> None:
        """A state key has a new value."""
        if key in self.readers and self.readers[key] is not writer:
            self.stale = True

    def rewind(self, first: int, last: int) -> None:
        """The leaves from *first* to *last* are to run again, for the next message."""
        self.standing = {at: each for at, each in self.standing.items() if not first <= at <= last}
