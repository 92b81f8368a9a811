"""Sets that iterate in the same order in every process.

A plain set's order follows the process's hash seed, so a loop over one would visit its items in
another order after a restart. These are the stored form of `set` and `frozenset`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Self


def _sort_key(item: Any) -> tuple[int, Any]:
    if isinstance(item, int | float):
        return 0, item
    return (1, item) if isinstance(item, str) else (2, repr(item))


def in_fixed_order(items: Collection[Any]) -> list[Any]:
    """The items of any set, in an order that does not depend on the process."""
    return list(items) if type(items) in RECORDED_SETS else sorted(items, key=_sort_key)


def _arranged(members: Collection[Any], earlier: dict[Any, None]) -> list[Any]:
    """*members*, with those in *earlier* first and in that order."""
    added = [item for item in members if item not in earlier]
    return [*(item for item in earlier if item in members), *sorted(added, key=_sort_key)]


def _deriving(operation: Callable[..., Any]) -> Callable[..., Any]:
    def derive(self: Any, *others: Any) -> Any:
        members = operation(self, *others)
        if members is NotImplemented:
            return members
        return type(self)(_arranged(members, self._order))

    return derive


def _in_place(operation: Callable[..., Any]) -> Callable[..., Any]:
    def change(self: Any, *others: Any) -> Any:
        result = operation(self, *others)
        self._order = dict.fromkeys(_arranged(set(set.__iter__(self)), self._order))
        return result

    return change


class RecordedSet(set[Any]):
    """A `set` that iterates in the order in which its items were recorded or added."""

    __slots__ = ("_order",)

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._order = dict.fromkeys(items)
        super().__init__(self._order)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._order)

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}" if self else "set()"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)

    def add(self, item: Any) -> None:
        super().add(item)
        self._order[item] = None

    def update(self, *others: Iterable[Any]) -> None:
        for other in others:
            for item in in_fixed_order(other) if isinstance(other, set | frozenset) else other:
                self.add(item)

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    def discard(self, item: Any) -> None:
        super().discard(item)
        self._order.pop(item, None)

    def remove(self, item: Any) -> None:
        super().remove(item)
        del self._order[item]

    def pop(self) -> Any:
        item, _ = self._order.popitem()
        super().remove(item)
        return item


class RecordedFrozenSet(frozenset[Any]):
    """A `frozenset` that iterates in the order in which its items were recorded."""

    __slots__ = ("_order",)

    _order: dict[Any, None]

    def __new__(cls, items: Iterable[Any] = ()) -> Self:
        order = dict.fromkeys(items)
        made = super().__new__(cls, order)
        made._order = order
        return made

    def __iter__(self) -> Iterator[Any]:
        return iter(self._order)

    def __repr__(self) -> str:
        return "frozenset({" + ", ".join(map(repr, self)) + "})" if self else "frozenset()"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


RECORDED_SETS = (RecordedSet, RecordedFrozenSet)


def with_recorded_sets(value: Any) -> Any:
    """A value that pydantic has just made, with each plain set in it given a fixed order."""
    kind = type(value)
    if kind is set or kind is frozenset:
        return (RecordedSet if kind is set else RecordedFrozenSet)(in_fixed_order(value))
    if kind is list or kind is tuple:
        return kind(map(with_recorded_sets, value))
    is_record = hasattr(kind, "model_construct") or hasattr(kind, "__dataclass_fields__")
    fields = value if kind is dict else getattr(value, "__dict__", {}) if is_record else {}
    for name, item in fields.items():
        fields[name] = with_recorded_sets(item)
    return value


_DERIVING = (
    *("copy", "union", "intersection", "difference", "symmetric_difference"),
    *("__or__", "__and__", "__sub__", "__xor__", "__ror__", "__rand__", "__rsub__", "__rxor__"),
)
_IN_PLACE = (
    *("clear", "intersection_update", "difference_update", "symmetric_difference_update"),
    *("__iand__", "__isub__", "__ixor__"),
)
for _name in _DERIVING:
    setattr(RecordedSet, _name, _deriving(getattr(set, _name)))
    setattr(RecordedFrozenSet, _name, _deriving(getattr(frozenset, _name)))
for _name in _IN_PLACE:
    setattr(RecordedSet, _name, _in_place(getattr(set, _name)))
