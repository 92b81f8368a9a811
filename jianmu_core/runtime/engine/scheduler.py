"""The ready queue, and the slices of the event loop in which it is served."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.guarded import Guarded
from jianmu_core.runtime.engine.observer import Relay
from jianmu_core.runtime.engine.tasks import Tasks, has_own_timers
from jianmu_core.runtime.engine.timers import Timers
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.frame import CURRENT, Frame

# One pass of the loop can hold a slice served on a caller's behalf and the scheduler's own.
SLICE = 0.002
_TWO_SLICES = 2 * SLICE


class Ticker(Protocol):
    """What the scheduler does with an agent."""

    def turn(self, agent: Agent) -> bool:
        """Tick it while it has work, and say whether the slice has time left."""

    def step(self, agent: Agent) -> None:
        """Tick it once."""

    def timer_fired(self, agent_id: str) -> None:
        """Its deadline has come."""


class Scheduler:
    """Decides which agent is ticked next, in both the automatic and the manual mode."""

    _ticker: Ticker

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        observer: Relay,
        ready_order: Callable[[list[Any]], None] | None,
    ) -> None:
        self._journal, self._lifetime, self._observer = journal, lifetime, observer
        self._ready_order = ready_order
        self.ready: deque[Agent] = deque()
        self.queued: set[Agent] = set()
        """The same agents as `ready`."""
        self.due_by_hand: dict[Agent, None] = {}
        """Agents in manual mode that would be ready."""
        self.occupied: dict[Agent, None] = {}
        """Agents with a task, or with work that a pause, a hold or a full mailbox keeps back."""
        self.tasks = Tasks(journal, lifetime, self.request_slice)
        self.timers = Timers(self._timer_fired)
        self.time_of_timer = self.timers.time_of
        self.guards = Guarded()
        self.frame = Frame()
        # Empty, so that no agent sees the context variables of whoever opened the session.
        self.context = contextvars.Context()
        self.context.run(CURRENT.set, self.frame)
        self.after_tick: list[Callable[[], None]] = []
        """Kills and preempts that the agent being ticked asked for, and would not survive."""
        self.is_ticking = self.slice_is_due = False
        self.slice_end = 0.0
        self._drivers = self._outside_work = 0

    def connect(self, ticker: Ticker) -> None:
        """Give it the part that ticks agents, which is made after it."""
        self._ticker = ticker

    # The ready queue.

    def schedule(self, agent: Agent) -> None:
        """Give *agent* a turn soon."""
        self.schedule_all([agent])
        if not self.slice_is_due:
            self.request_slice()

    def schedule_all(self, agents: list[Agent]) -> None:
        """Queue each of *agents*. The caller sees to it that a slice follows."""
        queued = self.queued
        for agent in agents:
            if agent in queued:
                continue
            if agent.auto_mode or self._drivers:
                queued.add(agent)
                self.ready.append(agent)
            else:
                self.due_by_hand[agent] = None

    def gate_changed(self, agent: Agent) -> None:
        """The agent has been stopped or let go."""
        if agent.auto_mode:
            self.due_by_hand.pop(agent, None)
        if not agent.gated:
            self.tasks.open_gate(agent)
        if agent.is_due or (agent.gated and agent.running):
            self.schedule(agent)
        elif not agent.runner.tasks:
            self.set_occupied(agent, False)

    def set_occupied(self, agent: Agent, occupied: bool) -> None:
        """Note whether an agent that is not ready still has work."""
        if occupied:
            self.occupied[agent] = None
        else:
            self.occupied.pop(agent, None)
        self._observer.moved(agent.id)

    def withdraw(self, agent: Agent) -> None:
        """Forget an agent whose run is over. If it is in the queue, its turn is empty."""
        self.due_by_hand.pop(agent, None)
        self.guards.forget(agent)
        self.tasks.open_gate(agent)
        self.set_occupied(agent, False)
        self.clear_timer(agent)

    def is_guarded(self, agent: Agent) -> bool:
        """Whether the agent has a guard that is asked from time to time."""
        return agent in self.guards.agents

    def knows(self, agent: Agent) -> bool:
        """Whether the agent is queued or has work, and so must stay in memory."""
        places = (self.queued, self.occupied, self.due_by_hand, self.guards.agents)
        return any(agent in place for place in places)

    # Slices.

    def request_slice(self) -> None:
        """Have the loop serve a slice. With no loop yet, the first async call does this."""
        loop = self._lifetime.loop
        if not self.slice_is_due and loop is not None and not loop.is_closed():
            self.slice_is_due = True
            self.slice_end = time.time() + SLICE
            loop.call_soon(self._on_loop, context=self.context)

    def change_loop(self) -> None:
        """Forget the callbacks that were given to an earlier event loop."""
        self.slice_is_due = False
        self.stop()
        self.guards.arm()
        self.request_slice()

    def stop(self) -> None:
        """Cancel the loop's callbacks."""
        self.timers.disarm()
        self.guards.stop()

    def overdue(self) -> bool:
        """Whether work that never suspends has kept the loop for a whole slice."""
        if not self.slice_is_due:
            self.request_slice()
        # The upper bound is for a clock that was set back.
        return not 0 <= self.slice_end - time.time() <= _TWO_SLICES

    def serve_now(self) -> None:
        """Serve a slice at once, which saves a caller who is about to wait two loop passes."""
        if not self.is_ticking and not self.overdue():
            self.context.run(self._serve, None)

    def run_after(self, action: Callable[[], None]) -> None:
        """From a callback of the loop, do *action* and serve the work that it releases."""
        self.slice_end = time.time() + SLICE
        was_due, self.slice_is_due = self.slice_is_due, True
        token = CURRENT.set(self.frame)
        try:
            self._serve(action)
        finally:
            CURRENT.reset(token)
            self.slice_is_due = was_due
        self._follow_up()

    def _on_loop(self) -> None:
        self.slice_end = time.time() + SLICE
        try:
            self._serve(None)
        finally:
            self.slice_is_due = False
        self._follow_up()

    def _follow_up(self) -> None:
        lifetime, journal = self._lifetime, self._journal
        if lifetime.stopped is not None:
            return
        self._observer.slice_ended()
        if (self.ready and not lifetime.closing) or (journal.pending and not journal.in_flight):
            self.request_slice()
        if self.timers.by_agent:
            self.timers.arm()

    def _serve(self, first: Callable[[], None] | None) -> None:
        lifetime = self._lifetime
        if lifetime.stopped is not None:
            return
        ready, queued, journal, turn = self.ready, self.queued, self._journal, self._ticker.turn
        self.is_ticking = True
        try:
            if first is not None:
                first()
            in_time = True
            while lifetime.stopped is None:
                if self._ready_order is not None:
                    self._reorder(self._ready_order)
                for _ in range(0 if lifetime.closing else len(ready)):
                    agent = ready.popleft()
                    queued.remove(agent)
                    if not (in_time := turn(agent)):
                        break
                if journal.pending:
                    journal.commit()
                if not (ready and in_time) or lifetime.closing:
                    break
        except BaseException as error:
            # Half a step may be in memory, so nothing more can be committed.
            lifetime.stop(error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        finally:
            self.is_ticking = False

    def _reorder(self, reorder: Callable[[list[Any]], None]) -> None:
        agents = list(self.ready)
        reorder(agents)
        self.ready.clear()
        self.ready.extend(agents)

    # The manual mode.

    def step(self, agent: Agent) -> None:
        """Tick *agent* once, whatever its mode."""
        self.due_by_hand.pop(agent, None)
        self.context.run(self._serve, lambda: self._ticker.step(agent))
        self.request_slice()

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        """While `run` or `ask` waits, agents in manual mode are stepped on its behalf."""
        self._drivers += 1
        due, self.due_by_hand = self.due_by_hand, {}
        self.schedule_all(list(due))
        self.request_slice()
        try:
            yield
        finally:
            self._drivers -= 1
            if not self._drivers:
                agents = list(self.ready)
                self.ready.clear()
                self.queued.clear()
                self.schedule_all(agents)

    def is_driven(self, agent: Agent) -> bool:
        """Whether *agent* is ticked without being stepped by hand."""
        return agent.auto_mode or self._drivers > 0

    # Timers.

    def set_timer(self, agent: Agent, at: float) -> None:
        """Give *agent* a turn at the Unix time *at*."""
        self.timers.set(agent.timer_for(at))
        self._observer.moved(agent.id)

    def clear_timer(self, agent: Agent) -> None:
        """Cancel the agent's timer, if it has one."""
        if self.timers.by_agent.pop(agent.id, None) is not None:
            self._observer.moved(agent.id)

    def _timer_fired(self, agent_id: str) -> None:
        self._observer.moved(agent_id)
        with self._lifetime.guarded():
            self._ticker.timer_fired(agent_id)
            self.request_slice()

    # Whether there is work.

    def count_outside_work(self, more: int) -> None:
        """Note that a task which is no node's is about to make work, or has done so."""
        self._outside_work += more
        self.request_slice()

    def is_busy(self) -> bool:
        """Whether anything is runnable or in flight."""
        return bool(self.tasks.working) or self._has_more_than_tasks()

    def _has_more_than_tasks(self) -> bool:
        journal = self._journal
        woken = journal.woken or journal.woken_in_flight
        outside = self.tasks.calls_in_flight or self._outside_work
        return bool(self.ready or self.due_by_hand or woken or outside)

    def is_idle(self) -> bool:
        """Whether nothing is runnable, in flight, uncommitted or on a timer."""
        journal = self._journal
        return not (journal.pending or journal.in_flight or self.timers.by_agent or self.is_busy())

    def may_move_by_itself(self) -> bool:
        """Whether a guard or an asyncio timer could yet move an agent that seems only to wait."""
        return bool(self.guards.agents) or (bool(self.occupied) and has_own_timers(self.occupied))

    def quiet_until(self) -> float | None:
        """0 if there is work now, or else the first timer or deadline for which all are waiting."""
        if not self._journal.is_clean or self._has_more_than_tasks() or self.may_move_by_itself():
            return 0
        times = (self.timers.earliest(), self.tasks.quiet_until())
        return min((each for each in times if each is not None), default=None)

    def next_work_at(self) -> float | None:
        """Like `quiet_until`, but quicker, since a task that sleeps counts as work."""
        is_busy = self.guards.agents or self.is_busy()
        return 0 if is_busy else self.timers.earliest()
