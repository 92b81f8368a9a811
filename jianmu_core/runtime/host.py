"""One agent in memory: its tree, its mailbox and where it is in its life."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import AgentProfile, AgentRole, AgentStatus
from jianmu_core.runtime.mailbox import Mailbox
from jianmu_core.runtime.timers import Timer
from jianmu_core.tree.agent import Calls, Match
from jianmu_core.tree.nodes import Status
from jianmu_core.tree.replay.pacer import Pacer
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.runner import ReactiveRunner
from jianmu_core.tree.state import StateManager
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session

NO_NAMES: Any = frozenset()


@dataclass(slots=True)
class OwedReply:
    """An ask that this agent has taken and not answered."""

    asker_id: str
    follows: int = 0
    """The ask under which the work for this one went on, when one turn served several."""
    answer: Any = None
    """A conversational agent's answer so far."""


class Host:
    """What `get_host` returns. Its attributes are for reading; `state` may be written."""

    __slots__ = (
        "__weakref__",
        "anonymous",
        "ask_seq",
        "asking",
        "attached_to",
        "auto_mode",
        "crowded",
        "ended",
        "error",
        "frozen",
        "gate_waiters",
        "gated",
        "groups",
        "hops",
        "hungry",
        "id",
        "is_stored",
        "mailbox",
        "number",
        "outcome",
        "owed",
        "parked_at",
        "paused",
        "poll_delay",
        "profile",
        "queued",
        "request_id",
        "restarts",
        "retiring",
        "retry_at",
        "role",
        "run",
        "runner",
        "running",
        "sent",
        "session",
        "silent_runs",
        "start_due",
        "started_by_hand",
        "starter",
        "state",
        "stored_wake",
        "took",
        "topics",
        "trigger",
        "unpriced",
        "unsaved",
        "usage",
        "watched",
    )

    runner: ReactiveRunner
    state: StateManager
    trigger: str

    def __init__(self, session: Session, profile: AgentProfile, number: int) -> None:
        self.session = session
        self.profile = profile
        self.id = profile.id
        self.number = number
        """Its place in the order of creation."""
        self.role: AgentRole | None = None
        self.mailbox = Mailbox()
        self.groups: set[str] = NO_NAMES
        self.topics: set[str] = NO_NAMES
        self.attached_to: str | None = None
        self.usage: Usage | None = None
        self.unpriced = False
        """The last model call that was charged to it reported no cost."""

        # Its life.
        self.auto_mode = session.options.auto_start
        self.anonymous = self.started_by_hand = self.paused = False
        self.retiring = False
        """It has asked to be killed, which happens when its run ends."""
        self.ended: AgentStatus | None = None
        """HELD, FINISHED, FAILED or STOPPED."""
        self.error: Failure | None = None
        self.restarts = 0
        self.retry_at: float | None = None
        self.frozen: dict[str, Any] | None = None
        """The saved position of an agent whose tree cannot be built."""

        # Its current or last run.
        self.run = self.silent_runs = self.took = self.starter = 0
        self.start_due = self.running = self.sent = False
        self.hungry = False
        """A tree with no `WaitMessage` is ready for its next message."""
        self.outcome: Status | None = None
        self.request_id: str | None = None
        self.hops = self.ask_seq = 0
        self.owed: dict[int, OwedReply] | None = None

        # Scheduling.
        self.queued = self.gated = self.watched = False
        self.parked_at = -1
        """The last `seq` that it had seen when it parked, or -1 if it is not parked."""
        self.poll_delay = 0.0
        self.asking: dict[int, str] | None = None
        self.crowded: set[str] | None = None
        """The agents in whose mailboxes it waits for room."""
        self.gate_waiters: list[Any] | None = None

        # What the store has.
        self.is_stored = False
        self.unsaved: tuple[str, ...] = ("profile", "shape")
        self.stored_wake: float | None = None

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
    def task(self) -> asyncio.Future[Status | None]:
        """Resolves to the tree's status when a run ends with no mail waiting."""
        return self.session.watch.next_rest(self)

    @property
    def has_waking_mail(self) -> bool:
        """Whether it has mail, committed or not, that is a reason to run."""
        queue = self.mailbox.queue
        return bool(queue) and queue[0].seq <= self.mailbox.wake_seq

    @property
    def is_due(self) -> bool:
        """Whether it has work that no mail, timer or decision has yet to bring."""
        if self.running:
            return self.parked_at < 0 or self.mailbox.wake_seq > self.parked_at
        return self.start_due or self.has_waking_mail

    @property
    def takes_mail(self) -> bool:
        """Whether it will ever run again by itself."""
        return self.ended is None or self.ended is AgentStatus.HELD

    @property
    def serves_its_request(self) -> bool:
        """Whether its work is still for `request_id`. A service's idle loop is for nobody."""
        return bool(self.runner.hands) or (self.attached_to is not None and self.took <= 0)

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

    def touch_profile(self) -> None:
        """Have the record of its profile and memberships written again."""
        if "profile" not in self.unsaved:
            self.unsaved += ("profile",)
        self.touch()

    def refresh_gate(self) -> None:
        """Work out whether it may take its next step, and if so let it."""
        self.gated = bool(self.paused or self.ended or self.retry_at or self.crowded)
        scheduler = self.session.scheduler
        if not self.gated:
            scheduler.wake_all(self.gate_waiters)
        if self.is_due or (self.gated and self.running):
            scheduler.schedule(self)
        elif not self.runner.tasks:
            scheduler.set_engaged(self, False)
        self.touch()

    # The rest is what the tree needs from its agent.

    @property
    def calls(self) -> Calls:
        return self.session.calls

    @property
    def visible_seq(self) -> int:
        return self.session.journal.visible_seq

    @property
    def pacer(self) -> Pacer:
        return self.session.pacer

    @property
    def is_screened(self) -> bool:
        return self.session.extensions.is_screened

    @property
    def own_request(self) -> str | None:
        has_had_mail = self.took > 0 or (self.run > 1 and self.state.committed.history)
        return None if has_had_mail else self.request_id

    def new_id(self) -> str:
        return self.session.options.id_factory()

    def touch(self) -> None:
        journal = self.session.journal
        if self not in journal.hosts and not self.runner.closed:
            journal.hosts[self] = None
            # A user who kept this host may write its state after it was unloaded.
            self.session.directory.loaded[self.id] = self
        if not journal.pending:
            journal.changed()

    def signal(self) -> None:
        if self.running:
            self.parked_at = -1
            self.session.scheduler.schedule(self)

    def task_changed(self, frame: TaskFrame) -> None:
        self.session.scheduler.task_changed(self, frame)

    def forget(self, record: CallRecord) -> None:
        self.session.records.forget(self, record)

    def has_mail(self) -> bool:
        return bool(self.mailbox.queue)

    def take(self, match: Match | None = None, after: int = 0) -> Message | None:
        mailbox, session = self.mailbox, self.session
        queue, journal = mailbox.queue, session.journal
        if not queue or queue[0].seq > journal.visible_seq:
            return None
        message = queue.popleft() if match is None else session.router.pick(self, match, after)
        if message is None:
            return None
        seq = message.seq
        self.took += 1
        self.request_id = message.request_id
        self.ask_seq = message.ask_seq
        if message.hops > self.hops or not self.runner.hands:
            self.hops = message.hops
        if not (mailbox.failures and seq in mailbox.failures):
            if session.shapes_history:
                session.router.shape_history(self)
            self.state.committed.remember(message)
            note = ("message_received", self.id, time.time(), self.request_id, self.run, message)
            journal.notes.append(note)
            if message.ask_seq == seq:
                if self.owed is None:
                    self.owed = {}
                self.owed[seq] = OwedReply(message.sender_id or "")
        if mailbox.room_waiters:
            session.room.check(mailbox, self.id)
        return message

    def release(self, messages: list[Message], why_unread: str | None) -> None:
        if why_unread is not None:
            for message in messages:
                self.session.dead_letters.bury(self, message, why_unread)
            return
        # In a run that loops over its mail for ever, a handled message is the sign of health.
        self.restarts = 0
        for message in messages:
            self.mailbox.forget(message.seq)
            if self.owed and message.seq in self.owed:
                self.session.asks.handled(self, message.seq)

    def put_back(self, messages: list[Message]) -> None:
        for message in messages:
            self.mailbox.put_back(message)
        self.took -= len(messages)
        self.runner.state_changed = True

    def send(
        self,
        content: Any,
        to_agent_id: str | None,
        group_id: str | None,
        topic: str | None,
        metadata: dict[str, Any] | None = None,
        sender_id: str | None = None,
        is_stored_form: bool = False,
    ) -> int:
        router = self.session.router
        message = router.compose(
            self,
            sender_id or self.id,
            content,
            to_agent_id,
            group_id,
            topic,
            metadata,
            is_stored_form,
        )
        if self.owed and to_agent_id and message.sender_id == self.id:
            message.reply_to = self.session.asks.owed_to(self, to_agent_id)
            for holder, hand in self.runner.hands if self.runner.unread else ():
                if any(each.seq == message.reply_to for each in hand):
                    self.runner.unread.pop(holder, None)  # type: ignore[arg-type]
        router.post(self, message)
        return message.seq

    def reply(self, request: Message, content: Any) -> int:
        router = self.session.router
        message = router.compose(self, self.id, content, request.sender_id, None, None, None, True)
        if self.owed and request.seq in self.owed:
            message.reply_to = request.seq
        router.post(self, message)
        return message.seq

    def offer_answer(self, content: Any) -> None:
        self.session.asks.offer(self, content)

    def spend(self, usage: Usage) -> None:
        self.session.budgets.spend(self, usage)

    def __repr__(self) -> str:
        return f"<agent {self.id!r} of role {self.profile.role!r}: {self.status}>"
