"""The calls that `AgentTeam` and `Client` share, each written once."""

from __future__ import annotations

import abc
import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any, Self, TypeVar

from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.explain import Explanation
from jianmu_core.contracts.messages import DeadLetter, Message
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import AgentProfile, BudgetSpec, checked_budget
from jianmu_core.contracts.tools import Approval
from jianmu_core.storage.reading import AgentInfo, NodeInfo, SessionView
from jianmu_core.tree.runtime_view import Choice

T = TypeVar("T")

_FIRST_POLL = 0.002
_SLOWEST_POLL = 0.1


async def polls() -> AsyncIterator[float]:
    """Yield the time waited so far, at growing intervals."""
    delay, started = _FIRST_POLL, time.monotonic()
    while True:
        yield time.monotonic() - started
        await asyncio.sleep(delay)
        delay = min(delay * 1.5, _SLOWEST_POLL)


class SessionInterface(abc.ABC):
    """Reading a session and steering it. A read shows only what is committed."""

    session_id: str

    @abc.abstractmethod
    async def _read(self, read: Callable[..., T], *args: Any) -> T:
        """Call `read(view, *args)` with a `SessionView` of the session."""

    @abc.abstractmethod
    async def _command(self, name: str, **arguments: Any) -> Any:
        """Have the method of `Operations` of that name carried out and committed."""

    @abc.abstractmethod
    async def is_owned(self) -> bool:
        """Whether a living runtime has the session open."""

    @abc.abstractmethod
    async def close(self) -> None:
        """Give up whatever was opened."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # Reading.

    async def agents(self) -> list[AgentInfo]:
        """Every agent with its status, mail and spend, oldest first."""
        return await self._read(SessionView.agents)

    async def agent(self, agent_id: str) -> AgentInfo:
        """One agent with its status, mail and spend."""
        return await self._read(SessionView.agent, agent_id)

    async def list_agents(self) -> list[AgentProfile]:
        """Every agent's profile, oldest first."""
        return [info.profile for info in await self.agents()]

    async def tree(self, agent_id: str) -> NodeInfo:
        """An agent's tree, with each node's status."""
        return await self._read(SessionView.tree, agent_id)

    async def state(self, agent_id: str) -> dict[str, Any]:
        """An agent's state, as it is stored."""
        return await self._read(SessionView.state, agent_id)

    async def history(self, agent_id: str, last: int | None = None) -> list[Message]:
        """The mail that an agent has taken, and for a model-driven one its whole transcript."""
        return await self._read(SessionView.history, agent_id, last)

    async def streaming(self) -> dict[str, str]:
        """The text so far of each agent's model call in flight, a few times a second."""
        return await self._read(SessionView.streaming) if await self.is_owned() else {}

    async def usage(self, agent_id: str) -> Usage:
        """What an agent and its descendants have spent."""
        return (await self.agent(agent_id)).usage

    async def approvals(self) -> list[Approval]:
        """The calls that wait for a decision, oldest first."""
        return list((await self._read(SessionView.approvals)).values())

    async def dead_letters(self) -> list[DeadLetter]:
        """The mail that could not be handled, oldest first."""
        return list((await self._read(SessionView.dead_letters)).values())

    async def explain(self) -> Explanation:
        """Say who waits at which node for what."""
        return await self._read(SessionView.explain, await self.is_owned())

    async def queued(self) -> list[tuple[str, dict[str, Any]]]:
        """The name and arguments of each command that no owner has applied, oldest first."""
        return await self._read(SessionView.queued)

    async def unfinished(self) -> list[str]:
        """The agents that `run` or `start` began, at any time, and whose work goes on."""
        return await self._read(SessionView.unfinished)

    async def ask_keys(self) -> list[str]:
        """The `dedupe_key` of each ask that the session remembers, oldest first."""
        return await self._read(SessionView.ask_keys)

    async def events(self, after: int | None = None, limit: int = 1000) -> list[AgentEvent]:
        """Logged events whose `payload["number"]` is above *after*, or else the newest ones."""
        return await self._read(SessionView.events, after, limit)

    async def follow(self, after: int | None = None) -> AsyncGenerator[AgentEvent, None]:
        """Yield the logged events above *after*, or from now on, for as long as it is iterated."""
        last = await self._last_event() if after is None else after
        while True:
            async for _ in polls():
                if events := await self.events(last):
                    break
            for event in events:
                yield event
            last = events[-1].payload["number"]

    async def _last_event(self) -> int:
        newest = await self.events(limit=1)
        return int(newest[0].payload["number"]) if newest else 0

    async def snapshot(self) -> dict[str, Any]:
        """Export the session as JSON data."""
        return await self._read(SessionView.snapshot)

    # Steering.

    async def pause(self, agent_id: str) -> None:
        """Stop ticking an agent. A task in flight stops at its next awaited `ctx` call."""
        await self._command("pause", agent_id=agent_id)

    async def resume(self, agent_id: str, *, diverged: Choice | None = None) -> None:
        """Undo a pause, or let a held agent try again, as `AgentRuntime.resume` does."""
        choice = {} if diverged is None else {"diverged": diverged}
        await self._command("resume", agent_id=agent_id, **choice)

    async def wake(self, agent_id: str) -> None:
        """Tick an agent or start a run, and let its quiet mail count."""
        await self._command("wake", agent_id=agent_id)

    async def preempt_agent(self, agent_id: str) -> None:
        """Start an agent's run again, with the same mail. It also revives a failed agent."""
        await self._command("preempt", agent_id=agent_id)

    async def kill(self, agent_id: str) -> None:
        """Remove an agent and its attached descendants. Their mail becomes dead letters."""
        await self._command("kill", agent_id=agent_id)

    async def set_budget(
        self, agent_id: str, budget: BudgetSpec | Mapping[str, Any] | None
    ) -> None:
        """Replace an agent's budget. Agents that it held carry on."""
        await self._command("set_budget", agent_id=agent_id, budget=checked_budget(budget))

    async def approve(self, approval_id: str) -> None:
        """Let a waiting call run. One whose outcome is unknown runs again."""
        await self._command("approve", approval_id=approval_id)

    async def deny(self, approval_id: str, reason: str = "") -> None:
        """Make a waiting call raise `ApprovalDeniedError`."""
        await self._command("deny", approval_id=approval_id, reason=reason)

    async def resolve(self, approval_id: str, result: Any = None) -> None:
        """Make a waiting call return *result*, without running it."""
        await self._command("resolve", approval_id=approval_id, result=result)

    async def redeliver(self, letter_id: str, to_agent_id: str | None = None) -> None:
        """Deliver a dead letter again, to its recipient or to another agent."""
        await self._command("redeliver", letter_id=letter_id, to_agent_id=to_agent_id)
