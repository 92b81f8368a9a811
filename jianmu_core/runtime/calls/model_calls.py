"""Model calls: checked against the budget before, and recorded and charged after."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ModelError
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.middleware import ModelInvocation
from jianmu_core.contracts.models import ModelClient, ModelDelta, ModelRequest, ModelResponse, Usage
from jianmu_core.contracts.values import stored_response
from jianmu_core.runtime.calls.effects import OutsideWork, origin_of, through
from jianmu_core.runtime.eventlog import LOGGED_TEXT
from jianmu_core.runtime.events import event_of
from jianmu_core.tree.replay.call import DONE, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

_STORE_STREAM_EVERY = 0.25


class ModelCall(OutsideWork):
    """One `ctx.call_model`."""

    __slots__ = ("_client", "_request", "_stream")

    def __init__(
        self, session: Session, client: ModelClient, request: ModelRequest, stream: bool
    ) -> None:
        self.session = session
        self._client, self._request, self._stream = client, request, stream

    def run(self, frame: TaskFrame, call: Call) -> Awaitable[ModelResponse]:
        if self.session.extensions.model_layers:
            return self._ask_through_middleware(frame, call)
        return self._ask(frame, call, self._client, self._request)

    async def _ask_through_middleware(self, frame: TaskFrame, call: Call) -> ModelResponse:
        chain = through(
            self.session.extensions.model_layers,
            lambda last: self._ask(frame, call, last.client, last.request),
        )
        call.note_start(time.time())
        response = await chain(ModelInvocation(origin_of(frame), self._client, self._request))
        return stored_response(_checked(response))

    async def _ask(
        self, frame: TaskFrame, call: Call, client: Any, request: ModelRequest
    ) -> ModelResponse:
        session = self.session
        host: Any = frame.runner.agent
        if session.scheduler.overdue():
            await asyncio.sleep(0)
        if host.gated or session.closing or frame.over:
            await session.calls.pass_gate(frame)
        budgets = session.budgets
        if holders := budgets.holders(host):
            # Saved as it is, so that `explain` can show what it waits for.
            call.reopen()
            await budgets.admit(frame, holders)
        self._client = client
        call.start()
        call.note_start(time.time())
        session.in_flight.add(call)
        frame.active += 1
        if frame.blocked:
            session.scheduler.recount(frame)
        try:
            if self._stream and getattr(client, "stream", None) and session.extensions.may_stream:
                response = await _streamed(session, host, client, request)
            else:
                response = _checked(await client.complete(request))
            usage = response.usage or Usage()
            if holders and not usage.total_tokens and budgets.counts_tokens(holders):
                usage = _estimated(request, response)
            budgets.charge_model_call(host, usage)
        finally:
            frame.active -= 1
            if frame.blocked:
                session.scheduler.recount(frame)
            if holders:
                budgets.leave(holders)
        return stored_response(response)

    def ended(self, frame: TaskFrame, call: Call, started_at: float) -> None:
        if call.state == DONE:
            host: Any = frame.runner.agent
            now = time.time()
            detail = (_completed, self._client, call.value, now - started_at)
            self.session.journal.notes.append(
                ("model_completed", host.id, now, host.request_id, host.run, detail)
            )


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


class _Stream:
    """Shows streamed text to subscribers at once, and to other processes a few times a second."""

    def __init__(self, session: Session, host: Host) -> None:
        self._session, self._host = session, host
        self._text = ""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, text: str) -> None:
        self._text = (self._text + text)[-LOGGED_TEXT:]
        self._show("model_delta", {"text": text})
        if self._timer is None and self._session.extensions.may_store_streams:
            self._timer = asyncio.get_running_loop().call_later(_STORE_STREAM_EVERY, self._store)

    def reset(self) -> None:
        if self._text:
            self._show("model_reset", None)
        self.end()

    def end(self) -> None:
        self._text = ""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._session.stopped is None:
            self._session.tables.streaming.pop(self._host.id)

    def _store(self) -> None:
        self._timer = None
        self._session.tables.streaming.put(self._host.id, self._text)

    def _show(self, event_type: str, detail: dict[str, str] | None) -> None:
        session, host = self._session, self._host
        if session.bus.subscribers:
            note = (event_type, host.id, time.time(), host.request_id, host.run, detail)
            session.bus.broadcast(event_of(note, session.id))


async def _streamed(
    session: Session, host: Host, client: Any, request: ModelRequest
) -> ModelResponse:
    stream, response = _Stream(session, host), None
    try:
        async with contextlib.aclosing(client.stream(request)) as items:
            async for item in items:
                if not isinstance(item, ModelDelta):
                    response = _checked(item)
                    continue
                if item.reset:
                    stream.reset()
                if item.text:
                    stream.add(item.text)
    finally:
        if response is None:
            stream.reset()
        stream.end()
    if response is None:
        raise ModelError("The model's stream ended without a response.")
    return response


def _checked(response: object) -> ModelResponse:
    if not isinstance(response, ModelResponse):
        raise TypeError(f"A model client must give a ModelResponse, not {type(response).__name__}.")
    return response
