"""Manual mode: the same scheduler, with the caller deciding each tick."""

from __future__ import annotations

import asyncio
from typing import Any

from jianmu_core.contracts.checks import check_count
from jianmu_core.contracts.errors import CallRefusedError
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.outside.watch import Watch
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.nodes import Status


class Stepping:
    """Each agent that is stepped sees what those before it sent."""

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        directory: Directory,
        scheduler: Scheduler,
        watch: Watch,
    ) -> None:
        self._journal, self._lifetime, self._directory = journal, lifetime, directory
        self._scheduler, self._watch = scheduler, watch

    async def step(self, agent: Agent) -> Status:
        """Tick one agent, with all mail sent so far in view."""
        journal = self._journal
        if self._scheduler.is_ticking:
            raise CallRefusedError("An agent cannot be stepped from inside a tick.")
        if journal.visible_seq < journal.seq or journal.woken or self._scheduler.overdue():
            await journal.flush()
        self._lifetime.check()
        agent = self._directory.find(agent.id) or agent
        self._scheduler.step(agent)
        return agent.runner.root.status

    async def settle(self) -> None:
        """Commit, and give the tasks that were started a chance to begin."""
        await self._journal.flush()
        if self._scheduler.tasks.working:
            await asyncio.sleep(0)

    async def step_all(self, limit: int | None) -> dict[str, Status]:
        """Tick every agent once, with the tasks of at most *limit* of them in flight."""
        agent_ids = [profile.id for profile in self._directory.profiles()]
        statuses: dict[str, Status] = {}
        unstepped = iter(agent_ids)
        tasks = self._scheduler.tasks

        async def take_turns() -> None:
            for agent in filter(None, map(self._directory.find, unstepped)):
                statuses[agent.id] = await self.step(agent)
                while limit and tasks.is_working(agent):
                    await self._watch.next_slice()

        if limit is None:
            await take_turns()
        else:
            lanes = min(check_count("max_concurrency", limit), len(agent_ids))
            await asyncio.gather(*(take_turns() for _ in range(lanes)))
        await self.settle()
        return {agent_id: statuses[agent_id] for agent_id in agent_ids if agent_id in statuses}

    async def wait_idle(self, or_due: bool) -> bool:
        """Return True once the session is idle, or with *or_due* False once a step is needed."""
        with self._watch.idleness() as idle:
            while or_due and not idle.done():
                if self._scheduler.due_by_hand:
                    return False
                await self._watch.next_slice()
            await idle
            return True

    async def step_until_idle(self, max_steps: int, is_manual: bool) -> dict[str, Any]:
        """Step the agents that have work, in rounds. Waiting for a task or timer costs no round."""
        scheduler = self._scheduler
        steps = 0
        statuses: dict[str, Status] = {}
        while True:
            await self._journal.flush()
            if not scheduler.due_by_hand:
                if await self.wait_idle(or_due=is_manual):
                    break
            elif steps >= max_steps:
                break
            else:
                steps += 1
                for agent in sorted(scheduler.due_by_hand, key=lambda agent: agent.number):
                    statuses[agent.id] = await self.step(agent)
                await self.settle()
        is_idle = not scheduler.due_by_hand
        return {"idle": is_idle, "exhausted": not is_idle, "steps": steps, "statuses": statuses}
