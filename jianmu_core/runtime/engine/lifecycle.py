"""Pausing, waking, preempting and killing."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Callable
from contextvars import Context

from jianmu_core.contracts.errors import SetupError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.profiles import AgentStatus, BudgetSpec
from jianmu_core.extensions.roles import Roles
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.building import Builder
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.runtime.engine.observer import Relay
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.engine.supervision import Supervisor
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.storage.tables import Tables
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.task_frame import TaskFrame


class Lifecycle:
    """Each method is one step: it changes all that it must, or raises and changes nothing."""

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        tables: Tables,
        directory: Directory,
        builder: Builder,
        scheduler: Scheduler,
        router: Router,
        supervisor: Supervisor,
        roles: Roles,
        observer: Relay,
        resident_limit: int,
    ) -> None:
        self._journal, self._lifetime, self._tables = journal, lifetime, tables
        self._directory, self._builder, self._scheduler = directory, builder, scheduler
        self._router, self._supervisor, self._roles = router, supervisor, roles
        self._observer, self._resident_limit = observer, resident_limit
        self._finished: deque[str] = deque()

    def pause(self, agent_id: str) -> None:
        """Stop ticking an agent. A task in flight stops at its next awaited `ctx` call."""
        agent = self._directory.get(agent_id)
        if not agent.paused:
            self._scheduler.clear_timer(agent)
            self._journal.emit("agent_paused", agent)
            agent.set_paused(True)

    def resume(self, agent_id: str) -> None:
        """Undo a pause, and let a held agent try again."""
        agent = self._directory.get(agent_id)
        if agent.ended is AgentStatus.HELD:
            self.unhold(agent)
        if agent.paused:
            if agent.retry_at is not None:
                self._scheduler.set_timer(agent, agent.retry_at)
            self._journal.emit("agent_resumed", agent)
            agent.set_paused(False)
            self._wake(agent, and_start=False)

    def unhold(self, agent: Agent) -> None:
        """Let a held agent continue, if its tree can now be built."""
        problem = None if agent.frozen is None else self._builder.rebuild(agent)
        if problem is None:
            self._supervisor.release(agent)
        else:
            self._supervisor.hold(agent, Failure("SetupError", problem))

    def unhold_where(self, condition: Callable[[Agent], object]) -> None:
        """Let the held agents that meet *condition* try again."""
        for agent in list(filter(condition, self._supervisor.held)):
            self.unhold(agent)

    def wake(self, agent_id: str) -> None:
        """Tick an agent or start a run, and let its quiet mail count."""
        self._wake(self._directory.get(agent_id), and_start=True)

    def _wake(self, agent: Agent, and_start: bool) -> None:
        if agent.ended is None:
            agent.wake(and_start)
            self._journal.emit("agent_wake", agent)
            if agent.is_due:
                self._journal.wake(agent)

    def preempt(self, agent_id: str) -> None:
        """Abandon the current run and start a new one, which gets the same mail."""
        agent = self._directory.get(agent_id)
        if self._deferred([agent_id], self.preempt):
            return
        if agent.frozen is not None:
            self._build_afresh(agent)
        self._supervisor.start_over(agent)
        if agent.ended is AgentStatus.STOPPED:
            return
        agent.forget_outcome()
        self._journal.emit("agent_preempted", agent)
        self._supervisor.release(agent)

    def _build_afresh(self, agent: Agent) -> None:
        role = self._roles.find(agent.profile.role)
        if role is None:
            raise SetupError(
                f"Agent {agent.id!r} needs its role {agent.profile.role!r} registered."
            )
        placeholder = agent.runner
        self._builder.build(agent, role)
        placeholder.reset()
        agent.runner.take_over_calls(placeholder.records)
        for _, seqs, _ in (agent.frozen or {}).get("hands", ()):
            for seq in seqs:
                agent.mailbox.note_returned(seq)
        agent.discard_position()

    def set_budget(self, agent_id: str, budget: BudgetSpec | None) -> None:
        """Replace an agent's budget, and let the held agents under it try again."""
        agent = self._directory.get(agent_id)
        agent.set_budget(budget)
        lineage = self._directory.lineage
        self.unhold_where(lambda held: held.frozen is None and agent in lineage(held))

    def kill(self, agent_id: str) -> None:
        """Remove an agent and its attached descendants. Their mail becomes dead letters."""
        if (agent := self._directory.find(agent_id)) is None:
            self._directory.check_known(agent_id)
            return
        ids = self._directory.family(agent_id)
        if self._deferred(ids, self.kill):
            return
        frame = CURRENT.get()
        if isinstance(frame, TaskFrame) and frame.agent is agent and not frame.over:
            # Its step lasts until it next waits. The mark is for a crash before then.
            agent.ask_to_be_killed()
            loop = asyncio.get_running_loop()
            loop.call_soon(self._end_own_life, agent, frame, context=Context())
            return
        found = map(self._directory.get, ids)
        agents = [each for each in found if each.ended is not AgentStatus.STOPPED]
        # Ended first, so that none of them is told of another's dead letters.
        for each in agents:
            each.end(AgentStatus.STOPPED)
        for each in reversed(agents):
            self._remove(each)
        self.came_to_rest(agent)

    def _end_own_life(self, agent: Agent, frame: TaskFrame) -> None:
        if self._lifetime.stopped is None:
            with self._lifetime.guarded():
                if frame.done and agent.ended is None:
                    self._scheduler.step(agent)
                if agent.ended is not AgentStatus.STOPPED:
                    self.kill(agent.id)

    def _remove(self, agent: Agent) -> None:
        self._supervisor.end(agent, AgentStatus.STOPPED, "its recipient was killed")
        if agent in self._observer.watched:
            self._observer.run_ended(agent)
        for kind, names in (("group", agent.groups), ("topic", agent.topics)):
            for name in sorted(names):
                self._router.set_membership(agent, kind, name, False)
        if agent.attached_to is not None:
            self._tables.children.remove(agent.attached_to, agent.id)
        agent.runner.close()
        self._directory.remove(agent)
        self._tables.retiring.pop(agent.id)
        self._tables.killed.put(agent.id, None)
        self._journal.emit("agent_stopped", agent)
        self._journal.emit("agent_killed", agent)

    def _deferred(self, ids: list[str], action: Callable[[str], None]) -> bool:
        """Put *action* off until the end of the tick, if it would stop the tree that is ticking."""
        ticking = self._scheduler.frame.runner
        if ticking is None or ticking.agent.id not in ids:
            return False
        self._after_tick(action, ids[0])
        return True

    def _after_tick(self, action: Callable[[str], None], agent_id: str) -> None:
        self._scheduler.after_tick.append(functools.partial(self._if_alive, action, agent_id))

    def _if_alive(self, action: Callable[[str], None], agent_id: str) -> None:
        if self._directory.find(agent_id) is not None:
            action(agent_id)

    # Agents that are killed once they are done.

    def retire(self, agent_id: str) -> None:
        """Kill an agent as soon as neither it nor an attached descendant has work."""
        if (agent := self._directory.find(agent_id)) is None:
            return
        descendants = map(self._directory.get, self._directory.family(agent_id)[1:])
        # One that owes a reply is stuck on a request that has timed out.
        is_winding_up = agent.has_work and not agent.owed and (agent.runner.tasks or agent.is_due)
        if is_winding_up or any(each.has_work for each in descendants):
            self._tables.retiring.put(agent_id, None)
        else:
            self.kill(agent_id)

    def came_to_rest(self, agent: Agent) -> None:
        """An agent has ended a run or its life, which may let it or one above it retire."""
        if agent.retiring and agent.ended is not AgentStatus.STOPPED:
            self._after_tick(self.kill, agent.id)
        above = agent if agent.attached_to and self._tables.retiring.rows else None
        while above is not None:
            if above.id in self._tables.retiring.rows:
                self._journal.after_commit(self.retire, above.id)
            above = self._directory.find(above.attached_to)

    def note_finished(self, agent: Agent) -> None:
        """Bound the finished agents that nobody named, where no store takes them off our hands."""
        if not agent.anonymous:
            return
        self._finished.append(agent.id)
        if len(self._finished) <= self._resident_limit:
            return
        oldest = self._directory.loaded.get(self._finished.popleft())
        if (
            oldest is None
            or oldest.is_stored
            or oldest is agent
            or oldest in self._observer.watched
        ):
            return
        if oldest.ended is AgentStatus.FINISHED and len(self._directory.family(oldest.id, 1)) == 1:
            self.kill(oldest.id)
            what = {"dropped": "finished", "id": oldest.id, "limit": self._resident_limit}
            self._journal.emit("message_store_compacted", None, what)
