"""Finding a class by its recorded name. Only classes that are loaded count: none is imported."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator


def name_of(kind: type) -> str:
    """The name by which `find_class` knows *kind*."""
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str, likely: Iterable[type]) -> type | None:
    """The class of that name, in its module or among the *likely* ones and their subclasses."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        # A module's `__getattr__` may import, so it is left out of this.
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    # Each call of a function defines its local classes anew, and the caller's own is the one meant.
    for kind in (*_in_callers(), *_with_subclasses(likely)):
        # A script is `__main__` when it is run, and has its own name when it is imported.
        modules = (module, kind.__module__)
        if kind.__qualname__ == path and (module == kind.__module__ or "__main__" in modules):
            return kind
    return None


def _in_callers() -> Iterator[type]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_flags & inspect.CO_COROUTINE:
            yield from [each for each in frame.f_locals.values() if isinstance(each, type)]
        frame = frame.f_back


def _with_subclasses(kinds: Iterable[type]) -> list[type]:
    found = list(kinds)
    for kind in found:
        found += reversed(type.__subclasses__(kind))
    return found
