"""An error as a kind and a text, as agents and other processes are told of it.

It comes back as the nearest class in a fixed list. A call's record keeps the exception itself too.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from jianmu_core.contracts import errors

_OURS: dict[str, type[Exception]] = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.JianmuError)
}
_BUILT_IN: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        ArithmeticError,
        AssertionError,
        AttributeError,
        BrokenPipeError,
        ConnectionError,
        ConnectionRefusedError,
        ConnectionResetError,
        EOFError,
        FileExistsError,
        FileNotFoundError,
        IndexError,
        IsADirectoryError,
        KeyError,
        LookupError,
        NotADirectoryError,
        NotImplementedError,
        OSError,
        OverflowError,
        PermissionError,
        RuntimeError,
        SyntaxError,
        TimeoutError,
        TypeError,
        ValueError,
        ZeroDivisionError,
    )
}
_MAX_TEXT = 10_000


class Failure(NamedTuple):
    """An error as plain data."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Record *error* under its nearest known class."""
        text = describe_error(error)[:_MAX_TEXT]
        for base in type(error).__mro__:
            if base in (_OURS.get(base.__name__), _BUILT_IN.get(base.__name__)):
                return cls(base.__name__, text)
        return cls("EffectError", text)

    def error(self) -> Exception:
        """Make an exception that stands for the recorded one."""
        if self.kind in _BUILT_IN:
            return _replayed(self.kind)(self.text)
        return _OURS.get(self.kind, errors.EffectError)(self.text)


@functools.cache
def _replayed(kind: str) -> type[Exception]:
    return type("EffectError", (errors.EffectError, _BUILT_IN[kind]), {})


def describe_error(error: BaseException) -> str:
    """One line for people: Jianmu's own text as it is, and any other with its class."""
    if isinstance(error, errors.JianmuError):
        return str(error)
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(describe_error(inner) for inner in error.exceptions)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
