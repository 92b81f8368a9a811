"""`ctx.map`: a pool of workers, each asked about one item at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple

from jianmu_core.contracts.checks import check_count, check_timeout
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.contracts.values import copy_value, json_value
from jianmu_core.extensions.roles import Roles
from jianmu_core.runtime.calls.base import CallKind
from jianmu_core.runtime.calls.waits import AskCalls
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.ids import Ids
from jianmu_core.runtime.engine.lifecycle import Lifecycle
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.engine.spawning import Spawner
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.protocols import Key, Pending
from jianmu_core.tree.replay.call import FAILED, NEW, STARTED, Call
from jianmu_core.tree.task_frame import TaskFrame


class MapRequest(NamedTuple):
    """What one `ctx.map` was given."""

    role: Any
    role_name: str
    items: list[Any]
    concurrency: int
    timeout: float | None


class MapCalls(CallKind[MapRequest]):
    """Each item's ask is recorded by its position, so a restart asks only about the rest.

    The call's token is the id of the worker in each place of its pool.
    """

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        scheduler: Scheduler,
        directory: Directory,
        spawner: Spawner,
        lifecycle: Lifecycle,
        asks: AskCalls,
        roles: Roles,
        ids: Ids,
    ) -> None:
        super().__init__(journal, lifetime, scheduler)
        self._directory, self._spawner, self._lifecycle = directory, spawner, lifecycle
        self._asks, self._roles, self._ids = asks, roles, ids

    def call(
        self,
        frame: TaskFrame,
        key: Key,
        role: Any,
        items: Iterable[Any],
        concurrency: int,
        timeout: float | None,
    ) -> Pending[list[Any]]:
        """Record a map, and give the coroutine of its results."""
        check_timeout(timeout)
        check_count("ctx.map's concurrency", concurrency)
        role_name, _ = self._roles.resolve(role)
        stored = [json_value(item, f"Item {at} of ctx.map") for at, item in enumerate(items)]
        call = frame.begin("map", role_name, key or frame.sign(stored))
        return self._outcome(frame, call, MapRequest(role, role_name, stored, concurrency, timeout))

    def kill_workers(self, call: Call) -> None:
        """End the workers of a map that its node has given up."""
        for worker in filter(None, map(self._directory.find, call.token)):
            self._lifecycle.kill(worker.id)

    def _result_of(self, call: Call, given: MapRequest) -> list[Any]:
        asks = (_ask_of(call, position) for position in range(len(given.items)))
        return [
            ask.value.error() if ask.state == FAILED else copy_value(ask.value.content)
            for ask in asks
            if ask is not None
        ]

    async def _carry_out(self, frame: TaskFrame, call: Call, given: MapRequest) -> None:
        if call.state == NEW:
            places = range(min(given.concurrency, len(given.items)))
            call.start(call.token or [self._new_worker_id(given) for _ in places])
        asks = [_ask_of(call, position) for position in range(len(given.items))]
        unanswered = {ask.target: ask for ask in asks if ask and ask.state == STARTED}
        unasked = (position for position, ask in enumerate(asks) if not ask or ask.state == NEW)

        async def work(place: int, ask: Call | None) -> None:
            while True:
                await (self._tasks.pass_gate(frame) if ask is None else self._asks.wait(frame, ask))
                if (position := next(unasked, None)) is None:
                    return
                worker_id = self._hire(frame.agent, call, given, place)
                ask = call.record.add_part(f"{call.key}.{position}", "ask", worker_id)
                self._asks.send(frame, ask, given.items[position], given.timeout)

        tasks = [
            asyncio.create_task(work(place, unanswered.get(worker_id)))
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
            self._lifecycle.retire(worker_id)
        call.succeed(None)

    def _new_worker_id(self, given: MapRequest) -> str:
        return f"{given.role_name[:100]}-{self._ids.short()}"

    def _hire(self, parent: Agent, call: Call, given: MapRequest, place: int) -> str:
        """Make sure of a worker that is free: one that has ended, or is stuck, is replaced."""
        worker_id = call.token[place]
        worker = self._directory.find(worker_id)
        # A model's transcript would carry one item into the next.
        is_used_up = worker and (worker.ended or worker.owed or worker.runner.conversational)
        if worker is not None and (not is_used_up or worker.ended is AgentStatus.HELD):
            return worker.id
        if worker is not None:
            self._lifecycle.retire(worker_id)
            if self._directory.find(worker_id) is not None:
                worker_id = self._new_worker_id(given)
                call.start([*call.token[:place], worker_id, *call.token[place + 1 :]])
        return self._spawner.spawn(parent, given.role, None, parent.id, "attached", None, worker_id)


def _ask_of(call: Call, position: int) -> Call | None:
    return call.record.parts.get(f"{call.key}.{position}")
