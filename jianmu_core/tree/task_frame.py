"""The frame of one attempt at an async node, which has a task of its own and may start more."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import CallRefusedError, ReplayError
from jianmu_core.tree.frame import EffectFrame, Frame
from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, Signature, Unsigned
from jianmu_core.tree.replay.call import ALONE, Call, Missed
from jianmu_core.tree.replay.errors import rebuild_error, record_error
from jianmu_core.tree.replay.lanes import Lanes
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.replay.retries import drop_unwinding
from jianmu_core.tree.replay.turns import Turns
from jianmu_core.tree.state.draft import Watched

if TYPE_CHECKING:
    from jianmu_core.tree.protocols import Leaf, Runner


class StartAgainError(ReplayError):
    """The record has been mended, and the node can simply be run again."""


class TaskFrame(Frame):
    """Any task of the node may make calls. `Turns` keeps their outcomes in order."""

    __slots__ = (
        "_empty_takes",
        "_lanes",
        "_thread",
        "_turns",
        "active",
        "agent",
        "awaited",
        "blocked",
        "done",
        "error",
        "has_returned",
        "inside",
        "is_concurrent",
        "is_rehearsal",
        "loop",
        "nested",
        "over",
        "result",
        "surroundings",
        "task",
        "timeouts",
    )

    record: CallRecord
    task: asyncio.Task[Any]

    def __init__(self, runner: Runner, node: Leaf, record: CallRecord) -> None:
        super().__init__()
        self.runner = runner
        self.node = node
        self.agent: Any = runner.agent
        """The runtime's `Agent`, which this room cannot name."""
        self.surroundings = runner.agent.surroundings
        self.result: Any = None
        self.error: BaseException | None = None
        self.inside = EffectFrame(runner)
        """The frame in which its effects run."""
        self.done = False
        self.over = False
        """Returned, raised or cancelled: nothing that it does from now on counts."""
        self.has_returned = False
        """It only waits for the effects that it began."""
        self.is_rehearsal = False
        """It is run to check its record, and ends where that does."""
        self.blocked: set[asyncio.Future[None]] = set()
        """Its waits that only someone else can end: for a reply, a decision or room."""
        self.active = 0
        """Its reasons to count as working although it is blocked, such as its deadlines."""
        self.awaited: dict[Call, asyncio.Task[Any]] = {}
        self.is_concurrent = False
        """A task other than its own has lately used `ctx`."""
        self.timeouts: tuple[Any, ...] = ()
        """The `ctx.timeout` blocks that it is in."""
        self.nested: tuple[TaskFrame, ...] = ()
        self._empty_takes = 0
        self._lanes: Lanes | None = None
        self._turns: Turns | None = None
        self.resume(record)

    def start(self, task: asyncio.Task[Any]) -> None:
        """The node's code is about to run in *task*."""
        self.task, self.loop, self._thread = task, task.get_loop(), threading.get_ident()
        if self.replay is not None:
            self._turns = Turns(self, self.surroundings.pacer, self.replay)

    @property
    def turns(self) -> Turns:
        """Made on demand, since a node that awaits one call after another needs none."""
        if self._turns is None:
            self._turns = Turns(self, self.surroundings.pacer, None)
            if self.over or self.has_returned:
                self._turns.close()
        return self._turns

    @property
    def is_replaying(self) -> bool:
        """Whether calls that would act are still kept back."""
        return self._turns is not None and self._turns.is_replaying

    def check(self) -> None:
        if self.over or self.has_returned:
            raise self.divergence or CallRefusedError(
                f"Node {self.node.name!r} has ended or was stopped, so it can no longer act."
            )

    def once(self, kind: str, target: str, given: Any, action: Any, *args: Any) -> Any:
        return self._once_on_record(kind, target, given, action, args)

    def begin(self, kind: str, target: str, signature: Signature | Unsigned) -> Call:
        if self.over or self.has_returned:
            TaskFrame.check(self)
        task = self.current_task()
        if task is self.task and self._turns is None and sys.exception() is None:
            call = self.record.add(kind, target, signature)
            if self._empty_takes:
                call.note_empty_takes(self._empty_takes)
                self._empty_takes = 0
            return call
        self._record_empty_takes()
        if task is self.task:
            call = self._claim_or_add(kind, target, signature, "")
        else:
            call = self._begin_in_lane(task, kind, target, signature)
        if isinstance(call.during, asyncio.CancelledError):
            call.mark_unwinding(True)
        if self._turns is not None:
            self._turns.moved()
        return call

    def note_empty_take(self) -> bool:
        """Count a `take_messages` that finds nothing, unless it needs a record of its own.

        A model's every step makes one, and the next call can carry their number for much less.
        """
        if self._turns is not None or self.is_concurrent or self.over or self.has_returned:
            return False
        if self.current_task() is not self.task or sys.exception() is not None:
            return False
        self._empty_takes += 1
        return True

    def _record_empty_takes(self) -> None:
        for _ in range(self._empty_takes):
            self.record.add("take", "", NO_ARGUMENTS).succeed([])
        self._empty_takes = 0

    def _begin_in_lane(
        self,
        task: asyncio.Task[Any] | None,
        kind: str,
        target: str,
        signature: Signature | Unsigned,
    ) -> Call:
        self.is_concurrent = True
        if self._lanes is None:
            runner = self.runner
            self._lanes = Lanes(runner.secrets, lambda error: record_error(error, runner.conceal))
        lane = self._lanes.name_of(task)
        call = self._claim_or_add(kind, target, signature, lane)
        if self.replay is not None and (raised := self.replay.error_before(call, lane)):
            # The task failed here at first, and what the record holds may have followed from that.
            self.record.remove([call])
            raise rebuild_error(raised)
        self._lanes.made(task, call)
        return call

    def current_task(self) -> asyncio.Task[Any] | None:
        """The task that is using `ctx`."""
        if threading.get_ident() != self._thread:
            raise CallRefusedError(
                f"Node {self.node.name!r} made a ctx call from another thread. Return the thread's "
                "result to the node, and make the call there."
            )
        # Without the loop, Python 3.11 makes a system call to find it.
        return asyncio.current_task(self.loop)

    def _failed_tasks(self) -> list[tuple[BaseException, int]]:
        return [] if self._lanes is None else self._lanes.failures

    def enter(self, call: Call, task: asyncio.Task[Any]) -> None:
        """*task* begins to await *call*."""
        if self.over or self.has_returned:
            raise asyncio.CancelledError
        if call.record is not self.record:
            raise CallRefusedError(f"The call {call} was made before ctx.save_progress.")
        self.awaited[call] = task
        if task is not self.task:
            self.is_concurrent = True

    def leave(self, call: Call) -> None:
        """Nobody awaits *call* any longer."""
        del self.awaited[call]
        if self._turns is not None:
            self._turns.withdraw(call)

    def withdraw(self, timeout: Call) -> None:
        """The node has left a `ctx.timeout` block."""
        timeout.record.close(timeout)
        if self._turns is not None:
            self._turns.withdraw(timeout)

    def watch_timeout(self, timeout: Any, is_open: bool) -> None:
        """Note that the node is in a `ctx.timeout` block, or no longer."""
        others = tuple(each for each in self.timeouts if each is not timeout)
        self.timeouts = (*others, timeout) if is_open else others

    @contextlib.contextmanager
    def nest(self, call: Call) -> Iterator[NestedFrame]:
        """A frame for the calls inside *call*. Meanwhile this one only waits for that."""
        inner = NestedFrame(self, self.record.inside(call))
        waiting = asyncio.get_running_loop().create_future()
        self.nested += (inner,)
        self.blocked.add(waiting)
        inner.start(self.awaited[call])
        for frame in (self, inner):
            self.surroundings.tasks.task_changed(frame)
        try:
            yield inner
        finally:
            inner.cut_off()
            self.nested = tuple(each for each in self.nested if each is not inner)
            self.blocked.discard(waiting)
            if not self.over:
                self.surroundings.tasks.task_changed(self)

    def hands_over_at_once(self, call: Call) -> bool:
        """Hand a call's outcome over without waiting, if nothing else could come first."""
        if self.is_concurrent or self.over or self.has_returned or len(self.awaited) > 1:
            return False
        if self._turns is not None:
            return self._turns.passes_alone(call)
        call.hand_over(ALONE)
        return True

    def set_busy(self, busy: bool) -> None:
        """Have the session count the node as working, whatever it waits for."""
        self.active += 1 if busy else -1
        # One that waits for nobody counts as working anyway.
        if self.blocked and not self.over:
            self.surroundings.tasks.task_changed(self)

    def start_afresh(self, record: CallRecord) -> None:
        """The node has saved its progress, and goes on with an empty *record*."""
        self.record, self._empty_takes = record, 0
        if self._turns is not None:
            self._turns.close()
            self._turns = self.replay = self._lanes = None
        for timeout in self.timeouts:
            timeout.carry_over()

    async def wind_up(self) -> None:
        """The node has returned. Wait for the effects that it began, and cancel its other calls."""
        if self.over:
            return
        self.check_used_up("it returned")
        self.has_returned = True
        if self._turns is not None:
            self._turns.close(go_on=True)
        if self.awaited or self.record.open:
            await self.surroundings.calls.wind_up(self)

    def diverge(self, expected: Call, instead: str, missed: Missed = "call") -> ReplayError:
        self.forget_new_calls()
        was_made = self.replay is not None and expected not in self.replay.unmade
        if self.divergence is None and drop_unwinding(self.record, expected, was_made):
            return self.halt(StartAgainError())
        return super().diverge(expected, instead, missed)

    def halt(self, error: ReplayError) -> ReplayError:
        error = super().halt(error)
        if not self.over:
            self.end(None, error)
            self.task.cancel()
        return error

    def end(self, result: Any, error: BaseException | None) -> None:
        """The attempt has its result or its error, for the next tick to take."""
        self.result, self.error, self.done = result, error, True
        self.cut_off()

    def cancel(self) -> None:
        """Stop the attempt from outside."""
        self.done = False
        self.task.cancel()
        self.cut_off()

    def cut_off(self) -> None:
        """Nothing that the node does from now on counts."""
        self.over = True
        if self._turns is not None:
            self._turns.close()
            self._turns = None
        for frame in self.nested:
            frame.cut_off()
        self._lanes = None
        self.surroundings.tasks.task_changed(self)


class NestedFrame(TaskFrame):
    """The frame of a function that `ctx.nested` runs, with a record of its own."""

    __slots__ = ("outer", "read")

    def __init__(self, outer: TaskFrame, record: CallRecord) -> None:
        super().__init__(outer.runner, outer.node, record)
        self.outer = outer
        self.is_rehearsal = outer.is_rehearsal
        self.draft = outer.draft
        self.read = Watched()
        """The editable values that it has read from state."""

    async def wind_up(self) -> None:
        if self.read.edited() is not None:
            self.check()
        await super().wind_up()

    def check(self) -> None:
        super().check()
        raise CallRefusedError(
            "A function in ctx.nested cannot write state, take mail or save progress, because it "
            "does not run again once it has returned. Return a value, and act on it in the node."
        )

    def halt(self, error: ReplayError) -> ReplayError:
        self.divergence = self.outer.halt(error)
        return self.divergence

    def end(self, result: Any, error: BaseException | None) -> None:
        self.outer.end(result, error)
