"""Manual mode: the same scheduler, with the caller deciding each tick."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import CallRefusedError, ConfigError
from jianmu_core.tree.nodes import Status

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session


async def step(session: Session, agent_ids: list[str]) -> dict[str, Status]:
    """Tick each agent once, in order. Each sees what those before it sent."""
    statuses = {}
    for agent_id in agent_ids:
        if (host := session.directory.find(agent_id)) is not None:
            statuses[agent_id] = await step_one(session, host)
    await settle(session)
    return statuses


async def step_one(session: Session, host: Host) -> Status:
    """Tick one agent, with all mail sent so far in view."""
    journal = session.journal
    if session.scheduler.ticking:
        raise CallRefusedError("An agent cannot be stepped from inside a tick.")
    if journal.visible_seq < journal.seq or journal.woken or session.scheduler.overdue():
        await journal.flush()
    session.check_store()
    host = session.directory.find(host.id) or host
    session.scheduler.step(host)
    return host.runner.root.status


async def settle(session: Session) -> None:
    """Commit, and give the tasks that were started a chance to begin."""
    await session.journal.flush()
    if session.scheduler.flying:
        await asyncio.sleep(0)


async def step_concurrently(session: Session, limit: int | None) -> dict[str, Status]:
    """Tick every agent once, with the tasks of at most *limit* of them in flight."""
    agent_ids = [profile.id for profile in session.directory.profiles()]
    if limit is None:
        return await step(session, agent_ids)
    if limit < 1:
        raise ConfigError(f"max_concurrency must be 1 or more, not {limit}.")
    statuses: dict[str, Status] = {}
    unstepped = iter(agent_ids)

    async def take_turns() -> None:
        for agent_id in unstepped:
            if (host := session.directory.find(agent_id)) is None:
                continue
            statuses[agent_id] = await step_one(session, host)
            while not session.scheduler.flying.isdisjoint(host.runner.tasks.values()):
                await session.next_change()

    await asyncio.gather(*(take_turns() for _ in range(min(limit, len(agent_ids)))))
    await settle(session)
    return {agent_id: statuses[agent_id] for agent_id in agent_ids if agent_id in statuses}


async def until_rest(session: Session, or_due: bool) -> bool:
    """Wait until the session is idle, or with *or_due* until an agent needs stepping by hand."""
    idle = session.new_waiter()
    session.watch.idle_waiters[idle] = None
    session.watch.look_again()
    try:
        while or_due and not session.options.auto_start and not idle.done():
            if session.scheduler.due_by_hand:
                return False
            await session.next_change()
        await idle
        return True
    finally:
        session.watch.idle_waiters.pop(idle, None)
        idle.cancel()


async def until_idle(session: Session, max_steps: int) -> dict[str, Any]:
    """Step the agents that have work, in rounds. Waiting for a task or timer costs no round."""
    scheduler = session.scheduler
    steps = 0
    statuses: dict[str, Status] = {}
    while True:
        await session.journal.flush()
        if scheduler.due_by_hand:
            if steps >= max_steps:
                break
            steps += 1
            due = sorted(scheduler.due_by_hand, key=lambda host: host.number)
            for host in due:
                statuses[host.id] = await step_one(session, host)
            await settle(session)
            continue
        if await until_rest(session, or_due=True):
            break
    is_idle = not scheduler.due_by_hand
    return {"idle": is_idle, "exhausted": not is_idle, "steps": steps, "statuses": statuses}
