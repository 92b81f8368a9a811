"""The record of the `ctx` calls that a node has made, from which it is replayed."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from jianmu_core.contracts.codec import from_json, to_json
from jianmu_core.contracts.failures import Failure

if TYPE_CHECKING:
    from jianmu_core.tree.frame import TaskFrame

MAX_CALLS = 100_000
"""The most calls that one node may make before it returns or saves its progress."""

NEW: Final = "new"
WAITING: Final = "waiting"
APPROVED: Final = "approved"
STARTED: Final = "started"
DONE: Final = "done"
FAILED: Final = "failed"
SETTLED = (DONE, FAILED)

_VOID = -1
"""The `raised_at` of a call that was discarded, and whose outcome no longer counts."""

PROGRESS = "progress"
RETURNED = "returned"
"""The kind of the progress of a node that has returned, and that no tick has seen yet."""
OUTSIDE_EFFECTS = ("effect", "tool")
_WHILE_UNSETTLED = ("token", "deadline", "retry_safe", "arguments", "approval_id", "raised_at")


class CallOutcome(NamedTuple):
    """What had become of a `ctx` call when its node was stopped."""

    started: bool
    """For a tool or an effect: it began at some time, in this process or an earlier one."""
    settled: bool
    result: Any = None
    error: str | None = None


Waiters = list[tuple[asyncio.Future[None], "TaskFrame"]]


class Call:
    """One `ctx` call. `value` is its result, or its `Failure`.

    Most calls need few of these fields, so the defaults stay on the class.
    """

    state: str = NEW
    value: Any = None
    token: Any = None
    """An effect's idempotency key, or the `seq` of an ask."""
    deadline: float | None = None
    retry_safe: bool = False
    arguments: Any = None
    approval_id: str | None = None
    raised_at: int | None = None
    """How many calls its node had made when it was given this one's error."""
    # The rest lives only in this process.
    detail: Any = None
    """For its events: the id that the model gave a tool call, or a model call's client."""
    started_at: float | None = None
    error: BaseException | None = None
    task: asyncio.Task[Any] | None = None
    waiters: Waiters | None = None

    def __init__(self, key: int | str, kind: str, target: str) -> None:
        self.key = key
        self.kind = kind
        self.target = target

    @classmethod
    def done(cls, key: int | str, kind: str, target: str, value: Any) -> Call:
        """A call that has its result."""
        call = cls(key, kind, target)
        call.state, call.value = DONE, value
        return call

    def wait_list(self) -> Waiters:
        """The list on which a task waits for this call to move on."""
        if self.waiters is None:
            self.waiters = []
        return self.waiters

    @property
    def settled(self) -> bool:
        """Whether it has its result or its error."""
        return self.state in SETTLED

    def outcome(self) -> CallOutcome:
        """How far it has come."""
        started = self.token is not None
        if self.state == FAILED:
            return CallOutcome(started, True, error=self.value.text)
        return CallOutcome(started, self.state == DONE, self.value if self.state == DONE else None)

    def recorded_error(self, frame: TaskFrame) -> BaseException:
        """The error to raise again. The original object is used while there is one."""
        self.raised_at = frame.count
        if not isinstance(self.error, Exception):
            self.error = self.value.error()
        return self.error

    def to_json(self) -> list[Any]:
        """The stored form. Arguments matter only until the call is settled."""
        value = list(self.value) if self.state == FAILED else to_json(self.value)
        head = [self.key, self.kind, self.target, self.state, value]
        if self.state == DONE:
            return head
        return [*head, *(getattr(self, name) for name in _WHILE_UNSETTLED)]

    @classmethod
    def from_json(cls, data: list[Any]) -> Call:
        """The reverse of `to_json`."""
        key, kind, target, state, value, *rest = data
        call = cls(key, kind, target)
        call.state, call.value = state, Failure(*value) if state == FAILED else from_json(value)
        vars(call).update(zip(_WHILE_UNSETTLED, rest, strict=False))
        return call


class CallRecord:
    """The calls of one node, kept until that node returns."""

    __slots__ = ("calls", "changed", "dropped", "open", "stored")

    def __init__(self) -> None:
        self.calls: dict[int | str, Call] = {}
        self.changed: dict[int | str, Call | None] = {}
        self.open: dict[int | str, Call] = {}
        """The calls that have begun and are not settled."""
        self.stored = False
        self.dropped = False

    def save(self, call: Call) -> None:
        """Put *call*, as it is now, into the next commit."""
        if call.raised_at is not None:
            if call.raised_at == _VOID:
                return
            if call.state == DONE:
                # The calls that followed its error, in an except or finally block, are now void.
                self._discard_from(call.raised_at)
                call.raised_at = None
        key = call.key
        self.calls[key] = self.changed[key] = call
        if call.state not in SETTLED:
            self.open[key] = call
        elif self.open:
            self.open.pop(key, None)

    def returned(self) -> str | None:
        """The value of the status with which the node has returned, if that is recorded."""
        progress = self.calls.get(PROGRESS)
        return progress.value if progress is not None and progress.kind == RETURNED else None

    def reopen(self, error: BaseException) -> None:
        """Let the call that raised *error* be tried again, unless that could repeat an effect."""
        failed = {id(call.error): call for call in self.calls.values() if call.state == FAILED}
        for call in _nearest(error, failed, set()):
            if call.retry_safe or call.kind not in OUTSIDE_EFFECTS:
                call.state = APPROVED if call.kind in OUTSIDE_EFFECTS else NEW
                call.value = call.error = call.deadline = None
                self.changed[call.key] = call

    def _discard_from(self, number: int) -> None:
        for key in [key for key in self.calls if _number_of(key) >= number]:
            self.calls.pop(key).raised_at = _VOID
            self.open.pop(key, None)
            self.changed[key] = None


def _number_of(key: int | str) -> int:
    return -1 if key == PROGRESS else int(str(key).partition(".")[0])


def _nearest(error: BaseException | None, failed: dict[int, Call], seen: set[int]) -> list[Call]:
    """The failed call behind *error*. One further back was caught and dealt with."""
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if id(error) in failed:
            return [failed[id(error)]]
        if isinstance(error, BaseExceptionGroup):
            return [call for inner in error.exceptions for call in _nearest(inner, failed, seen)]
        error = error.__cause__ or error.__context__
    return []
