"""`ctx.map`: a pool of workers, each asked about one item at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.contracts.values import copy_value, json_value
from jianmu_core.runtime.calls.outcomes import Work
from jianmu_core.tree.replay.call import FAILED, NEW, STARTED, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


class Pool(Work):
    """Each item's ask is recorded by its position, so a restart asks only about the rest.

    The call's token is the id of the worker in each of its places.
    """

    def __init__(
        self, session: Session, role: Any, items: Iterable[Any], size: int, timeout: float | None
    ) -> None:
        if type(size) is not int or size < 1:
            raise ConfigError(f"ctx.map's concurrency must be 1 or more, not {size!r}.")
        self._session, self._role, self._size, self._timeout = session, role, size, timeout
        self.role_name, _ = session.roles.resolve(role)
        self.items = [json_value(item, f"Item {at} of ctx.map") for at, item in enumerate(items)]

    def result_of(self, call: Call) -> list[Any]:
        asks = (_ask_of(call, position) for position in range(len(self.items)))
        return [
            ask.value.error() if ask.state == FAILED else copy_value(ask.value.content)
            for ask in asks
            if ask is not None
        ]

    async def carry_out(self, frame: TaskFrame, call: Call) -> None:
        if call.state == NEW:
            places = range(min(self._size, len(self.items)))
            call.start(call.token or [self._new_worker_id() for _ in places])
        asks = [_ask_of(call, position) for position in range(len(self.items))]
        unanswered = {ask.target: ask for ask in asks if ask and ask.state == STARTED}
        unasked = (position for position, ask in enumerate(asks) if not ask or ask.state == NEW)
        tasks = [
            asyncio.create_task(self._work(frame, call, place, unanswered.get(worker_id), unasked))
            for place, worker_id in enumerate(call.token)
        ]
        try:
            await asyncio.gather(*tasks)
        except Exception as error:
            frame.fail(call, error)
            return
        finally:
            for task in tasks:
                task.cancel()
        for worker_id in call.token:
            self._session.lifecycle.retire(worker_id)
        call.succeed(None)

    def _new_worker_id(self) -> str:
        return f"{self.role_name[:100]}-{self._session.short_id()}"

    async def _work(
        self, frame: TaskFrame, call: Call, place: int, ask: Call | None, unasked: Iterator[int]
    ) -> None:
        session = self._session
        while True:
            if ask is not None:
                await session.asks.wait(frame, ask)
            await session.calls.pass_gate(frame)
            if (position := next(unasked, None)) is None:
                return
            worker_id = self._hire(frame, call, place)
            ask = call.record.add_part(f"{call.key}.{position}", "ask", worker_id)
            session.asks.start(frame, ask, self.items[position], self._timeout)

    def _hire(self, frame: TaskFrame, call: Call, place: int) -> str:
        """Make sure of a worker that is free: one that has ended, or is stuck, is replaced."""
        session, worker_id = self._session, call.token[place]
        worker = session.directory.find(worker_id)
        # A model's transcript would carry one item into the next.
        is_used_up = worker and (worker.ended or worker.owed or worker.runner.conversational)
        if worker is not None and (not is_used_up or worker.ended is AgentStatus.HELD):
            return worker.id
        if worker is not None:
            session.lifecycle.retire(worker_id)
            if session.directory.find(worker_id) is not None:
                worker_id = self._new_worker_id()
                call.start([*call.token[:place], worker_id, *call.token[place + 1 :]])
        parent: Any = frame.runner.agent
        return session.lifecycle.spawn(
            parent, self._role, None, parent.id, "attached", None, worker_id
        )


def _ask_of(call: Call, position: int) -> Call | None:
    return call.record.parts.get(f"{call.key}.{position}")


def kill_workers(session: Session, call: Call) -> None:
    """End the workers of a map that its node has given up."""
    for worker in filter(None, map(session.directory.find, call.token)):
        session.lifecycle.kill(worker.id)
