"""An agent's turn: starting a run, ticking it, and parking or ending it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from jianmu_core.runtime.mailbox import NO_MAIL
from jianmu_core.runtime.scheduler import SLICE
from jianmu_core.tree.guards import watched_guards
from jianmu_core.tree.nodes import FAILURE, RUNNING, SUCCESS, Status
from jianmu_core.tree.wakeups import FIRST_POLL, SLOWEST_POLL, next_tick

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

_PROMPT_REPEATS = 100


class Runs:
    """The one place where trees are ticked. Every message passes through `_advance`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._journal = session.journal
        self._scheduler = session.scheduler
        self._frame = session.scheduler.frame
        self._ticks_in_a_turn = session.options.mailbox_drain_max_iterations
        self._may_repeat = (
            session.options.restart_policy == "always" or session.options.same_run_no_send_retries
        )
        self.after_tick: list[Callable[[], None]] = []
        """Kills and preempts that the agent being ticked asked for, and would not survive."""

    def turn(self, host: Host) -> bool:
        """Tick *host* while it has work, up to the cap. Return whether the slice has time left."""
        slice_end = self._scheduler.slice_end
        now = time.time()
        ticks = 0
        while self._advance(host, now):
            ticks += 1
            now = time.time()
            if ticks == self._ticks_in_a_turn:
                if host.has_waking_mail:
                    waiting = {"waiting": len(host.mailbox.queue)}
                    self._journal.emit("mailbox_drain_capped", host, waiting)
            elif now < slice_end:
                continue
            self._scheduler.schedule_all([host])
            break
        # The lower bound is for a clock that was set back.
        return slice_end - 2 * SLICE < time.time() < slice_end

    def step(self, host: Host) -> None:
        """Tick *host* once."""
        if self._advance(host, time.time()):
            self._scheduler.schedule_all([host])

    def _advance(self, host: Host, now: float) -> bool:
        """Tick once if there is reason to, and return whether there is reason to tick again."""
        if host.gated:
            if host.takes_mail and (host.running or host.is_due):
                self._scheduler.set_engaged(host, True)
            return False
        journal, runner, mailbox = self._journal, host.runner, host.mailbox
        queue = mailbox.queue
        first = queue[0].seq if queue else 0
        has_mail = 0 < first <= mailbox.wake_seq and first <= journal.visible_seq
        if host.running:
            self._resume(host, has_mail)
        elif has_mail or host.start_due:
            if not host.run:
                journal.notes.append(("agent_started", host.id, now, host.request_id, 0, None))
            host.run += 1
            host.running = True
            host.starter = 0 if host.start_due else first
            host.start_due = host.sent = False
            host.took = 0
            if not runner.waits_for_mail and (message := host.take()) is not None:
                runner.hands += ((None, [message]),)
        else:
            return False

        journal.hosts[host] = None
        journal.pending = True
        took = host.took
        try:
            # In a context of its own, so that a variable that a node sets ends with the tick.
            status = self._scheduler.context.copy().run(runner.tick, self._frame)
        except Exception as error:
            self._session.supervisor.node_raised(host, error)
            again = host.is_due
        else:
            note = ("agent_step_completed", host.id, now, host.request_id, host.run, status)
            journal.notes.append(note)
            again = self._park(host, took) if status is RUNNING else self._end(host, status)
        while self.after_tick:
            self.after_tick.pop(0)()
        return again

    def _resume(self, host: Host, has_mail: bool) -> None:
        runner = host.runner
        host.parked_at = -1
        self._scheduler.clear_timer(host)
        if runner.state_changed and runner.waits_for_mail:
            runner.recheck_mail()
        runner.progressed = runner.state_changed = runner.task_ended = False
        runner.failed_node = None
        if host.hungry and has_mail:
            runner.release_all()
            if (message := host.take()) is not None:
                runner.hands += ((None, [message]),)
                runner.progressed = True
        host.hungry = False

    def _park(self, host: Host, took: int) -> bool:
        runner, scheduler = host.runner, self._scheduler
        again, poll, deadline = next_tick(runner.root, runner.progressed)
        host.hungry = not (runner.waits_for_mail or runner.tasks)
        if runner.tasks or host in scheduler.engaged:
            scheduler.set_engaged(host, bool(runner.tasks))
        if (look_back := runner.look_back) is not None:
            (scheduler.guards.watch if watched_guards(runner) else scheduler.guards.forget)(host)
            # Nodes that keep changing each other's input are polled, so as not to spin.
            again = again or (look_back.stale and look_back.repeats < _PROMPT_REPEATS)
            poll = poll or look_back.stale
            # A branch that has handled one message is ready for the next.
            again = again or (self._has_mail(host) and (host.took != took or runner.task_ended))
        if again or (host.hungry and self._has_mail(host)):
            return True
        host.parked_at = self._journal.visible_seq
        if poll:
            delay = (
                FIRST_POLL
                if host.took != took or runner.task_ended
                else host.poll_delay * 2 or FIRST_POLL
            )
            host.poll_delay = min(delay, SLOWEST_POLL)
            deadline = min(deadline or float("inf"), time.time() + host.poll_delay)
        else:
            host.poll_delay = 0.0
        if deadline is not None:
            scheduler.set_timer(host, deadline)
        return False

    def _has_mail(self, host: Host) -> bool:
        return host.has_waking_mail and host.mailbox.queue[0].seq <= self._journal.visible_seq

    def _end(self, host: Host, status: Status) -> bool:
        session, runner, mailbox = self._session, host.runner, host.mailbox
        if self._may_repeat and session.supervisor.repeats(host, status):
            return host.is_due
        host.running = host.hungry = False
        host.outcome = status
        host.restarts = host.silent_runs = 0
        host.poll_delay = 0.0
        host.error = runner.bounced = runner.failed_node = None
        if status is FAILURE:
            session.supervisor.note_failure(host)
        if runner.hands:
            runner.release_all()
        if host in self._scheduler.engaged:
            self._scheduler.set_engaged(host, False)
        if runner.look_back is not None:
            self._scheduler.guards.forget(host)
        if host.starter and host.took <= 0 and (untaken := mailbox.remove(host.starter)):
            session.dead_letters.bury(
                host, untaken, "the run that it started ended without taking it"
            )
        notes, now = self._journal.notes, time.time()
        notes.append(("agent_run_completed", host.id, now, host.request_id, host.run, status))
        if host.attached_to is not None and host.run == 1 and not (host.sent or host.starter):
            session.supervisor.report_task(host)
        if status is SUCCESS and host.trigger == "once":
            session.supervisor.finish(host)
        queue = mailbox.queue
        again = False
        if queue and queue[0].seq <= mailbox.wake_seq:
            notes.append(("agent_mailbox_continue", host.id, now, host.request_id, host.run, None))
            again = True
        elif host.took > 0:
            if host.run == 1 and not queue:
                # Many agents serve only once, and these two are a third of an idle one's memory.
                mailbox.queue, host.owed = NO_MAIL, host.owed or None
            notes.append(("mailbox_drained", host.id, now, host.request_id, host.run, None))
        if host.attached_to is not None:
            session.lifecycle.came_to_rest(host)
        if host.watched:
            session.watch.run_ended(host)
        return again
