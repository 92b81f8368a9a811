"""What happens when a node raises or a run fails: retry, dead letter, hold or give up."""

from __future__ import annotations

import logging
import time
import traceback
from typing import TYPE_CHECKING

from py_trees.behaviour import Behaviour

from jianmu_core.contracts.errors import BudgetExceededError, HaltError
from jianmu_core.contracts.failures import Failure, describe_error
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.tree import position
from jianmu_core.tree.nodes import FAILURE, Status
from jianmu_core.tree.waiting import WaitMessage

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

_MAX_DOUBLINGS = 64

logger = logging.getLogger("jianmu")


class Supervisor:
    """Applies the restart policy."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._options = session.options
        self._journal = session.journal

    def node_raised(self, host: Host, error: Exception) -> None:
        """Treat an exception as a small crash: the agent continues at that node, or gives up."""
        node = host.runner.failed_node or host.runner.root
        conceal = host.runner.ctx.conceal
        described = conceal(describe_error(error))
        failure = Failure(Failure.of(error).kind, conceal(Failure.of(error).text))
        text = f"node {node.name!r} raised {described}"
        detail = {"node": node.name, "error": described, "type": type(error).__name__}
        self._journal.emit("agent_error", host, detail)
        host.parked_at = -1
        # A helper that has spent its own allowance fails, so that its parent hears and goes on.
        own_allowance = isinstance(error, BudgetExceededError) and error.agent_id == host.id
        if own_allowance and host.profile.parent_id is not None:
            self.fail(host, failure)
        elif isinstance(error, HaltError):
            self.hold(host, failure)
        else:
            self._count_failure(host, node, text, error)

    def repeats(self, host: Host, status: Status) -> bool:
        """Start a run that has just ended again, if an option asks for that."""
        if status is FAILURE and self._options.restart_policy == "always":
            self._count_failure(host, None, _failure_text(host), None)
            return True
        if (
            host.took
            and not host.sent
            and host.silent_runs < self._options.same_run_no_send_retries
        ):
            host.silent_runs += 1
            self._journal.emit("agent_no_send_after_incoming", host, {"retry": host.silent_runs})
            self.start_over(host)
            return True
        return False

    def note_failure(self, host: Host) -> None:
        """Keep the reason for a run's FAILURE."""
        host.error = Failure("RunFailedError", _failure_text(host))

    def _count_failure(
        self, host: Host, node: Behaviour | None, text: str, error: Exception | None
    ) -> None:
        """Count against the message in hand and the agent. With no *node*, the whole run failed."""
        options = self._options
        host.error = Failure("RunFailedError", text)
        hand = host.runner.last_hand(node)
        failures = host.mailbox.count_failure(hand[1][-1].seq) if hand else 0
        if options.restart_policy != "never" and failures >= options.delivery_max_failures:
            self._log(logging.WARNING, host, "gave up on a message", text, error)
            self._give_up_message(host, node, f"handling it failed {failures} times: {text}")
        elif options.restart_policy == "never" or host.restarts >= options.max_restarts:
            self._log(logging.WARNING, host, "failed", text, error)
            self.fail(host, host.error)
        else:
            self._log(logging.INFO, host, "will try again", text, error)
            if node is None:
                self.start_over(host)
            self._back_off(host)

    def _log(self, level: int, host: Host, what: str, why: str, error: Exception | None) -> None:
        if error is not None and logger.isEnabledFor(level):
            trace = "".join(traceback.format_exception(error))
            if (concealed := host.runner.ctx.conceal(trace)) != trace:
                # A handler would format the exception itself, secrets and all.
                why, error = f"{why}\n{concealed}", None
        line = f"Agent %r {what}, in session %r: %s"
        logger.log(level, line, host.id, self._session.id, why, exc_info=error)

    def _give_up_message(self, host: Host, node: Behaviour | None, reason: str) -> None:
        runner = host.runner
        holder, hand = runner.last_hand(node) or (None, [])
        self._session.dead_letters.bury(host, hand.pop(), reason)
        host.restarts = 0
        if isinstance(holder, WaitMessage) and node is not None:
            runner.put_back(holder)
            try:
                position.rewind(holder, node)
            except Exception:
                logger.exception("A node of agent %r raised while it was being stopped.", host.id)
            else:
                if runner.look_back is not None:
                    runner.look_back.rewind(holder.tree_index, getattr(node, "tree_index", -1))
                runner.drop_record(getattr(node, "tree_index", -1))
                return
        self.start_over(host)
        host.start_due = False
        host.outcome = runner.root.status = FAILURE
        self._journal.emit("agent_run_completed", host, FAILURE)
        if host.attached_to is not None:
            self._session.lifecycle.came_to_rest(host)
        if host.watched:
            self._session.watch.run_ended(host)

    def start_over(self, host: Host) -> None:
        """Abandon the current run. Its mail goes back, and a new run starts."""
        started_by_mail = host.running and host.starter
        host.runner.reset()
        host.running = host.hungry = False
        host.poll_delay = 0.0
        host.start_due = host.trigger != "message" and not (
            started_by_mail and host.has_waking_mail
        )
        self._session.scheduler.withdraw(host)

    def _back_off(self, host: Host) -> None:
        options = self._options
        doubled = options.restart_backoff * 2 ** min(host.restarts, _MAX_DOUBLINGS)
        delay = min(doubled, options.restart_backoff_max)
        host.restarts += 1
        host.retry_at = time.time() + delay
        self._session.scheduler.set_timer(host, host.retry_at)
        cause = host.error.text if host.error else None
        detail = {"delay": delay, "restart_count": host.restarts, "error": cause}
        self._journal.emit("agent_restart_scheduled", host, detail)
        host.refresh_gate()

    def restart(self, host: Host) -> None:
        """The backoff is over."""
        host.retry_at = None
        self._journal.emit("agent_restarted", host, {"restart_count": host.restarts})
        host.refresh_gate()

    def hold(self, host: Host, failure: Failure) -> None:
        """Stop the agent where it is, with its mail, until the cause is fixed."""
        if not (self._session.stopped or self._session.closing):
            self._log(logging.WARNING, host, "is held", failure.text, None)
        host.ended = AgentStatus.HELD
        host.error = failure
        host.refresh_gate()
        self._session.watch.note_held(host)

    def release(self, host: Host) -> None:
        """Let a held or failed agent run again."""
        host.ended = host.error = host.retry_at = None
        host.restarts = 0
        self._session.watch.held.pop(host, None)
        host.refresh_gate()

    def fail(self, host: Host, failure: Failure) -> None:
        """Give up on the agent. Only `preempt_agent` starts it again."""
        host.error = failure
        self.end(host, AgentStatus.FAILED, f"its recipient failed: {failure.text}")
        host.outcome = host.runner.root.status = FAILURE
        self._journal.emit("agent_failed", host, {"error": failure.text})
        parent = self._session.directory.find(host.profile.parent_id)
        if parent is not None:
            text = f"Agent {host.id} of role {host.profile.role} failed: {failure.text}"
            self._session.dead_letters.tell(parent, text, host)

    def report_task(self, host: Host) -> None:
        """Plain code has ended its task with no word, and a model may be waiting for one."""
        parent = self._session.directory.find(host.attached_to)
        if parent is None or not parent.runner.conversational or host.runner.conversational:
            return
        if host.error is not None:
            text = f"Agent {host.id} of role {host.profile.role} failed: {host.error.text}"
            self._session.dead_letters.tell(parent, text, host)
        elif parent.takes_mail and (output := host.state.get("output")) is not None:
            # Middleware may refuse it, as it may any message.
            try:
                host.send(output, parent.id, None, None, {"answer": True})
            except Exception as error:
                text = f"The output of agent {host.id} was refused: {describe_error(error)}"
                self._session.dead_letters.tell(parent, text, host)

    def finish(self, host: Host) -> None:
        """A role that runs once has succeeded."""
        self.end(host, AgentStatus.FINISHED, "its recipient has finished")
        self._session.lifecycle.note_finished(host)

    def end(self, host: Host, status: AgentStatus, reason: str) -> None:
        """Take an agent out of service. Its mail becomes dead letters, for *reason*."""
        session = self._session
        host.ended = status
        host.gated = True
        host.running = host.start_due = False
        host.retry_at = None
        if status is not AgentStatus.FINISHED:
            host.runner.reset()
        host.runner.shut_down()
        while host.mailbox.queue:
            session.dead_letters.bury(host, host.mailbox.queue.popleft(), reason)
        if host.owed and status is not AgentStatus.FINISHED:
            session.asks.drop_owed(host, reason)
        if host.mailbox.room_waiters:
            session.room.check(host.mailbox, host.id)
        session.scheduler.withdraw(host)
        session.watch.held.pop(host, None)
        if host.attached_to is not None and status is not AgentStatus.FINISHED:
            session.lifecycle.came_to_rest(host)
        if host.watched:
            session.watch.run_ended(host)


def _failure_text(host: Host) -> str:
    node = host.runner.root.tip() or host.runner.root
    feedback = (
        f": {host.runner.ctx.conceal(node.feedback_message)}" if node.feedback_message else ""
    )
    return f"its run ended in FAILURE at node {node.name!r}{feedback}"
