"""What happens when a node raises or a run fails: retry, dead letter, hold or give up."""

from __future__ import annotations

import logging
import time
import traceback

from py_trees.behaviour import Behaviour

from jianmu_core.contracts.errors import BudgetExceededError, HaltError
from jianmu_core.contracts.failures import Failure, describe_error
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.contracts.values import json_value
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.mail.asks import Asks
from jianmu_core.runtime.engine.mail.backpressure import Backpressure
from jianmu_core.runtime.engine.mail.dead_letters import DeadLetters
from jianmu_core.runtime.engine.mail.post import Post
from jianmu_core.runtime.engine.observer import Relay
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.nodes import FAILURE, Status

_MAX_DOUBLINGS = 64

logger = logging.getLogger("jianmu")


class Supervisor:
    """Applies the restart policy."""

    def __init__(
        self,
        options: RuntimeOptions,
        journal: Journal,
        lifetime: Lifetime,
        directory: Directory,
        scheduler: Scheduler,
        post: Post,
        asks: Asks,
        dead_letters: DeadLetters,
        backpressure: Backpressure,
        observer: Relay,
    ) -> None:
        self._options, self._journal, self._lifetime = options, journal, lifetime
        self._directory, self._scheduler, self._post = directory, scheduler, post
        self._asks, self._dead_letters = asks, dead_letters
        self._backpressure, self._observer = backpressure, observer
        self.held: dict[Agent, None] = {}

    def node_raised(self, agent: Agent, error: Exception) -> None:
        """Treat an exception as a small crash: the agent continues at that node, or gives up."""
        node = agent.runner.failed_node or agent.runner.root
        kind, described = Failure.of(error)
        failure = Failure(kind, agent.runner.conceal(described))
        text = f"node {node.name!r} raised {failure.text}"
        detail = {"node": node.name, "error": failure.text, "type": type(error).__name__}
        self._journal.emit("agent_error", agent, detail)
        agent.note_error(Failure("RunFailedError", text))
        # A helper that has spent its own allowance fails, so that its parent hears and goes on.
        own_allowance = isinstance(error, BudgetExceededError) and error.agent_id == agent.id
        if own_allowance and agent.profile.parent_id is not None:
            self._fail(agent, failure)
        elif isinstance(error, HaltError):
            self.hold(agent, failure)
        else:
            self._count_failure(agent, node, text, error)

    def repeats(self, agent: Agent, status: Status) -> bool:
        """Start a run that has just ended again, if an option asks for that."""
        if status is FAILURE and self._options.restart_policy == "always":
            agent.note_error(failure := failure_of_run(agent))
            self._count_failure(agent, None, failure.text, None)
            return True
        is_silent = agent.took and not agent.sent
        if is_silent and agent.silent_runs < self._options.same_run_no_send_retries:
            agent.count_silent_run()
            self._journal.emit("agent_no_send_after_incoming", agent, {"retry": agent.silent_runs})
            self.start_over(agent)
            return True
        return False

    def _count_failure(
        self, agent: Agent, node: Behaviour | None, text: str, error: Exception | None
    ) -> None:
        """Count against the message in hand and the agent. With no *node*, the whole run failed."""
        options = self._options
        hand = agent.runner.last_hand(node)
        failures = agent.mailbox.count_failure(hand[1][-1].seq) if hand else 0
        if options.restart_policy != "never" and failures >= options.delivery_max_failures:
            self._log(logging.WARNING, agent, "gave up on a message", text, error)
            self._give_up_message(agent, node, f"handling it failed {failures} times: {text}")
        elif options.restart_policy == "never" or agent.restarts >= options.max_restarts:
            self._log(logging.WARNING, agent, "failed", text, error)
            self._fail(agent, Failure("RunFailedError", text))
        else:
            self._log(logging.INFO, agent, "will try again", text, error)
            if node is None:
                self.start_over(agent)
            self._back_off(agent, text)

    def _log(self, level: int, agent: Agent, what: str, why: str, error: Exception | None) -> None:
        if error is not None and logger.isEnabledFor(level):
            trace = "".join(traceback.format_exception(error))
            if (concealed := agent.runner.conceal(trace)) != trace:
                # A handler would format the exception itself, secrets and all.
                why, error = f"{why}\n{concealed}", None
        line = f"Agent %r {what}, in session %r: %s"
        logger.log(level, line, agent.id, self._lifetime.session_id, why, exc_info=error)

    def _give_up_message(self, agent: Agent, node: Behaviour | None, reason: str) -> None:
        holder, hand = agent.runner.last_hand(node) or (None, [])
        self._dead_letters.bury(agent, hand.pop(), reason)
        agent.note_handled()
        if node is not None and agent.runner.rewind(holder, node):
            return
        self.start_over(agent, and_start=False)
        agent.end_run(FAILURE, agent.error)
        agent.runner.show_failure()
        self._journal.emit("agent_run_completed", agent, FAILURE)

    def start_over(self, agent: Agent, and_start: bool = True) -> None:
        """Abandon the current run. Its mail goes back, and a new run starts."""
        agent.runner.reset()
        agent.abandon_run(and_start)
        self._scheduler.withdraw(agent)

    def _back_off(self, agent: Agent, cause: str) -> None:
        options = self._options
        doubled = options.restart_backoff * 2 ** min(agent.restarts, _MAX_DOUBLINGS)
        delay = min(doubled, options.restart_backoff_max)
        agent.back_off(until := time.time() + delay)
        self._scheduler.set_timer(agent, until)
        detail = {"delay": delay, "restart_count": agent.restarts, "error": cause}
        self._journal.emit("agent_restart_scheduled", agent, detail)

    def restart(self, agent: Agent) -> None:
        """The backoff is over."""
        agent.end_backoff()
        self._journal.emit("agent_restarted", agent, {"restart_count": agent.restarts})

    def hold(self, agent: Agent, failure: Failure) -> None:
        """Stop the agent where it is, with its mail, until the cause is fixed."""
        if not self._lifetime.closing:
            self._log(logging.WARNING, agent, "is held", failure.text, None)
        agent.hold(failure)
        self.held[agent] = None
        self._observer.held(agent)

    def release(self, agent: Agent) -> None:
        """Let a held or failed agent run again."""
        self.held.pop(agent, None)
        agent.revive()

    def _fail(self, agent: Agent, failure: Failure) -> None:
        """Give up on the agent. Only `preempt_agent` starts it again."""
        self.end(agent, AgentStatus.FAILED, f"its recipient failed: {failure.text}", failure)
        agent.runner.show_failure()
        self._journal.emit("agent_failed", agent, {"error": failure.text})
        if (parent := self._directory.find(agent.profile.parent_id)) is not None:
            self._tell_of_failure(parent, agent, failure)

    def _tell_of_failure(self, parent: Agent, child: Agent, failure: Failure) -> None:
        text = f"Agent {child.id} of role {child.profile.role} failed: {failure.text}"
        self._dead_letters.tell(parent, text, child)

    def report_task(self, agent: Agent) -> None:
        """Plain code has ended its task with no word, and a model may be waiting for one."""
        parent = self._directory.find(agent.attached_to)
        if parent is None or not parent.runner.conversational or agent.runner.conversational:
            return
        if agent.error is not None:
            self._tell_of_failure(parent, agent, agent.error)
        elif parent.takes_mail and (output := agent.state.get("output")) is not None:
            # Middleware may refuse it, as it may any message.
            try:
                content = json_value(output, "The message")
                self._post.send(agent, content, parent.id, metadata={"answer": True})
            except Exception as error:
                text = f"The output of agent {agent.id} was refused: {describe_error(error)}"
                self._dead_letters.tell(parent, text, agent)

    def end(
        self, agent: Agent, status: AgentStatus, reason: str, error: Failure | None = None
    ) -> None:
        """Take an agent out of service. Its mail becomes dead letters, for *reason*."""
        agent.end(status, error)
        if status is not AgentStatus.FINISHED:
            agent.runner.reset()
        agent.runner.shut_down()
        while (message := agent.mailbox.take_first()) is not None:
            self._dead_letters.bury(agent, message, reason)
        if agent.owed and status is not AgentStatus.FINISHED:
            self._asks.drop_owed(agent, reason)
        if agent.mailbox.room_waiters:
            self._backpressure.check(agent.mailbox, agent.id)
        self._scheduler.withdraw(agent)
        self.held.pop(agent, None)


def failure_of_run(agent: Agent) -> Failure:
    """Why the agent's run ended in FAILURE."""
    node = agent.runner.root.tip() or agent.runner.root
    feedback = f": {agent.runner.conceal(node.feedback_message)}" if node.feedback_message else ""
    return Failure("RunFailedError", f"its run ended in FAILURE at node {node.name!r}{feedback}")
