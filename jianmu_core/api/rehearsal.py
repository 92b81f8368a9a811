"""Running stored nodes through their records, to learn whether today's code would diverge."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable

from jianmu_core.api.session import Session
from jianmu_core.contracts.errors import ClosedError, ReplayError, SetupError
from jianmu_core.contracts.explain import Wait
from jianmu_core.contracts.failures import Failure
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.tree.nodes import AsyncNode
from jianmu_core.tree.task_frame import StartAgainError

Providers = Callable[[], contextlib.AbstractAsyncContextManager[None]] | None
"""Starts the tool providers for a while. None if they are running already."""

_TIME_LIMIT = 10.0
_LOOK_EVERY = 0.005


def rehearse(trial: Session, agents: list[Agent], start_providers: Providers) -> list[Wait]:
    """Hold each agent on trial whose node cannot repeat its calls, and name those not checked."""
    nodes = [
        (agent, node)
        for agent in agents
        if agent.ended is None
        for index, record in agent.runner.records.items()
        if isinstance(node := agent.runner.nodes[index], AsyncNode)
        and any(call.is_required for call in record.calls)
    ]
    if not nodes:
        return []
    # The caller may be in an event loop, and the trial needs one to itself.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, _rehearse(trial, nodes, start_providers)).result()


async def _rehearse(
    trial: Session, nodes: list[tuple[Agent, AsyncNode]], start_providers: Providers
) -> list[Wait]:
    records = (record for agent, _ in nodes for record in agent.runner.records.values())
    calls = [call for record in records for call in record.open.values()]
    # Starting a tool server takes time, and only a decision on a tool depends on its being there.
    needs_tools = any(call.kind == "tool" and call.approval_id for call in calls)
    has_tools = needs_tools or not start_providers
    holding = (ReplayError, SetupError) if has_tools else (ReplayError,)
    async with contextlib.AsyncExitStack() as cleanup:
        if needs_tools and start_providers:
            await cleanup.enter_async_context(start_providers())
        trial.lifetime.open_for_trial()
        cleanup.callback(trial.stop, ClosedError("The check is over."))
        attempts = [(agent, node.begin_attempt(is_rehearsal=True)) for agent, node in nodes]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIME_LIMIT):
                while not all(attempt.over for _, attempt in attempts):
                    await asyncio.sleep(_LOOK_EVERY)
        for agent, attempt in attempts:
            if isinstance(error := attempt.error, holding) and type(error) is not StartAgainError:
                trial.supervisor.hold(agent, Failure.of(error))
        text = f"was not checked: its replay takes more than {_TIME_LIMIT:g} s."
        return [
            Wait(agent.id, agent.profile.role, attempt.node.name, "unchecked", text)
            for agent, attempt in attempts
            if not attempt.over
        ]
