"""An effect's result: stored as data, and given back as the type that its function declares."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from jianmu_core.contracts.errors import LimitError, ReplayError, UnstorableError
from jianmu_core.contracts.sets import with_recorded_sets
from jianmu_core.contracts.values import KERNEL_TYPES, Instance, copy_value, state_value
from jianmu_core.tree.replay.classes import find_class, name_of

_FIELDS_SET, _AS_JSON, _EXTRAS = "$set", "$json", "$extras"
"""Names that no field can have. The extras are the attributes that are not fields."""


def fields_by_name(instance: Instance) -> dict[str, Any]:
    """The fields of a stored object, for people to read."""
    return {name: value for name, value in instance.fields if name not in (_FIELDS_SET, _EXTRAS)}


def _is_record_class(kind: Any) -> bool:
    """Whether *kind* is a pydantic model, a dataclass, a named tuple or an enum."""
    return (
        isinstance(kind, type)
        and kind not in KERNEL_TYPES
        and (
            hasattr(kind, "model_construct")
            or dataclasses.is_dataclass(kind)
            or issubclass(kind, Enum)
            or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
        )
    )


def classes_in(hint: Any, seen: set[type]) -> Iterator[type]:
    """The record classes that a type hint mentions, also in their own fields."""
    for part in (typing.get_origin(hint), *typing.get_args(hint)):
        if part is not None:
            yield from classes_in(part, seen)
    if isinstance(hint, type) and hint not in seen:
        seen.add(hint)
        if _is_record_class(hint):
            yield hint
        if _is_record_class(hint) or typing.is_typeddict(hint):
            for field in _hints_of(hint).values():
                yield from classes_in(field, seen)


def _hints_of(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError):
        return {}


class ResultType:
    """What one function declares that it returns."""

    def __init__(self, hint: Any, classes: list[type]) -> None:
        self._hint = hint
        self._classes = dict.fromkeys(classes)

    def store(self, result: Any, what: str) -> Any:
        """The stored form of *result*, with each object as the name of its class and its fields."""
        return state_value(result, what, self._fields_of)

    def _fields_of(self, value: Any, store: Callable[[Any], Any]) -> Instance | None:
        kind = type(value)
        if not _is_record_class(kind):
            return None
        self._classes[kind] = None
        name = name_of(kind)
        if isinstance(value, Enum):
            return Instance(name, store((("value", value.value),)))
        if isinstance(value, tuple):
            return Instance(name, store(tuple(zip(kind._fields, value, strict=True))))
        if dataclasses.is_dataclass(kind):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}
            others = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in fields}
            return Instance(name, store(tuple(fields.items())) + _extras(others, store))
        private = _extras(value.__pydantic_private__ or {}, store)
        try:
            fields_set = (_FIELDS_SET, tuple(sorted(value.model_fields_set)))
            return Instance(name, store((*value, fields_set)) + private)
        except UnstorableError:
            # A field, such as a URL, has only the JSON form that its model gives it.
            text = value.model_dump_json(round_trip=True, by_alias=True)
            if dict(kind.model_validate_json(text)) != dict(value):
                raise
            return Instance(name, store(((_AS_JSON, text),)) + private)

    def load(self, stored: Any) -> Any:
        """A private copy of a stored result, as its type."""
        found: dict[str, type] = {}
        result = self._rebuilt(stored, found)
        if found or self._hint is None or result is None:
            return result
        # Plain data came from a person's decision, an older release or the function itself.
        import pydantic

        try:
            typed = pydantic.TypeAdapter(self._hint).validate_python(result, by_name=True)
            return with_recorded_sets(typed)
        except (pydantic.ValidationError, pydantic.PydanticUserError) as error:
            if result == [] or result == {}:
                return result
            raise UnstorableError(f"An effect's result is not of its type: {error}") from None

    def _rebuilt(self, stored: Any, found: dict[str, type]) -> Any:
        kind = type(stored)
        if kind is Instance:
            if stored.name not in found:
                found[stored.name] = self._class_of(stored.name)
            return _instance(found[stored.name], dict(self._rebuilt(stored.fields, found)))
        if kind is dict:
            return {self._rebuilt(k, found): self._rebuilt(v, found) for k, v in stored.items()}
        if isinstance(stored, list | tuple | set | frozenset):
            return kind([self._rebuilt(item, found) for item in stored])
        return copy_value(stored)

    def _class_of(self, name: str) -> type:
        kind = find_class(name, reversed(self._classes))
        if kind is None or not _is_record_class(kind):
            raise ReplayError(
                f"it had recorded a result of class {name}, which is not loaded. Import that class "
                "at the top of the role's module."
            )
        return kind


def _extras(attributes: dict[str, Any], store: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The stored form of those *attributes* that are data. A client or a lock is left out."""
    kept = {}
    for name, value in attributes.items():
        with contextlib.suppress(UnstorableError, LimitError):
            kept[name] = store(value)
    return ((_EXTRAS, kept),) if kept else ()


