"""Running the tool calls of one response, and accounting for those that were cut off."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Coroutine, Mapping
from typing import Any, NoReturn

from jianmu_core import (
    BudgetExceededError,
    CallOutcome,
    HaltError,
    Message,
    RunContext,
    Tool,
    ToolArgumentError,
    ToolCall,
    ToolSet,
    describe_error,
    unknown_name,
)
from jianmu_react.pairing import tool_error, tool_result


def with_distinct_ids(calls: list[ToolCall], place: int) -> list[ToolCall]:
    """Give a new id to each call whose own is missing or repeated. Results are paired by id."""
    if len(calls) == 1 and calls[0].id:
        return calls
    distinct: dict[str, ToolCall] = {}
    for number, call in enumerate(calls):
        if not call.id or call.id in distinct:
            call = dataclasses.replace(call, id=f"call_{place}_{number}")
        distinct[call.id] = call
    return list(distinct.values())


async def run_calls(ctx: RunContext, calls: list[ToolCall], tools: ToolSet) -> list[Any]:
    """Run *calls* side by side, and give each one's result or exception.

    Every call is one `ctx` call, even if it cannot run. Their numbers thus stay the same when
    a restart finds other tools.
    """
    if len(calls) == 1:
        (call,) = calls
        lone = _begin(ctx, call, tools)
        try:
            return [await lone]
        except BudgetExceededError:
            raise
        except Exception as error:
            return [error]
    pending = [_begin(ctx, call, tools) for call in calls]
    outcomes = await asyncio.gather(*pending, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BudgetExceededError):
            # The record keeps what the others did, and this call runs once there is budget.
            raise outcome
    return outcomes


def _begin(ctx: RunContext, call: ToolCall, tools: ToolSet) -> Coroutine[Any, Any, Any]:
    # The arguments come from the stored transcript, so there is no need to compare them.
    return ctx.call_tool(_tool_for(call, tools), call.arguments, call_id=call.id, call_key="step")


def result_of(call: ToolCall, outcome: Any) -> Message:
    """The message for what `run_calls` gave."""
    if isinstance(outcome, BaseException):
        return tool_error(call, describe_error(outcome))
    return tool_result(call, outcome)


def first_halt(outcomes: list[Any]) -> HaltError | None:
    """The error, if any, for which the agent must be held."""
    for outcome in outcomes:
        if isinstance(outcome, HaltError):
            return outcome
    return None


def broken_arguments(call: ToolCall) -> str | None:
    """What to tell the model, if the client could not parse the call's arguments."""
    if problem := call.extra.get("invalid_arguments"):
        return f"The arguments were not valid JSON ({problem}), so {call.name} was not run."
    return None


def _tool_for(call: ToolCall, tools: ToolSet) -> Tool:
    found = tools.get(call.name)
    if found is None:
        return _refusing(call.name, str(unknown_name("tool", call.name, tools.names)))
    if call.extra and (problem := broken_arguments(call)):
        return _refusing(call.name, problem)
    return found


def _refusing(name: str, reason: str) -> Tool:
    def refuse(*_: Any) -> NoReturn:
        raise ToolArgumentError(reason)

    return Tool(name, "", {}, refuse, refuse)


def cut_off(
    calls: list[ToolCall], recorded: Mapping[int, CallOutcome] | None, cause: str
) -> list[Message]:
    """A true result for each call of a node that was stopped. *recorded* is None if unknown."""
    results = []
    for number, call in enumerate(calls):
        outcome = None if recorded is None else recorded.get(number)
        if outcome is not None and outcome.error is not None:
            results.append(tool_error(call, outcome.error))
        elif outcome is not None and outcome.settled:
            results.append(tool_result(call, outcome.result))
        elif recorded is None or (outcome is not None and outcome.started):
            text = f"{cause} before this call returned. It may have run, in whole or in part."
            results.append(tool_error(call, text))
        else:
            results.append(tool_error(call, f"{cause} before this call began. It did not run."))
    return results
