"""Typed output: the model gives its answer as the arguments of a tool, or as JSON text."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from jianmu_core import ConfigError, Tool, ToolArgumentError

FINAL_ANSWER = "final_answer"

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_PROBLEMS_SHOWN = 10


class TypedOutput:
    """Checks answers against a pydantic model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        schema = model.model_json_schema()
        # A tool's arguments are an object, which a RootModel or a recursive model's root is not.
        self._is_wrapped = schema.get("type") != "object"
        if self._is_wrapped:
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            wrapper = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
            schema = wrapper | definitions
        description = "Give your final answer. This ends your turn."
        self.tool = Tool(FINAL_ANSWER, description, schema, lambda arguments, _: arguments)

    def from_arguments(self, arguments: Any) -> Any:
        """The answer as JSON data, or a `ToolArgumentError` that says what to correct."""
        if self._is_wrapped and isinstance(arguments, dict):
            arguments = arguments.get("value", arguments)
        return self._checked(json.dumps(arguments))

    def from_text(self, text: str) -> Any:
        """The same for an answer that was written out, perhaps in a code fence."""
        fenced = _FENCED.fullmatch(text.strip())
        return self._checked(fenced[1] if fenced else text)

    def _checked(self, text: str) -> Any:
        import pydantic

        try:
            return self._model.model_validate_json(text).model_dump(mode="json", by_alias=True)
        except pydantic.ValidationError as invalid:
            problems = "; ".join(
                f"{'.'.join(map(str, each['loc'])) or 'answer'}: {each['msg']}"
                for each in invalid.errors()[:_PROBLEMS_SHOWN]
            )
            raise ToolArgumentError(
                f"The answer is not a valid {self._model.__name__}: {problems}. "
                f"Call {FINAL_ANSWER} with a corrected one."
            ) from None


def checked_output(model: Any) -> Any:
    """Refuse what is not a pydantic model class."""
    if not (isinstance(model, type) and hasattr(model, "model_validate_json")):
        raise ConfigError(f"output must be a pydantic model class, not {model!r}.")
    return model


def typed_output(model: Any) -> TypedOutput:
    """The checker for *model*, whose schema is made only once."""
    return _cached(checked_output(model))


_cached = functools.lru_cache(maxsize=256)(TypedOutput)
