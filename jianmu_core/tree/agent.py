"""What a tree needs from the runtime that hosts it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse, Usage
from jianmu_core.contracts.tools import Tool
from jianmu_core.tree.replay.arguments import Signature
from jianmu_core.tree.replay.pacer import Pacer
from jianmu_core.tree.replay.record import CallRecord

if TYPE_CHECKING:
    from jianmu_core.tree.task_frame import TaskFrame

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


class Calls(Protocol):
    """The awaited `ctx` calls. Each records its call at once, and returns a coroutine."""

    def ask(
        self, frame: TaskFrame, key: Key, content: Any, target: str, timeout: float | None
    ) -> Coroutine[Any, Any, Message]: ...

    def sleep(self, frame: TaskFrame, key: Key, seconds: float) -> Coroutine[Any, Any, None]: ...

    def timeout(
        self, frame: TaskFrame, key: Key, seconds: float | None
    ) -> AbstractAsyncContextManager[None]: ...

    def map(
        self,
        frame: TaskFrame,
        key: Key,
        role: Any,
        items: Iterable[Any],
        size: int,
        timeout: float | None,
    ) -> Coroutine[Any, Any, list[Any]]: ...

    def effect(
        self, frame: TaskFrame, key: Key, invocation: Invocation, options: EffectOptions
    ) -> Coroutine[Any, Any, Any]: ...

    def nested(
        self, frame: TaskFrame, key: Key, invocation: Invocation
    ) -> Coroutine[Any, Any, Any]: ...

    def call_tool(
        self, frame: TaskFrame, key: Key, tool: Tool, arguments: dict[str, Any], call_id: str | None
    ) -> Coroutine[Any, Any, Any]: ...

    def call_model(
        self, frame: TaskFrame, key: Key, client: ModelClient, request: ModelRequest, stream: bool
    ) -> Coroutine[Any, Any, ModelResponse]: ...

    def wind_up(self, frame: TaskFrame) -> Awaitable[None]: ...


class Owner(Protocol):
    """Whoever ticks a runner: an agent's host, or the runner itself when it stands alone."""

    @property
    def pacer(self) -> Pacer:
        """Tells when a node's tasks are still."""

    @property
    def is_screened(self) -> bool:
        """Whether middleware may change what its calls carry."""

    def touch(self) -> None:
        """Something that is stored has changed."""

    def signal(self) -> None:
        """The tree should be ticked."""

    def task_changed(self, frame: TaskFrame) -> None:
        """A node's task started or ended."""

    def forget(self, record: CallRecord) -> None:
        """Withdraw whatever the calls of a dropped record still wait for."""

    def has_mail(self) -> bool:
        """Whether any mail waits."""

    def take(self, match: Match | None = None, after: int = 0) -> Message | None:
        """Take the next message with a `seq` above *after* that *match* accepts."""

    def release(self, messages: list[Message], why_unread: str | None) -> None:
        """These messages have been handled, unless there is a reason why they were not."""

    def put_back(self, messages: list[Message]) -> None:
        """These messages were taken but not handled."""


class Agent(Owner, Protocol):
    """A hosted agent, which can also reach other agents."""

    @property
    def calls(self) -> Calls: ...

    @property
    def visible_seq(self) -> int:
        """The highest `seq` that is committed."""

    @property
    def own_request(self) -> str | None:
        """The request that it serves with no mail in hand: the one that spawned it, at first."""

    def new_id(self) -> str: ...

    def send(
        self,
        content: Any,
        to_agent_id: str | None,
        group_id: str | None,
        topic: str | None,
        metadata: dict[str, Any] | None = None,
        sender_id: str | None = None,
        is_stored_form: bool = False,
    ) -> int: ...

    def reply(self, request: Message, content: Any) -> int: ...

    def offer_answer(self, content: Any) -> None: ...

    def spend(self, usage: Usage) -> None: ...
