"""A call's arguments as plain data, and the fingerprint by which a replay knows them."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import json
import math
import re
import types
from collections import deque
from collections.abc import Collection, Iterable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from hashlib import blake2b
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.tools import Tool
from jianmu_core.contracts.values import MAX_NESTING, Instance
from jianmu_core.tree.replay import bindings
from jianmu_core.tree.replay.results import fields_by_name
from jianmu_core.tree.replay.secrets import Secrets

_SUMMARY_LENGTH = 200
_LONGEST_INT_BITS = 14_000
_WRITTEN_AS_TEXT = (UUID, Decimal, PurePath, datetime.timedelta, complex, Fraction, range)
_IMMUTABLE = (str, bytes, int, float, Enum, datetime.date, datetime.time, *_WRITTEN_AS_TEXT)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_names_a_credential = re.compile(
    r"passw|credential|authorization|(?:secret|token|pwd|dsn|(?:api|access|secret|private)_?key)$",
    re.I,
).search

_canonical = json.JSONEncoder(sort_keys=True, ensure_ascii=False, check_circular=False).encode


class Signature(NamedTuple):
    """What a record keeps of a call's arguments."""

    fingerprint: str | None
    """None matches any arguments."""
    by_path: str | None = None
    """The fingerprint with paths in the place of text from `deps`, so that keys can rotate."""
    summary: str = ""
    """The start of the arguments, for people."""


NO_ARGUMENTS = Signature("")


def sign(arguments: Any, secrets: Secrets | None, shown: Any = None) -> Signature:
    """The signature of described *arguments*. Its summary is made of *shown*, if that is given."""
    text = _canonical(arguments)
    by_path = None
    if secrets is not None and (rotating := secrets.conceal(arguments, True)) is not arguments:
        by_path = _digest(_canonical(rotating))
    if shown is not None and secrets is not None:
        shown = secrets.conceal(shown)
    summary = "" if shown is None else text if shown is arguments else _canonical(shown)
    if len(summary) > _SUMMARY_LENGTH:
        summary = summary[:_SUMMARY_LENGTH] + "…"
    return Signature(_digest(text), by_path, summary)


class Unsigned(NamedTuple):
    """Arguments whose signature is worked out when it is needed. In memory, it seldom is."""

    arguments: Any
    shown: Any

    def signed(self) -> Signature:
        """Their signature."""
        return sign(self.arguments, None, self.shown)


def sign_key(call_key: object) -> Signature | None:
    """The signature of a call that goes by its `call_key`, or None if it has none."""
    if type(call_key) is str:
        return _sign_text(call_key)
    if call_key is None:
        return None
    if not is_immutable(call_key):
        raise ConfigError(f"A call_key is text, a number or a tuple of those, not {call_key!r}.")
    return Signature("=" + _digest(_canonical(describe(call_key))))


@functools.lru_cache(maxsize=1024)
def _sign_text(call_key: str) -> Signature:
    return Signature("=" + _digest(_canonical(call_key)))


def _digest(text: str) -> str:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=10).hexdigest()


def describe(value: Any, secrets: Secrets | None = None) -> Any:
    """A copy of any value as JSON data. An object that is not data is only its type's name."""
    if type(value) is str or value is None:
        return value
    return _Describer(secrets).value(value)


