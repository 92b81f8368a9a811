"""One agent in memory: its tree, its mailbox and where it is in its life.

Only an agent's own methods change it. Each marks it for the next commit, except those that say
that they run inside a turn, which has marked it already.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import (
    AgentProfile,
    AgentRole,
    AgentStatus,
    BudgetSpec,
    Constraints,
)
from jianmu_core.contracts.stores import Batch
from jianmu_core.runtime.engine import saving
from jianmu_core.runtime.engine.mail.mailbox import Mailbox
from jianmu_core.runtime.engine.surroundings import Surroundings
from jianmu_core.runtime.engine.timers import Timer
from jianmu_core.tree.nodes import FAILURE, Status
from jianmu_core.tree.runner import ReactiveRunner
from jianmu_core.tree.state.manager import StateManager

NO_NAMES: Any = frozenset()
_UNKNOWN_WAKE = -1.0


@dataclass(slots=True)
class OwedReply:
    """An ask that this agent has taken and not answered."""

    asker_id: str
    follows: int = 0
    """The ask under which the work for this one went on, when one turn served several."""
    answer: Any = None
    """A conversational agent's answer so far."""


class Cause(Protocol):
    """An agent or a message on whose behalf something happens."""

    request_id: str | None
    hops: int
    ask_seq: int


