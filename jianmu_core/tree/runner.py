"""The runner ticks one tree, and knows where it is and what it holds."""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections.abc import Container, Sequence
from types import MethodType
from typing import Any, cast

from py_trees import composites
from py_trees import logging as py_logging
from py_trees.behaviour import Behaviour
from py_trees.composites import Composite, Parallel
from py_trees.decorators import EternalGuard

from jianmu_core.contracts.errors import ConfigError, EffectError, LimitError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.messages import Message
from jianmu_core.tree import position, setup
from jianmu_core.tree.alone import NOBODY, Alone
from jianmu_core.tree.blackboard import Board
from jianmu_core.tree.context import RunContext
from jianmu_core.tree.frame import CURRENT, Frame
from jianmu_core.tree.hands import Hand, newest_for, split_off
from jianmu_core.tree.look_back import LookBack
from jianmu_core.tree.nodes import INVALID, RUNNING, Node, Status
from jianmu_core.tree.protocols import Leaf, TreeAgent
from jianmu_core.tree.replay.node_records import NodeRecords
from jianmu_core.tree.replay.record import PROGRESS, RETURNED, CallRecord
from jianmu_core.tree.replay.secrets import Secrets
from jianmu_core.tree.state.draft import Draft
from jianmu_core.tree.state.manager import StateManager
from jianmu_core.tree.state.values import HISTORY
from jianmu_core.tree.task_frame import TaskFrame
from jianmu_core.tree.waiting import WaitMessage

MAX_TREE_DEPTH = 200
_LOGGING_COMPOSITES = (composites.Sequence, composites.Selector)

# Most agents never need these, so they share empty ones, which are replaced and never added to.
_UNUSED: Any = {}
_NO_RECORDS = NodeRecords()

logger = logging.getLogger("jianmu")


