"""`ctx.call_model`: checked against the budget before, and recorded and charged after."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.middleware import ModelInvocation
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse, Usage
from jianmu_core.contracts.values import stored_response
from jianmu_core.runtime.calls.budgets import Budgets
from jianmu_core.runtime.calls.external import ExternalCalls, origin_of, through
from jianmu_core.runtime.calls.streaming import Streaming
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.protocols import Key, Pending
from jianmu_core.tree.replay.arguments import describe
from jianmu_core.tree.replay.call import DONE, Call
from jianmu_core.tree.task_frame import TaskFrame


@dataclass(slots=True)
class Prompt:
    """One model call. Middleware may replace its client and its request."""

    client: Any
    request: ModelRequest
    stream: bool


class ModelCalls(ExternalCalls[Prompt]):
    """Calls models. *layers* are middleware's `on_model_call`, which may rule out *streaming*."""

    # Whatever acts on a response waits for a commit, which then covers both.
    _commits_outcome = False

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        scheduler: Scheduler,
        budgets: Budgets,
        streaming: Streaming | None,
        layers: list[Callable[..., Any]],
    ) -> None:
        super().__init__(journal, lifetime, scheduler)
        self._budgets, self._streaming, self._layers = budgets, streaming, layers

    def call(
        self, frame: TaskFrame, key: Key, client: ModelClient, request: ModelRequest, stream: bool
    ) -> Pending[ModelResponse]:
        """Record a model call, and give the coroutine of its response."""
        # It has no target, so that changing the model is safe.
        call = frame.begin("model", "", key or frame.sign(_described(request)))
        return self._outcome(frame, call, Prompt(client, request, stream))

    def _run(self, frame: TaskFrame, call: Call, given: Prompt) -> Awaitable[ModelResponse]:
        if self._layers:
            return self._ask_through_middleware(frame, call, given)
        return self._ask(frame, call, given)

    async def _ask_through_middleware(
        self, frame: TaskFrame, call: Call, given: Prompt
    ) -> ModelResponse:
        def ask(last: ModelInvocation) -> Awaitable[ModelResponse]:
            # The call's event names the client that was asked last.
            given.client = last.client
            return self._ask(frame, call, Prompt(last.client, last.request, given.stream))

        call.note_start(time.time())
        invocation = ModelInvocation(origin_of(frame.agent), given.client, given.request)
        return stored_response(_checked(await through(self._layers, ask)(invocation)))

    async def _ask(self, frame: TaskFrame, call: Call, given: Prompt) -> ModelResponse:
        agent: Agent = frame.agent
        budgets, client, request = self._budgets, given.client, given.request
        if self._scheduler.overdue():
            await asyncio.sleep(0)
        if self._tasks.must_wait(frame):
            await self._tasks.pass_gate(frame)
        if holders := budgets.holders(agent):
            # Saved as it is, so that `explain` can show what it waits for.
            call.reopen()
            await budgets.admit(frame, holders)
        call.start(at=time.time())
        self._tasks.calls_in_flight.add(call)
        try:
            if given.stream and self._streaming is not None and getattr(client, "stream", None):
                response = _checked(await self._streaming.response_of(agent, client, request))
            else:
                response = _checked(await client.complete(request))
            usage = response.usage or Usage()
            if holders and not usage.total_tokens and budgets.counts_tokens(holders):
                usage = _estimated(request, response)
            budgets.charge_model_call(agent, usage)
        finally:
            if holders:
                budgets.leave(holders)
        return stored_response(response)

    def _report_end(self, frame: TaskFrame, call: Call, given: Prompt, started_at: float) -> None:
        if call.state == DONE:
            detail = (_completed, given.client, call.value, time.time() - started_at)
            self._journal.emit("model_completed", frame.agent, detail)


def _described(request: ModelRequest) -> Any:
    return describe([list(request.messages), list(request.tools), request.tool_choice])


def _estimated(request: ModelRequest, response: ModelResponse) -> Usage:
    """Stands in for the tokens that a client did not report, so that a budget still runs out."""

    def tokens_in(*said: Message | ModelResponse) -> int:
        return sum(len(f"{each.content}{each.tool_calls or ''}") for each in said) // 4 + 1

    cost = response.usage.cost if response.usage else None
    return Usage(tokens_in(*request.messages), tokens_in(response), cost)


def _completed(client: Any, response: ModelResponse, duration: float) -> dict[str, Any]:
    return {
        "model": str(getattr(client, "model", None) or type(client).__name__),
        "content": response.content,
        "tool_calls": [call.name for call in response.tool_calls],
        "input_tokens": response.usage.input_tokens,
        "output_tokens": response.usage.output_tokens,
        "cost": response.usage.cost,
        "duration": round(duration, 6),
    }


def _checked(response: object) -> ModelResponse:
    if not isinstance(response, ModelResponse):
        raise TypeError(f"A model client must give a ModelResponse, not {type(response).__name__}.")
    return response
