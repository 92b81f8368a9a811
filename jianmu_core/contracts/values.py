"""Checking and copying the values that agents send and keep.

A value takes its stored form at the moment it is written, so an agent reads the same thing
before and after a restart, and a value that cannot be stored is refused at the call.
"""

from __future__ import annotations

import dataclasses
import datetime
import marshal
import math
from collections import deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from uuid import UUID

from jianmu_core.contracts.errors import AskError, LimitError, UnstorableError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import NO_CALLS, NO_FIELDS, CheckedCalls, Message, ToolCall
from jianmu_core.contracts.models import ModelResponse, Usage
from jianmu_core.contracts.profiles import BudgetSpec, Constraints
from jianmu_core.contracts.sets import RecordedFrozenSet, RecordedSet, in_fixed_order

MAX_VALUE_SIZE = 32 * 1024 * 1024
"""The most characters in one message, state value or recorded result."""
MAX_NESTING = 100
_MAX_INT_BITS = 14_000  # Python refuses to print an int of more than 4,300 digits.
_SIZE_OF_AN_ITEM = 4
_SMALL = 16
_SHORT_TEXT = MAX_VALUE_SIZE // (4 * _SMALL)
_SCALARS = frozenset({str, int, bool, type(None)})
_ONLY_TEXT = frozenset({str})

_TIMES = (datetime.datetime, datetime.date, datetime.time)
_KEPT_IN_STATE = frozenset({*_TIMES, datetime.timedelta, UUID, Decimal, type(Path())})
_MODEL_DATA = (Message, ToolCall, ModelResponse)
KERNEL_TYPES = frozenset({Constraints, BudgetSpec, Usage, *_MODEL_DATA})
"""Jianmu's own classes that keep their type when they are stored."""
MUTABLE_TYPES = frozenset({dict, list, RecordedSet, tuple, *KERNEL_TYPES})
"""The stored forms that a reader could edit in place."""


class Instance(NamedTuple):
    """The stored form of an object in an effect's result: its class's name, and its fields."""

    name: str
    fields: Any


KeepClass = Callable[[Any, Callable[[Any], Any]], Instance | None]
"""Gives the `Instance` for an object, using the second argument to store its fields."""


class _RefusedError(Exception):
    """Collects the path to the offending part on its way up."""

    path = ""


