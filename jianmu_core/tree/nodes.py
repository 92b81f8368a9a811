"""The two kinds of leaf that users subclass."""

from __future__ import annotations

import asyncio
import functools
import uuid
from collections.abc import Iterator, Mapping
from contextvars import Context
from typing import Any, ClassVar

from py_trees import common, logging
from py_trees.behaviour import Behaviour

from jianmu_core.contracts.errors import CallRefusedError, EffectError, StateConflictError
from jianmu_core.contracts.messages import Message
from jianmu_core.tree.context import RunContext
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.hands import branch_of
from jianmu_core.tree.protocols import Runner
from jianmu_core.tree.replay.call import CallOutcome
from jianmu_core.tree.state.manager import StateManager
from jianmu_core.tree.task_frame import StartAgainError, TaskFrame

Status = common.Status
# Looking a member up on an enum is slow enough to show in a tick.
SUCCESS, FAILURE, RUNNING, INVALID = Status.SUCCESS, Status.FAILURE, Status.RUNNING, Status.INVALID

_MOST_RERUNS = 100
"""How often in a row a node runs again because another changed a key under it."""


class Node(Behaviour):
    """A synchronous leaf. Override `update`, which runs on the event loop and must not block.

    Attributes are not saved. Keep what must survive a restart in `state_manager`, or define
    `save_state()` and `load_state(saved)`.
    """

    polled: ClassVar[bool] = True
    """Whether it is ticked on a timer while RUNNING. If not, only mail or state wakes it."""
    conversational: ClassVar[bool] = False
    """Whether a model drives it: its agent keeps its whole history, and is told of failures."""

    waits_for_mail: ClassVar[bool] = False

    ctx: RunContext[Any]
    state_manager: StateManager
    tree_runner: Runner | None = None
    tree_index = -1
    tick_at: float | None = None
    """The Unix time at which to tick it again while it is RUNNING."""
    taken_mail: list[Message] | None = None
    """The mail that a `WaitMessage` holds."""
    rerun_reason: str | None = None
    """Why it is being run again although it had returned."""
    namespace: str | None = None
    ports: Mapping[str, str] = {}

    children = ()  # type: ignore[assignment]
    feedback_message = ""
    blackbox_level = common.BlackBoxLevel.NOT_A_BLACKBOX

    def __init__(
        self,
        name: str | None = None,
        *,
        namespace: str | None = None,
        ports: Mapping[str, str] | None = None,
    ) -> None:
        # Behaviour.__init__ takes 25 times as long and 10 times the memory, for attributes
        # that most nodes never use. Those are made on demand below.
        if name is not None and not isinstance(name, str):
            raise TypeError(f"A node's first argument is its name, not {name!r}.")
        self.name = type(self).__name__ if name is None else name
        self.status = INVALID
        self.parent = None
        if namespace is not None:
            self.namespace = namespace
        if ports is not None:
            self.ports = dict(ports)

    @property
    def id(self) -> uuid.UUID:  # type: ignore[override]
        # Composites ask for it, but only to tell living nodes apart.
        return uuid.UUID(int=id(self))

    @functools.cached_property
    def logger(self) -> logging.Logger:  # type: ignore[override]
        return logging.Logger(self.name)

    @functools.cached_property
    def blackboards(self) -> list[Any]:  # type: ignore[override]
        return []

    @functools.cached_property
    def qualified_name(self) -> str:  # type: ignore[override]
        return f"{type(self).__qualname__}/{self.name}"

    @functools.cached_property
    def parallel_branch(self) -> tuple[tuple[int, int], ...]:
        """For each `Parallel` above it, that node's index and the number of this branch."""
        nodes = self.tree_runner.nodes if self.tree_runner is not None else ()
        forks = reversed(branch_of(self).items())
        return tuple((nodes.index(fork), fork.children.index(side)) for fork, side in forks)

    @property
    def has_pending_work(self) -> bool:
        """Whether it will move on without mail or a state change."""
        return self.status is RUNNING and (self.polled or self.tick_at is not None)

    def resolve_input_port(self, port: str, state_key: str | None = None) -> str:
        """The state key that *port* reads: its binding in `ports`, or *state_key*, or its name."""
        return self.ports.get(port) or state_key or port

    def read_port(self, port: str, default: Any = None, *, state_key: str | None = None) -> Any:
        """Read a port in this node's namespace, or else globally."""
        key = self.resolve_input_port(port, state_key)
        return self.state_manager.get(key, default, namespace=self.namespace)

    def write_port(self, port: str, value: Any, *, state_key: str | None = None) -> None:
        """Write a port in this node's namespace."""
        key = self.resolve_input_port(port, state_key)
        self.state_manager.update({key: value}, namespace=self.namespace)

    def tick(self) -> Iterator[Behaviour]:
        # A leaf yields only itself, so it can do its work at once and spare a generator.
        frame, runner = CURRENT.get(), self.tree_runner
        if frame is None or runner is None or frame.runner is not runner:
            raise CallRefusedError(
                f"Node {self.name!r} is not part of a running tree. Put it in the tree that "
                "build_tree returns, or give its tree to a ReactiveRunner."
            )
        frame.node = self
        if (look_back := runner.look_back) is not None:
            if self.tree_index in look_back.standing:
                self.status = look_back.standing[self.tree_index]
                return iter((self,))
            # A node that is only waiting for its task runs no code that could see the variables.
            if runner.branched and self not in runner.tasks:
                frame.serve(runner.request_of(self))
        if runner.records and self.tree_index in runner.records and self._acts_in_tick():
            frame.resume(runner.records[self.tree_index])
        if self.status is not RUNNING:
            self.initialise()
        status = self.update()
        if status is SUCCESS or status is FAILURE:
            self.stop(status)
            if look_back is not None:
                look_back.finished[self.tree_index] = status
        elif status is RUNNING:
            self.status = status
        else:
            raise TypeError(f"Node {self.name!r} must return a Status, not {status!r}.")
        return iter((self,))

    def stop(self, new_status: Status = INVALID) -> None:
        self.terminate(new_status)
        self.status = new_status

    def _acts_in_tick(self) -> bool:
        return True


