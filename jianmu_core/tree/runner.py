"""The runner ticks one tree, and knows where it is and what it holds."""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections.abc import Container, Sequence
from types import MethodType
from typing import Any

from py_trees import logging as py_logging
from py_trees.behaviour import Behaviour
from py_trees.composites import Composite, Parallel, Selector
from py_trees.composites import Sequence as SequenceNode
from py_trees.decorators import EternalGuard

from jianmu_core.contracts.errors import ConfigError, EffectError, LimitError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.messages import Message
from jianmu_core.tree import position, setup
from jianmu_core.tree.agent import Owner
from jianmu_core.tree.alone import Alone
from jianmu_core.tree.blackboard import Board
from jianmu_core.tree.context import RunContext
from jianmu_core.tree.frame import CURRENT, Frame
from jianmu_core.tree.look_back import LookBack
from jianmu_core.tree.nodes import INVALID, RUNNING, AsyncNode, Node, Status
from jianmu_core.tree.replay.record import PROGRESS, RETURNED, CallRecord
from jianmu_core.tree.state import StateManager
from jianmu_core.tree.task_frame import TaskFrame
from jianmu_core.tree.waiting import WaitMessage

MAX_TREE_DEPTH = 200
_LOGGING_COMPOSITES = (SequenceNode, Selector)

Hand = tuple[Node | None, list[Message]]
"""Messages being handled, and the node that took them. None stands for the run itself."""

_NOTHING: Any = {}
"""Stands in for a dict that most agents never use. It is replaced, never added to."""

logger = logging.getLogger("jianmu")


