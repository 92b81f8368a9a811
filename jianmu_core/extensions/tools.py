"""Making a tool from a typed function."""

from __future__ import annotations

import asyncio
import inspect
import re
import typing
from collections.abc import Callable
from typing import Any, overload

from jianmu_core.contracts.errors import ConfigError, ToolArgumentError
from jianmu_core.contracts.tools import Tool, ToolContext

_is_legal_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch

Approver = bool | Callable[..., bool]


@overload
def tool(function: Callable[..., Any], /, **options: Any) -> Tool: ...


@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    retry_safe: bool = False,
    needs_approval: Approver = False,
    timeout: float | None = None,
    effect_tags: tuple[str, ...] = (),
    inline: bool = False,
) -> Callable[[Callable[..., Any]], Tool]: ...


def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Turn a typed sync or async function into a `Tool`. A sync one runs in a thread.

    The schema comes from the type hints and the docstring. A parameter named `ctx` is hidden
    from the model, and receives a `ToolContext`. *needs_approval* may be a predicate, which takes
    the dict of arguments, or some of the arguments by name.
    """
    if function is None:
        return lambda decorated: _make_tool(decorated, **options)
    return _make_tool(function, **options)


def _make_tool(
    function: Callable[..., Any],
    name: str | None = None,
    description: str | None = None,
    needs_approval: Approver = False,
    **options: Any,
) -> Tool:
    import docstring_parser

    name = name or getattr(function, "__name__", "")
    if not name or not _is_legal_name(name):
        raise ConfigError(
            f"Providers refuse the tool name {name!r}. Give the tool a name= of 1 to 64 ASCII "
            "letters, digits, '_' and '-'."
        )
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    notes = {each.arg_name: each.description for each in docstring.params}
    parameters = inspect.signature(function).parameters
    schema, parse = _argument_parser(name, function, notes)
    wants_context = "ctx" in parameters
    in_thread = not inspect.iscoroutinefunction(function) and not options.get("inline")

    def run(arguments: dict[str, Any], context: ToolContext) -> Any:
        if wants_context:
            arguments = {**arguments, "ctx": context}
        if in_thread:
            return call_in_thread(function, **arguments)
        return function(**arguments)

    if callable(needs_approval):
        needs_approval = _on_arguments(needs_approval, set(parameters))
    text = description or (docstring.description or "").strip()
    return Tool(
        name, text, schema, run, parse, needs_approval=needs_approval, function=function, **options
    )


async def call_in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that may block. A wrapper of an async function is awaited too."""

    def call() -> Any:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:
            # A future cannot hold this one exception, and would never end.
            raise RuntimeError("The function raised StopIteration.") from error

    result = await asyncio.to_thread(call)
    return await result if inspect.isawaitable(result) else result


def _on_arguments(predicate: Callable[..., bool], names: set[str]) -> Approver:
    wanted = inspect.signature(predicate).parameters
    if any(each.kind is each.VAR_KEYWORD for each in wanted.values()):
        return lambda arguments: predicate(**arguments)
    if set(wanted) <= names:
        return lambda arguments: predicate(**{name: arguments[name] for name in wanted})
    return predicate


def _argument_parser(
    name: str, function: Callable[..., Any], notes: dict[str, str | None]
) -> tuple[dict[str, Any], Callable[[dict[str, Any]], dict[str, Any]]]:
    import pydantic

    fields: dict[str, Any] = {}
    names: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "ctx":
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"Tool {name!r} must take named parameters, not {parameter}.")
        # Fields go by alias, because a parameter may be named `schema`, `json` or `_private`.
        marks: list[Any] = [pydantic.Field(alias=parameter.name)]
        if note := notes.get(parameter.name):
            marks.append(pydantic.Field(description=note))
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"field_{len(names)}"] = (
            typing.Annotated[_hint(function, parameter), *marks],
            default,
        )
        names.append(parameter.name)
    try:
        model = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)
        schema = model.model_json_schema()
    except pydantic.PydanticUserError as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"The parameters of tool {name!r} have no JSON form: {reason}") from error
    schema.pop("title", None)
    for entry in schema["properties"].values():
        entry.pop("title", None)
    validate = model.__pydantic_validator__.validate_python

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            values = validate(arguments).__dict__
        except pydantic.ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}"
                for each in error.errors()[:10]
            )
            raise ToolArgumentError(f"Wrong arguments for {name}: {problems}.") from None
        return dict(zip(names, values.values(), strict=True))

    return schema, parse


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolve one annotation alone, since that of `ctx` may be imported only for type checkers."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return typing.get_type_hints(holder, scope, scope, include_extras=True)["hint"]
    except NameError as error:
        raise ConfigError(f"The type of tool parameter {parameter.name!r}: {error}.") from error
