"""What a tree needs from the runtime that hosts it."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse, Usage
from jianmu_core.contracts.tools import Tool

if TYPE_CHECKING:
    from jianmu_core.tree.calls import CallRecord
    from jianmu_core.tree.frame import TaskFrame

Match = Callable[[Message], object]


class Calls(Protocol):
    """The awaited `ctx` calls. Each numbers its call at once, and returns a coroutine."""

    def ask(
        self, frame: TaskFrame, content: Any, target: str, timeout: float | None
    ) -> Coroutine[Any, Any, Message]: ...

    def sleep(self, frame: TaskFrame, seconds: float) -> Coroutine[Any, Any, None]: ...

    def map(
        self, frame: TaskFrame, role: Any, items: Iterable[Any], size: int, timeout: float | None
    ) -> Coroutine[Any, Any, list[Any]]: ...

    def effect(
        self,
        frame: TaskFrame,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        retry_safe: bool,
        needs_approval: bool,
        timeout: float | None,
    ) -> Coroutine[Any, Any, Any]: ...

    def call_tool(
        self, frame: TaskFrame, tool: Tool, arguments: dict[str, Any], call_id: str | None
    ) -> Coroutine[Any, Any, Any]: ...

    def call_model(
        self, frame: TaskFrame, client: ModelClient, request: ModelRequest, stream: bool
    ) -> Coroutine[Any, Any, ModelResponse]: ...


class Owner(Protocol):
    """Whoever ticks a runner: an agent's host, or the runner itself when it stands alone."""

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

    def send(
        self,
        content: Any,
        to_agent_id: str | None,
        group_id: str | None,
        topic: str | None,
        metadata: dict[str, Any] | None = None,
        sender_id: str | None = None,
    ) -> int: ...

    def reply(self, request: Message, content: Any) -> int: ...

    def offer_answer(self, content: Any) -> None: ...

    def spend(self, usage: Usage) -> None: ...
