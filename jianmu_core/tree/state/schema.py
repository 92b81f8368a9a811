"""Typed state: a pydantic model that says what each key holds and how it is updated."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Set
from typing import Any

from jianmu_core.contracts.errors import ConfigError, UnstorableError, unknown_name
from jianmu_core.contracts.sets import with_recorded_sets
from jianmu_core.contracts.values import MUTABLE_TYPES, copy_value, state_value
from jianmu_core.tree.replay.results import classes_in

KERNEL_KEYS = frozenset({"agent_id", "role", "task", "session_id", "messages", "output"})


class Action:
    """Marks a field, as in `Annotated[str | None, Action]`, that each manual step returns.

    The field goes back to its default before the next tick.
    """


class Schema:
    """What is derived from one model class. Values are kept dumped, and typed when read."""

    def __init__(self, model: Any) -> None:
        import pydantic

        if not (isinstance(model, type) and issubclass(model, pydantic.BaseModel)):
            raise ConfigError(f"A state schema must be a pydantic model class, not {model!r}.")
        mentioned: set[type] = set()
        for kind in classes_in(model, mentioned):
            for name, field in getattr(kind, "model_fields", {}).items():
                if field.exclude or getattr(field, "exclude_if", None):
                    raise ConfigError(
                        f"The state schema's field {kind.__name__}.{name} is excluded from dumps, "
                        "but state stores and reads back all that it holds. Remove exclude, or "
                        "keep that value in deps."
                    )
        self._has_sets = any(issubclass(kind, Set) for kind in mentioned)
        self.model = model
        self.fields = model.model_fields
        self._closed = model.model_config.get("extra") == "forbid"
        self._adapters: dict[str, pydantic.TypeAdapter[Any]] = {
            name: pydantic.TypeAdapter(field.annotation or Any)
            for name, field in self.fields.items()
        }
        self.reducers: dict[str, Callable[[Any, Any], Any]] = {}
        self.actions: list[str] = []
        self.checked_whole: set[str] = set()
        """The fields with a rule, such as a length, that one appended item cannot show."""
        checks = model.__pydantic_decorators__
        validated = {name for each in checks.field_validators.values() for name in each.info.fields}
        for name, field in self.fields.items():
            for mark in field.metadata:
                if mark is Action or isinstance(mark, Action):
                    self.actions.append(name)
                elif inspect.isroutine(mark):
                    self.reducers[name] = mark
                else:
                    self.checked_whole.add(name)
            if checks.model_validators or name in validated or "*" in validated:
                self.checked_whole.add(name)
        self.checked_whole.discard("messages")
        for name, field in self.fields.items():
            if isinstance(field.default, pydantic.BaseModel):
                self.check_round_trip(name, self.default(name))

    def default(self, key: str) -> Any:
        """The stored form of a field's default."""
        value = self.fields[key].get_default(call_default_factory=True, validated_data={})
        return state_value(value, f"The default of state key {key!r}")

    def defaults(self) -> dict[str, Any]:
        """The stored form of every default."""
        optional = (key for key, field in self.fields.items() if not field.is_required())
        return {key: self.default(key) for key in optional}

    def typed(self, key: str, stored: Any) -> Any:
        """A private copy of a stored value, as the field's type."""
        value = copy_value(stored)
        if key not in self.fields or key == "messages" or value is None:
            return value
        value = self._adapters[key].validate_python(value, strict=False, by_name=True)
        return with_recorded_sets(value) if self._has_sets else value

    def check_readable(self, key: str, stored: Any) -> Any:
        """`typed`, with an error that names the key."""
        try:
            return self.typed(key, stored) if key in self.fields else stored
        except ValueError as error:
            raise UnstorableError(
                f"State key {key!r} cannot be read by its schema: {error}"
            ) from None

    def check_round_trip(self, key: str, stored: Any) -> None:
        """Refuse a value that a read would reject or change, since each read validates it."""
        if key not in self.fields or key == "messages" or type(stored) not in MUTABLE_TYPES:
            return
        again = state_value(self.check_readable(key, stored), f"State key {key!r}")
        # NaN equals nothing, but prints the same.
        if again != stored and repr(again) != repr(stored):
            raise UnstorableError(
                f"State key {key!r} would change each time it is read. A validator of its type "
                "must leave a value alone that it has already validated."
            )

    def checked(self, key: str, value: Any, others: dict[str, Any]) -> Any:
        """Validate *value* as an assignment to *key*, beside the *others* that state holds."""
        if key not in self.fields:
            if self._closed and key not in KERNEL_KEYS:
                raise unknown_name("state key", key, self.fields)
            return value
        instance = self.model.model_construct()
        checks = self.model.__pydantic_decorators__
        if checks.model_validators or checks.field_validators:
            # Only validators can look at other fields, and typing those costs their size.
            known = (name for name in self.fields if name in others and name != key)
            vars(instance).update({name: self.typed(name, others[name]) for name in known})
        try:
            self.model.__pydantic_validator__.validate_assignment(instance, key, value)
        except ValueError as error:
            raise UnstorableError(f"State key {key!r} does not fit its schema: {error}") from None
        return getattr(instance, key)

    def checked_item(self, key: str, item: Any) -> Any:
        """Validate one item that is appended to the list at *key*."""
        if key not in self.fields or key == "messages":
            return self.checked(key, item, {}) if key not in self.fields else item
        try:
            return self._adapters[key].validate_python([item])[0]
        except ValueError as error:
            raise UnstorableError(f"State key {key!r} does not fit its schema: {error}") from None


schema_of: Callable[[Any], Schema] = functools.lru_cache(maxsize=256)(Schema)