def _instance(kind: Any, values: dict[str, Any]) -> Any:
    """Validators and `__post_init__` have had their say, and are not run a second time."""
    extras = values.pop(_EXTRAS, {})
    try:
        if issubclass(kind, Enum):
            return kind(values["value"])
        if issubclass(kind, tuple):
            return kind(**values)
        if dataclasses.is_dataclass(kind):
            return _dataclass(kind, values | extras)
        return _model(kind, values, extras)
    except (TypeError, ValueError) as problem:
        raise ReplayError(
            f"it had recorded a {kind.__name__}, which no longer fits that class: {problem}. "
            "Restore the class, or give its new fields defaults."
        ) from None


def _dataclass(kind: Any, values: dict[str, Any]) -> Any:
    made = object.__new__(kind)
    for each in dataclasses.fields(kind):
        if each.name in values:
            continue
        if each.default_factory is not dataclasses.MISSING:
            values[each.name] = each.default_factory()
        elif each.default is not dataclasses.MISSING:
            values[each.name] = each.default
        else:
            raise ValueError(f"it has no {each.name}")
    for name, value in values.items():
        # A class with slots has no place for a field that it has since lost.
        with contextlib.suppress(AttributeError):
            object.__setattr__(made, name, value)
    return made


def _model(kind: Any, values: dict[str, Any], private: dict[str, Any]) -> Any:
    if _AS_JSON in values:
        made = kind.model_validate_json(values[_AS_JSON])
    else:
        for name, field in kind.model_fields.items():
            if name not in values and field.is_required():
                raise ValueError(f"it has no {name}")
        made = kind.model_construct(_fields_set=set(values.pop(_FIELDS_SET)), **values)
    if made.__pydantic_private__ is not None:
        made.__pydantic_private__.update(private)
    return made


def load(stored: Any, declared: ResultType | None) -> Any:
    """What a node gets for a stored result. Its function may have lost its annotation since."""
    if declared is not None:
        return declared.load(stored)
    if type(stored) is Instance:
        return ResultType(None, []).load(stored)
    return copy_value(stored)


def declared_by(function: Any) -> ResultType | None:
    """The type that *function* returns, if that has a class which storing would lose."""
    if inspect.isfunction(own_call := type(function).__call__) and not hasattr(
        function, "__wrapped__"
    ):
        function = own_call
    annotation = getattr(function, "__annotations__", {}).get("return")
    if annotation is None or annotation in (str, int, bool, float, "None"):
        return None
    module = getattr(inspect.unwrap(function), "__module__", "")
    try:
        return _declared(annotation, module)
    except TypeError:  # It cannot be a key of the cache.
        return _declared.__wrapped__(annotation, module)


@functools.lru_cache(maxsize=1024)
def _declared(annotation: Any, module: str) -> ResultType | None:
    holder = type("Holder", (), {"__annotations__": {"hint": annotation}, "__module__": module})
    if (hint := _hints_of(holder).get("hint")) is None:
        # It names a local class, or one that is imported only for type checkers.
        return ResultType(None, [])
    classes = list(classes_in(hint, set()))
    return ResultType(hint, classes) if classes else None