class Agent:
    """The runtime's side of one agent. Users get the smaller `AgentHost`."""

    __slots__ = (
        *("__weakref__", "_stored_wake", "_unsaved", "is_stored", "surroundings"),
        *("groups", "id", "mailbox", "number", "profile", "role", "runner", "state", "topics"),
        *("anonymous", "attached_to", "auto_mode", "ended", "error", "frozen", "kept_manual"),
        *("paused", "restarts", "retiring", "retry_at", "started_by_hand", "trigger"),
        *("ask_seq", "hops", "outcome", "owed", "request_id", "run", "running", "sent"),
        *("silent_runs", "start_due", "starter", "took", "unpriced", "usage", "wants_mail"),
        *("asking", "gated", "parked_at", "poll_delay", "waits_for_room"),
    )

    runner: ReactiveRunner

    def __init__(
        self, surroundings: Surroundings, profile: AgentProfile, number: int, state: StateManager
    ) -> None:
        self.surroundings = surroundings
        self.profile = profile
        self.id = profile.id
        self.number = number
        """Its place in the order of creation."""
        self.role: AgentRole | None = None
        self.trigger = "always"
        self.state = state
        self.mailbox = Mailbox()
        self.groups: set[str] = NO_NAMES
        self.topics: set[str] = NO_NAMES
        self.usage: Usage | None = None
        self.unpriced = False
        """The last model call that was charged to it reported no cost."""

        # Its life.
        self.attached_to: str | None = None
        self.auto_mode = surroundings.auto_start
        self.anonymous = self.started_by_hand = self.kept_manual = self.paused = False
        self.retiring = False
        """It has asked to be killed, which happens when its run ends."""
        self.ended: AgentStatus | None = None
        """HELD, FINISHED, FAILED or STOPPED."""
        self.error: Failure | None = None
        self.restarts = 0
        self.retry_at: float | None = None
        self.frozen: dict[str, Any] | None = None
        """The saved position of an agent whose tree is not built."""

        # Its current or last run.
        self.run = self.silent_runs = self.took = 0
        self.starter = 0
        """The `seq` of the message that started the run, if one did."""
        self.start_due = self.running = self.sent = False
        self.wants_mail = False
        """A tree with no `WaitMessage` is ready for its next message."""
        self.outcome: Status | None = None
        self.request_id: str | None = None
        self.hops = self.ask_seq = 0
        self.owed: dict[int, OwedReply] | None = None

        # Its schedule.
        self.gated = False
        """A pause, a hold, a backoff or a full mailbox keeps it from its next step."""
        self.parked_at = -1
        """The last `seq` that it had seen when it parked, or -1 if it is not parked."""
        self.poll_delay = 0.0
        self.asking: dict[int, str] | None = None
        self.waits_for_room: set[str] | None = None
        """The agents whose mailboxes it has overfilled."""

        # What the store has.
        self.is_stored = False
        self._unsaved: tuple[str, ...] = ("profile", "shape")
        self._stored_wake: float | None = None

    # Reading.

    @property
    def status(self) -> AgentStatus:
        """Where it is in its life."""
        if self.ended is not None:
            return self.ended
        if self.paused:
            return AgentStatus.PAUSED
        if self.running:
            return AgentStatus.RUNNING
        return AgentStatus.IDLE if self.run else AgentStatus.CREATED

    @property
    def is_due(self) -> bool:
        """Whether it could take a step now, without more mail, a timer or a decision."""
        if self.running:
            return self.parked_at < 0 or self.mailbox.wake_seq > self.parked_at
        return self.start_due or self.mailbox.has_waking_mail

    @property
    def has_mail(self) -> bool:
        """Whether any mail waits."""
        return bool(self.mailbox.queue)

    @property
    def takes_mail(self) -> bool:
        """Whether it will ever run again by itself."""
        return self.ended is None or self.ended is AgentStatus.HELD

    @property
    def has_work(self) -> bool:
        """Whether it is in a run, or about to begin one."""
        return self.takes_mail and (self.running or self.is_due)

    @property
    def serves_its_request(self) -> bool:
        """Whether its work is still for `request_id`. A service's idle loop is for nobody."""
        return bool(self.runner.hands) or (self.attached_to is not None and self.took <= 0)

    @property
    def own_request(self) -> str | None:
        """The request that it serves with no mail in hand: the one that spawned it, at first."""
        has_had_mail = self.took > 0 or (self.run > 1 and self.state.committed.history)
        return None if has_had_mail else self.request_id

    def timer_for(self, at: float) -> Timer:
        """A timer that says on whose behalf it waits, for when the agent is not in memory."""
        cause = (self.request_id, self.ask_seq) if self.serves_its_request else (None, 0)
        return Timer(self.id, at, *cause, self.attached_to)

    def spent(self) -> Usage:
        """What it and its descendants have spent so far."""
        total = Usage()
        if self.usage is not None:
            total.add(self.usage)
        return total

    def in_hand(self) -> list[Message]:
        """The messages that its run has taken."""
        return [message for _, hand in self.runner.hands for message in hand]

    def __repr__(self) -> str:
        return f"<agent {self.id!r} of role {self.profile.role!r}: {self.status}>"

    # Saving and loading.

    def mark(self) -> None:
        """Have its records written with the next commit."""
        journal = self.surroundings.journal
        if self not in journal.marked:
            if not self.runner.closed:
                journal.mark(self)
                # A user who kept its `AgentHost` may write its state after it was unloaded.
                self.surroundings.loaded[self.id] = self
        elif not journal.pending:
            journal.changed()

    def _mark_also(self, record: str) -> None:
        if record not in self._unsaved:
            self._unsaved += (record,)
        self.mark()

    def drain(self, batch: Batch) -> None:
        """Add its changed records to *batch*."""
        self._stored_wake = saving.save(self, self._unsaved, self._stored_wake, batch)
        self.is_stored, self._unsaved = True, ()

    def load(self, stored_profile: dict[str, Any], record: dict[str, Any]) -> None:
        """Take over what `drain` wrote, but for the position, which waits in `frozen`."""
        self.groups = set(stored_profile["groups"]) or NO_NAMES
        self.topics = set(stored_profile["topics"]) or NO_NAMES
        for key, name in saving.PLAIN_FIELDS.items():
            if key in record:
                setattr(self, name, record[key])
        self.auto_mode = self.started_by_hand or (
            self.surroundings.auto_start and not self.kept_manual
        )
        if record["status"] in (AgentStatus.FINISHED, AgentStatus.FAILED):
            self.ended = AgentStatus(record["status"])
        # A hold is not loaded, so that opening a session lets the agent try again.
        if "error" in record and record["status"] != AgentStatus.HELD:
            self.error = Failure(*record["error"])
        if "outcome" in record:
            self.outcome = Status(record["outcome"])
        if "usage" in record:
            self.usage = Usage(*record["usage"])
        if "owed" in record:
            self.owed = {seq: OwedReply(*rest) for seq, *rest in record["owed"]}
        self.parked_at = record.get("parked_at", -1)
        self.gated = bool(self.paused or self.ended or self.retry_at)
        self.frozen = {name: record[name] for name in saving.POSITION_FIELDS if name in record}
        self.is_stored, self._unsaved, self._stored_wake = True, (), _UNKNOWN_WAKE

    def install(self, runner: ReactiveRunner, role: AgentRole | None, history_limit: int) -> None:
        """Give it a tree. With no *role*, that only stands in for one that cannot be built."""
        self.runner, self.role = runner, role
        self.trigger = getattr(role, "trigger", None) or "always"
        runner.join(self, None if role is None or runner.conversational else history_limit)

    def thaw(self) -> None:
        """Put its newly built tree at the saved position."""
        saving.load_position(self.runner, self.mailbox, self.frozen or {})
        self.frozen = None

    def discard_position(self) -> None:
        """Forget a position that does not fit its new tree. The next mark saves this."""
        self.frozen = None
        self._unsaved += ("shape",)

    # Its life.

    def begin_life(self, cause: Cause | str, attached_to: str | None, anonymous: bool) -> None:
        """It has been spawned by *cause*, or by the request with that id."""
        if isinstance(cause, str):
            self.request_id = cause
        else:
            self.request_id, self.hops, self.ask_seq = cause.request_id, cause.hops, cause.ask_seq
        self.attached_to, self.anonymous = attached_to, anonymous
        self.start_due = self.trigger != "message"
        self.mark()

    def start_by_hand(self) -> None:
        """Let it run by itself, whatever the runtime's mode."""
        self.auto_mode = self.started_by_hand = True
        self._gate_changed()

    def set_paused(self, paused: bool) -> None:
        """Pause it, or undo that."""
        self.paused = paused
        self._gate_changed()

    def hold(self, failure: Failure) -> None:
        """Stop it where it is, with its mail."""
        self.ended, self.error = AgentStatus.HELD, failure
        self._gate_changed()

    def revive(self) -> None:
        """Let it run again after a hold, a failure or a preempt."""
        self.ended = self.error = self.retry_at = None
        self.restarts, self.parked_at = 0, -1
        self._gate_changed()

    def back_off(self, until: float) -> None:
        """Keep it from its next try until that Unix time."""
        self.restarts += 1
        self.retry_at = until
        self._gate_changed()

    def end_backoff(self) -> None:
        """The time for its next try has come."""
        self.retry_at = None
        self._gate_changed()

    def ask_to_be_killed(self) -> None:
        """It has killed itself from a task, whose step marks it and is finished first."""
        self.retiring = True

    def end(self, status: AgentStatus, error: Failure | None = None) -> None:
        """Take it out of service. That follows a turn, or ends in its removal."""
        self.ended, self.gated = status, True
        self.running = self.start_due = False
        self.retry_at = None
        if error is not None:
            self.error, self.outcome = error, FAILURE

    def set_member(self, kind: str, name: str, member: bool) -> None:
        """Join or leave a `"group"` or a `"topic"`."""
        names = (self.groups if kind == "group" else self.topics) or set()
        (names.add if member else names.discard)(name)
        if kind == "group":
            self.groups = names
        else:
            self.topics = names
        self._mark_also("profile")

    def set_budget(self, budget: BudgetSpec | None) -> None:
        """Replace its budget, and keep its sandbox."""
        ctx, metadata = self.runner.ctx, self.profile.metadata
        ctx.constraints = Constraints(budget, ctx.constraints and ctx.constraints.sandbox)
        sandbox = metadata.get("constraints", {}).get("sandbox")
        self.profile.budget, metadata["constraints"] = (
            budget,
            Constraints(budget, sandbox).to_dict(),
        )
        self._mark_also("profile")

    def charge(self, usage: Usage) -> None:
        """Add to what it and its descendants have spent."""
        if self.usage is None:
            self.usage = Usage()
        self.usage.add(usage)
        self.mark()

    def count_tool_call(self) -> None:
        """It or a descendant has called a tool."""
        total = self.usage = self.usage or Usage()
        total.tool_calls += 1
        self.mark()

    def count_model_call(self, usage: Usage) -> None:
        """It or a descendant has called a model."""
        total = self.usage = self.usage or Usage()
        total.model_calls += 1
        total.input_tokens += usage.input_tokens
        total.output_tokens += usage.output_tokens
        if usage.cost is not None:
            total.cost = (total.cost or 0.0) + usage.cost
        self.unpriced = usage.cost is None
        self.mark()

    def expect_price(self) -> None:
        """Its next model call may report a cost after all. That is not stored."""
        self.unpriced = False

    # Its run. A turn begins with one of the first two, whose mark covers all that the turn changes.

    def begin_run(self, first_seq: int) -> None:
        """Start a run, for the message *first_seq* unless one was due anyway."""
        self.run += 1
        self.running = True
        self.starter = 0 if self.start_due else first_seq
        self.start_due = self.sent = False
        self.took = 0
        self.mark()

    def continue_run(self) -> None:
        """Start a turn in the middle of a run."""
        self.parked_at, self.wants_mail = -1, False
        self.mark()

    def abandon_run(self, and_start: bool) -> None:
        """Drop the run, whose mail has gone back. A preempt marks it by reviving it."""
        was_for_mail = self.running and self.starter and self.mailbox.has_waking_mail
        self.running = self.wants_mail = False
        self.poll_delay = 0.0
        self.start_due = and_start and self.trigger != "message" and not was_for_mail

    def forget_outcome(self) -> None:
        """Its last run no longer counts. A preempt marks it by reviving it."""
        self.outcome = None

    def end_tick(self) -> None:
        """Its tree is still RUNNING."""
        self.wants_mail = not (self.runner.waits_for_mail or self.runner.tasks)

    def park(self, seen_seq: int, poll_delay: float) -> None:
        """Wait for mail above *seen_seq*, a task or a timer."""
        self.parked_at, self.poll_delay = seen_seq, poll_delay

    def end_run(self, status: Status, error: Failure | None) -> None:
        """Its tree has come to SUCCESS or FAILURE."""
        self.running = self.wants_mail = False
        self.outcome, self.error = status, error
        self.restarts = self.silent_runs = 0
        self.poll_delay = 0.0

    def note_error(self, error: Failure) -> None:
        """A node has raised, or its run has failed, and it is due another try."""
        self.error, self.parked_at = error, -1

    def count_silent_run(self) -> None:
        """Its run took mail and sent none."""
        self.silent_runs += 1

    def note_handled(self) -> None:
        """It is done with a message, which is the sign of health in a run that loops for ever."""
        self.restarts = 0

    def note_sent(self) -> None:
        """Its run has sent a message. That is part of a turn or of a recorded call."""
        self.sent = True

    def note_taken(self, message: Message) -> None:
        """Its run has taken a message, and serves that message's request from now on."""
        self.took += 1
        self.request_id, self.ask_seq = message.request_id, message.ask_seq
        if message.hops > self.hops or not self.runner.hands:
            self.hops = message.hops

    def put_back(self, messages: list[Message]) -> None:
        """These messages were taken but not handled."""
        for message in messages:
            self.mailbox.put_back(message)
        self.took -= len(messages)
        self.runner.note_state_changed()

    # Its mail and its asks.

    def receive(self, message: Message, wakes: bool) -> None:
        """Add a message to its mailbox."""
        self.mailbox.add(message, wakes)
        # A broadcast's recipients are mostly marked already, and its event asks for the commit.
        if self not in self.surroundings.journal.marked:
            self.mark()

    def drop_mail(self, seq: int) -> None:
        """A message that has left its queue or its hand will not be handled."""
        self.mailbox.forget(seq)
        self.settle_debt(seq)

    def owe(self, request: Message) -> None:
        """It has taken an ask, inside a turn or a recorded call."""
        if self.owed is None:
            self.owed = {}
        self.owed[request.seq] = OwedReply(request.sender_id or "")

    def offer(self, seq: int, answer: Any) -> None:
        """Keep an answer so far, inside a turn or a recorded call."""
        owed = (self.owed or {})[seq]
        owed.answer, owed.follows = answer, self.ask_seq

    def settle_debt(self, seq: int) -> None:
        """It no longer owes a reply to the ask *seq*."""
        if self.owed:
            self.owed.pop(seq, None)
            self.owed = self.owed or None
        self.mark()

    def start_asking(self, seq: int, target_id: str) -> None:
        """It waits for the reply to *seq* from that agent. Its call is what stores this."""
        self.asking = self.asking or {}
        self.asking[seq] = target_id

    def stop_asking(self, seq: int) -> None:
        """It no longer waits for that reply."""
        if self.asking:
            self.asking.pop(seq, None)

    # Its schedule.

    def wake(self, and_start: bool = False) -> None:
        """Let its quiet mail count. If it is at rest with none, start a run if *and_start*."""
        if self.mailbox.queue:
            self.mailbox.wake_all()
        elif and_start and not self.running and self.trigger != "message":
            self.start_due = True
        self.parked_at = -1
        self.runner.note_state_changed()
        self.mark()

    def note_bounce(self, reason: str) -> None:
        """A message that this run sent has become a dead letter."""
        self.runner.note_bounce(reason)
        self.parked_at = -1
        self.mark()

    def signal(self) -> None:
        """Have its tree ticked, if it is in a run. What called for that is stored, or recurs."""
        if self.running:
            self.parked_at = -1
            self.surroundings.scheduler.schedule(self)

    def set_waiting_for_room(self, owner_id: str, waiting: bool) -> None:
        """It has overfilled that agent's mailbox, or need no longer wait for it."""
        others = (self.waits_for_room or set()) - {owner_id}
        self.waits_for_room = (others | {owner_id} if waiting else others) or None
        self._gate_changed()

    def _gate_changed(self) -> None:
        self.gated = bool(self.paused or self.ended or self.retry_at or self.waits_for_room)
        self.surroundings.scheduler.gate_changed(self)
        self.mark()
