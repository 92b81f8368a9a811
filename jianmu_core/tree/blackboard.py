"""A py_trees blackboard for each agent.

py_trees keeps its blackboard in three dicts on a class. Importing this module puts a view in the
place of each. Outside an agent, the view is the dict that was there. Inside one, it is the agent's
own dict, through which the process's shows for reading.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

from py_trees.blackboard import Blackboard
from py_trees.common import Status

from jianmu_core.contracts.codec import from_json, to_json
from jianmu_core.contracts.errors import SetupError
from jianmu_core.contracts.values import state_value
from jianmu_core.tree.frame import CURRENT, Frame

_UNSET: Any = object()
"""Hides a key of the process's blackboard from one agent."""


class _Lost:
    """Stands for a value that could not be stored."""

    def __init__(self, kind: str) -> None:
        self.kind = kind


class Board:
    """One agent's blackboard. Its values are stored with the position of its tree."""

    __slots__ = ("clients", "is_used", "metadata", "saved", "storage")

    def __init__(self) -> None:
        self.storage: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}
        self.clients: dict[Any, str] = {}
        self.is_used = False
        """A value may have been changed, if only in place, since `capture`."""
        self.saved: dict[str, list[Any]] = {}

    def capture(self) -> None:
        """Take the values as they are at the end of a tick, for the next commit."""
        if self.is_used:
            self.is_used = False
            self.saved = {key: _saved_form(value) for key, value in self.storage.items()}

    @property
    def is_storable(self) -> bool:
        """Whether loading the agent again would give it all its values back."""
        return all(form != "lost" for form, _ in self.saved.values())

    def load(self, saved: dict[str, list[Any]]) -> None:
        """The reverse of `capture`. What could not be stored is as `build_tree` left it."""
        self.saved = saved
        for key, (form, data) in saved.items():
            if form == "lost":
                self.storage.setdefault(key, _Lost(data))
            elif form == "unset":
                self.storage[key] = _UNSET
            else:
                self.storage[key] = Status(data) if form == "status" else from_json(data)


def _saved_form(value: Any) -> list[Any]:
    if value is _UNSET:
        return ["unset", None]
    if isinstance(value, Status):
        return ["status", value.value]
    with contextlib.suppress(ValueError, TypeError):
        # An object that is stored as a dict would come back as one.
        if (stored := state_value(value)) == value:
            return ["value", to_json(stored)]
    return ["lost", value.kind if type(value) is _Lost else type(value).__name__]


class BuildFrame(Frame):
    """Marks `build_tree`, which runs before there is a runner to own the blackboard."""

    __slots__ = ("board",)

    def __init__(self) -> None:
        self.runner = self.draft = self.replay = None  # type: ignore[assignment]
        self.board: Board | None = None


class _View(MutableMapping[Any, Any]):
    def __init__(self, name: str) -> None:
        self._name = name
        self._shared: dict[Any, Any] = getattr(Blackboard, name)

    def _own(self) -> dict[Any, Any]:
        frame = CURRENT.get()
        owner: Any = frame
        if type(frame) is not BuildFrame:
            owner = frame and frame.runner
            if owner is None or not owner.hosted:
                return self._shared
        board = owner.board = owner.board or Board()
        board.is_used = True
        return getattr(board, self._name)  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        own = self._own()
        value = own[key] if key in own else self._shared[key]
        if value is _UNSET:
            raise KeyError(key)
        if type(value) is _Lost:
            raise SetupError(
                f"The blackboard's {key!r} held a {value.kind}, which could not be stored across "
                "a restart. Put plain data there, or make that object in build_tree or setup."
            )
        return value

    def __contains__(self, key: Any) -> bool:
        return self._own().get(key, self._shared.get(key, _UNSET)) is not _UNSET

    def __setitem__(self, key: Any, value: Any) -> None:
        self._own()[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        # py_trees registers a client in what this returns, which must not be the process's entry.
        own = self._own()
        if own.get(key, _UNSET) is _UNSET:
            own[key] = default
        return own[key]

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        own = self._own()
        if own is not self._shared and key in self._shared:
            own[key] = _UNSET
        else:
            del own[key]

    def __iter__(self) -> Iterator[Any]:
        return iter([key for key in self._shared | self._own() if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def __repr__(self) -> str:
        return repr(dict(self))


for _name in ("storage", "metadata", "clients"):
    setattr(Blackboard, _name, _View(_name))
