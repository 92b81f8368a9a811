"""A frame is one attempt at one node: its private state writes, and its place in the record."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, TypeVar, cast

from jianmu_core.contracts.errors import CallRefusedError, ReplayError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.requests import RequestId
from jianmu_core.tree.replay import pacer
from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, Signature, Unsigned, sign
from jianmu_core.tree.replay.call import DONE, FAILED, IN_HANDLER, Call, Missed
from jianmu_core.tree.replay.errors import record_error
from jianmu_core.tree.replay.matching import Replay
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.replay.retries import prepare_retry

if TYPE_CHECKING:
    from jianmu_core.contracts.messages import Message
    from jianmu_core.tree.protocols import Leaf, Runner
    from jianmu_core.tree.state.draft import Draft

T = TypeVar("T")

CURRENT = cast("ContextVar[Frame | None]", pacer.CURRENT)

_ADVICE = (
    "A node must make the same ctx calls each time. Use ctx.now(), ctx.random(), ctx.uuid() and "
    "ctx.timeout() for what varies, read files and services through ctx.effect, loop over a list "
    "and not a set of tasks, pass on no state that others change meanwhile, or give the call a "
    "call_key=."
)

_Note = tuple[str, str, Any, Any, BaseException | None, BaseException | None]
"""A call's kind, target, arguments, result and error, and the exception being handled."""