class ReactiveRunner:
    """Ticks one tree. In a runtime, the scheduler drives it; alone, `run` and `step` do."""

    __slots__ = (
        "agent",
        "board",
        "bounced",
        "branched",
        "closed",
        "conversational",
        "ctx",
        "dropped_records",
        "failed_node",
        "hands",
        "hosted",
        "look_back",
        "needs_setup",
        "nodes",
        "own_states",
        "progressed",
        "records",
        "root",
        "state",
        "state_changed",
        "task_ended",
        "tasks",
        "unread",
        "waits_for_mail",
    )

    agent: Owner

    def __init__(
        self, root: Behaviour, state: StateManager | None = None, ctx: RunContext | None = None
    ) -> None:
        self.root = root
        self.state = state = state if state is not None else StateManager()
        self.ctx = ctx = ctx if ctx is not None else RunContext()
        state.runner = ctx.runner = self
        self.agent = Alone.NOBODY
        self.hosted = self.closed = False
        self.hands: tuple[Hand, ...] = ()
        self.tasks: dict[AsyncNode, TaskFrame] = _NOTHING
        self.records: dict[int, CallRecord] = _NOTHING
        self.dropped_records: tuple[int, ...] = ()
        """Nodes whose dropped record is still in the store."""
        self.own_states: dict[int, Any] | None = None
        self.bounced: str | None = None
        """Why a message that this run sent became a dead letter."""
        self.failed_node: Behaviour | None = None
        self.progressed = self.state_changed = self.task_ended = False
        self.waits_for_mail = self.conversational = self.branched = False
        self.look_back: LookBack | None = None
        self.board: Board | None = None
        """Its own part of py_trees' blackboard, once it has used that."""
        self.needs_setup: bool | None = None
        """None if no node has a `setup` or a `shutdown`."""
        self.unread: dict[Node, str] = _NOTHING
        """Holders whose mail no node has finished with, and why. Reading it takes it over."""
        nodes: list[Behaviour] = []
        self._bind(root, nodes, (), 0)
        self.nodes = tuple(nodes)

    def _bind(
        self,
        node: Behaviour,
        nodes: list[Behaviour],
        branch: tuple[tuple[int, int], ...],
        depth: int,
    ) -> None:
        if depth > MAX_TREE_DEPTH:
            raise LimitError(f"The tree is more than {MAX_TREE_DEPTH} nodes deep.")
        index = len(nodes)
        nodes.append(node)
        if Node in type(node).__mro__:
            self._adopt(node, index, branch)  # type: ignore[arg-type]
        if setup.is_defined_by(node):
            self.needs_setup = True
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
        for number, child in enumerate(node.children):
            self._bind(
                child, nodes, (*branch, (index, number)) if is_parallel else branch, depth + 1
            )

    def _adopt(self, node: Node, index: int, branch: tuple[tuple[int, int], ...]) -> None:
        other = node.tree_runner
        if other is not None and not other.closed and other.ctx.agent_id != self.ctx.agent_id:
            raise ConfigError(
                f"Node {node.name!r} already belongs to agent {other.ctx.agent_id!r}. "
                "build_tree must make new nodes each time it is called."
            )
        node.tree_runner, node.ctx, node.state_manager, node.tree_index = (
            self,
            self.ctx,
            self.state,
            index,
        )
        if branch:
            node.parallel_branch = branch
        if node.conversational:
            self.conversational = True
        if WaitMessage in type(node).__mro__:
            self.waits_for_mail = True

    def tick(self, frame: Frame) -> Status:
        """Tick once. After an exception, `failed_node` is where the next tick continues."""
        frame.runner = self
        node = self.root
        if self.state.schema is not None:
            self.state.reset_actions()
        if self.look_back is not None:
            self.look_back.begin_tick()
        try:
            if self.needs_setup:
                self.set_up()
            if self.hosted and type(self.agent.request_id) is not str:  # type: ignore[attr-defined]
                frame.serve(self.request_of(None))
            for node in self.root.tick():  # noqa: B007
                if frame.used:
                    frame.finish()
            if self.own_states is not None:
                for index in self.own_states:
                    node = self.nodes[index]
                    self.own_states[index] = position.own_state(node)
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
        frame.abandon(error if frame.node is node else None)
        position.point_at(node)
        self.failed_node = node
        if self.look_back is not None:
            self.look_back.standing |= self.look_back.finished
            self.look_back.standing.pop(getattr(node, "tree_index", -1), None)

    async def step(self) -> Status:
        """Tick once, and return the root's status."""
        if self.hosted:
            return await self.ctx.runtime.step_agent(self.ctx.agent_id)  # type: ignore[no-any-return]
        return await Alone.of(self).step()

    async def run(self) -> Status:
        """Tick whenever there is reason to, until the root is no longer RUNNING."""
        if self.hosted:
            self.ctx.runtime.start_agent(self.ctx.agent_id)
            return await self.agent.task  # type: ignore[attr-defined, no-any-return]
        return await Alone.of(self).run()

    def reset(self) -> None:
        """Stop every node and task, and give the mail in hand back."""
        for holder in dict.fromkeys(holder for holder, _ in self.hands):
            ended = isinstance(holder, WaitMessage) and holder.pass_has_ended()
            (self.release if ended else self.put_back)(holder)
        self.cancel_tasks()
        if self.root.status is not INVALID:
            self._stop_nodes()
        if self.look_back is not None:
            self.look_back = LookBack()
        for index in list(self.records):
            self.drop_record(index)
        self.bounced = self.failed_node = None

    def _stop_nodes(self) -> None:
        """Stop the tree in a frame of its own, so that `terminate` may use state and `ctx`."""
        frame = Frame()
        frame.runner = self
        token = CURRENT.set(frame)
        try:
            # If a node raises, those that it kept from stopping are stopped one by one.
            for node in (self.root, *reversed(self.nodes)):
                if node.status is not INVALID:
                    try:
                        node.stop(INVALID)
                        frame.finish()
                    except Exception:
                        logger.exception("A node of %r raised in terminate.", self.ctx.agent_id)
                        frame.abandon(None)
                    node.status = INVALID
        finally:
            frame.runner = None  # type: ignore[assignment]
            CURRENT.reset(token)

    def set_up(self) -> None:
        """Call each node's `setup`, before the tree is first used."""
        setup.set_up(self)
        self.needs_setup = False

    def shut_down(self) -> None:
        """Call each node's `shutdown`, if the tree was set up."""
        if self.needs_setup is False:
            self.needs_setup = True
            setup.shut_down(self, self.nodes)

    def close(self) -> None:
        """The tree will not be ticked again."""
        self.closed = True
        if self.tasks:
            self.cancel_tasks()
        self.shut_down()

    def cancel_tasks(self) -> None:
        """End every task, and leave the position and the records as they are."""
        for node in list(self.tasks):
            node.cancel()

    def record_of(self, node: Node) -> CallRecord:
        """The node's record of calls, which is made if it has none."""
        record = self.records.get(node.tree_index)
        if record is None:
            self.records = self.records or {}
            record = self.records[node.tree_index] = CallRecord(self.agent.touch)
        return record

    def restart_record(self, frame: TaskFrame, progress: Any, kind: str = PROGRESS) -> None:
        """Replace the calls of a node that goes on with its progress."""
        record = frame.record
        if record.stored or record.has_loose_calls:
            self.drop_record(frame.node.tree_index)
            record = self.record_of(frame.node)
        record.restart(progress, kind)
        frame.start_afresh(record)

    def publish_on_return(self, frame: TaskFrame, status: Status) -> None:
        """Publish a node's writes before the next tick, since another branch may run first.

        Its status commits with them, so that a restart does not run it and write them again.
        """
        if frame.draft is None:
            return
        frame.draft = self.state.publish_early(frame.draft)
        index = frame.node.tree_index
        if self.own_states is not None and index in self.own_states:
            self.own_states[index] = position.own_state(frame.node)
        self.restart_record(frame, status.value, RETURNED)

    def drop_record(self, index: int) -> None:
        """Forget the calls of one node."""
        record = self.records.pop(index, None)
        if record is None:
            return
        if record.stored:
            self.dropped_records += (index,)
        if record.has_loose_calls:
            self.agent.forget(record)
        record.drop()

    def request_of(self, node: Behaviour | None) -> str | None:
        """The request that *node* serves."""
        if self.hands and (hand := self.last_hand(node)) is not None:
            return hand[1][-1].request_id
        return self.agent.own_request if self.hosted else None  # type: ignore[attr-defined]

    def hand_of(self, node: Behaviour | None) -> Sequence[Message]:
        """Read the messages last taken by a node that is not in another branch of a `Parallel`."""
        if not self.hands:
            return ()
        hand = self.last_hand(node)
        if hand is None:
            return ()
        if self.unread:
            self.unread.pop(hand[0], None)  # type: ignore[arg-type]
        return hand[1]

    def last_hand(self, node: Behaviour | None) -> Hand | None:
        """The hand that `hand_of` reads."""
        unseen = self.unseen_mail() if self.records else ()
        if not (self.branched or unseen):
            return self.hands[-1] if self.hands else None
        branch = dict(self._branch_of(node))
        for hand in reversed(self.hands):
            if hand[1] and hand[1][0].seq in unseen:
                continue
            if all(branch.get(fork, side) == side for fork, side in self._branch_of(hand[0])):
                return hand
        return None

    def unseen_mail(self) -> Container[int]:
        """The mail that the running node took in an earlier attempt, and has yet to take again."""
        frame = CURRENT.get()
        if frame is None or frame.replay is None or frame.runner is not self:
            return ()
        return frame.replay.unseen_mail()

    def give_back(self, holder: Node, seqs: Container[int]) -> None:
        """Return to the mailbox what *holder* took in a failed attempt, and not in its last."""
        unseen = [hand for hand in self.hands if hand[0] is holder and hand[1][0].seq in seqs]
        self.hands = tuple(hand for hand in self.hands if not any(hand is e for e in unseen))
        self.agent.put_back([message for _, messages in unseen for message in messages])

    def _branch_of(self, node: Behaviour | None) -> Sequence[tuple[int, int]]:
        if node is None or isinstance(node, Node):
            return () if node is None else node.parallel_branch
        branch = []
        while (parent := node.parent) is not None:
            if isinstance(parent, Parallel):
                branch.append((self.nodes.index(parent), parent.children.index(node)))
            node = parent
        return branch

    def take_all(self, node: Node) -> list[int]:
        """Put all waiting mail into a new hand, and return each `seq`."""
        hand: list[Message] = []
        while (message := self.agent.take()) is not None:
            if not hand:
                self.hands += ((node, hand),)
            hand.append(message)
        return [message.seq for message in hand]

    def leave_unread(self, holder: Node, why: str) -> None:
        """What *holder* took becomes dead letters on release, unless a later node reads it."""
        self.unread = {**self.unread, holder: why}

    def release(self, holder: Node | None) -> None:
        """The run is done with what *holder* took."""
        why_unread = self.unread.get(holder)  # type: ignore[arg-type]
        if messages := self.empty_hands(holder):
            self.agent.release(messages, why_unread)

    def put_back(self, holder: Node | None) -> None:
        """What *holder* took goes back to the mailbox."""
        if messages := self.empty_hands(holder):
            self.agent.put_back(messages)

    def empty_hands(self, holder: Node | None) -> list[Message]:
        """Remove and return what *holder* took."""
        messages = [message for node, hand in self.hands if node is holder for message in hand]
        self.hands = tuple([hand for hand in self.hands if hand[0] is not holder])
        if isinstance(holder, WaitMessage):
            holder.taken_mail = None
            self.unread.pop(holder, None)
        return messages

    def release_all(self) -> None:
        """The run has ended, so all that it took has been handled."""
        while self.unread:
            self.release(next(iter(self.unread)))
        for holder, messages in self.hands:
            if holder is not None:
                holder.taken_mail = None
            self.agent.release(messages, None)
        self.hands = ()

    def recheck_mail(self) -> None:
        """A `match` may depend on state, so it sees the waiting mail again after a change."""
        for node in self.nodes:
            if isinstance(node, WaitMessage):
                node.passed_over = 0

    def load_position(self, saved: dict[str, Any]) -> None:
        """Continue at a saved position, once the hands are filled."""
        with setup.muted(self) as frame:
            if "board" in saved:
                self.board = self.board or Board()
                self.board.load(saved["board"])
            if self.needs_setup:
                self.set_up()
            # A RUNNING node is not initialised again by a tick, yet its attributes are gone.
            for node, letter in zip(self.nodes, saved["statuses"], strict=True):
                if letter == "R" and not type(node).__module__.startswith("py_trees."):
                    frame.node = node  # type: ignore[assignment]
                    node.initialise()
            position.load(self.nodes, saved)
        for index in self.own_states or ():
            self.own_states[index] = position.own_state(self.nodes[index])  # type: ignore[index]
