"""`ctx.map`: a pool of workers, each asked about one item at a time."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.codec import dumps
from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.contracts.values import copy_value, json_value
from jianmu_core.tree.calls import DONE, FAILED, NEW, STARTED, Call
from jianmu_core.tree.frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


class Pool:
    """Each item's ask is recorded by its position, so a restart asks only about the rest."""

    def __init__(
        self,
        session: Session,
        frame: TaskFrame,
        role: Any,
        items: Iterable[Any],
        size: int,
        timeout: float | None,
    ) -> None:
        if type(size) is not int or size < 1:
            raise ConfigError(f"ctx.map's concurrency must be 1 or more, not {size!r}.")
        self._session, self._frame, self._timeout = session, frame, timeout
        self._host: Any = frame.runner.agent
        self._role_name, _ = session.roles.resolve(role)
        self._role = role
        self._items = [json_value(item, f"Item {at} of ctx.map") for at, item in enumerate(items)]
        checksum = 0
        for item in self._items:
            checksum = zlib.crc32(dumps(item), checksum)
        what = f"{self._role_name} over {len(self._items)} items ({checksum:08x})"
        self._call = call = frame.begin("map", what)
        if call.state == NEW:
            stem = f"{self._role_name[:100]}-{session.short_id()}"
            call.state = STARTED
            call.token = [f"{stem}-{slot}" for slot in range(min(size, len(self._items)))]
            frame.save(call)
        self._unasked = (at for at in range(len(self._items)) if self._ask_of(at) is None)

    def _ask_of(self, position: int) -> Call | None:
        return self._frame.record.calls.get(f"{self._call.key}.{position}")

    async def run(self) -> list[Any]:
        """Ask about every item, and give the replies' contents in order."""
        call, frame = self._call, self._frame
        if call.state == STARTED:
            stem = f"{call.key}."
            open_asks = {
                ask.target: ask
                for key, ask in frame.record.open.items()
                if str(key).startswith(stem)
            }
            tasks = [
                asyncio.create_task(self._work(each, open_asks.get(each))) for each in call.token
            ]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
            dismiss(self._session, call, at_once=False)
            call.state = DONE
            frame.save(call)
        asks = [self._ask_of(position) for position in range(len(self._items))]
        return [_result(ask) for ask in asks if ask is not None]

    async def _work(self, worker_id: str, unanswered: Call | None) -> None:
        session, frame = self._session, self._frame
        if unanswered is not None:
            await session.asks.wait(frame, unanswered)
        while True:
            await session.calls.pass_gate(frame)
            if (position := next(self._unasked, None)) is None:
                return
            self._hire(worker_id)
            ask = Call(f"{self._call.key}.{position}", "ask", worker_id)
            session.asks.start(frame, ask, self._items[position], self._timeout)
            await session.asks.wait(frame, ask)

    def _hire(self, worker_id: str) -> None:
        """Make sure of a worker that is free: one that has ended, or is stuck, is replaced."""
        session = self._session
        worker = session.directory.find(worker_id)
        # A model's transcript would carry one item into the next.
        if worker is not None and (worker.ended or worker.owed or worker.runner.conversational):
            if worker.ended is AgentStatus.HELD:
                return
            session.lifecycle.kill(worker_id)
            worker = None
        if worker is None:
            parent = self._host
            session.lifecycle.spawn(
                parent, self._role, None, parent.id, "attached", None, worker_id
            )


def _result(ask: Call) -> Any:
    return ask.value.error() if ask.state == FAILED else copy_value(ask.value.content)


def dismiss(session: Session, call: Call, at_once: bool) -> None:
    """Kill the workers of a map. Unless *at_once*, one that has replied may end its run first."""
    for worker in filter(None, map(session.directory.find, call.token)):
        winding_up = worker.running and not worker.owed and (worker.runner.tasks or worker.is_due)
        if at_once or not winding_up:
            session.lifecycle.kill(worker.id)
        else:
            worker.retiring = worker.watched = True
            worker.touch()
