"""Budgets. What an agent spends is charged to it and to each of its ancestors."""

from __future__ import annotations

from dataclasses import dataclass, field

from jianmu_core.contracts.errors import BudgetExceededError, SetupError
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import BudgetSpec
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.tasks import Tasks
from jianmu_core.tree.replay.call import Waiters
from jianmu_core.tree.task_frame import TaskFrame

_NOTHING = Usage()
_ONE_TOOL_CALL = Usage(tool_calls=1)
_ONE_MODEL_CALL = Usage(model_calls=1)


@dataclass(slots=True)
class _Traffic:
    """The model calls in flight under one budget, and those that wait for them."""

    calls: int = 0
    waiters: Waiters = field(default_factory=list)


class Budgets:
    """Checks before each call, and counts after."""

    def __init__(self, directory: Directory, tasks: Tasks) -> None:
        self._directory, self._tasks = directory, tasks
        self._traffic: dict[str, _Traffic] = {}

    def holders(self, agent: Agent) -> list[Agent]:
        """Those in the lineage that have a budget."""
        if agent.profile.parent_id is None:
            return [] if agent.profile.budget is None else [agent]
        return [each for each in self._directory.lineage(agent) if each.profile.budget is not None]

    def counts_tokens(self, holders: list[Agent]) -> bool:
        """Whether any of these budgets has a limit on tokens."""
        budgets = (each.profile.budget for each in holders)
        return any(budget and budget.max_tokens is not None for budget in budgets)

    def spend(self, agent: Agent, wanted: Usage) -> None:
        """Charge *wanted*, or raise if a budget has nothing left of a kind that it spends."""
        for holder in self.holders(agent):
            _check(holder, wanted)
        for payer in self._directory.lineage(agent):
            payer.charge(wanted)

    def spend_tool_call(self, agent: Agent) -> None:
        """Count one tool call, or raise if a budget allows no more."""
        if agent.profile.parent_id is None and agent.profile.budget is None:
            agent.count_tool_call()
            return
        for holder in self.holders(agent):
            _check(holder, _ONE_TOOL_CALL)
        for payer in self._directory.lineage(agent):
            payer.count_tool_call()

    def charge_model_call(self, agent: Agent, usage: Usage) -> None:
        """Count a model call that has been made."""
        for payer in (
            (agent,) if agent.profile.parent_id is None else self._directory.lineage(agent)
        ):
            payer.count_model_call(usage)

    async def admit(self, frame: TaskFrame, holders: list[Agent]) -> None:
        """Let a model call begin, once those in flight are unlikely to use up a budget.

        A call's size is known only afterwards. Without this wait, a hundred children could each
        start one against the last token.
        """
        while True:
            for holder in holders:
                _check(holder, _ONE_MODEL_CALL)
            busy = next((each for each in holders if self._is_spoken_for(each)), None)
            if busy is None:
                break
            await self._tasks.park(frame, self._traffic[busy.id].waiters)
            await self._tasks.pass_gate(frame)
            holders[:] = self.holders(frame.agent)
        for holder in holders:
            self._traffic.setdefault(holder.id, _Traffic()).calls += 1

    def leave(self, holders: list[Agent]) -> None:
        """An admitted call has ended."""
        for holder in holders:
            traffic = self._traffic[holder.id]
            traffic.calls -= 1
            if not traffic.calls:
                del self._traffic[holder.id]
            self._tasks.wake_all(traffic.waiters)

    def _is_spoken_for(self, holder: Agent) -> bool:
        traffic, budget = self._traffic.get(holder.id), holder.profile.budget
        if traffic is None or budget is None:
            return False
        spent = holder.usage or _NOTHING
        limits = ((budget.max_tokens, spent.total_tokens), (budget.max_cost, spent.cost or 0))
        return any(
            not spent.model_calls or used + used / spent.model_calls * traffic.calls >= limit
            for limit, used in limits
            if limit is not None
        )


def _check(holder: Agent, wanted: Usage) -> None:
    budget, spent = holder.profile.budget or BudgetSpec(), holder.usage or _NOTHING
    if wanted.model_calls and budget.max_cost is not None and holder.unpriced:
        # Resuming tries one more call, to see whether a price has been given since.
        holder.expect_price()
        raise SetupError(
            f"Agent {holder.id!r} has a max_cost, but its model reports no cost. Give the model "
            "its prices and resume, or take the limit off with set_budget."
        )
    kinds = (
        ("max_tokens", spent.total_tokens, wanted.model_calls or wanted.total_tokens),
        ("max_cost", spent.cost or 0, wanted.model_calls or wanted.cost),
        ("max_tool_calls", spent.tool_calls, wanted.tool_calls),
    )
    for name, used, is_wanted in kinds:
        limit = getattr(budget, name)
        if is_wanted and limit is not None and used >= limit:
            raise BudgetExceededError(
                f"The budget of agent {holder.id!r} is spent: {used:g} of {name}={limit:g}. "
                "set_budget can raise it.",
                holder.id,
            )