class Frame:
    """The frame of synchronous nodes. A scheduler has one, and lends it to each tick in turn."""

    __slots__ = (
        "_notes",
        "_variables",
        "divergence",
        "draft",
        "message",
        "node",
        "record",
        "replay",
        "request_id",
        "runner",
        "used",
    )

    def __init__(self) -> None:
        # These two are set whenever user code runs in the frame.
        self.runner: Runner = None  # type: ignore[assignment]
        self.node: Leaf = None  # type: ignore[assignment]
        self.draft: Draft | None = None
        self.record: CallRecord | None = None
        self.replay: Replay | None = None
        self.divergence: ReplayError | None = None
        self.message: Message | None = None
        """The node's own copy of the message in hand."""
        self.request_id: RequestId | None = None
        """The request whose context variables are set."""
        self.used = False
        self._notes: list[_Note] = []
        self._variables: list[Token[Any]] | tuple[()] = ()

    def check(self) -> None:
        """Refuse a state write that could not be committed with this frame."""

    def serve(self, request_id: str | None) -> None:
        """Set the context variables of a request, in the place of those of the one before."""
        if request_id is self.request_id or (self.request_id is None and type(request_id) is str):
            return
        for token in self._variables:
            token.var.reset(token)
        self.request_id, self._variables = None, ()
        if type(request_id) is RequestId:
            values = request_id.context.items()
            self.request_id = request_id
            self._variables = [var.set(value) for var, value in values if var is not CURRENT]

    def resume(self, record: CallRecord) -> None:
        """Lead the node through the calls of an earlier attempt."""
        self.record, self.used = record, True
        if record.calls:
            self.replay = Replay(record)
            record.set_clock()

    def once(self, kind: str, target: str, given: Any, action: Callable[..., T], *args: Any) -> T:
        """Do `action(*args)`, unless an earlier attempt did: then give its recorded outcome.

        *given* tells the call from others: a `Signature`, or JSON data that nobody will change.
        """
        if self.record is not None:
            return self._once_on_record(kind, target, given, action, args)
        # A synchronous node needs a record only if it raises, so a note is enough for now.
        self.used = True
        try:
            result = action(*args)
        except Exception as error:
            self._notes.append((kind, target, given, None, error, error.__context__))
            raise
        self._notes.append((kind, target, given, result, None, sys.exception()))
        return result

    def draw(self, kind: str, source: Callable[[], T]) -> T:
        """A value from a clock or from chance, which a replay gets again."""
        return self.once(kind, "", NO_ARGUMENTS, source)

    def _once_on_record(
        self, kind: str, target: str, given: Any, action: Callable[..., T], args: tuple[Any, ...]
    ) -> T:
        signature = given if type(given) is Signature else self.sign(given)
        call = self.begin(kind, target, signature)
        if call.state == DONE:
            return call.value  # type: ignore[no-any-return]
        if call.state == FAILED:
            raise self.error_of(call)
        if self.replay is not None and not self.replay.is_used_up:
            expected = self.replay.expected()
            missed: Missed = "arguments" if call.has_name_of(expected) else "call"
            raise self.diverge(expected, f"it made the call {call}", missed)
        try:
            result = action(*args)
        except Exception as error:
            self.fail(call, error)
            raise
        call.succeed(result)
        return result

    def sign(self, arguments: Any) -> Signature | Unsigned:
        """The signature of a call with these arguments: JSON data that nobody will change."""
        runner = self.runner
        # Middleware may redact what it sees, and a summary would be stored before that.
        shown = None if runner.agent.surroundings.is_screened else arguments
        secrets = runner.secrets()
        return Unsigned(arguments, shown) if secrets is None else sign(arguments, secrets, shown)

    def begin(self, kind: str, target: str, signature: Signature | Unsigned) -> Call:
        """The record of the call that the node is making: from an earlier attempt, or new."""
        if self.divergence is not None:
            raise self.divergence
        return self._claim_or_add(kind, target, signature, "")

    def _claim_or_add(
        self, kind: str, target: str, signature: Signature | Unsigned, lane: str
    ) -> Call:
        assert self.record is not None
        during = sys.exception()
        if during is not None:
            lane += IN_HANDLER
        call = None
        if self.replay is not None:
            signature = signature.signed() if isinstance(signature, Unsigned) else signature
            call = self.replay.claim(kind, target, signature, lane)
        if call is None:
            call = self.record.add(kind, target, signature, lane)
            if during is None:
                return call
        call.note_attempt(during)
        return call

    def fail(self, call: Call, error: BaseException) -> None:
        """Record *error* as the outcome of *call*."""
        conceal = self.runner.conceal
        kind, text = Failure.of(error)
        call.fail(Failure(kind, conceal(text)), record_error(error, conceal), error)

    def error_of(self, call: Call) -> BaseException:
        """The error to raise for a call that has failed."""
        try:
            return call.exception()
        except ReplayError as problem:
            return self.cannot_replay(problem)

    def cannot_replay(self, problem: ReplayError) -> ReplayError:
        """Stop the node, since a recorded outcome cannot be given back as it was."""
        return self.halt(ReplayError(f"Node {self.node.name!r} started again, but {problem}"))

    def stop_at(self, call: Call, missed: Missed, reason: str) -> ReplayError:
        """Stop the node at a *call* that it has made again, for a person to decide about."""
        call.mark_missed(missed)
        return self.halt(ReplayError(reason))

    def diverge(self, expected: Call, instead: str, missed: Missed = "call") -> ReplayError:
        """Stop the node, which did something *instead* of going on with the *expected* call."""
        self.forget_new_calls()
        expected.mark_missed(missed)
        advice = self.node.rerun_reason or _ADVICE
        text = f"Its record has the call {expected}, but {instead}. {advice}"
        return self.halt(ReplayError(f"Node {self.node.name!r} started again and diverged. {text}"))

    def forget_new_calls(self) -> None:
        """What a failed replay added to the record has not acted, and would pile up."""
        assert self.record is not None and self.replay is not None
        recorded = self.replay.recorded
        self.record.remove(call for call in self.record.calls if call not in recorded)
        for call in self.record.calls:
            if call.missed:
                call.mark_missed(None)

    def halt(self, error: ReplayError) -> ReplayError:
        """End the attempt with *error*, even if the node catches it."""
        self.divergence = self.divergence or error
        return self.divergence

    def check_used_up(self, instead: str) -> None:
        """The node is at a point from which there is no way back to its record."""
        if self.divergence is not None:
            raise self.divergence
        if self.replay is not None:
            if not self.replay.is_used_up:
                raise self.diverge(self.replay.expected(), instead)
            if unseen := self.replay.unseen_mail():
                self.runner.put_back(self.node, only=unseen)

    def finish(self) -> None:
        """The node returned: publish its writes and forget its calls."""
        runner = self.runner
        if self.replay is not None:
            self.check_used_up("it returned")
        if self.draft is not None:
            runner.publish(self.draft)
            self.draft = None
        if self.record is not None:
            if self.record.calls:
                runner.note_progress()
            runner.drop_record(self.node.tree_index)
            self.record = self.replay = None
        if self._notes:
            runner.note_progress()
            self._notes.clear()
        self.message = None
        self.used = False

    def abandon(self, error: BaseException | None) -> None:
        """Drop the node's writes. If it raised *error*, keep its calls, which must not repeat."""
        if error is not None and self._notes:
            self.record = self.runner.record_of(self.node)
            for note in self._notes:
                self._write_down(*note)
        if error is not None and self.record is not None:
            self.prepare_retry(error)
        self._notes.clear()
        self.draft = self.record = self.replay = self.divergence = self.message = None
        self.used = False

    def _write_down(
        self,
        kind: str,
        target: str,
        given: Any,
        result: Any,
        error: BaseException | None,
        during: BaseException | None,
    ) -> None:
        assert self.record is not None
        signature = given if type(given) is Signature else self.sign(given)
        call = self.record.add(kind, target, signature, "" if during is None else IN_HANDLER)
        call.note_attempt(during)
        if error is None:
            call.succeed(result)
        else:
            self.fail(call, error)

    def prepare_retry(self, error: BaseException) -> None:
        """Get the record ready for the next attempt."""
        assert self.record is not None
        # An error before the end of the record says nothing of the calls that are in it.
        if self.divergence is None and (self.replay is None or self.replay.is_used_up):
            prepare_retry(self.record, error, self._failed_tasks())

    def _failed_tasks(self) -> list[tuple[BaseException, int]]:
        return []


class MutedFrame(Frame):
    """For code that rebuilds a node's attributes after a restart, and must not act again."""

    __slots__ = ()

    def once(self, kind: str, target: str, given: Any, action: Callable[..., T], *args: Any) -> T:
        return None  # type: ignore[return-value]

    def draw(self, kind: str, source: Callable[[], T]) -> T:
        return source()


class EffectFrame(Frame):
    """Marks code that runs inside an effect or a tool. It is not run again on replay."""

    __slots__ = ()

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.draft = self.replay = None

    def check(self) -> None:
        raise CallRefusedError(
            "An effect or tool cannot write state or make ctx calls, because it does not run "
            "again after a restart. Return a value, and act on it in the node."
        )

    def once(self, kind: str, target: str, given: Any, action: Callable[..., T], *args: Any) -> T:
        self.check()
        raise AssertionError

    def draw(self, kind: str, source: Callable[[], T]) -> T:
        return source()
