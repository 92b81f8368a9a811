"""A model's streamed text: shown to subscribers at once, and to other processes now and then."""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import Any

from jianmu_core.contracts.errors import ModelError
from jianmu_core.contracts.models import ModelDelta, ModelRequest
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.storage.eventlog import LOGGED_TEXT
from jianmu_core.storage.events import InMemoryEventBus, event_of
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.storage.tables import Table

_STORE_EVERY = 0.25


class Streaming:
    """Follows streams. Unless *may_store*, middleware may redact them, so *table* gets no text."""

    def __init__(
        self, lifetime: Lifetime, bus: InMemoryEventBus, table: Table[str], may_store: bool
    ) -> None:
        self._lifetime, self._bus, self._table, self._may_store = lifetime, bus, table, may_store

    async def response_of(self, agent: Agent, client: Any, request: ModelRequest) -> Any:
        """Follow a client's stream, and give what it ends with."""
        text, response = "", None
        timer: asyncio.TimerHandle | None = None

        def store() -> None:
            nonlocal timer
            timer = None
            self._table.put(agent.id, text)

        def clear(is_void: bool) -> None:
            nonlocal text, timer
            if text and is_void:
                self._show(agent, "model_reset", None)
            if timer is not None:
                timer.cancel()
            text, timer = "", None
            if self._lifetime.stopped is None:
                self._table.pop(agent.id)

        try:
            async with contextlib.aclosing(client.stream(request)) as items:
                async for item in items:
                    if not isinstance(item, ModelDelta):
                        response = item
                        continue
                    if item.reset:
                        clear(is_void=True)
                    if item.text:
                        text = (text + item.text)[-LOGGED_TEXT:]
                        self._show(agent, "model_delta", {"text": item.text})
                        if timer is None and self._may_store:
                            timer = asyncio.get_running_loop().call_later(_STORE_EVERY, store)
        finally:
            clear(is_void=response is None)
        if response is None:
            raise ModelError("The model's stream ended without a response.")
        return response

    def _show(self, agent: Agent, event_type: str, detail: dict[str, str] | None) -> None:
        if self._bus.subscribers:
            note = (event_type, agent.id, time.time(), agent.request_id, agent.run, detail)
            self._bus.broadcast(event_of(note, self._lifetime.session_id))
