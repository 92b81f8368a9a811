"""The text and objects in `deps`, which must never be stored as part of a call."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import time
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

SHORTEST_SECRET = 4
"""Under a name such as `password`, text of this length is a secret."""
_ALWAYS_SECRET = 8
_LONGEST_KEY = 20
"""A longer key of a dict may itself be a token."""
_LONGEST_CREDENTIAL = 8192
_CREDENTIAL = re.compile(
    r"://[^/:@\s]*:([^/\s]+)@"
    r"|^(?:bearer|basic|token) (\S+)$"
    r"|(?:password|pwd|token|key|secret)=([^\s&;]+)",
    re.I,
)

# A token may be renewed at any time, so each call looks at the top of `deps` again. All of it is
# searched as often as keeps that to a small share of the time.
_SEEN_EACH_CALL = 64
_MOST_SEEN = 1_000_000
_REST_PER_SEARCH = 20

_NOT_ENTERED = (
    type,
    types.ModuleType,
    types.FunctionType,
    logging.Logger,
    asyncio.AbstractEventLoop,
    asyncio.Future,
)
_SEQUENCES = (list, tuple, set, frozenset, deque)

is_secret_name = re.compile(
    r"secret|passw|credential|authorization|(?:^|[\W_]|api)(?:token|key|pwd|pin|dsn)$", re.I
).search


class Place(NamedTuple):
    """Where something is in `deps`."""

    path: str
    is_named: bool
    """Only names lead to it. A position in a list says nothing of what an item is for."""


class Secrets:
    """What one `deps` object holds."""

    def __init__(self, deps: Any) -> None:
        self.deps = deps
        self._texts: dict[str, dict[str, Place]] = {}
        """By their first characters. A text stays after it has left `deps`."""
        self._objects: dict[int, tuple[Any, str]] = {}
        self._next_search = 0.0

    def refresh(self) -> None:
        """Take note of what `deps` holds now."""
        started = time.perf_counter()
        if started < self._next_search:
            self._search(_SEEN_EACH_CALL)
            return
        self._objects = {}
        self._search(_MOST_SEEN)
        ended = time.perf_counter()
        self._next_search = ended + (ended - started) * _REST_PER_SEARCH

    def path_of(self, value: object) -> str | None:
        """The path of `deps` itself, or of an object that it holds under a name."""
        found = self._objects.get(id(value))
        return None if found is None else found[1]

    def found_in(self, text: str) -> list[tuple[str, Place]]:
        """The secrets in *text*, longest first."""
        if len(text) < len(self._texts):
            starts = {text[at : at + SHORTEST_SECRET] for at in range(len(text))}
            groups = [self._texts[start] for start in starts if start in self._texts]
        else:
            groups = [group for start, group in self._texts.items() if start in text]
        found = [pair for group in groups for pair in group.items() if pair[0] in text]
        return sorted(found, key=lambda pair: (-len(pair[0]), pair[0]))

    def conceal(self, data: Any, named_only: bool = False) -> Any:
        """JSON data with each secret replaced by its path. If it has none, *data* itself."""
        if isinstance(data, str):
            for secret, place in self.found_in(data):
                if place.is_named or not named_only:
                    data = data.replace(secret, f"<{place.path}>")
            return data
        concealed: Any = data
        if isinstance(data, list):
            concealed = [self.conceal(item, named_only) for item in data]
        elif isinstance(data, dict):
            concealed = {
                self.conceal(key, named_only): self.conceal(item, named_only)
                for key, item in data.items()
            }
        return data if concealed == data else concealed

    def _search(self, limit: int) -> None:
        """Go through *limit* values, the least deep first."""
        pending = deque([(self.deps, Place("deps", True))])
        entered: set[int] = set()
        noted: set[str] = set()
        while pending:
            value, place = pending.popleft()
            if (text := _as_text(value)) is not None:
                if text not in noted and self._note(text, place):
                    noted.add(text)
            elif id(value) not in entered and (
                value is self.deps or not isinstance(value, _NOT_ENTERED)
            ):
                entered.add(id(value))
                parts = list(islice(_parts_of(value, place), max(limit, 0)))
                limit -= len(parts)
                pending += parts
                if place.is_named and (parts or isinstance(value, list | dict | set)):
                    self._objects[id(value)] = (value, place.path)

    def _note(self, text: str, place: Place) -> bool:
        is_secret = len(text) >= _ALWAYS_SECRET or (
            len(text) >= SHORTEST_SECRET and bool(is_secret_name(place.path))
        )
        if is_secret and self._texts.get(text[:SHORTEST_SECRET], {}).get(text) != place:
            for form, suffix in _other_forms(text):
                group = self._texts.setdefault(form[:SHORTEST_SECRET], {})
                group.setdefault(form, Place(place.path + suffix, place.is_named))
            self._texts.setdefault(text[:SHORTEST_SECRET], {})[text] = place
        return is_secret


def _other_forms(text: str) -> Iterator[tuple[str, str]]:
    """The credentials inside *text*, and the ways it is escaped. Each has a suffix for its path."""
    if text.isalnum() or len(text) > _LONGEST_CREDENTIAL:
        return
    inside = [found[found.lastindex or 0] for found in _CREDENTIAL.finditer(text)]
    for plain, suffix in ((text, ""), *((part, ":credential") for part in inside)):
        quoted = (unquote(plain), quote(plain, safe="", errors="replace"))
        spaced = quote_plus(plain, errors="replace")
        for form in {plain, repr(plain)[1:-1], json.dumps(plain)[1:-1], spaced, *quoted} - {text}:
            if len(form) >= SHORTEST_SECRET:
                yield form, suffix


def _as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    # A pydantic URL keeps its text, password included, where Python cannot look.
    return str(value) if hasattr(type(value), "unicode_string") else None


def _parts_of(value: Any, place: Place) -> Iterator[tuple[Any, Place]]:
    path, is_named = place
    if isinstance(value, dict | types.MappingProxyType):
        # A copy, since a thread may be changing it.
        for key, item in (dict.copy(value) if isinstance(value, dict) else dict(value)).items():
            if isinstance(key, str) and len(key) <= _LONGEST_KEY:
                yield item, Place(f"{path}.{key}", is_named)
            else:
                yield from ((each, Place(f"{path}[…]", False)) for each in (key, item))
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        for name, item in zip(value._fields, value, strict=True):
            yield item, Place(f"{path}.{name}", is_named)
    elif isinstance(value, _SEQUENCES):
        for number, item in enumerate(tuple(value)):
            yield item, Place(f"{path}[{number}]", False)
    for name, item in _attributes_of(value):
        yield item, Place(f"{path}.{name}", is_named)


def _attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object stores, without running any property or `__getattr__` of its own."""
    kind = type(value)
    if isinstance(value, type | types.ModuleType):
        yield from _constants_of(*getattr(value, "__mro__", [value]))
        return
    if kind.__dictoffset__:
        yield from object.__getattribute__(value, "__dict__").copy().items()
        yield from _constants_of(*kind.__mro__[:-1])
    for base in kind.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType) and name != "__pydantic_fields_set__":
                try:
                    yield name, slot.__get__(value)
                except AttributeError:
                    continue


def _constants_of(*owners: Any) -> Iterator[tuple[str, Any]]:
    """The settings that classes or a module hold."""
    for owner in owners:
        for name, value in vars(owner).copy().items():
            if isinstance(value, str | bytes | dict) and not name.startswith(("__", "model_")):
                yield name, value
