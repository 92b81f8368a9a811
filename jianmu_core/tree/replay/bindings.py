"""The values that a function brings to a call by itself: bound, captured and default ones."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

_WRITES = frozenset({"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR"})
_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"}
    | {"popleft", "remove", "setdefault", "sort", "update"}
)


class Binding(NamedTuple):
    """One such value. `given` is for a partial's argument or a default."""

    name: str
    value: Any
    source: Literal["given", "captured"]


class Callee(NamedTuple):
    """What a callable really calls, and with what."""

    function: Any
    args: tuple[Any, ...]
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
            return Callee(inner_call.function, inner_call.args, bindings)
    return Callee(function, args, bindings)


def _bound_object(owner: Any, method: Any) -> list[Binding]:
    code = getattr(method, "__code__", None)
    if code is None or not code.co_argcount or code.co_varnames[0] in _changed_names(code):
        return []
    return [Binding("self", owner, "captured")]


def _own_values(function: Any, given: int, keywords: dict[str, Any]) -> Iterator[Binding]:
    """One that the function itself changes is part of the outside world, and no argument."""
    if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
        return
    code = function.__code__
    changed = _changed_names(code)
    unfilled = reversed(code.co_varnames[given : code.co_argcount])
    defaults = dict(zip(unfilled, reversed(function.__defaults__ or ()), strict=False))
    for name, value in (*reversed(defaults.items()), *(function.__kwdefaults__ or {}).items()):
        if name not in keywords and name not in changed and name != "idempotency_key":
            yield Binding(name, value, "given")
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name not in changed:
            try:
                yield Binding(name, cell.cell_contents, "captured")
            except ValueError:  # The variable has no value yet.
                continue


@functools.lru_cache(maxsize=4096)
def _changed_names(code: types.CodeType) -> frozenset[str]:
    """The outer variables that *code* assigns, and any whose object it plainly edits."""
    changed: set[str] = set()
    loaded_at: dict[Any, str] = {}
    for step in dis.get_instructions(code):
        # In `order.items.append(x)` or `seen[key] = x`, the edit starts where the name does.
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname.startswith(("LOAD_DEREF", "LOAD_FAST")) and isinstance(step.argval, str):
            loaded_at[start] = step.argval
        elif step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            changed.add(step.argval)
        elif start in loaded_at and _is_edit(step):
            changed.add(loaded_at[start])
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            changed |= _changed_names(constant).intersection(constant.co_freevars)
    return frozenset(changed)


def _is_edit(step: dis.Instruction) -> bool:
    is_method = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
    return step.opname in _WRITES or (is_method and step.argval in _CHANGING_METHODS)
