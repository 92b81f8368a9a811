"""A node's state writes, which are private until it returns, and what it based them on."""

from __future__ import annotations

import copy
import marshal
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from jianmu_core.contracts.messages import Message

_LOANS_KEPT = 4
_ABSENT: Any = object()


class Seen(NamedTuple):
    """A committed value as a node read it. An appended list grows in place, hence the rest."""

    value: Any
    length: int
    last: Any

    @classmethod
    def of(cls, value: Any) -> Seen:
        """Take note of *value*."""
        return (
            cls(value, len(value), value[-1])
            if type(value) is list and value
            else cls(value, 0, None)
        )

    def is_still(self, value: Any) -> bool:
        """Whether *value* is what was read."""
        if value is not self.value:
            return type(value) is type(self.value) and bool(value == self.value)
        now = Seen.of(value)
        return now.length == self.length and now.last is self.last


class Loan:
    """An editable copy that `state.get` gave. Its edits count for as long as the node runs."""

    __slots__ = ("base", "is_current", "raced", "value")

    def __init__(self, value: Any, stored: Any) -> None:
        self.value = value
        self.is_current = True
        """Apart from its own edits, it is what the key holds."""
        self.raced = False
        """Someone other than its node has changed the key."""
        self.rebase(stored)

    def rebase(self, stored: Any) -> None:
        """Count edits from *stored* on."""
        self.base = stored.copy() if type(stored) is list else stored


class Watched:
    """Copies of state whose edits cannot be saved, and so have to be refused."""

    __slots__ = ("_copies",)

    def __init__(self) -> None:
        self._copies: dict[int, tuple[str, Any, Any]] = {}

    def add(self, key: str, value: Any) -> None:
        """Watch *value*, which came from *key*."""
        if id(value) not in self._copies:
            self._copies[id(value)] = (key, value, copy.deepcopy(value))

    def edited(self) -> str | None:
        """The key of a copy that has been edited since, if there is one."""
        copies = self._copies.values()
        return next((key for key, now, before in copies if differs(now, before, False)), None)


def _parts_in_use(container: Any) -> Iterator[Any]:
    """The editable parts of *container* that something other than it refers to."""
    fields = getattr(container, "__dict__", container)
    parts = [*(fields.values() if isinstance(fields, dict) else fields)]
    # This one shows how many references a part has when only a container holds it.
    unused: list[Any] = [[]]
    parts += unused
    *counts, usual = map(sys.getrefcount, parts)
    for part, count in zip(parts, counts, strict=False):
        is_record = hasattr(part, "model_construct") or hasattr(part, "__dataclass_fields__")
        if isinstance(part, dict | list | set | tuple) or (is_record and hasattr(part, "__dict__")):
            if count > usual:
                yield part
            else:
                yield from _parts_in_use(part)


class Draft:
    """Values are in their stored form, except the lent ones."""

    __slots__ = ("appends", "deltas", "lent", "messages", "seen", "stale", "writes")

    def __init__(self) -> None:
        self.writes: dict[str, Any] = {}
        self.appends: dict[str, list[Any]] = {}
        self.deltas: dict[str, list[Any]] = {}
        """Updates of reducer keys, folded again into whatever the key holds by then."""
        self.lent: dict[str, list[Loan]] = {}
        self.stale: Watched | None = None
        """What the node still holds of copies that are no longer followed."""
        self.seen: dict[str, Seen] = {}
        self.messages: dict[int, Message] = {}
        """The node's own copies of its mail."""

    @property
    def is_blank(self) -> bool:
        """Whether it has nothing to publish, and nothing to keep track of."""
        has_writes = self.writes or self.appends or self.deltas
        return not (has_writes or self.lent or self.seen or self.messages or self.stale)

    def lend(self, key: str, value: Any, stored: Any) -> None:
        """Follow a new copy. A loop makes many, so only the first and the last few are kept."""
        loans = self.lent.setdefault(key, [])
        loans.append(Loan(value, stored))
        if len(loans) > _LOANS_KEPT:
            self.stale = self.stale or Watched()
            for part in _parts_in_use([loans.pop(1).value]):
                self.stale.add(key, part)

    def outdate(self, key: str, raced: bool = False) -> None:
        """The key has changed under its copies."""
        for loan in self.lent.get(key, ()):
            loan.is_current, loan.raced = False, loan.raced or raced


def differs(edited: Any, original: Any, exactly: bool) -> bool:
    """Whether a copy has been edited."""
    try:
        if edited != original:
            return True
    except (ValueError, TypeError, RecursionError):
        # An array or a cycle was put in, and checking it for storage will name the key.
        return True
    try:
        # `==` sees neither a new order of keys nor 1 turning into True. Version 2 writes equal
        # data alike, whichever objects it shares.
        return exactly and marshal.dumps(edited, 2) != marshal.dumps(original, 2)
    except ValueError:
        return False


def merged(base: Any, edited: Any, current: Any) -> Any:
    """*current* with the edits that turned *base* into *edited*. Raises ValueError on a clash."""
    if edited == base or current == base:
        return current if edited == base else edited
    if type(base) is type(edited) is type(current) is list:
        if edited[: len(base)] == base:
            return current + edited[len(base) :]
        if current[: len(base)] == base:
            return edited + current[len(base) :]
    if type(base) is type(edited) is type(current) is dict:
        result = {
            key: merged(*(each.get(key, _ABSENT) for each in (base, edited, current)))
            for key in current | edited
        }
        return {key: value for key, value in result.items() if value is not _ABSENT}
    raise ValueError
