"""An agent's turn: starting a run, ticking it, and parking or ending it."""

from __future__ import annotations

import time

from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.lifecycle import Lifecycle
from jianmu_core.runtime.engine.mail.dead_letters import DeadLetters
from jianmu_core.runtime.engine.mail.post import Post
from jianmu_core.runtime.engine.observer import Relay
from jianmu_core.runtime.engine.scheduler import SLICE, Scheduler
from jianmu_core.runtime.engine.supervision import Supervisor, failure_of_run
from jianmu_core.storage.journal import Journal
from jianmu_core.tree.guards import watched_guards
from jianmu_core.tree.nodes import FAILURE, RUNNING, SUCCESS, Status
from jianmu_core.tree.wakeups import FIRST_POLL, SLOWEST_POLL, next_tick

_PROMPT_REPEATS = 100


class Runs:
    """The one place where trees are ticked. Every message passes through `_advance`."""

    def __init__(
        self,
        options: RuntimeOptions,
        journal: Journal,
        directory: Directory,
        scheduler: Scheduler,
        post: Post,
        dead_letters: DeadLetters,
        supervisor: Supervisor,
        lifecycle: Lifecycle,
        observer: Relay,
    ) -> None:
        self._journal, self._directory, self._scheduler = journal, directory, scheduler
        self._post, self._dead_letters, self._observer = post, dead_letters, observer
        self._supervisor, self._lifecycle = supervisor, lifecycle
        self._ticks_in_a_turn = options.mailbox_drain_max_iterations
        self._may_repeat = options.restart_policy == "always" or options.same_run_no_send_retries

    def turn(self, agent: Agent) -> bool:
        """Tick *agent* while it has work, up to the cap. Return whether the slice has time left."""
        slice_end = self._scheduler.slice_end
        ticks, now = 0, time.time()
        while self._advance(agent, now):
            ticks, now = ticks + 1, time.time()
            if ticks == self._ticks_in_a_turn:
                if agent.mailbox.has_waking_mail:
                    waiting = {"waiting": len(agent.mailbox.queue)}
                    self._journal.emit("mailbox_drain_capped", agent, waiting)
            elif now < slice_end:
                continue
            self._scheduler.schedule_all([agent])
            break
        # The lower bound is for a clock that was set back.
        return slice_end - 2 * SLICE < time.time() < slice_end

    def step(self, agent: Agent) -> None:
        """Tick *agent* once."""
        if self._advance(agent, time.time()):
            self._scheduler.schedule_all([agent])

    def timer_fired(self, agent_id: str) -> None:
        """The agent's deadline has come, or its backoff is over."""
        if (agent := self._directory.find(agent_id)) is not None:
            if agent.retry_at is not None:
                self._supervisor.restart(agent)
            agent.signal()

    def _advance(self, agent: Agent, now: float) -> bool:
        """Tick once if there is reason to, and return whether there is reason to tick again."""
        journal, scheduler = self._journal, self._scheduler
        if agent.gated:
            if agent.has_work:
                scheduler.set_occupied(agent, True)
            return False
        runner, mailbox = agent.runner, agent.mailbox
        first = mailbox.queue[0].seq if mailbox.queue else 0
        has_mail = 0 < first <= mailbox.wake_seq and first <= journal.visible_seq
        if agent.running:
            self._continue(agent, has_mail)
        elif has_mail or agent.start_due:
            if not agent.run:
                journal.notes.append(("agent_started", agent.id, now, agent.request_id, 0, None))
            agent.begin_run(first)
            if not runner.waits_for_mail and (message := self._post.take(agent)) is not None:
                runner.hold(None, [message])
        else:
            return False

        took = agent.took
        try:
            # In a context of its own, so that a variable that a node sets ends with the tick.
            status = scheduler.context.copy().run(runner.tick, scheduler.frame)
        except Exception as error:
            self._supervisor.node_raised(agent, error)
            again = agent.is_due
            if not agent.running:
                self._came_to_rest(agent)
        else:
            journal.notes.append(
                ("agent_step_completed", agent.id, now, agent.request_id, agent.run, status)
            )
            again = self._park(agent, took) if status is RUNNING else self._end(agent, status)
        while scheduler.after_tick:
            scheduler.after_tick.pop(0)()
        return again

    def _continue(self, agent: Agent, has_mail: bool) -> None:
        runner, wants_mail = agent.runner, agent.wants_mail
        agent.continue_run()
        self._scheduler.clear_timer(agent)
        runner.prepare_to_continue()
        if wants_mail and has_mail:
            runner.release_all()
            if (message := self._post.take(agent)) is not None:
                runner.hold(None, [message])

    def _park(self, agent: Agent, took: int) -> bool:
        runner, scheduler = agent.runner, self._scheduler
        again, poll, deadline = next_tick(runner.root, runner.progressed)
        agent.end_tick()
        has_moved = agent.took != took or runner.task_ended
        if runner.tasks or agent in scheduler.occupied:
            scheduler.set_occupied(agent, bool(runner.tasks))
        if (look_back := runner.look_back) is not None:
            (scheduler.guards.watch if watched_guards(runner) else scheduler.guards.forget)(agent)
            # Nodes that keep changing each other's input are polled, so as not to spin.
            again = again or (look_back.stale and look_back.repeats < _PROMPT_REPEATS)
            poll = poll or look_back.stale
            # A branch that has handled one message is ready for the next.
            again = again or (has_moved and self._has_mail(agent))
        if again or (agent.wants_mail and self._has_mail(agent)):
            return True
        delay = 0.0
        if poll:
            delay = min((0 if has_moved else agent.poll_delay * 2) or FIRST_POLL, SLOWEST_POLL)
            deadline = min(deadline or float("inf"), time.time() + delay)
        agent.park(self._journal.visible_seq, delay)
        if deadline is not None:
            scheduler.set_timer(agent, deadline)
        return False

    def _has_mail(self, agent: Agent) -> bool:
        mailbox = agent.mailbox
        return mailbox.has_waking_mail and mailbox.queue[0].seq <= self._journal.visible_seq

    def _end(self, agent: Agent, status: Status) -> bool:
        journal, runner, mailbox = self._journal, agent.runner, agent.mailbox
        if self._may_repeat and self._supervisor.repeats(agent, status):
            # With no backoff, a failed run has given up its message or its life.
            if status is FAILURE and agent.retry_at is None:
                self._came_to_rest(agent)
            return agent.is_due
        agent.end_run(status, failure_of_run(agent) if status is FAILURE else None)
        runner.release_all()
        if agent in self._scheduler.occupied:
            self._scheduler.set_occupied(agent, False)
        if runner.look_back is not None:
            self._scheduler.guards.forget(agent)
        if agent.starter and agent.took <= 0 and (untaken := mailbox.remove(agent.starter)):
            reason = "the run that it started ended without taking it"
            self._dead_letters.bury(agent, untaken, reason)
        notes, now = journal.notes, time.time()
        notes.append(("agent_run_completed", agent.id, now, agent.request_id, agent.run, status))
        if agent.attached_to is not None and agent.run == 1 and not (agent.sent or agent.starter):
            self._supervisor.report_task(agent)
        if status is SUCCESS and agent.trigger == "once":
            self._supervisor.end(agent, AgentStatus.FINISHED, "its recipient has finished")
            self._lifecycle.note_finished(agent)
        queue = mailbox.queue
        again = bool(queue) and queue[0].seq <= mailbox.wake_seq
        if again:
            notes.append(
                ("agent_mailbox_continue", agent.id, now, agent.request_id, agent.run, None)
            )
        elif agent.took > 0:
            if agent.run == 1:
                mailbox.shrink()
            notes.append(("mailbox_drained", agent.id, now, agent.request_id, agent.run, None))
        if agent.attached_to is not None or agent.retiring or agent in self._observer.watched:
            self._came_to_rest(agent)
        return again

    def _came_to_rest(self, agent: Agent) -> None:
        self._lifecycle.came_to_rest(agent)
        if agent in self._observer.watched:
            self._observer.run_ended(agent)
