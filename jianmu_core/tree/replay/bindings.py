"""The values that a function brings to a call by itself: bound, captured and default ones."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

_WRITES = frozenset({"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR"})
_WRITING_METHODS = frozenset(
    {
        "add",
        "append",
        "appendleft",
        "clear",
        "discard",
        "extend",
        "insert",
        "remove",
        "sort",
        "update",
    }
)
_TAKING_METHODS = frozenset({"pop", "popitem", "popleft", "setdefault"})


class Uses(NamedTuple):
    """What some code does with its variables."""

    assigned: frozenset[str]
    edited: frozenset[str]
    """It plainly changes their objects, as in `order.items.append(x)` or `seen[key] = x`."""
    read: frozenset[str]
    """It does something with them other than write."""


class Binding(NamedTuple):
    """One such value. `given` is for a partial's argument or a default."""

    name: str
    value: Any
    source: Literal["given", "captured"]
    is_assigned: bool = False
    is_edited: bool = False
    is_read: bool = True

    @classmethod
    def of(cls, name: str, value: Any, source: Literal["given", "captured"], uses: Uses) -> Binding:
        """The binding of a variable of the code that has these *uses*."""
        is_edited = name in uses.edited
        return cls(
            name,
            value,
            source,
            name in uses.assigned,
            is_edited,
            name in uses.read or not is_edited,
        )


class Callee(NamedTuple):
    """What a callable really calls, and with what."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    bindings: list[Binding]

    @property
    def name(self) -> str:
        """The name under which its calls are recorded."""
        name: str = getattr(self.function, "__name__", type(self.function).__name__)
        return name


def resolve(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Callee:
    """Look through partials, methods and decorators, for a call with these arguments."""
    while isinstance(function, functools.partial):
        args, keywords = (*function.args, *args), function.keywords | keywords
        function = function.func
    bindings = [Binding(name, value, "given") for name, value in keywords.items()]
    inner, given = function, len(args)
    if isinstance(function, types.MethodType):
        inner, given = function.__func__, given + 1
        bindings += _bound_object(function.__self__, inner)
    elif not isinstance(function, types.FunctionType | types.BuiltinFunctionType | type):
        bindings += _bound_object(function, type(function).__call__)
    if isinstance(inner, types.FunctionType):
        bindings += _own_values(inner, given, keywords)
    if (wrapped := getattr(inner, "__wrapped__", None)) is not None:
        named = {each.name for each in bindings}
        # A decorator passes on what it is given, and a method's object with that.
        wrapped = types.MethodType(wrapped, object) if given > len(args) else wrapped
        inner_call = resolve(wrapped, args, keywords)
        bindings = [each for each in bindings if each.value is not inner.__wrapped__]
        bindings += [each for each in inner_call.bindings if each.name not in named]
        if not hasattr(function, "__name__"):
            return Callee(inner_call.function, inner_call.args, keywords, bindings)
    return Callee(function, args, keywords, bindings)


def _bound_object(owner: Any, method: Any) -> list[Binding]:
    code = getattr(method, "__code__", None)
    if code is None or not code.co_argcount:
        return []
    return [
        Binding.of(code.co_varnames[0], owner, "captured", _uses_in(code))._replace(name="self")
    ]


def _own_values(function: Any, given: int, keywords: dict[str, Any]) -> Iterator[Binding]:
    if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
        return
    code = function.__code__
    uses = _uses_in(code)
    unfilled = reversed(code.co_varnames[given : code.co_argcount])
    defaults = dict(zip(unfilled, reversed(function.__defaults__ or ()), strict=False))
    for name, value in (*reversed(defaults.items()), *(function.__kwdefaults__ or {}).items()):
        if name not in keywords and name != "idempotency_key":
            yield Binding.of(name, value, "given", uses)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield Binding.of(name, cell.cell_contents, "captured", uses)
        except ValueError:  # The variable has no value yet.
            continue


def hidden_output(
    callee: Callee, node_code: Iterable[types.CodeType], is_shared: Callable[[Any], object]
) -> str | None:
    """The name of a variable through which a function gives its node something, if there is one.

    That is a variable that it changes and *node_code* owns and reads, or an empty list, dict or set
    that it is given and fills. What *is_shared* outlives the node, and keeps its changes.
    """
    code = getattr(callee.function, "__code__", None)
    if code is None:
        return None

    def is_own_container(value: Any) -> bool:
        return isinstance(value, list | dict | set) and not is_shared(value)

    names = code.co_varnames[isinstance(callee.function, types.MethodType) : code.co_argcount]
    for name, value in (*zip(names, callee.args, strict=False), *callee.keywords.items()):
        if name in _uses_in(code).edited and is_own_container(value) and not value:
            return name
    changed = {
        each.name
        for each in callee.bindings
        if each.is_assigned or (each.is_edited and is_own_container(each.value))
    }
    for owner in node_code if changed else ():
        if code in owner.co_consts:
            steps = dis.get_instructions(owner)
            read = {step.argval for step in steps if step.opname == "LOAD_DEREF"}
            return min(changed.intersection(owner.co_cellvars, read), default=None)
    return None


@functools.lru_cache(maxsize=4096)
def _uses_in(code: types.CodeType) -> Uses:
    assigned, edited = set[str](), set[str]()
    loads: dict[Any, str] = {}
    only_written: set[Any] = set()
    for step in dis.get_instructions(code):
        # An edit starts at the same place in the source as the name of its variable does.
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        method = step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
        if step.opname.startswith(("LOAD_DEREF", "LOAD_FAST")) and isinstance(step.argval, str):
            loads[start] = step.argval
        elif step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            assigned.add(step.argval)
        elif start in loads and (step.opname in _WRITES or method in _WRITING_METHODS):
            edited.add(loads[start])
            only_written.add(start)
        elif start in loads and method in _TAKING_METHODS:
            edited.add(loads[start])
    read = {name for start, name in loads.items() if start not in only_written}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for own, its in zip((assigned, edited, read), _uses_in(inner), strict=True):
                own |= its.intersection(inner.co_freevars)
    return Uses(frozenset(assigned), frozenset(edited), frozenset(read))
