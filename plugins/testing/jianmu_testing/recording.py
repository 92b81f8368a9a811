"""Recording a real model's answers once, and replaying them in every later test run."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from jianmu_core import (
    FormatError,
    Message,
    ModelClient,
    ModelRequest,
    ModelResponse,
    ToolCall,
    Usage,
    json_value,
)
from jianmu_testing.scripted import ScriptError

RECORD_VARIABLE = "JIANMU_RECORD"

_FORMAT = 1
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_STAND_IN = re.compile(r"<uuid \d+>")


class RecordedModel:
    """A model client that answers from the file at *path*, with no key and no network.

    With *record*, or with `JIANMU_RECORD=1`, it asks the client that *make_client* gives, and
    `finish` writes the file anew.

    An answer is found by its whole request, so agents may take their turns in any order. Agents'
    random ids are numbered in the file, and are this run's ids again in an answer.
    """

    model = "recorded"

    def __init__(
        self,
        path: str | os.PathLike[str],
        make_client: Callable[[], ModelClient] | None = None,
        *,
        record: bool | None = None,
    ) -> None:
        self.path = Path(path)
        if record is None:
            record = os.environ.get(RECORD_VARIABLE, "0") not in ("", "0")
        if record and make_client is None:
            raise ScriptError(f"Recording {self.path} needs a function that makes the real client.")
        self._client = make_client() if record and make_client else None
        self._exchanges: list[dict[str, Any]] = []
        self._answers: dict[str, list[Any]] = {}
        self._asked: Counter[str] = Counter()
        self._misses: list[ScriptError] = []
        if not record:
            self._load()

    def _load(self) -> None:
        try:
            data = json.loads(self.path.read_bytes())
            if data["format"] != _FORMAT:
                raise ValueError(f"it has format {data['format']!r}, not {_FORMAT}")
            for exchange in data["exchanges"]:
                request = _text(exchange["request"], sort_keys=True)
                self._answers.setdefault(request, []).append(exchange["response"])
        except FileNotFoundError:
            text = f"There is no recording {self.path}. Make it with {RECORD_VARIABLE}=1."
            raise ScriptError(text) from None
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{self.path} is not a usable recording: {error}") from error

    async def complete(self, request: ModelRequest) -> ModelResponse:
        """Give the recorded answer, or when recording, the real one."""
        stand_ins: dict[str, str] = {}
        asked = _UUID.sub(
            lambda found: stand_ins.setdefault(found[0], f"<uuid {len(stand_ins) + 1}>"),
            _text(_request_data(request), sort_keys=True),
        )
        if self._client is not None:
            response = await self._client.complete(request)
            answer = _UUID.sub(lambda found: stand_ins.get(found[0], found[0]), _text(response))
            self._exchanges.append({"request": json.loads(asked), "response": json.loads(answer)})
            return response
        if asked not in self._answers:
            self._misses.append(self._miss(asked))
            raise self._misses[-1]
        # After a crash, a request comes again. The last answer to it is then given again too.
        answers = self._answers[asked]
        answer = _text(answers[min(self._asked[asked], len(answers) - 1)])
        self._asked[asked] += 1
        ids = {stand_in: real for real, stand_in in stand_ins.items()}
        return _response(
            json.loads(_STAND_IN.sub(lambda found: ids.get(found[0], found[0]), answer))
        )

    def _miss(self, asked: str) -> ScriptError:
        lines = asked.splitlines()
        recorded = [each.splitlines() for each in self._answers]
        nearest = min(recorded, key=lambda each: len(set(each) ^ set(lines)), default=[])
        difference = difflib.unified_diff(nearest, lines, "recorded", "asked", n=1, lineterm="")
        shown = "\n".join(line[:200] for line in list(difference)[:30])
        return ScriptError(
            f"{self.path} has no answer to this request. If the change is meant, record again with "
            f"{RECORD_VARIABLE}=1.\n{shown}"
        )

    def finish(self) -> None:
        """Write what was recorded. When replaying, raise if a request had no answer."""
        __tracebackhide__ = True
        if self._misses:
            raise self._misses[0]
        if self._client is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_name(f"{self.path.name}.new")
            text = _text({"format": _FORMAT, "exchanges": self._exchanges})
            draft.write_bytes(f"{text}\n".encode("utf-8", "surrogatepass"))
            draft.replace(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.finish()


def _text(value: Any, sort_keys: bool = False) -> str:
    return json.dumps(json_value(value), indent=1, ensure_ascii=False, sort_keys=sort_keys)


def _request_data(request: ModelRequest) -> dict[str, Any]:
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in request.tools
    ]
    messages = [_message_data(message) for message in request.messages]
    return {"messages": messages, "tools": tools, "tool_choice": request.tool_choice}


def _message_data(message: Message) -> dict[str, Any]:
    """Only what a model sees, since a message's number and request differ from run to run."""
    data = {"role": message.role, "content": message.content}
    if message.tool_calls:
        data["tool_calls"] = [[each.id, each.name, each.arguments] for each in message.tool_calls]
    if message.tool_call_id:
        data["tool_call_id"] = message.tool_call_id
    return data


def _response(data: dict[str, Any]) -> ModelResponse:
    calls = [ToolCall(**each) for each in data.get("tool_calls", ())]
    usage = Usage(**data.get("usage", {}))
    return dataclasses.replace(ModelResponse(**data), tool_calls=calls, usage=usage)