class _Describer:
    """An object in `deps` is its path. With *opens_deps*, one that is data is its content."""

    def __init__(self, secrets: Secrets | None, opens_deps: bool = False) -> None:
        self._secrets, self._opens_deps = secrets, opens_deps
        self._enclosing: set[int] = set()

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            return value if value.bit_length() < _LONGEST_INT_BITS else hex(value)
        if kind is float:
            return value if math.isfinite(value) else str(value)
        path = None if self._secrets is None else self._secrets.path_of(value)
        if path and (path == "deps" or not (self._opens_deps and _is_data(value))):
            return f"<{path}>"
        if id(value) in self._enclosing or len(self._enclosing) > MAX_NESTING:
            return f"<{kind.__name__}>"
        self._enclosing.add(id(value))
        try:
            return self._composite(value)
        finally:
            self._enclosing.remove(id(value))

    def _composite(self, value: Any) -> Any:
        if isinstance(value, dict | types.MappingProxyType):
            return self._fields(value.items())
        if type(value) is Instance:
            return self.value(fields_by_name(value))
        if isinstance(value, list | tuple | deque):
            return [self.value(item) for item in value]
        if isinstance(value, set | frozenset | type({}.keys())):
            return sorted(map(self.value, value), key=_canonical)
        if isinstance(value, Message):
            # Its routing is the runtime's, and says nothing of what a call is about.
            calls = [[each.id, each.name, each.arguments] for each in value.tool_calls]
            return self.value([value.role, value.sender_id, value.content, *calls])
        if isinstance(value, Tool):
            return [value.name, value.description, value.parameters]
        if (fields := _fields_of(value)) is not None:
            return self._fields(fields)
        if isinstance(value, _FUNCTIONS):
            callee = bindings.resolve(value, (), {})
            given = [*callee.args, *(each.value for each in callee.bindings if counts(each))]
            return [f"<{callee.name}>", *map(self.value, given)] if given else f"<{callee.name}>"
        return self._scalar(value)

    def _fields(self, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        return {
            key if type(key) is str else _canonical(self.value(key)): self.value(item)
            for key, item in list(pairs)
        }

    def _scalar(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self.value(value.value)
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, _WRITTEN_AS_TEXT) or hasattr(type(value), "unicode_string"):
            return str(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return self._bytes(bytes(value))
        for plain in (str, int, float):
            if isinstance(value, plain):
                return self.value(plain(value))
        is_named = isinstance(value, type | types.BuiltinFunctionType)
        return f"<{value.__name__ if is_named else type(value).__name__}>"

    def _bytes(self, raw: bytes) -> str:
        if len(raw) <= _SUMMARY_LENGTH and raw.isascii():
            return raw.decode()
        return f"<{len(raw):,} bytes, {blake2b(raw, digest_size=10).hexdigest()}>"


def _fields_of(value: Any) -> Iterable[tuple[str, Any]] | None:
    """The fields of an object that is data, or None for any other."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(kind)]
    if hasattr(kind, "model_construct"):
        return list(value)
    if hasattr(kind, "__attrs_attrs__"):
        return [(each.name, getattr(value, each.name, None)) for each in kind.__attrs_attrs__]
    return vars(value).items() if kind is types.SimpleNamespace else None


def is_immutable(value: Any) -> bool:
    """Whether *value* is data that cannot change."""
    if value is None or isinstance(value, _IMMUTABLE):
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(is_immutable, value))
    kind = type(value)
    settings = getattr(kind, "__dataclass_params__", None)
    is_frozen = settings.frozen if settings else getattr(kind, "model_config", {}).get("frozen")
    return bool(is_frozen) and all(is_immutable(item) for _, item in _fields_of(value) or ())


def counts(binding: bindings.Binding) -> bool:
    """Whether a binding tells calls apart.

    A captured list may be anyone's to change, and what the function itself changes is part of the
    outside world.
    """
    if binding.is_assigned:
        return False
    if binding.source == "given" and not binding.is_edited:
        return True
    return isinstance(binding.value, _FUNCTIONS) or is_immutable(binding.value)


def _is_data(value: Any) -> bool:
    is_container = isinstance(value, dict | list | tuple | set | deque)
    return is_container or is_immutable(value) or _fields_of(value) is not None


class EffectArguments:
    """All that an effect is given, whether by its caller or by its function."""

    def __init__(
        self, callee: bindings.Callee, keywords: Collection[str], secrets: Secrets | None
    ) -> None:
        self._callee, self._keywords, self._secrets = callee, keywords, secrets
        self._positional = [describe(each, secrets) for each in callee.args]
        self._named = {
            each.name: describe(each.value, secrets) for each in callee.bindings if counts(each)
        }

    def signature(self) -> Signature:
        """What identifies the call."""
        positional, named = self._positional, self._named
        if not named:
            return sign(positional, self._secrets, positional)
        return sign([positional, named], self._secrets, self._listed(positional, named))

    def for_the_log(self) -> list[Any]:
        """Only what the caller passed, since a function may have captured anything."""
        passed = {name: self._named[name] for name in self._keywords}
        return self._concealed(self._listed(self._positional, passed))

    def for_a_decision(self, needs_approval: bool) -> tuple[list[Any], list[str] | None]:
        """What an approval shows, and the `Call.terms` for which it holds."""
        if not needs_approval:
            return self._concealed(self._listed(self._positional, self._named)), None
        content = _Describer(self._secrets, opens_deps=True).value
        positional = list(map(content, self._callee.args))
        inputs = [
            each
            for each in self._callee.bindings
            if counts(each) or (each.is_read and _is_data(each.value))
        ]
        named = {each.name: content(each.value) for each in inputs}
        unchanged = [
            each.name for each in inputs if counts(each) or not (each.is_edited or each.is_assigned)
        ]
        terms = [
            _digest(_canonical(self._concealed([positional, values], named_only=True)))
            for values in (named, {name: named[name] for name in unchanged})
        ]
        return self._concealed(self._listed(positional, named)), terms

    def _concealed(self, data: list[Any], named_only: bool = False) -> list[Any]:
        return data if self._secrets is None else self._secrets.conceal(data, named_only)

    def _listed(self, positional: list[Any], named: dict[str, Any]) -> list[Any]:
        """The positional arguments, and then one dict of the named ones if there are any."""
        if not named:
            return positional
        hidden = {name: "<hidden>" for name in named if self._is_credential(name, named[name])}
        return [*positional, named | hidden]

    def _is_credential(self, name: str, value: Any) -> bool:
        """A default or a captured variable may hold a key that is not in `deps`."""
        return name not in self._keywords and type(value) is str and bool(_names_a_credential(name))
