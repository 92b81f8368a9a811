"""Model calls: checked against the budget before, and recorded and charged after."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ModelError
from jianmu_core.contracts.middleware import CallOrigin, ModelInvocation
from jianmu_core.contracts.models import ModelClient, ModelDelta, ModelRequest, ModelResponse, Usage
from jianmu_core.contracts.values import stored_response
from jianmu_core.runtime.effects import through
from jianmu_core.runtime.eventlog import LOGGED_TEXT
from jianmu_core.runtime.events import event_of
from jianmu_core.tree.calls import STARTED, Call
from jianmu_core.tree.frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

_STORE_STREAM_EVERY = 0.25


def call_model(
    session: Session, frame: TaskFrame, client: ModelClient, request: ModelRequest, stream: bool
) -> Coroutine[Any, Any, ModelResponse]:
    """Begin a `ctx.call_model`. It has no target, so that changing the model is safe."""
    work = _ask_through_middleware if session.effects.model_layers else _ask
    return session.effects.perform(
        frame, frame.begin("model", ""), work, session, client, request, stream
    )


async def _ask_through_middleware(
    frame: TaskFrame, call: Call, session: Session, client: Any, request: ModelRequest, stream: bool
) -> ModelResponse:
    host: Any = frame.runner.agent
    chain = through(
        session.effects.model_layers,
        lambda last: _ask(frame, call, session, last.client, last.request, stream),
    )
    origin = CallOrigin(host.profile, host.run, host.request_id)
    call.detail, call.started_at = client, time.time()
    return stored_response(_checked(await chain(ModelInvocation(origin, client, request))))


async def _ask(
    frame: TaskFrame, call: Call, session: Session, client: Any, request: ModelRequest, stream: bool
) -> ModelResponse:
    host: Any = frame.runner.agent
    if session.scheduler.overdue():
        await asyncio.sleep(0)
    if host.gated or session.closing or frame.over:
        await session.calls.pass_gate(frame)
    budgets = session.budgets
    holders = budgets.holders(host)
    # It has no row yet, but `explain` should show it.
    frame.record.open[call.key] = call
    if host not in session.journal.hosts:
        host.touch()
    if holders:
        await budgets.admit(frame, holders)
        host.touch()
    call.state, call.detail, call.started_at = STARTED, client, time.time()
    session.effects.in_flight.add(call)
    frame.active += 1
    if frame.blocked:
        session.scheduler.recount(frame)
    try:
        if stream and getattr(client, "stream", None) is not None and session.extensions.may_stream:
            response = await _streamed(session, host, client, request)
        else:
            response = _checked(await client.complete(request))
        budgets.charge_model_call(host, response.usage or Usage())
    finally:
        frame.active -= 1
        if frame.blocked:
            session.scheduler.recount(frame)
        if holders:
            budgets.leave(holders)
    return stored_response(response)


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
