"""The one codec between values and stored bytes.

JSON has no times, sets or messages, so each is written as `{"$": tag, "v": data}` with a tag from
the fixed table below. A user's dict that looks like such a marker is itself wrapped in one.
"""

from __future__ import annotations

import base64
import datetime
import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import asdict
from decimal import Decimal
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote
from uuid import UUID

from jianmu_core.contracts.errors import AskError, FormatError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import NO_CALLS, NO_FIELDS, CheckedCalls, Message, ToolCall
from jianmu_core.contracts.models import ModelResponse, Usage
from jianmu_core.contracts.profiles import BudgetSpec, Constraints
from jianmu_core.contracts.sets import RecordedFrozenSet, RecordedSet
from jianmu_core.contracts.values import Instance

# `json.dumps` builds this encoder anew for each value, which costs more than most records do.
_encode = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None,
    json.JSONEncoder().default,
    json.encoder.encode_basestring,
    None,
    ":",
    ",",
    False,
    False,
    True,
)
_PLAIN = frozenset({str, int, bool, type(None)})
_MAX_KEY_PART = 200
_is_plain_key = re.compile(rf"[A-Za-z0-9_.-]{{1,{_MAX_KEY_PART}}}").fullmatch


def dumps(data: Any) -> bytes:
    """JSON data as bytes. Lone surrogates pass through, so any Python text comes back whole."""
    return "".join(_encode(data, 0)).encode("utf-8", "surrogatepass")


def loads(raw: bytes) -> Any:
    """The reverse of `dumps`."""
    try:
        return json.loads(raw.decode("utf-8", "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"Stored data is corrupt: {error}.") from error


def key_part(name: str) -> str:
    """Any text as one short ASCII segment of a record's key. Not always reversible."""
    if _is_plain_key(name):
        return name
    quoted = quote(name, safe="", errors="surrogatepass")
    if len(quoted) <= _MAX_KEY_PART:
        return quoted
    return "=" + hashlib.sha256(quoted.encode()).hexdigest()


_OPTIONAL_FIELDS = tuple(name for name in Message.__slots__ if name not in ("content", "role"))
_optional_values = attrgetter(*_OPTIONAL_FIELDS)


def message_to_json(message: Message) -> dict[str, Any]:
    """A message's fixed JSON form, which leaves out empty fields."""
    data = {"content": message.content, "role": message.role}
    for name, value in zip(_OPTIONAL_FIELDS, _optional_values(message), strict=False):
        if value:
            data[name] = value
    if message.tool_calls:
        data["tool_calls"] = [_call_to_json(call) for call in message.tool_calls]
    return data


def message_from_json(data: dict[str, Any]) -> Message:
    """The reverse of `message_to_json`."""
    message = Message(**data)
    message.metadata, message.extra = message.metadata or NO_FIELDS, message.extra or NO_FIELDS
    message.tool_calls = [ToolCall(*call) for call in data.get("tool_calls", ())] or NO_CALLS
    return message


def _call_to_json(call: ToolCall) -> list[Any]:
    return [call.id, call.name, call.arguments, call.extra]


def usage_to_json(usage: Usage) -> list[Any]:
    """The fields of *usage* in order, so that `Usage(*data)` reverses it."""
    return [getattr(usage, name) for name in Usage.__slots__]


def _response_to_json(response: ModelResponse) -> list[Any]:
    calls = [_call_to_json(call) for call in response.tool_calls]
    usage = usage_to_json(response.usage)
    return [response.content, calls, usage, response.extra, response.finish_reason]


def _response_from_json(data: list[Any]) -> ModelResponse:
    content, calls, usage, extra, finish_reason = data
    tool_calls = [ToolCall(*call) for call in calls]
    return ModelResponse(content, tool_calls, Usage(*usage), extra, finish_reason)


def _datetime_to_json(moment: datetime.datetime) -> list[Any]:
    return [moment.isoformat(), getattr(moment.tzinfo, "key", None)]


def _datetime_from_json(data: list[Any]) -> datetime.datetime:
    from zoneinfo import ZoneInfo

    text, zone = data
    moment = datetime.datetime.fromisoformat(text)
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


def _each_to_json(items: Any) -> list[Any]:
    return [item if type(item) in _PLAIN else to_json(item) for item in items]


_Form = tuple[type[Any], Callable[[Any], Any], Callable[[Any], Any]]
_FORMS: dict[str, _Form] = {
    "message": (Message, message_to_json, message_from_json),
    "tool_call": (ToolCall, _call_to_json, lambda data: ToolCall(*data)),
    "response": (ModelResponse, _response_to_json, _response_from_json),
    "usage": (Usage, usage_to_json, lambda data: Usage(*data)),
    "budget": (BudgetSpec, asdict, lambda data: BudgetSpec(**data)),
    "constraints": (Constraints, Constraints.to_dict, Constraints.of),
    "datetime": (datetime.datetime, _datetime_to_json, _datetime_from_json),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda data: datetime.timedelta(*data),
    ),
    "uuid": (UUID, str, UUID),
    "decimal": (Decimal, str, Decimal),
    "path": (type(Path()), str, Path),
    "float": (float, str, float),
    "bytes": (bytes, lambda raw: base64.b64encode(raw).decode(), base64.b64decode),
    "tuple": (tuple, _each_to_json, lambda data: tuple(map(from_json, data))),
    "set": (RecordedSet, _each_to_json, lambda data: RecordedSet(map(from_json, data))),
    "frozenset": (
        RecordedFrozenSet,
        _each_to_json,
        lambda data: RecordedFrozenSet(map(from_json, data)),
    ),
    "instance": (Instance, _each_to_json, lambda data: Instance(*map(from_json, data))),
    "error": (AskError, lambda error: list(Failure.of(error)), lambda data: Failure(*data).error()),
    "dict": (
        dict,
        lambda mapping: [_each_to_json(pair) for pair in mapping.items()],
        lambda data: {from_json(key): from_json(item) for key, item in data},
    ),
}
_WRITERS = {kind: (tag, write) for tag, (kind, write, _) in _FORMS.items()}


def to_json(value: Any) -> Any:
    """A value in its stored form, as JSON data."""
    kind = type(value)
    if kind in _PLAIN or (kind is float and math.isfinite(value)):
        return value
    if kind is list or kind is CheckedCalls:
        return _each_to_json(value)
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: item if type(item) in _PLAIN else to_json(item) for key, item in value.items()}
    if value is NO_FIELDS:
        return value
    tag, write = _WRITERS.get(kind) or _WRITERS[AskError if isinstance(value, AskError) else kind]
    return {"$": tag, "v": write(value)}


def from_json(data: Any) -> Any:
    """The reverse of `to_json`."""
    kind = type(data)
    if kind is list:
        return [from_json(item) for item in data]
    if kind is not dict:
        return data
    if "$" not in data:
        return {key: from_json(item) for key, item in data.items()}
    if data["$"] not in _FORMS:
        raise FormatError(f"Stored data has a value of the unknown kind {data['$']!r}.")
    return _FORMS[data["$"]][2](data["v"])
