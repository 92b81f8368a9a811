"""Recording an exception so that it can be raised again, with its own class and plain fields."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

from jianmu_core.contracts.codec import from_json, to_json
from jianmu_core.contracts.errors import JianmuError, ReplayError
from jianmu_core.tree.replay.arguments import describe
from jianmu_core.tree.replay.classes import find_class, name_of
from jianmu_core.tree.replay.results import ResultType

Conceal = Callable[[Any], Any]

# Built-in exceptions keep these outside their `__dict__`.
_BUILT_IN_FIELDS = ("errno", "strerror", "filename", "filename2", "name", "path", "code")
_VALIDATION_ERROR = "pydantic_core._pydantic_core:ValidationError"
_CAUSES = 3
_SCALARS = (str, int, float, bool)


def record_error(error: BaseException, conceal: Conceal, causes: int = _CAUSES) -> dict[str, Any]:
    """*error* and its nearest *causes* as JSON data, whose text has been through *conceal*."""
    lineage = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    fields, parts = {}, {}
    for name, value in _fields_of(error).items():
        try:
            fields[name] = _stored(value)
        except JianmuError:
            # Handlers often read one level in, as in `error.response.status_code`.
            inner = getattr(value, "__dict__", {}).items()
            parts[name] = {k: v for k, v in inner if type(v) in _SCALARS and k[:1] != "_"}
    content = {"text": str(error), "args": _plain(error.args), "fields": fields, "parts": parts}
    if name_of(type(error)) == _VALIDATION_ERROR:
        content["args"] = _plain([error.title, *_problems_of(error)])  # type: ignore[attr-defined]
    data = {name: conceal(value) for name, value in content.items()}
    if isinstance(error, BaseExceptionGroup):
        data["members"] = [record_error(member, conceal) for member in error.exceptions]
    if error.__cause__ is not None and causes:
        data["cause"] = record_error(error.__cause__, conceal, causes - 1)
    return {"classes": list(map(name_of, lineage)), **data}


def rebuild_error(data: dict[str, Any]) -> BaseException:
    """The reverse of `record_error`."""
    kind = _class_of(data["classes"])
    args = list(map(_loaded, data["args"]))
    if "members" in data:
        args = [args[0], [rebuild_error(member) for member in data["members"]]]
    if name_of(kind) == _VALIDATION_ERROR:
        return _validation_error(kind, *args)
    error = _instance(kind, args, data)
    if _text_of(error) != data["text"]:
        # Its text came from something that could not be stored.
        error = _instance(_subclass(kind, name_of(kind), data["text"]), args, data)
    if "cause" in data:
        with contextlib.suppress(ReplayError):
            error.__cause__ = rebuild_error(data["cause"])
    return error


def _stored(value: Any) -> Any:
    return to_json(ResultType(None, []).store(value, "A field of an exception"))


def _loaded(data: Any) -> Any:
    """No handler can name a class that is not loaded, so such an object's data stands in."""
    stored = from_json(data)
    try:
        return ResultType(None, []).load(stored)
    except ReplayError:
        return describe(stored)


def _fields_of(error: BaseException) -> dict[str, Any]:
    fields = {
        name: getattr(error, name, None)
        for kind in type(error).__mro__
        for name, slot in vars(kind).items()
        if isinstance(slot, types.MemberDescriptorType)
        and (kind.__module__ != "builtins" or name in _BUILT_IN_FIELDS)
    }
    return {name: value for name, value in fields.items() if value is not None} | vars(error)


def _plain(values: Any) -> list[Any]:
    def plain(value: Any) -> Any:
        try:
            return _stored(value)
        except JianmuError:
            return str(value) if isinstance(value, BaseException) else None

    return list(map(plain, values))


def _problems_of(error: Any) -> list[Any]:
    problems = error.errors()
    return [
        [each["type"], each["msg"], each["loc"], _loaded(*_plain([each["input"]]))]
        for each in problems
    ]


def _validation_error(kind: Any, title: str, *problems: Any) -> BaseException:
    from pydantic_core import PydanticCustomError

    lines = [
        {"type": PydanticCustomError(code, text), "loc": place, "input": given}
        for code, text, place, given in problems
    ]
    return kind.from_exception_data(title, lines)  # type: ignore[no-any-return]


def _class_of(names: list[str]) -> Any:
    """No handler can name a class that is not loaded, so its nearest loaded base stands in."""
    for name in names:
        kind = find_class(name, [BaseException])
        if kind is not None and issubclass(kind, BaseException):
            return kind if name == names[0] else _subclass(kind, names[0], None)
    return Exception


def _subclass(base: type, name: str, text: str | None) -> type:
    members: dict[str, Any] = {} if text is None else {"__str__": lambda _: text}
    try:
        return type(name.partition(":")[2].rpartition(".")[2], (base,), members)
    except TypeError:
        return base


def _instance(kind: Any, args: list[Any], data: dict[str, Any]) -> BaseException:
    """A constructor's parameters need not be the exception's `args`, so it is not called."""
    built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    try:
        error: BaseException = built_in.__new__(kind, *args)
        built_in.__init__(error, *args)
    except TypeError as problem:
        raise ReplayError(
            f"it had recorded a {kind.__name__} ({data['text']}), which cannot be raised again: "
            f"{problem}. Catch it inside the effect."
        ) from None
    fields = {name: types.SimpleNamespace(**part) for name, part in data["parts"].items()}
    fields |= {name: _loaded(value) for name, value in data["fields"].items()}
    for name, value in fields.items():
        with contextlib.suppress(AttributeError):
            built_in.__setattr__(error, name, value)
    return error


def _text_of(error: BaseException) -> str | None:
    try:
        return str(error)
    except Exception:
        return None
