"""The ready queue, and the slices of the event loop in which it is served."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jianmu_core.runtime.guarded import Guarded
from jianmu_core.runtime.timers import Timers
from jianmu_core.tree.frame import CURRENT, Frame
from jianmu_core.tree.replay.call import Waiters
from jianmu_core.tree.replay.pacer import timers_by_frame
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

# One pass of the loop can hold a slice served on a caller's behalf and the scheduler's own.
SLICE = 0.002
_TWO_SLICES = 2 * SLICE


class Scheduler:
    """Decides which agent is ticked next, in both the automatic and the manual mode."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.ready: deque[Host] = deque()
        self.due_by_hand: dict[Host, None] = {}
        """Agents in manual mode that would be ready."""
        self.engaged: dict[Host, None] = {}
        """Agents with a task, or with work that a pause, a hold or a full mailbox keeps back."""
        self.flying: set[TaskFrame] = set()
        """The tasks that are not merely waiting for someone else."""
        self._deadlines: dict[TaskFrame, list[float]] = {}
        """When each task's sleeps and timed asks end."""
        self.cancelled: set[asyncio.Task[None]] = set()
        self.timers = Timers(self._timer_fired)
        self.frame = Frame()
        self.guards = Guarded()
        # Empty, so that no agent sees the context variables of whoever opened the session.
        self.context = contextvars.Context()
        self.context.run(CURRENT.set, self.frame)
        self.ticking = False
        self.slice_end = 0.0
        self.kicked = False
        self._drivers = 0

    def schedule(self, host: Host) -> None:
        """Give *host* a turn soon."""
        self.schedule_all([host])
        if not self.kicked:
            self.kick()

    def schedule_all(self, hosts: list[Host]) -> None:
        """Queue each of *hosts*. The caller sees to it that a slice follows."""
        for host in hosts:
            if host.queued:
                continue
            if host.auto_mode or self._drivers:
                host.queued = True
                self.ready.append(host)
            else:
                self.due_by_hand[host] = None

    def kick(self) -> None:
        """Have the loop serve a slice. With no loop yet, the first async call does this."""
        loop = self._session.loop
        if not self.kicked and loop is not None and not loop.is_closed():
            self.kicked = True
            self.slice_end = time.time() + SLICE
            loop.call_soon(self._on_loop, context=self.context)

    def change_loop(self) -> None:
        """Forget the callbacks that were given to an earlier event loop."""
        self.kicked = False
        self.timers.disarm()
        self.kick()

    def overdue(self) -> bool:
        """Whether work that never suspends has kept the loop for a whole slice."""
        if not self.kicked:
            self.kick()
        # The upper bound is for a clock that was set back.
        return not 0 <= self.slice_end - time.time() <= _TWO_SLICES

    def hurry(self) -> None:
        """Serve a slice now, which saves a caller who is about to wait two trips of the loop."""
        if not self.ticking and not self.overdue():
            self.context.run(self._serve, None)

    def run_after(self, action: Callable[[], None]) -> None:
        """From a callback of the loop, do *action* and serve the work that it releases."""
        self.slice_end = time.time() + SLICE
        was_kicked, self.kicked = self.kicked, True
        token = CURRENT.set(self.frame)
        try:
            self._serve(action)
        finally:
            CURRENT.reset(token)
            self.kicked = was_kicked
        self._follow_up()

    def _on_loop(self) -> None:
        self.slice_end = time.time() + SLICE
        try:
            self._serve(None)
        finally:
            self.kicked = False
        self._follow_up()

    def _follow_up(self) -> None:
        session = self._session
        if session.stopped is not None:
            return
        session.watch.check()
        journal = session.journal
        if (self.ready and not session.closing) or (journal.pending and not journal.in_flight):
            self.kick()
        if self.timers.by_agent:
            self.timers.arm()

    def _serve(self, first: Callable[[], None] | None) -> None:
        session = self._session
        if session.stopped is not None:
            return
        ready, journal, turn = self.ready, session.journal, session.runs.turn
        reorder = session.options.ready_order
        self.ticking = True
        try:
            if first is not None:
                first()
            in_time = True
            while session.stopped is None:
                if reorder is not None:
                    self._reorder(reorder)
                for _ in range(0 if session.closing else len(ready)):
                    host = ready.popleft()
                    host.queued = False
                    if not (in_time := turn(host)):
                        break
                if journal.pending:
                    journal.commit()
                if not (ready and in_time) or session.closing:
                    break
        except BaseException as error:
            # Half a step may be in memory, so nothing more can be committed.
            session.stop(error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        finally:
            self.ticking = False

    def _reorder(self, reorder: Callable[[list[Any]], None]) -> None:
        hosts = list(self.ready)
        reorder(hosts)
        self.ready.clear()
        self.ready.extend(hosts)

    def step(self, host: Host) -> None:
        """Tick *host* once, whatever its mode."""
        self.due_by_hand.pop(host, None)
        self.context.run(self._serve, lambda: self._session.runs.step(host))
        self.kick()

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        """While `run` or `ask` waits, agents in manual mode are stepped on its behalf."""
        self._drivers += 1
        due, self.due_by_hand = self.due_by_hand, {}
        self.schedule_all(list(due))
        self.kick()
        try:
            yield
        finally:
            self._drivers -= 1
            if not self._drivers:
                hosts = list(self.ready)
                self.ready.clear()
                for host in hosts:
                    host.queued = False
                self.schedule_all(hosts)

    def is_driven(self, host: Host) -> bool:
        """Whether *host* is ticked without being stepped by hand."""
        return host.auto_mode or self._drivers > 0

    def set_engaged(self, host: Host, engaged: bool) -> None:
        """Note whether an agent that is not ready still has work."""
        if engaged:
            self.engaged[host] = None
        else:
            self.engaged.pop(host, None)
        self._session.liveness.moved(host.id)

    def clear_timer(self, host: Host) -> None:
        """Cancel the agent's timer, if it has one."""
        if self.timers.by_agent.pop(host.id, None) is not None:
            self._session.liveness.moved(host.id)

    def set_timer(self, host: Host, at: float) -> None:
        """Give *host* a turn at the Unix time *at*."""
        self.timers.set(host.timer_for(at))
        self._session.liveness.moved(host.id)

    def _timer_fired(self, agent_id: str) -> None:
        self._session.liveness.moved(agent_id)
        with self._session.guarded():
            if (host := self._session.directory.find(agent_id)) is None:
                return
            if host.retry_at is not None:
                self._session.supervisor.restart(host)
            host.signal()
            self.kick()

    def withdraw(self, host: Host) -> None:
        """Forget an agent that will not run again. If it is in the queue, its turn is empty."""
        self.due_by_hand.pop(host, None)
        self.guards.forget(host)
        self.set_engaged(host, False)
        self.clear_timer(host)

    def task_changed(self, host: Host, frame: TaskFrame) -> None:
        """Keep count of a node's task, and tick its agent when it is done."""
        if not frame.over:
            self.recount(frame)
            return
        self.flying.discard(frame)
        for future in list(frame.blocked):
            future.cancel()
        if frame.done:
            host.signal()
        elif type(frame) is TaskFrame and not frame.task.done():
            self.cancelled.add(frame.task)
            frame.task.add_done_callback(self.cancelled.discard)

    async def park(self, frame: TaskFrame, waiters: Waiters) -> None:
        """Suspend a node's call until `wake_all(waiters)`. Meanwhile it can count as idle."""
        if frame.over:
            raise asyncio.CancelledError
        future = asyncio.get_running_loop().create_future()
        waiters.append((future, frame))
        frame.blocked.add(future)
        self.recount(frame)
        try:
            await future
        finally:
            if future in frame.blocked:
                frame.blocked.remove(future)
                self.recount(frame)

    def wake_all(self, waiters: Waiters | None) -> None:
        """Resume the calls that are parked on *waiters*."""
        if not waiters:
            return
        for future, frame in waiters:
            if not future.done():
                future.set_result(None)
                frame.blocked.discard(future)
                self.recount(frame)
        waiters.clear()

    def recount(self, frame: TaskFrame) -> None:
        """Note whether the task is in flight, after a change to what it waits for."""
        if not frame.over and (frame.active or not frame.blocked):
            self.flying.add(frame)
        else:
            self.flying.discard(frame)
            self.kick()

    def add_deadline(self, frame: TaskFrame, at: float) -> None:
        """A call of the task waits until *at*, so the session is not idle."""
        frame.active += 1
        self._deadlines.setdefault(frame, []).append(at)
        self.recount(frame)

    def remove_deadline(self, frame: TaskFrame, at: float) -> None:
        """That wait is over."""
        frame.active -= 1
        self._deadlines[frame].remove(at)
        if not self._deadlines[frame]:
            del self._deadlines[frame]
        self.recount(frame)

    def quiet_until(self) -> float | None:
        """0 if there is work now, or else the first timer or deadline for which all are waiting."""
        journal = self._session.journal
        if journal.pending or journal.in_flight is not None or self._has_more_than_tasks():
            return 0
        times = [] if (timer := self.timers.earliest()) is None else [timer]
        for frame in self.flying:
            deadlines = self._deadlines.get(frame, ())
            if not (frame.blocked and 0 < frame.active == len(deadlines)):
                return 0
            times += deadlines
        return 0 if self.may_move_by_itself() else min(times, default=None)

    def may_move_by_itself(self) -> bool:
        """Whether a guard or an asyncio timer could yet move an agent that seems only to wait."""
        if self.guards.hosts:
            return True
        if not self.engaged or asyncio._get_running_loop() is None:
            return False
        waiting = (frame for frame in timers_by_frame() or () if isinstance(frame, TaskFrame))
        return any(not frame.over and frame.runner.agent in self.engaged for frame in waiting)

    def is_busy(self) -> bool:
        """Whether anything is runnable or in flight."""
        return bool(self.flying) or self._has_more_than_tasks()

    def _has_more_than_tasks(self) -> bool:
        session = self._session
        journal = session.journal
        woken = journal.woken or (journal.in_flight and journal.in_flight[2])
        outside = session.in_flight or session.commands.starting
        return bool(self.ready or self.due_by_hand or woken or outside)

    def has_work_now(self) -> bool:
        """Whether anything is runnable, in flight or uncommitted."""
        journal = self._session.journal
        return journal.pending or journal.in_flight is not None or self.is_busy()

    def is_idle(self) -> bool:
        """Whether there is no work now, and none on a timer."""
        return not (self.has_work_now() or self.timers.by_agent)

    def next_work_at(self) -> float | None:
        """0 if the session has work now, or else the time of its next timer."""
        session = self._session
        if session.journal.settling or session.has_loose_ends or self.guards.hosts:
            return 0
        # Looking at every task is left to closing. Until then, one that sleeps counts as work.
        return session.closed_quiet_until or (0 if self.is_busy() else self.timers.earliest())
