"""A frame is one attempt at one node: its private state writes, and its place in the record."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from jianmu_core.contracts.errors import CallRefusedError, LimitError, ReplayError
from jianmu_core.tree.calls import DONE, MAX_CALLS, Call, CallRecord

if TYPE_CHECKING:
    from jianmu_core.tree.draft import Draft
    from jianmu_core.tree.nodes import Node
    from jianmu_core.tree.runner import ReactiveRunner

T = TypeVar("T")


class Frame:
    """The frame of synchronous nodes. A scheduler has one, and lends it to each tick in turn."""

    __slots__ = ("count", "draft", "made", "node", "record", "runner", "used")

    def __init__(self) -> None:
        # These two are set whenever user code runs in the frame.
        self.runner: ReactiveRunner = None  # type: ignore[assignment]
        self.node: Node = None  # type: ignore[assignment]
        self.draft: Draft | None = None
        self.record: CallRecord | None = None
        self.made: list[tuple[int, str, str, Any]] = []
        self.count = 0
        self.used = False

    def check(self) -> None:
        """Refuse a state write that could not be committed with this frame."""

    def once(self, kind: str, target: str, action: Callable[..., T], *args: Any) -> T:
        """Do `action(*args)`, unless an earlier attempt did: then give its recorded result."""
        number = self.count
        self.count = number + 1
        self.used = True
        if self.record is not None and (call := self._recorded(number, kind, target)):
            return call.value  # type: ignore[no-any-return]
        result = action(*args)
        # A synchronous node needs a record only if it raises, so a note is enough for now.
        self.made.append((number, kind, target, result))
        return result

    def _recorded(self, number: int, kind: str, target: str) -> Call | None:
        call = self.record.calls.get(number) if self.record is not None else None
        if call is not None and (call.kind != kind or call.target != target):
            raise ReplayError(
                f"Node {self.node.name!r} started again, and its call number {number + 1} is now "
                f"{kind} {target!r} where it was {call.kind} {call.target!r}. A node must make the "
                "same ctx calls each time: read clocks, randomness and files through ctx.effect."
            )
        return call

    def finish(self) -> None:
        """The node returned: publish its writes and forget its calls."""
        runner = self.runner
        if self.draft is not None:
            runner.state.publish(self.draft)
            self.draft = None
        if self.record is not None:
            runner.drop_record(self.node.tree_index)
            self.record = None
        if self.count:
            runner.progressed = True
            self.made.clear()
            self.count = 0
        self.used = False

    def abandon(self, keep_calls: bool) -> None:
        """The node raised: drop its writes, and keep its calls so that they do not repeat."""
        if keep_calls and self.made:
            record = self.runner.record_of(self.node)
            for number, kind, target, result in self.made:
                record.save(Call.done(number, kind, target, result))
        self.made.clear()
        self.draft = self.record = None
        self.count = 0
        self.used = False


class TaskFrame(Frame):
    """The frame of one attempt at an async node, which runs in its own task."""

    __slots__ = (
        "active",
        "blocked",
        "coroutine",
        "done",
        "error",
        "inside",
        "over",
        "result",
        "task",
    )

    record: CallRecord
    task: asyncio.Task[None]
    coroutine: Any

    def __init__(self, runner: ReactiveRunner, node: Node) -> None:
        super().__init__()
        self.runner = runner
        self.node = node
        self.record = runner.record_of(node)
        self.result: Any = None
        self.error: BaseException | None = None
        self.inside: EffectFrame | None = None
        self.done = False
        self.over = False
        """Returned, raised or cancelled: nothing that it does from now on counts."""
        self.blocked: set[asyncio.Future[None]] = set()
        """Its waits that only someone else can end: for a reply, a decision or room."""
        self.active = 0
        """Its effects in flight and its timers."""

    def check(self) -> None:
        if self.over:
            raise CallRefusedError(
                f"Node {self.node.name!r} has ended or was stopped, so it can no longer act."
            )

    def make_inside(self) -> EffectFrame:
        """The frame in which this node's effects run."""
        self.inside = EffectFrame(self.runner)
        return self.inside

    def check_caller(self) -> None:
        """Refuse a call that does not come from the node's own, living task."""
        self.check()
        if not self.coroutine.cr_running:
            raise CallRefusedError(
                f"Node {self.node.name!r} made a ctx call from another task or thread, where the "
                "order of calls could differ after a restart. Make the calls in the node itself, "
                "as in asyncio.gather(ctx.ask(...), ctx.ask(...)), or use ctx.map."
            )

    def begin(self, kind: str, target: str) -> Call:
        """Number the next call, and return its record: from an earlier attempt, or new."""
        if self.over or not self.coroutine.cr_running:
            self.check_caller()
        number = self.count
        if number >= MAX_CALLS:
            raise LimitError(
                f"Node {self.node.name!r} made {MAX_CALLS:,} ctx calls without returning. Use "
                "ctx.map or ctx.save_progress, or split the work over several nodes."
            )
        self.count = number + 1
        if number in self.record.calls:
            return self._recorded(number, kind, target)  # type: ignore[return-value]
        return Call(number, kind, target)

    def once(self, kind: str, target: str, action: Callable[..., T], *args: Any) -> T:
        call = self.begin(kind, target)
        if call.state != DONE:
            call.value = action(*args)
            call.state = DONE
            self.save(call)
        return call.value  # type: ignore[no-any-return]

    def save(self, call: Call) -> None:
        """Commit *call* as it is now, with the next batch."""
        self.record.save(call)
        self.runner.agent.touch()


class MutedFrame(Frame):
    """For code that rebuilds a node's attributes after a restart, and must not act again."""

    __slots__ = ()

    def once(self, kind: str, target: str, action: Callable[..., T], *args: Any) -> T:
        return None  # type: ignore[return-value]


class EffectFrame(Frame):
    """Marks code that runs inside an effect or a tool. It is not run again on replay."""

    __slots__ = ()

    def __init__(self, runner: ReactiveRunner) -> None:
        self.runner = runner
        self.draft = None

    def check(self) -> None:
        raise CallRefusedError(
            "An effect or tool cannot write state or make ctx calls, because it does not run "
            "again after a restart. Return a value, and act on it in the node."
        )

    def once(self, kind: str, target: str, action: Callable[..., T], *args: Any) -> T:
        self.check()
        raise AssertionError


CURRENT: ContextVar[Frame | None] = ContextVar("jianmu_frame", default=None)
