"""A model that says what a test tells it to."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Self

from jianmu_core import ModelRequest, ModelResponse, SetupError, ToolCall

Step = str | ToolCall | list[ToolCall] | ModelResponse | Exception | Callable[[ModelRequest], Any]


class ScriptError(SetupError, AssertionError):
    """A scripted or recorded model was not used as its script says. The agent is not retried."""


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A step in which the model calls a tool. The script gives the call its id."""
    return ToolCall("", name, arguments)


class ScriptedModel:
    """A model client that gives *steps* in order, and fails if it has too few or too many.

    A step is text, a `call(...)`, a list of calls, a `ModelResponse`, an exception to raise, or a
    sync or async function of the request that returns one of these.

    With *by_turn*, the step is chosen by how many answers the request's transcript holds. Asking
    again after a crash then gets the same answer, and several agents can share the script.
    """

    model = "scripted"

    def __init__(self, *steps: Step, by_turn: bool = False) -> None:
        self.requests: list[ModelRequest] = []
        """Every request so far, as it was when it was made."""
        self._steps = steps
        self._by_turn = by_turn
        self._used: set[int] = set()
        self._problems: list[AssertionError] = []

    async def complete(self, request: ModelRequest) -> ModelResponse:
        """Give the next step."""
        index = len(self.requests)
        if self._by_turn:
            index = sum(message.role == "assistant" for message in request.messages)
        self.requests.append(
            ModelRequest(list(request.messages), list(request.tools), request.tool_choice)
        )
        try:
            return _response(await self._step(index, request), index)
        except AssertionError as problem:
            # A team may swallow the error, so `verify` raises it again.
            self._problems.append(problem)
            raise ScriptError(str(problem)) from problem

    async def _step(self, index: int, request: ModelRequest) -> Any:
        if index >= len(self._steps):
            last = request.messages[-1].content if request.messages else None
            raise AssertionError(
                f"The script has {len(self._steps)} step(s), but the model was asked for step "
                f"{index + 1}. The last message was {repr(last)[:300]}."
            )
        self._used.add(index)
        step = self._steps[index]
        if not callable(step):
            return step
        outcome = step(request)
        return await outcome if inspect.isawaitable(outcome) else outcome

    def verify(self) -> None:
        """Raise if a step was never used, one too many was asked for, or a step's assert failed."""
        __tracebackhide__ = True
        if self._problems:
            raise ScriptError(str(self._problems[0])) from self._problems[0]
        unused = [
            f"\n  {index + 1}. {repr(step)[:200]}"
            for index, step in enumerate(self._steps)
            if index not in self._used
        ]
        if unused:
            raise ScriptError(f"These steps of the script were never used:{''.join(unused)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.verify()


def _response(step: Any, index: int) -> ModelResponse:
    if isinstance(step, Exception):
        raise step
    if isinstance(step, str):
        step = ModelResponse(step)
    elif isinstance(step, ToolCall):
        step = ModelResponse(tool_calls=[step])
    elif isinstance(step, list) and all(isinstance(each, ToolCall) for each in step):
        step = ModelResponse(tool_calls=step)
    elif not isinstance(step, ModelResponse):
        raise AssertionError(
            f"Step {index + 1} of the script is {step!r}. Give text, call(...), a list of calls, "
            "a ModelResponse or an exception."
        )
    response: ModelResponse = copy.deepcopy(step)
    response.tool_calls = [
        dataclasses.replace(each, id=each.id or f"call_{index + 1}_{position}")
        for position, each in enumerate(response.tool_calls, 1)
    ]
    return response
