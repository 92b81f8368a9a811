"""Budgets. What an agent spends is charged to it and to each of its ancestors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import BudgetExceededError, SetupError
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import BudgetSpec
from jianmu_core.tree.replay.call import Waiters
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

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

    def __init__(self, session: Session) -> None:
        self._session = session
        self._traffic: dict[str, _Traffic] = {}

    def lineage(self, host: Host) -> Iterator[Host]:
        """The agent and its living ancestors, nearest first."""
        while True:
            yield host
            parent = host.profile.parent_id and self._session.directory.find(host.profile.parent_id)
            # An agent that took over a dead parent's id is no ancestor.
            if not parent or parent.number > host.number:
                return
            host = parent

    def holders(self, host: Host) -> list[Host]:
        """Those in the lineage that have a budget."""
        if host.profile.parent_id is None:
            return [] if host.profile.budget is None else [host]
        return [each for each in self.lineage(host) if each.profile.budget is not None]

    def counts_tokens(self, holders: list[Host]) -> bool:
        """Whether any of these budgets has a limit on tokens."""
        budgets = (each.profile.budget for each in holders)
        return any(budget and budget.max_tokens is not None for budget in budgets)

    def spend(self, host: Host, wanted: Usage) -> None:
        """Charge *wanted*, or raise if a budget has nothing left of a kind that it spends."""
        for holder in self.holders(host):
            _check(holder, wanted)
        for each in self._payers(host):
            each.usage.add(wanted)
        host.touch()

    def spend_tool_call(self, host: Host) -> None:
        """Count one tool call, or raise if a budget allows no more."""
        if host.profile.parent_id is not None or host.profile.budget is not None:
            for holder in self.holders(host):
                _check(holder, _ONE_TOOL_CALL)
        for each in self._payers(host):
            each.usage.tool_calls += 1

    def charge_model_call(self, host: Host, usage: Usage) -> None:
        """Count a model call that has been made."""
        for each in self._payers(host):
            total = each.usage
            total.model_calls += 1
            total.input_tokens += usage.input_tokens
            total.output_tokens += usage.output_tokens
            each.unpriced = usage.cost is None
            if usage.cost is not None:
                total.cost = (total.cost or 0.0) + usage.cost

    def _payers(self, host: Host) -> Sequence[Any]:
        """The lineage, each with a total that is about to change."""
        if host.profile.parent_id is None and host.usage is not None:
            # The call that is being charged marks its own agent.
            return (host,)
        payers = list(self.lineage(host))
        for each in payers:
            each.usage = each.usage or Usage()
            each.touch()
        return payers

    async def admit(self, frame: TaskFrame, holders: list[Host]) -> None:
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
            await self._session.scheduler.park(frame, self._traffic[busy.id].waiters)
            await self._session.calls.pass_gate(frame)
            holders[:] = self.holders(frame.runner.agent)  # type: ignore[arg-type]
        for holder in holders:
            self._traffic.setdefault(holder.id, _Traffic()).calls += 1

    def leave(self, holders: list[Host]) -> None:
        """An admitted call has ended."""
        for holder in holders:
            traffic = self._traffic[holder.id]
            traffic.calls -= 1
            if not traffic.calls:
                del self._traffic[holder.id]
            self._session.scheduler.wake_all(traffic.waiters)

    def _is_spoken_for(self, holder: Host) -> bool:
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


def _check(holder: Host, wanted: Usage) -> None:
    budget, spent = holder.profile.budget or BudgetSpec(), holder.usage or _NOTHING
    if wanted.model_calls and budget.max_cost is not None and holder.unpriced:
        # Resuming tries one more call, to see whether a price has been given since.
        holder.unpriced = False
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
