"""The nodes that wait."""

from __future__ import annotations

import time
from typing import Any

from py_trees.behaviour import Behaviour
from py_trees.composites import Parallel, Sequence
from py_trees.decorators import Decorator

from jianmu_core.contracts.errors import ConfigError
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.nodes import FAILURE, INVALID, RUNNING, SUCCESS, Node, Status
from jianmu_core.tree.protocols import Match, Runner


class WaitForever(Node):
    """Always RUNNING: it keeps its agent resident, at no cost, until a preempt or a kill."""

    polled = False

    def update(self) -> Status:
        return RUNNING


class WaitMessage(Node):
    """Takes the next message, and leaves it in `ctx.message` for the nodes after it.

    With *match*, it takes only mail that the predicate accepts, and with *count* it gathers
    several. It fails after *timeout* seconds, or when a message that this run sent directly has
    become a dead letter.
    """

    polled = False
    waits_for_mail = True

    def __init__(
        self,
        name: str | None = None,
        *,
        timeout: float | None = None,
        match: Match | None = None,
        count: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(name, **options)
        if count < 1:
            raise ConfigError(f"WaitMessage's count must be 1 or more, not {count}.")
        if timeout is not None and not timeout >= 0:
            raise ConfigError(f"WaitMessage's timeout must be 0 or more, not {timeout}.")
        self.timeout = timeout
        self.match = match
        self.count = count
        self.taken_mail = None
        self.passed_over = 0
        """The `seq` up to which *match* has refused all mail during this wait."""

    def update(self) -> Status:
        runner, hand = self.tree_runner, self.taken_mail
        assert runner is not None
        if self.status is not RUNNING:
            if hand is not None:
                if len(hand) == self.count and self not in runner.unread and self._is_rechecked():
                    return SUCCESS
                runner.release(self)
                hand = None
            self.passed_over = 0
            if self.timeout is not None:
                self.tick_at = time.time() + self.timeout
        agent = runner.agent
        take = agent.surroundings.post.take
        while (message := take(agent, self.match, self.passed_over)) is not None:
            if hand is None:
                hand = self.taken_mail = [message]
                runner.hold(self, hand)
            else:
                hand.append(message)
                runner.note_progress()
            if (frame := CURRENT.get()) is not None and (
                frame.request_id or type(message.request_id) is not str
            ):
                frame.serve(message.request_id)
            if len(hand) == self.count:
                return SUCCESS
            self.passed_over = message.seq
        return self._keep_waiting()

    def _keep_waiting(self) -> Status:
        runner = self.tree_runner
        assert runner is not None
        timed_out = self.tick_at is not None and time.time() >= self.tick_at
        if timed_out or runner.bounced is not None:
            self.feedback_message = runner.bounced or f"no message within {self.timeout} s"
            runner.clear_bounce()
            if self.taken_mail:
                runner.leave_unread(self, f"the gather at node {self.name!r} was never completed")
            return FAILURE
        if self.match is not None:
            self.passed_over = runner.agent.surroundings.post.visible_seq
        return RUNNING

    def stop(self, new_status: Status = INVALID) -> None:
        runner = self.tree_runner
        if new_status is INVALID and self.taken_mail is not None and runner is not None:
            self._let_go(runner)
        self.terminate(new_status)
        self.status = new_status

    def _let_go(self, runner: Runner) -> None:
        if self.status is RUNNING:
            # No node has seen a half-finished gather.
            runner.put_back(self)
        elif self._is_rechecked():
            return
        elif self.status is SUCCESS and isinstance(self._nearest_running()[0], Sequence):
            # The nodes after it were cut short. A fallback may yet take the message over.
            runner.leave_unread(self, f"the nodes after {self.name!r} were interrupted")
        else:
            runner.release(self)

    def pass_has_ended(self) -> bool:
        """Whether it took its mail in a pass of a loop that has ended since."""
        return self.status is SUCCESS and isinstance(self._nearest_running()[0], Decorator)

    def _nearest_running(self) -> tuple[Behaviour | None, Behaviour, bool]:
        """The nearest RUNNING ancestor, its child, and whether only decorators lie between."""
        child: Behaviour = self
        only_decorated = True
        while (parent := child.parent) is not None and parent.status is not RUNNING:
            only_decorated = only_decorated and len(parent.children) == 1
            child = parent
        return parent, child, only_decorated

    def _is_rechecked(self) -> bool:
        """Whether a composite is only going over this node again while a sibling is RUNNING."""
        parent, child, only_decorated = self._nearest_running()
        if isinstance(parent, Sequence):
            return not parent.memory and parent.current_child is child
        return isinstance(parent, Parallel) and parent.current_child is not None and only_decorated