class AsyncNode(Node):
    """A leaf whose `update_async` runs in its own task. It is RUNNING until that returns."""

    polled = False
    _attempt: TaskFrame | None = None
    _reruns = 0

    async def update_async(self) -> Status:
        """Do the node's work. Returning RUNNING runs it again a little later."""
        raise NotImplementedError(f"{type(self).__name__} must define update_async.")

    @property
    def async_task(self) -> asyncio.Task[None] | None:
        """The task of the attempt in flight."""
        return None if self._attempt is None else self._attempt.task

    @property
    def has_pending_work(self) -> bool:
        return self._attempt is not None

    def update(self) -> Status:
        runner, attempt = self.tree_runner, self._attempt
        assert runner is not None
        if attempt is None:
            if self.status is not RUNNING and runner.hands:
                runner.release(self)
            self.begin_attempt()
            return RUNNING
        if not attempt.done:
            return RUNNING
        self._attempt = None
        runner.remove_task(self)
        try:
            return self._conclude(attempt)
        except StateConflictError as conflict:
            if not conflict.raced or self._reruns >= _MOST_RERUNS:
                raise
            # Its calls are replayed, and it reads the new value, so both writes count.
            self._reruns, self.rerun_reason = self._reruns + 1, str(conflict)
        except StartAgainError:
            pass
        self.begin_attempt()
        return RUNNING

    def begin_attempt(self, is_rehearsal: bool = False) -> TaskFrame:
        """Start `update_async` in a task. A rehearsal ends where the node's record does."""
        runner = self.tree_runner
        assert runner is not None
        attempt = self._attempt = TaskFrame(runner, self, runner.record_of(self))
        attempt.is_rehearsal = is_rehearsal
        runner.add_task(self, attempt)
        # The task begins with no context variables, so that it can drop a request's again.
        context = Context() if runner.hosted else None
        attempt.task = asyncio.get_running_loop().create_task(self._run(attempt), context=context)
        attempt.surroundings.tasks.task_changed(attempt)
        return attempt

    def _conclude(self, attempt: TaskFrame) -> Status:
        if attempt.error is not None:
            raise attempt.error
        if not isinstance(attempt.result, Status):
            raise TypeError(f"Node {self.name!r} must return a Status, not {attempt.result!r}.")
        attempt.finish()
        if self._reruns:
            self._reruns, self.rerun_reason = 0, None
        if attempt.result is not RUNNING:
            attempt.runner.note_progress(task_ended=True)
        return attempt.result

    def _acts_in_tick(self) -> bool:
        return False

    async def _run(self, attempt: TaskFrame) -> None:
        CURRENT.set(attempt)
        runner, result = attempt.runner, None
        failure: BaseException | None = None
        # An eager task factory runs this before `create_task` has returned.
        attempt.start(getattr(attempt, "task", None) or asyncio.current_task())  # type: ignore[arg-type]
        attempt.serve(runner.request_of(self))
        try:
            if runner.branched and (returned := attempt.record.returned()):
                result = Status(returned)
            else:
                result = await self.update_async()
                if attempt.replay or attempt.awaited or attempt.record.open:
                    await attempt.wind_up()
                if runner.branched and not attempt.over and isinstance(result, Status):
                    runner.publish_on_return(attempt, result)
        except asyncio.CancelledError as cancellation:
            failure = EffectError(f"Node {self.name!r} was cancelled.")
            failure.__cause__ = cancellation
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            failure = error
        if not attempt.over:
            if failure is not None:
                attempt.prepare_retry(failure)
            attempt.end(result, failure)
        # The task's context refers to the frame, and a cycle would wait for the collector.
        CURRENT.set(None)

    def cancel(self) -> None:
        """End the attempt in flight. Its record stays, so that it could start again."""
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            attempt.runner.remove_task(self)
            attempt.cancel()

    def stop(self, new_status: Status = INVALID) -> None:
        if self._attempt is not None:
            self.cancel()
        if self.tree_runner is not None and self.tree_index in self.tree_runner.records:
            record = self.tree_runner.records[self.tree_index]
            outcomes = {int(call.key): call.outcome() for call in record.calls}
            was_cut_short = new_status is INVALID and not record.returned()
            self.tree_runner.drop_record(self.tree_index)
            if was_cut_short:
                # Whoever stops the node may be in an effect, or in a node that later raises.
                token = CURRENT.set(None)
                try:
                    self.interrupted(outcomes)
                finally:
                    CURRENT.reset(token)
        self.terminate(new_status)
        self.status = new_status

    def interrupted(self, calls: Mapping[int, CallOutcome]) -> None:
        """Called when the node is stopped half-way. State that it writes is kept.

        *calls* are those since the last `save_progress`, by number. One that is missing never ran.
        """


AsyncBehaviour = AsyncNode
