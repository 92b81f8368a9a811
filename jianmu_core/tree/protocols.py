"""What the parts of a tree need from their runner, and what that needs from the runtime."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Container, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from py_trees.behaviour import Behaviour
from py_trees.common import Status

from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse, Usage
from jianmu_core.contracts.tools import Tool
from jianmu_core.tree.hands import Hand
from jianmu_core.tree.look_back import LookBack
from jianmu_core.tree.replay.arguments import Signature
from jianmu_core.tree.replay.node_records import NodeRecords
from jianmu_core.tree.replay.pacer import Pacer
from jianmu_core.tree.replay.record import CallRecord
from jianmu_core.tree.replay.secrets import Secrets
from jianmu_core.tree.state.draft import Draft

if TYPE_CHECKING:
    from jianmu_core.tree.task_frame import TaskFrame

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]
Match = Callable[[Message], object]
Key = Signature | None
"""The signature of a call's `call_key`, if it has one."""


class Invocation(NamedTuple):
    """A function, and what a node passes to it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class EffectOptions(NamedTuple):
    """The options of `ctx.effect`."""

    retry_safe: bool
    needs_approval: bool
    timeout: float | None


@dataclass(frozen=True, slots=True)
class Calls:
    """The runtime's side of `ctx`. An awaited call is recorded at once, and gives a coroutine."""

    ask: Callable[[TaskFrame, Key, Any, str, float | None], Pending[Message]]
    sleep: Callable[[TaskFrame, Key, float], Pending[None]]
    timeout: Callable[[TaskFrame, Key, float | None], AbstractAsyncContextManager[None]]
    map: Callable[[TaskFrame, Key, Any, Iterable[Any], int, float | None], Pending[list[Any]]]
    effect: Callable[[TaskFrame, Key, Invocation, EffectOptions], Pending[Any]]
    nested: Callable[[TaskFrame, Key, Invocation], Pending[Any]]
    tool: Callable[[TaskFrame, Key, Tool, dict[str, Any], str | None], Pending[Any]]
    model: Callable[[TaskFrame, Key, ModelClient, ModelRequest, bool], Pending[ModelResponse]]
    spend: Callable[[Any, Usage], None]
    """Charges an agent and its ancestors."""
    wind_up: Callable[[TaskFrame], Awaitable[None]]
    """Waits for the effects of a node that has returned, and cancels its other calls."""
    forget: Callable[[Any, CallRecord], None]
    """Withdraws whatever the calls of an agent's dropped record still wait for."""


class Post(Protocol):
    """An agent's mail. Content is in its stored form, as `json_value` gives it."""

    @property
    def visible_seq(self) -> int:
        """The highest `seq` that is committed."""

    def send(
        self,
        agent: Any,
        content: Any,
        to_agent_id: str | None,
        group_id: str | None,
        topic: str | None,
        metadata: dict[str, Any] | None = None,
        sender_id: str | None = None,
    ) -> int:
        """Send a message, and return its `seq`."""

    def reply(self, agent: Any, request: Message, content: Any) -> int:
        """Answer *request*, and return the reply's `seq`."""

    def offer_answer(self, agent: Any, content: Any) -> None:
        """Keep *content* as the answer so far to the asks that the agent serves."""

    def take(self, agent: Any, match: Match | None = None, after: int = 0) -> Message | None:
        """Take the next message with a `seq` above *after* that *match* accepts."""

    def release(self, agent: Any, messages: list[Message], why_unread: str | None) -> None:
        """These messages have been handled, unless there is a reason why they were not."""


class Tasks(Protocol):
    """Whoever keeps count of the tasks of async nodes."""

    def task_changed(self, frame: TaskFrame) -> None:
        """A node's task has started or ended, or waits for something else now."""


class Surroundings(Protocol):
    """What all the agents of a session share."""

    session_id: str
    pacer: Pacer
    is_screened: bool
    """Whether middleware may change what calls carry."""

    @property
    def post(self) -> Post: ...

    @property
    def calls(self) -> Calls: ...

    @property
    def tasks(self) -> Tasks: ...

    @property
    def new_id(self) -> Callable[[], str]: ...

    def secrets_of(self, deps: Any) -> Secrets:
        """What keeps track of the secrets in an agent's `deps`."""


class TreeAgent(Protocol):
    """Whoever ticks a runner: an agent, or a stand-in for one when the tree runs alone."""

    id: str
    request_id: str | None
    run: int

    @property
    def surroundings(self) -> Surroundings: ...

    @property
    def own_request(self) -> str | None:
        """The request that it serves with no mail in hand."""

    @property
    def has_mail(self) -> bool:
        """Whether any mail waits."""

    def mark(self) -> None:
        """Something that is stored has changed."""

    def signal(self) -> None:
        """The tree should be ticked."""

    def put_back(self, messages: list[Message]) -> None:
        """These messages were taken but not handled."""


class Leaf(Protocol):
    """A node, as its frame sees it."""

    name: str
    tree_index: int
    rerun_reason: str | None

    @property
    def conversational(self) -> bool: ...


class Runner(Protocol):
    """The `ReactiveRunner`, as the parts that it is made of see it. It documents each member."""

    agent: TreeAgent
    root: Behaviour
    nodes: tuple[Behaviour, ...]
    hands: tuple[Hand, ...]
    unread: dict[Any, str]
    records: NodeRecords
    tasks: dict[Any, TaskFrame]
    look_back: LookBack | None
    bounced: str | None
    hosted: bool
    branched: bool
    closed: bool

    def secrets(self) -> Secrets | None: ...

    def conceal(self, data: Any) -> Any: ...

    def publish(self, draft: Draft) -> None: ...

    def publish_on_return(self, frame: TaskFrame, status: Status) -> None: ...

    def save_progress(self, frame: TaskFrame, progress: Any, history: list[Message]) -> None: ...

    def note_progress(self, task_ended: bool = False) -> None: ...

    def note_written(self, keys: list[str], writer: Any) -> None: ...

    def clear_bounce(self) -> None: ...

    def add_task(self, node: Any, frame: TaskFrame) -> None: ...

    def remove_task(self, node: Any) -> None: ...

    def record_of(self, node: Leaf) -> CallRecord: ...

    def drop_record(self, index: int) -> None: ...

    def request_of(self, node: Any) -> str | None: ...

    def last_hand(self, node: Any) -> Hand | None: ...

    def hand_of(self, node: Any) -> Sequence[Message]: ...

    def unseen_mail(self) -> Container[int]: ...

    def hold(self, holder: Any, messages: list[Message]) -> None: ...

    def leave_unread(self, holder: Any, why: str) -> None: ...

    def take_all(self, node: Any) -> list[int]: ...

    def release(self, holder: Any) -> None: ...

    def put_back(self, holder: Any, only: Container[int] | None = None) -> None: ...
