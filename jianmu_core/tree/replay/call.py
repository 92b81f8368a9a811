"""One `ctx` call: a state machine, each of whose transitions is saved with the next commit.

    NEW ──────────────▶ STARTED ──▶ DONE or FAILED
     │                   ▲   │          │
     ▼                   │   ▼          ▼
    WAITING ──▶ APPROVED ┘  WAITING    NEW again, when its node is retried

A person can also settle a WAITING call, and a refusal fails a NEW one. The state says what became
of the work. What the node was told, and when, is apart from it: see `hand_over` and `cancel`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple

from jianmu_core.contracts.codec import from_json, to_json
from jianmu_core.contracts.failures import Failure
from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, Signature, Unsigned
from jianmu_core.tree.replay.errors import rebuild_error
from jianmu_core.tree.replay.pacer import NEAR

if TYPE_CHECKING:
    from jianmu_core.tree.replay.record import CallRecord

NEW: Final = "new"
WAITING: Final = "waiting"
APPROVED: Final = "approved"
STARTED: Final = "started"
DONE: Final = "done"
FAILED: Final = "failed"
SETTLED = (DONE, FAILED)

OUTSIDE_EFFECTS = ("effect", "tool")
AWAITED = (*OUTSIDE_EFFECTS, "model", "ask", "sleep", "map", "nested")
_HARMLESS_UNTIL_SETTLED = ("model", "sleep", "timeout")

IN_HANDLER = "!"

ALONE = -1
"""The `batch` of an outcome that nothing else in its node could have overtaken."""

_STORED_WHEN_DONE = {
    *("lane", "position", "is_unplaced", "optional", "missed", "unwinding", "task_error"),
    *("since", "made_at", "turn", "batch", "handed_at", "cancelled", "rank", "began"),
    *("timer_gap", "timer_restarts", "empty_takes"),
}
_STORED_FIELDS = {
    *_STORED_WHEN_DONE,
    *("token", "deadline", "retry_safe", "arguments", "terms", "parameters", "approval_id"),
    *("raised", "inline_result", "was_acted_on"),
}

Missed = Literal["call", "arguments", "parameters", "output"]
"""How a node diverged at a call: it did not make it, it made it with other arguments, its tool has
changed, or it would miss what the call wrote to its variables."""

CHOICES: dict[Missed, tuple[str, ...]] = {
    "call": ("new",),
    "arguments": ("recorded", "new"),
    "parameters": ("new",),
    "output": ("recorded",),
}
"""The values of `resume(diverged=...)` that can mend each."""

Waiters = list[tuple[asyncio.Future[None], Any]]
"""Futures to resolve, each with the frame that waits on it."""


class CallOutcome(NamedTuple):
    """What had become of a `ctx` call when its node was stopped."""

    started: bool
    """For a tool or an effect: it began at some time, in this process or an earlier one."""
    settled: bool
    result: Any = None
    error: str | None = None


class Call:
    """One `ctx` call. Most need few of these fields, so the defaults stay on the class."""

    # How a replay knows it.
    lane: str = ""
    """The name of the task that made it, which tells identical calls apart. The node's own task has
    none. `IN_HANDLER` at its end means that an exception was being handled."""
    position: int | None = None
    """Set for a call from format 1, which is known by its place among the node's calls."""
    is_unplaced: bool = False
    """Format 1 kept no order, so such a call has no place in time until it is made again."""
    optional: bool = False
    """A replay may leave it out, because it came after the error that ended an attempt."""
    unwinding: bool = False
    """It was made in a task that was being cancelled, or that an error may be about to end."""
    task_error: dict[str, Any] | None = None
    """The exception that ended its task after this, the task's last call."""
    missed: Missed | None = None

    empty_takes: int = 0
    """How often its task had just called `take_messages` and found nothing."""

    # Its place in time. A turn is the handing over of one outcome, and times count from the start.
    turn: int | None = None
    batch: int | None = None
    """The first turn of the outcomes that were handed over together with it, or `ALONE`."""
    handed_at: float = 0.0
    timer_gap: float = NEAR
    """The seconds from then until the node's next asyncio timer, if there was one so near."""
    timer_restarts: Sequence[float] = ()
    """On a record's first call: the times at which replays started the node's timers afresh."""
    cancelled: bool = False
    """Its outcome, as the node saw it, was a cancellation."""
    rank: int | None = None
    """Its turn in an attempt that failed. Outcomes that are ready together keep that order."""

    # The work.
    state: str = NEW
    value: Any = None
    """Its result, or its `Failure`."""
    raised: dict[str, Any] | None = None
    """The exception behind its `Failure`, as `record_error` gives it."""
    began: bool = False
    """It may have acted."""
    token: Any = None
    """An effect's idempotency key, the `seq` of an ask, or the workers of a map."""
    was_acted_on: bool = False
    """For an ask: its recipient may have done what is unsafe to repeat, so it is not sent again."""
    deadline: float | None = None
    retry_safe: bool = False
    arguments: Any = None
    """What an approval shows, and holds for."""
    terms: list[str] | None = None
    """Digests of all that an effect is given: with what it edits, and for after it has begun."""
    parameters: str | None = None
    """A digest of a tool's parameters."""
    approval_id: str | None = None
    inline_result: list[Any] | None = None
    """What an inline tool gave, kept with its act while middleware has yet to return."""
    inner: CallRecord | None = None

    # The rest lives only in this process.
    tool_call_id: str | None = None
    """The id that a model gave this call of a tool."""
    started_at: float | None = None
    error: BaseException | None = None
    during: BaseException | None = None
    """The exception that was being handled when it was made."""
    task: asyncio.Future[Any] | None = None
    """What is carrying it out."""
    waiters: Waiters | None = None

    def __init__(
        self,
        record: CallRecord,
        key: int | str,
        kind: str,
        target: str,
        signature: Signature | Unsigned = NO_ARGUMENTS,
        since: int = 0,
        made_at: float = 0.0,
    ) -> None:
        self.record = record
        self.key = key
        self.kind = kind
        self.target = target
        self._signature = signature
        self.since = since
        """How many turns had passed when it was made."""
        self.made_at = made_at
        # Every call reads these, which is much quicker on an instance than on its class.
        self.state = NEW
        self.began = self.cancelled = False
        self.turn = self.task = self.waiters = self.token = self.approval_id = None

    # What becomes of the work.

    def prepare(self, arguments: Any, terms: list[str] | None = None) -> None:
        """Note what it is to be run with."""
        self.arguments = arguments
        if terms is not None:
            self.terms = terms

    def is_decided_for(self, arguments: Any, terms: list[str] | None) -> bool:
        """Whether a decision on it holds for these arguments."""
        if terms is None or self.terms is None:
            return bool(arguments == self.arguments)
        return terms[self.began] == self.terms[self.began]

    def reserve(self, token: str) -> None:
        """Give it the idempotency key that it keeps from now on."""
        self.token = token

    def await_decision(self, approval_id: str) -> None:
        """Wait in the approval queue."""
        self.state, self.approval_id = WAITING, approval_id
        self.record.save(self)

    def approve(self) -> None:
        """A person lets it run."""
        self.state = APPROVED
        self.record.save(self)

    def start(
        self,
        token: Any = None,
        *,
        retry_safe: bool = False,
        deadline: float | None = None,
        at: float | None = None,
    ) -> None:
        """The work begins. A call that leaves the runtime notes the Unix time *at* which it did."""
        assert self.state not in SETTLED, "a call that has its outcome must not act again"
        self.state, self.began = STARTED, True
        self.token, self.retry_safe, self.deadline = token, retry_safe, deadline
        self.started_at = at
        self.record.save(self)

    def note_acted_on(self) -> None:
        """The recipient of this ask may have done something that must not be repeated."""
        self.was_acted_on = True
        self.record.save(self)

    def keep_inline_result(self, result: Any) -> None:
        """An inline tool has acted."""
        self.inline_result = [result]
        self.record.save(self)

    def succeed(self, value: Any) -> None:
        """It has its result."""
        self.state, self.value = DONE, value
        self.record.save(self)

    def hold_progress(self, kind: str, progress: Any) -> None:
        """Be the one entry of a record that has started again. The record saves it."""
        self.kind, self.state, self.value = kind, DONE, progress

    def fail(
        self,
        failure: Failure,
        raised: dict[str, Any] | None = None,
        error: BaseException | None = None,
    ) -> None:
        """It has its error."""
        self.state, self.value, self.raised, self.error = FAILED, failure, raised, error
        self.record.save(self)

    def reopen(self, *, approved: bool = True, began: bool | None = None) -> None:
        """Let it be carried out again, with the approval that it has unless that is void."""
        if not approved:
            self.approval_id = None
        if began is not None:
            self.began = began
        self.state = NEW if self.approval_id is None else APPROVED
        self.value = self.raised = self.error = self.deadline = self.rank = None
        self.record.save(self)

    # What the node is told.

    def hand_over(self, batch: int | None = None, timer_gap: float = NEAR) -> None:
        """The node gets its outcome now, in the next turn."""
        self.turn, self.handed_at = self.record.take_turn(self)
        self.batch = batch
        if batch != ALONE and timer_gap != self.timer_gap:
            self.timer_gap = timer_gap

    def cancel(self, cancellation: BaseException, timer_gap: float) -> None:
        """The node no longer waits for it."""
        self.cancelled, self.error = True, cancellation
        self.hand_over(None, timer_gap)
        self.record.save(self)

    def take_back(self) -> None:
        """The attempt in which it had its turn has failed, so the next decides that afresh."""
        self.optional = self.optional or self.cancelled
        self.rank, self.turn, self.batch, self.cancelled = self.turn, None, None, False
        self.error, self.handed_at = None, 0.0
        self.record.save(self)

    # What a replay makes of it.

    def make_optional(self) -> None:
        """A replay need not make it again."""
        self.optional, self.missed = True, None
        self.record.save(self)

    def made_again(self) -> None:
        """An attempt has made it, so from now on each replay must."""
        if self.optional or self.missed or self.is_unplaced:
            if self.turn is None:
                self.since, self.made_at = self.record.turns, self.record.clock()
                self.is_unplaced = False
            self.optional, self.missed = False, None
            self.record.changed[self.key] = self

    def note_timer_restarts(self, times: list[float]) -> None:
        """Note when replays ended with timers pending."""
        self.timer_restarts = times
        self.record.changed[self.key] = self

    def mark_unwinding(self, unwinding: bool) -> None:
        """Note whether it is only clean-up."""
        if unwinding != self.unwinding:
            self.unwinding = unwinding
            self.record.save(self)

    def note_task_error(self, raised: dict[str, Any] | None) -> None:
        """Note the exception that followed it and ended its task, or that it may now not."""
        self.task_error = raised
        self.record.save(self)

    def mark_missed(self, missed: Missed | None) -> None:
        """The node diverged at this call."""
        self.missed = missed
        self.record.save(self)

    def accept_any_arguments(self) -> None:
        """A person has decided that the node's next call of this name is this one."""
        self._signature, self.missed = Signature(None, None, self.signature.summary), None
        self.record.save(self)

    def forget_parameters(self) -> None:
        """A person has decided to go on with the tool as it is now."""
        self.parameters = self.missed = None
        if not self.settled:
            self.reopen(approved=False, began=False)

    # Reading.

    @property
    def signature(self) -> Signature:
        """What a replay knows its arguments by."""
        if isinstance(self._signature, Unsigned):
            self._signature = self._signature.signed()
        return self._signature

    @property
    def settled(self) -> bool:
        """Whether it has its result or its error."""
        return self.state in SETTLED

    @property
    def has_work_left(self) -> bool:
        """Whether it has yet to be carried out, or still is being."""
        return self.state not in SETTLED or self.task is not None

    @property
    def is_required(self) -> bool:
        """Whether a replay that does not make it again has diverged."""
        if self.optional or (self.kind == "take" and not self.value):
            return False
        if self.turn is not None or self.state in SETTLED:
            return True
        return self.kind not in _HARMLESS_UNTIL_SETTLED and (self.began or self.state != NEW)

    @property
    def can_be_retried(self) -> bool:
        """Whether it failed in a way that trying again cannot turn into acting twice."""
        if self.state != FAILED or self.value.kind == "ApprovalDeniedError":
            return False
        if self.was_acted_on:
            # Trying again then means waiting for the same request's reply.
            return bool(self.value.kind == "AskTimeoutError")
        is_safe = self.kind not in OUTSIDE_EFFECTS or self.retry_safe or not self.began
        return is_safe or self.value.kind in ("SetupError", "BudgetExceededError")

    def has_name_of(self, other: Call) -> bool:
        """Whether it has the same kind and target."""
        return self.kind == other.kind and self.target == other.target

    def wait_list(self) -> Waiters:
        """The list on which a task waits for this call to move on."""
        if self.waiters is None:
            self.waiters = []
        return self.waiters

    def outcome(self) -> CallOutcome:
        """How far it has come."""
        if self.state == FAILED:
            return CallOutcome(self.began, True, error=self.value.text)
        is_done = self.state == DONE
        return CallOutcome(self.began, is_done, self.value if is_done else None)

    def exception(self) -> BaseException:
        """The error to raise. Only the attempt in which it happened gets the original object."""
        if self.error is None:
            self.error = self.value.error() if self.raised is None else rebuild_error(self.raised)
        return self.error

    # What lives only in this process.

    def attach_task(self, task: asyncio.Future[Any]) -> None:
        """*task* carries it out."""
        self.task = task

    def detach_task(self) -> float | None:
        """Its task is done with it. Gives the time at which it had started, if it had."""
        started_at, self.started_at = self.started_at, None
        if isinstance(self.task, asyncio.Task):
            self.task = None
        return started_at

    def leave_running(
        self, thread: asyncio.Future[Any], landed: Callable[[Call, asyncio.Future[Any]], None]
    ) -> None:
        """Its task is cancelled, but its *thread* goes on."""

        def ended(_: object) -> None:
            self.task = None
            landed(self, thread)

        self.task = thread
        thread.add_done_callback(ended)

    def note_start(self, at: float | None) -> None:
        """Note the Unix time at which it started, apart from `start`."""
        self.started_at = at

    def note_parameters(self, parameters: str, tool_call_id: str | None) -> None:
        """Note the parameters of its tool or function, and the id that a model gave it."""
        self.parameters, self.tool_call_id = parameters, tool_call_id

    def note_empty_takes(self, count: int) -> None:
        """Note the calls of `take_messages` before it, which have no record of their own."""
        self.empty_takes = count

    def set_inner(self, inner: CallRecord | None) -> None:
        """Give it the record of the calls that are made inside it, or take that away."""
        self.inner = inner

    def note_lane(self, lane: str) -> None:
        """Note the task that made it."""
        self.lane = lane

    def note_attempt(self, during: BaseException | None) -> None:
        """An attempt has made it, while handling the exception *during* if there is one."""
        self.during, self.error = during, None

    def note_error(self, error: BaseException) -> None:
        """It is the cause of *error*, which a retry needs to know."""
        self.error = error

    def __str__(self) -> str:
        return describe_call(self.kind, self.target, self.signature)

    def to_json(self) -> list[Any]:
        """The stored form."""
        names = _STORED_WHEN_DONE if self.state == DONE else _STORED_FIELDS
        fields = {
            name: value
            for name, value in vars(self).items()
            if name in names and value is not None and value is not False
        }
        value = list(self.value) if self.state == FAILED else to_json(self.value)
        return [self.key, self.kind, self.target, self.state, value, self.signature, fields]

    @classmethod
    def from_json(cls, record: CallRecord, data: list[Any]) -> Call:
        """The reverse of `to_json`."""
        key, kind, target, state, value, signature, fields = data
        call = cls(record, key, kind, target, Signature(*signature))
        call.state, call.value = state, Failure(*value) if state == FAILED else from_json(value)
        vars(call).update({name: fields[name] for name in _STORED_FIELDS if name in fields})
        return call


def describe_call(kind: str, target: str, signature: Signature) -> str:
    """A call in a few words, for people."""
    arguments = f" with {signature.summary}" if signature.summary else ""
    return f"{kind} {target}".strip() + arguments