class ReactiveRunner:
    """Ticks one tree. In a runtime, the scheduler drives it; alone, `run` and `step` do.

    A runtime's `runner_factory` may give a subclass that overrides `tick`.
    """

    __slots__ = (
        *("agent", "board", "ctx", "nodes", "root", "state", "_secrets"),
        *("branched", "conversational", "look_back", "own_states", "waits_for_mail"),
        *("_has_setup", "_is_set_up", "closed", "hosted"),
        *("bounced", "failed_node", "hands", "records", "tasks", "unread"),
        *("progressed", "state_changed", "task_ended"),
    )

    def __init__(
        self, root: Behaviour, state: StateManager | None = None, ctx: RunContext[Any] | None = None
    ) -> None:
        self.root = root
        self.state = state = state if state is not None else StateManager()
        self.ctx: RunContext[Any] = ctx if ctx is not None else RunContext()
        state.runner = self.ctx.runner = self
        self.agent: TreeAgent = NOBODY
        self.board: Board | None = None
        """Its own part of py_trees' blackboard, once it has used that."""
        self._secrets: Secrets | None = None
        self.hosted = self.closed = self._is_set_up = False

        # What its nodes are like.
        self.waits_for_mail = self.conversational = self._has_setup = False
        self.branched = False
        """It has a `Parallel`."""
        self.look_back: LookBack | None = None
        self.own_states: dict[int, Any] | None = None
        """By index, what the nodes that save themselves last gave."""

        # Its run.
        self.hands: tuple[Hand, ...] = ()
        self.unread: dict[Any, str] = _UNUSED
        """Holders whose mail no node has finished with, and why. Reading it takes it over."""
        self.records: NodeRecords = _NO_RECORDS
        self.tasks: dict[Any, TaskFrame] = _UNUSED
        self.bounced: str | None = None
        """Why a message that this run sent became a dead letter."""
        self.failed_node: Behaviour | None = None
        self.progressed = self.state_changed = self.task_ended = False
        """What has happened since the last tick began."""

        nodes: list[Behaviour] = []
        self._bind(root, nodes, 0)
        self.nodes = tuple(nodes)

    def _bind(self, node: Behaviour, nodes: list[Behaviour], depth: int) -> None:
        if depth > MAX_TREE_DEPTH:
            raise LimitError(f"The tree is more than {MAX_TREE_DEPTH} nodes deep.")
        index = len(nodes)
        nodes.append(node)
        if Node in type(node).__mro__:
            self._adopt(node, index)  # type: ignore[arg-type]
        if setup.is_defined_by(node):
            self._has_setup = True
        if position.saves_itself(node):
            self.own_states = {**(self.own_states or {}), index: position.own_state(node)}
        if not node.children:
            return
        if type(node) in _LOGGING_COMPOSITES and py_logging.level > py_logging.Level.DEBUG:
            # Their own `stop` adds only a debug line, whose text is a tenth of a message's cost.
            node.stop = MethodType(Composite.stop, node)  # type: ignore[method-assign]
        is_parallel = isinstance(node, Parallel)
        self.branched = self.branched or is_parallel
        if is_parallel or isinstance(node, EternalGuard) or not getattr(node, "memory", True):
            self.look_back = self.look_back or LookBack()
        for child in node.children:
            self._bind(child, nodes, depth + 1)

    def _adopt(self, node: Node, index: int) -> None:
        other = node.tree_runner
        if other is not None and not other.closed and node.ctx.agent_id != self.ctx.agent_id:
            raise ConfigError(
                f"Node {node.name!r} already belongs to agent {node.ctx.agent_id!r}. "
                "build_tree must make new nodes each time it is called."
            )
        node.tree_runner, node.tree_index = self, index
        node.ctx, node.state_manager = self.ctx, self.state
        self.conversational = self.conversational or node.conversational
        self.waits_for_mail = self.waits_for_mail or node.waits_for_mail

    def join(self, agent: TreeAgent, history_limit: int | None) -> None:
        """Become the runner of an agent in a runtime."""
        self.agent, self.hosted = agent, True
        self.state.runner = self
        self.state.committed.history_limit = history_limit

    def use_board(self, board: Board) -> None:
        """Take over what `build_tree` put on the blackboard."""
        self.board = board

    def take_over_calls(self, records: NodeRecords) -> None:
        """Go on with call records from the store, or from the runner that this one replaces."""
        self.records = records

    # Ticking.

    def tick(self, frame: Frame) -> Status:
        """Tick once. After an exception, `failed_node` is where the next tick continues."""
        frame.runner = self
        node = self.root
        if self.state.schema is not None:
            self.state.reset_actions()
        if self.look_back is not None:
            self.look_back.begin_tick()
        try:
            if self._has_setup:
                self._set_up()
            if type(self.agent.request_id) is not str:
                frame.serve(self.request_of(None))
            for node in self.root.tick():  # noqa: B007
                if frame.used:
                    frame.finish()
            if self.own_states is not None:
                for index in self.own_states:
                    node = self.nodes[index]
                    self._capture(index)
            status = self.root.status
            if status is INVALID:
                raise TypeError(f"Node {(self.root.tip() or node).name!r} must return a Status.")
        except Exception as error:
            divergence = frame.divergence
            self._continue_later(self._raiser(error) or node, frame, error)
            if divergence is not None:
                raise divergence from None
            raise
        except (asyncio.CancelledError, SystemExit) as error:
            # Nothing can cancel a tick, so a node has read the result of a cancelled future.
            # And one node's `sys.exit` must not end the other agents and sessions of its process.
            self._continue_later(self._raiser(error) or node, frame, error)
            raise EffectError(describe_error(error)) from error
        finally:
            frame.runner = frame.node = None  # type: ignore[assignment]
            if frame.request_id is not None:
                frame.serve(None)
            if self.board is not None:
                self.board.capture()
        if self.look_back is not None:
            self.look_back.standing = {}
        if self.records:
            for index in [each for each in self.records if self.nodes[each].status is not RUNNING]:
                self.drop_record(index)
        return status

    def _raiser(self, error: BaseException) -> Behaviour | None:
        """Stock composites do not say which child raised, but the traceback does."""
        raiser = None
        for stack_frame, _ in traceback.walk_tb(error.__traceback__):
            if stack_frame.f_code.co_name == "tick":
                candidate = stack_frame.f_locals.get("self")
                if any(candidate is node for node in self.nodes):
                    raiser = candidate
        return raiser

    def _continue_later(self, node: Behaviour, frame: Frame, error: BaseException) -> None:
        frame.abandon(error if frame.node is cast("Leaf", node) else None)
        position.point_at(node)
        self.failed_node = node
        if self.look_back is not None:
            self.look_back.standing |= self.look_back.finished
            self.look_back.standing.pop(getattr(node, "tree_index", -1), None)

    async def step(self) -> Status:
        """Tick once, and return the root's status."""
        if self.hosted:
            return await self.ctx.runtime.step_agent(self.agent.id)
        return await self._alone().step(self)

    async def run(self) -> Status:
        """Tick whenever there is reason to, until the root is no longer RUNNING."""
        if self.hosted:
            self.ctx.runtime.start_agent(self.agent.id)
            return await self.ctx.runtime.get_host(self.agent.id).task or INVALID
        return await self._alone().run_to_end(self)

    def _alone(self) -> Alone:
        if self.agent is NOBODY or not isinstance(self.agent, Alone):
            self.agent = Alone()
        return self.agent

    # Between ticks.

    def prepare_to_continue(self) -> None:
        """A tick in the middle of a run is about to begin."""
        if self.state_changed and self.waits_for_mail:
            # A `match` may depend on state, so it sees the waiting mail again.
            for node in self.nodes:
                if isinstance(node, WaitMessage):
                    node.passed_over = 0
        self.progressed = self.state_changed = self.task_ended = False
        self.failed_node = None

    def note_progress(self, task_ended: bool = False) -> None:
        """A node has done something, so a loop above it need not wait for the outside world."""
        self.progressed, self.task_ended = True, self.task_ended or task_ended

    def note_state_changed(self) -> None:
        """Something may have changed what a `match` accepts."""
        self.state_changed = True

    def note_written(self, keys: list[str], writer: Any) -> None:
        """State *keys* have new values, from the node *writer* or from outside."""
        self.progressed = self.state_changed = True
        if self.look_back is not None:
            for key in keys:
                self.look_back.changed(key, writer)

    def note_bounce(self, reason: str) -> None:
        """A message that this run sent has become a dead letter."""
        self.bounced = reason

    def clear_bounce(self) -> None:
        """A node has heard of that."""
        self.bounced = None

    def show_failure(self) -> None:
        """Have the root say FAILURE for a run that was given up."""
        self.root.status = Status.FAILURE

    def rewind(self, holder: Any, failed: Behaviour) -> bool:
        """Go back from a *failed* node to the `WaitMessage` before it, and say if that worked."""
        if not isinstance(holder, WaitMessage):
            return False
        self.put_back(holder)
        try:
            position.rewind(holder, failed)
        except Exception:
            logger.exception("A node of agent %r raised while it was being stopped.", self.agent.id)
            return False
        index = getattr(failed, "tree_index", -1)
        if self.look_back is not None:
            self.look_back.rewind(holder.tree_index, index)
        self.drop_record(index)
        return True

    def reset(self) -> None:
        """Stop every node and task, and give the mail in hand back."""
        for holder in dict.fromkeys(holder for holder, _ in self.hands):
            ended = isinstance(holder, WaitMessage) and holder.pass_has_ended()
            (self.release if ended else self.put_back)(holder)
        self.cancel_tasks()
        if self.root.status is not INVALID:
            setup.stop_all(self)
        if self.look_back is not None:
            self.look_back = LookBack()
        for index in list(self.records):
            self.drop_record(index)
        self.bounced = self.failed_node = None

    def load_position(self, saved: dict[str, Any]) -> None:
        """Continue where an agent's record says, once the hands are filled."""
        if self.look_back is not None:
            self.look_back.standing = {at: Status(name) for at, name in saved.get("standing", ())}
        self.bounced = saved.get("bounced")
        if (place := saved.get("position")) is None:
            return
        with setup.muted(self) as frame:
            if "board" in place:
                self.board = self.board or Board()
                self.board.load(place["board"])
            if self._has_setup:
                self._set_up()
            # A RUNNING node is not initialised again by a tick, yet its attributes are gone.
            for node, letter in zip(self.nodes, place["statuses"], strict=True):
                if letter == "R" and not type(node).__module__.startswith("py_trees."):
                    frame.node = node  # type: ignore[assignment]
                    node.initialise()
            position.load(self.nodes, place)
        for index in self.own_states or ():
            self._capture(index)

    def _capture(self, index: int) -> None:
        if self.own_states is not None and index in self.own_states:
            self.own_states[index] = position.own_state(self.nodes[index])

    def _set_up(self) -> None:
        if not self._is_set_up:
            setup.set_up(self)
            self._is_set_up = True

    def shut_down(self) -> None:
        """Call each node's `shutdown`, if the tree was set up."""
        if self._is_set_up:
            self._is_set_up = False
            setup.shut_down(self, self.nodes)

    def close(self) -> None:
        """The tree will not be ticked again."""
        self.closed = True
        if self.tasks:
            self.cancel_tasks()
        self.shut_down()

    # Tasks, and what their nodes have done.

    def add_task(self, node: Any, frame: TaskFrame) -> None:
        """An async node has begun an attempt."""
        self.tasks = self.tasks or {}
        self.tasks[node] = frame

    def remove_task(self, node: Any) -> None:
        """An async node's attempt is over."""
        del self.tasks[node]

    def cancel_tasks(self) -> None:
        """End every task, and leave the position and the records as they are."""
        for node in list(self.tasks):
            node.cancel()

    def secrets(self) -> Secrets | None:
        """What `ctx.deps` holds now, if there is any."""
        if (deps := self.ctx.deps) is None:
            return None
        if self._secrets is None or self._secrets.deps is not deps:
            self._secrets = self.agent.surroundings.secrets_of(deps)
        self._secrets.refresh()
        return self._secrets

    def conceal(self, data: Any) -> Any:
        """JSON data with any text from `ctx.deps` replaced by its path."""
        secrets = self.secrets()
        return data if secrets is None else secrets.conceal(data)

    def record_of(self, node: Leaf) -> CallRecord:
        """The node's record of calls, which is made if it has none."""
        record = self.records.get(node.tree_index)
        if record is None:
            if self.records is _NO_RECORDS:
                self.records = NodeRecords()
            record = self.records[node.tree_index] = CallRecord(self.agent.mark)
        return record

    def drop_record(self, index: int) -> None:
        """Forget the calls of one node."""
        if index in self.records:
            record = self.records.remove(index)
            if record.has_loose_calls:
                self.agent.surroundings.calls.forget(self.agent, record)
            record.drop()

    def publish(self, draft: Draft) -> None:
        """Apply the state writes of a node that has returned."""
        self.state.publish(draft)

    def save_progress(self, frame: TaskFrame, progress: Any, history: list[Message]) -> None:
        """Apply the writes of a node that goes on, and replace its calls with *progress*."""
        if frame.draft is not None:
            self.state.publish_so_far(frame.draft)
            if frame.draft.is_blank:
                frame.draft = None
        if history:
            self.state.committed.extend_history(history)
        self._restart_record(frame, progress, PROGRESS)
        if self.look_back is not None:
            if history:
                self.look_back.changed(HISTORY, frame.node)
            if self.look_back.stale:
                self.agent.signal()

    def publish_on_return(self, frame: TaskFrame, status: Status) -> None:
        """Publish a node's writes before the next tick, since another branch may run first.

        Its status commits with them, so that a restart does not run it and write them again.
        """
        if frame.draft is not None:
            frame.draft = self.state.publish_early(frame.draft)
            self._capture(frame.node.tree_index)
            self._restart_record(frame, status.value, RETURNED)

    def _restart_record(self, frame: TaskFrame, progress: Any, kind: str) -> None:
        record = frame.record
        if record.stored or record.has_loose_calls:
            self.drop_record(frame.node.tree_index)
            record = self.record_of(frame.node)
        record.restart(progress, kind)
        frame.start_afresh(record)

    # Mail.

    def request_of(self, node: Any) -> str | None:
        """The request that *node* serves."""
        if self.hands and (hand := self.last_hand(node)) is not None:
            return hand[1][-1].request_id
        return self.agent.own_request

    def hand_of(self, node: Any) -> Sequence[Message]:
        """Read the messages last taken by a node that is not in another branch of a `Parallel`."""
        hand = self.last_hand(node)
        if hand is None:
            return ()
        if self.unread:
            self.unread.pop(hand[0], None)
        return hand[1]

    def last_hand(self, node: Any) -> Hand | None:
        """The hand that `hand_of` reads."""
        if not self.hands:
            return None
        newest, unseen = self.hands[-1], self.unseen_mail() if self.records else ()
        is_for_all = not self.branched or newest[0] is None or not newest[0].parallel_branch
        return newest if is_for_all and not unseen else newest_for(self.hands, node, unseen)

    def unseen_mail(self) -> Container[int]:
        """The mail that the running node took in an earlier attempt, and has yet to take again."""
        frame = CURRENT.get()
        if frame is None or frame.replay is None or frame.runner is not self:
            return ()
        return frame.replay.unseen_mail()

    def hold(self, holder: Any, messages: list[Message]) -> None:
        """*holder* has taken mail. None stands for the run of a tree with no `WaitMessage`."""
        self.hands += ((holder, messages),)
        self.progressed = True

    def load_hand(self, holder: Any, messages: list[Message], why_unread: str | None) -> None:
        """Give *holder* the mail that it had before a restart."""
        self.hands += ((holder, messages),)
        if isinstance(holder, WaitMessage):
            holder.taken_mail = messages
        if why_unread is not None:
            self.leave_unread(holder, why_unread)

    def take_all(self, node: Any) -> list[int]:
        """Put all waiting mail into a new hand, and return each `seq`."""
        hand: list[Message] = []
        while (message := self.agent.surroundings.post.take(self.agent)) is not None:
            if not hand:
                self.hands += ((node, hand),)
            hand.append(message)
        return [message.seq for message in hand]

    def leave_unread(self, holder: Any, why: str) -> None:
        """What *holder* took becomes dead letters on release, unless a later node reads it."""
        self.unread = {**self.unread, holder: why}

    def note_read(self, seq: int) -> None:
        """A node has dealt with that message, and so with the hand that it is in."""
        for holder, messages in self.hands:
            if any(message.seq == seq for message in messages):
                self.unread.pop(holder, None)

    def release(self, holder: Any) -> None:
        """The run is done with what *holder* took."""
        why_unread = self.unread.get(holder)
        if messages := self._let_go(holder, None):
            self.agent.surroundings.post.release(self.agent, messages, why_unread)

    def put_back(self, holder: Any, only: Container[int] | None = None) -> None:
        """What *holder* took goes back to the mailbox: all of it, or *only* those hands."""
        if messages := self._let_go(holder, only):
            self.agent.put_back(messages)

    def _let_go(self, holder: Any, only: Container[int] | None) -> list[Message]:
        messages, self.hands = split_off(self.hands, holder, only)
        if isinstance(holder, WaitMessage):
            holder.taken_mail = None
            self.unread.pop(holder, None)
        return messages

    def release_all(self) -> None:
        """All that the run has taken has been handled, and it is done with any failure."""
        self.bounced = self.failed_node = None
        while self.unread:
            self.release(next(iter(self.unread)))
        agent = self.agent
        for holder, messages in self.hands:
            if holder is not None:
                holder.taken_mail = None
            agent.surroundings.post.release(agent, messages, None)
        self.hands = ()
