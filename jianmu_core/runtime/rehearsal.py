"""Running stored nodes through their records, to learn whether today's code would diverge."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from typing import TYPE_CHECKING

from jianmu_core.contracts.errors import ClosedError, ReplayError, SetupError
from jianmu_core.contracts.failures import Failure
from jianmu_core.runtime.explain import Wait
from jianmu_core.tree.nodes import AsyncNode
from jianmu_core.tree.task_frame import StartAgainError

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

_TIME_LIMIT = 10.0
_LOOK_EVERY = 0.005


def rehearse(trial: Session, hosts: list[Host], start_providers: bool) -> list[Wait]:
    """Hold each agent on trial whose node cannot repeat its calls, and name those not checked."""
    nodes = [
        (host, node)
        for host in hosts
        if host.ended is None
        for index, record in host.runner.records.items()
        if isinstance(node := host.runner.nodes[index], AsyncNode)
        and any(call.is_required for call in record.calls)
    ]
    if not nodes:
        return []
    # The caller may be in an event loop, and the trial needs one to itself.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, _rehearse(trial, nodes, start_providers)).result()


async def _rehearse(
    trial: Session, nodes: list[tuple[Host, AsyncNode]], start_providers: bool
) -> list[Wait]:
    records = (record for host, _ in nodes for record in host.runner.records.values())
    calls = [call for record in records for call in record.open.values()]
    # Starting a tool server takes time, and only a decision on a tool depends on its being there.
    needs_tools = any(call.kind == "tool" and call.approval_id for call in calls)
    has_tools = needs_tools or not start_providers
    holding = (ReplayError, SetupError) if has_tools else (ReplayError,)
    async with contextlib.AsyncExitStack() as cleanup:
        if needs_tools and start_providers:
            await cleanup.enter_async_context(trial.extensions.providers_started())
        trial.open_for_rehearsal()
        cleanup.callback(trial.stop, ClosedError("The check is over."))
        attempts = [(host, node.begin_attempt(is_rehearsal=True)) for host, node in nodes]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIME_LIMIT):
                while not all(attempt.over for _, attempt in attempts):
                    await asyncio.sleep(_LOOK_EVERY)
        for host, attempt in attempts:
            if isinstance(error := attempt.error, holding) and type(error) is not StartAgainError:
                trial.supervisor.hold(host, Failure.of(error))
        text = f"was not checked: its replay takes more than {_TIME_LIMIT:g} s."
        return [
            Wait(host.id, host.profile.role, attempt.node.name, "unchecked", text)
            for host, attempt in attempts
            if not attempt.over
        ]