class _Copier:
    """Makes one stored form: pure JSON, or with `rich` the wider set that state can keep."""

    __slots__ = ("keep_class", "rich", "size")

    def __init__(self, rich: bool, keep_class: KeepClass | None) -> None:
        self.rich = rich
        self.keep_class = keep_class
        self.size = 0

    def copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self.size += len(value)
            return value
        if kind is int:
            if value.bit_length() > _MAX_INT_BITS:
                raise _RefusedError("the integer has more than 4,000 digits")
            return value
        if value is None or kind is bool:
            return value
        if kind is float:
            if not self.rich and not math.isfinite(value):
                raise _RefusedError(f"JSON has no {value}")
            return value
        if depth > MAX_NESTING:
            raise LimitError(f"nested more than {MAX_NESTING} deep, or contains itself")
        if kind is dict:
            return self._mapping(value, depth + 1)
        if kind is list:
            return self._items(value, depth + 1)
        return self._other(value, depth + 1)

    def _count(self, items: int) -> None:
        self.size += items * _SIZE_OF_AN_ITEM
        if self.size > MAX_VALUE_SIZE:
            raise LimitError(_TOO_LARGE)

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> dict[Any, Any]:
        self._count(len(value))
        result = {}
        try:
            for key, item in value.items():
                stored_key = self._key(key, depth) if type(key) is not str else key
                result[stored_key] = self.copy(item, depth)
                self.size += len(key) if type(key) is str else 0
        except _RefusedError as refusal:
            refusal.path = f"[{key!r}]{refusal.path}"
            raise
        return result

    def _key(self, key: Any, depth: int) -> Any:
        stored = self.copy(key, depth)
        if not self.rich and type(stored) is not str:
            raise _RefusedError(f"JSON keys are text, not {type(key).__name__}")
        if type(stored) in (dict, list):
            raise _RefusedError(f"a {type(key).__name__} cannot be a key")
        return stored

    def _items(self, value: Any, depth: int) -> list[Any]:
        self._count(len(value))
        result: list[Any] = []
        try:
            for item in value:
                is_short_int = type(item) is int and item.bit_length() < _MAX_INT_BITS
                result.append(item if is_short_int else self.copy(item, depth))
        except _RefusedError as refusal:
            refusal.path = f"[{len(result)}]{refusal.path}"
            raise
        return result

    def _other(self, value: Any, depth: int) -> Any:
        if self.keep_class and (kept := self.keep_class(value, lambda v: self._field(v, depth))):
            return kept
        if self.rich and (kept := self._rich(value, depth)) is not None:
            return kept
        if isinstance(value, AskError):
            return {"error": type(value).__name__, "message": str(value)}
        if isinstance(value, Enum):
            return self.copy(value.value, depth)
        if hasattr(type(value), "model_dump"):
            return self.copy(_dump_model(value, "python" if self.rich else "json"), depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [each.name for each in dataclasses.fields(value)]
            return self._mapping({name: getattr(value, name) for name in names}, depth)
        if isinstance(value, Mapping):
            return self._mapping(value, depth)
        if isinstance(value, list | tuple | deque):
            return self._items(value, depth)
        if isinstance(value, _TIMES):
            return value.isoformat()
        if isinstance(value, UUID | Decimal | PurePath):
            return str(value)
        for plain in (str, int, float):
            if isinstance(value, plain):
                return self.copy(plain(value), depth)
        raise _RefusedError(f"a value of type {type(value).__name__} has no JSON form")

    def _field(self, value: Any, depth: int) -> Any:
        try:
            return self.copy(value, depth)
        except _RefusedError as refusal:
            raise UnstorableError(f"A field of an effect's result: {refusal}.") from None

    def _rich(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _MODEL_DATA:
            return _model_data(value, "A message in it")
        if kind in _KEPT_IN_STATE:
            return value
        if isinstance(value, bytes | bytearray):
            self.size += len(value)
            return bytes(value)
        if isinstance(value, tuple):
            return tuple(self._items(value, depth))
        if isinstance(value, set | frozenset):
            self._count(len(value))
            items = [self._key(item, depth) for item in in_fixed_order(value)]
            return RecordedSet(items) if isinstance(value, set) else RecordedFrozenSet(items)
        if isinstance(value, AskError):
            return Failure.of(value).error()
        if kind is Constraints:
            return Constraints.of(json_value(Constraints.of(value).to_dict(), "The constraints"))
        if kind is BudgetSpec or kind is Usage:
            return dataclasses.replace(value)
        return None


_TOO_LARGE = f"larger than the limit of {MAX_VALUE_SIZE // 2**20} MB"


def _dump_model(model: Any, mode: str) -> Any:
    try:
        return model.model_dump(mode=mode)
    except ValueError as error:
        raise _RefusedError(str(error)) from error


def _stored_form(value: Any, what: str, rich: bool, keep_class: KeepClass | None = None) -> Any:
    copier = _Copier(rich, keep_class)
    try:
        result = copier.copy(value, 0)
    except _RefusedError as refusal:
        place = f" at {refusal.path}" if refusal.path else ""
        raise UnstorableError(f"{what} cannot be stored{place}: {refusal}.") from None
    except LimitError as error:
        raise LimitError(f"{what} is {error}.") from None
    if copier.size > MAX_VALUE_SIZE:
        raise LimitError(f"{what} is {_TOO_LARGE}.")
    return result


def _flat_copy(value: Any) -> Any:
    """A copy of a small dict or list of plain scalars, as most values are, or else None."""
    if len(value) > _SMALL:
        return None
    is_dict = type(value) is dict
    for item in value.values() if is_dict else value:
        kind = type(item)
        if kind is int:
            if item.bit_length() > _MAX_INT_BITS:
                return None
        elif kind is str:
            if len(item) > _SHORT_TEXT:
                return None
        elif item is not None and kind is not bool:
            return None
    if is_dict and not _ONLY_TEXT.issuperset(map(type, value)):
        return None
    return value.copy()


def json_value(value: Any, what: str = "The value") -> Any:
    """A private copy of *value* as pure JSON data. *what* names it in an error."""
    kind = type(value)
    if kind is str:
        if len(value) <= MAX_VALUE_SIZE:
            return value
    elif kind is dict or kind is list:
        if (copy := _flat_copy(value)) is not None:
            return copy
    elif (kind is int and value.bit_length() <= _MAX_INT_BITS) or value is None or kind is bool:
        return value
    return _stored_form(value, what, rich=False)


def state_value(value: Any, what: str = "The value", keep_class: KeepClass | None = None) -> Any:
    """Like `json_value`, but it keeps times, sets, tuples, bytes and the kernel's own types."""
    if keep_class is not None:
        return _stored_form(value, what, True, keep_class)
    kind = type(value)
    if kind in _SCALARS:
        return json_value(value, what)
    if kind in _MODEL_DATA:
        return _model_data(value, what)
    copy = _flat_copy(value) if kind is dict or kind is list else None
    return _stored_form(value, what, rich=True) if copy is None else copy


def stored_message(message: Message, what: str = "A message") -> Message:
    """*message* with its free parts as pure JSON. It is not copied if none of them can change."""
    content, calls = json_value(message.content, what), message.tool_calls
    is_bare = content is message.content and not (message.metadata or message.extra)
    if is_bare and (not calls or type(calls) is CheckedCalls):
        return message
    metadata = json_value(message.metadata, what) if message.metadata else NO_FIELDS
    extra = json_value(message.extra, what) if message.extra else NO_FIELDS
    return _message_with(message, content, metadata, _stored_calls(calls, what), extra)


def stored_response(response: ModelResponse, what: str = "The model's response") -> ModelResponse:
    """A copy of *response* with each of its free parts as pure JSON."""
    return ModelResponse(
        json_value(response.content, what),
        _stored_calls(response.tool_calls, what),
        response.usage or Usage(),
        json_value(response.extra, what) if response.extra else NO_FIELDS,
        response.finish_reason,
    )


def _stored_calls(calls: list[ToolCall], what: str) -> list[ToolCall]:
    if not calls or type(calls) is CheckedCalls:
        return calls or NO_CALLS
    stored = []
    for call in calls:
        if type(call) is not ToolCall or type(call.id) is not str or type(call.name) is not str:
            raise UnstorableError(
                f"{what} needs each tool call as a ToolCall with a text id and name."
            )
        extra = json_value(call.extra, what) if call.extra else NO_FIELDS
        stored.append(ToolCall(call.id, call.name, json_value(call.arguments, what), extra))
    return CheckedCalls(stored)


def _model_data(value: Any, what: str) -> Any:
    if type(value) is ToolCall:
        return _stored_calls([value], what)[0]
    if type(value) is not Message:
        return stored_response(value, what)
    stored = stored_message(value, what)
    return copy_message(value) if stored is value else stored


def copy_value(value: Any) -> Any:
    """Copy a value that is already in its stored form."""
    kind = type(value)
    if kind not in MUTABLE_TYPES:
        return value
    if kind is Message:
        return copy_message(value)
    if kind is not dict and kind is not list and kind is not tuple:
        return state_value(value)
    try:
        # The quickest deep copy that Python has. These bytes never leave this line.
        return marshal.loads(marshal.dumps(value))
    except ValueError:
        # It holds a message, a time or another type that marshal does not know.
        if kind is dict:
            return {key: copy_value(item) for key, item in value.items()}
        return kind(map(copy_value, value))


def copy_message(message: Message) -> Message:
    """Copy a message that is already in its stored form."""
    content, metadata, extra = message.content, message.metadata, message.extra
    if type(content) in MUTABLE_TYPES or metadata or extra:
        content, metadata, extra = map(copy_value, (content, metadata, extra))
    return _message_with(message, content, metadata, message.tool_calls, extra)


def _message_with(
    message: Message, content: Any, metadata: Any, tool_calls: Any, extra: Any
) -> Message:
    # `dataclasses.replace` does the same in six times the time.
    return Message(
        content,
        message.sender_id,
        message.role,
        metadata,
        tool_calls,
        message.tool_call_id,
        extra,
        message.seq,
        message.to_agent_id,
        message.group_id,
        message.topic,
        message.request_id,
        message.hops,
        message.ask_seq,
        message.sender_run,
        message.reply_to,
    )
