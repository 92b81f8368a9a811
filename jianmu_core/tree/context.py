"""The run context: what a node can see and do."""

from __future__ import annotations

import asyncio
import datetime
import hashlib
import random
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar, Unpack
from uuid import UUID

from jianmu_core.contracts.errors import CallRefusedError, ConfigError
from jianmu_core.contracts.messages import Message, MessageEnvelope
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse, Usage
from jianmu_core.contracts.profiles import AgentOptions, AgentRole, Constraints, SpawnMode
from jianmu_core.contracts.tools import Deps, Tool
from jianmu_core.contracts.values import (
    copy_message,
    copy_value,
    json_value,
    state_value,
    stored_message,
)
from jianmu_core.tree.effect_types import typed_as_effect
from jianmu_core.tree.frame import CURRENT, EffectFrame, Frame
from jianmu_core.tree.protocols import EffectOptions, Invocation, Pending, Runner
from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, describe, sign_key
from jianmu_core.tree.runtime_view import RuntimeView
from jianmu_core.tree.state.draft import Draft
from jianmu_core.tree.state.values import HISTORY
from jianmu_core.tree.task_frame import TaskFrame

T = TypeVar("T")


def mail_arguments(content: Any, metadata: Any, call_key: Hashable) -> Any:
    """What tells a send from others to the same target. *content* is in its stored form."""
    if call_key is not None:
        return sign_key(call_key)
    return [content, describe(metadata)] if metadata else content


def route_name(to_agent_id: str | None, group_id: str | None, topic: str | None) -> str:
    """The target by which a recorded send is recognised."""
    return to_agent_id or (f"group {group_id}" if group_id else f"topic {topic}")


class RunContext(Generic[Deps]):
    """A node's `ctx`.

    Each call that acts is recorded. If the node starts again, after an exception or a restart,
    the calls that it had made give their recorded outcomes and do not act twice. A call is known
    by its arguments, or by its *call_key* if it has one.

    `RunContext[MyDeps]` gives `deps` its type.
    """

    __slots__ = (
        "_model_client",
        "agent_id",
        "constraints",
        "deps",
        "prompt_runtime",
        "runner",
        "runtime",
        "runtime_event_bus",
        "sandbox",
    )

    runner: Runner

    def __init__(
        self,
        model_client: Any = None,
        runtime: Any = None,
        constraints: Constraints | None = None,
        sandbox: Any = None,
        prompt_runtime: Any = None,
        runtime_event_bus: Any = None,
        agent_id: str = "",
        deps: Any = None,
    ) -> None:
        self._model_client = model_client
        self.runtime: RuntimeView = runtime
        self.constraints = constraints
        self.sandbox = sandbox
        self.prompt_runtime = prompt_runtime
        self.runtime_event_bus = runtime_event_bus
        self.agent_id = agent_id
        self.deps: Deps = deps

    @property
    def model_client(self) -> Any:
        """The team's default model as it was when the agent was built, or else as it is now."""
        if self._model_client is None:
            return getattr(self.runtime, "default_model_client", None)
        return self._model_client

    @model_client.setter
    def model_client(self, client: Any) -> None:
        self._model_client = client

    @property
    def message(self) -> Message | None:
        """The message in hand: the last one taken in this branch of the tree."""
        runner = self.runner
        if not runner.hands:
            return None
        is_plain = not (runner.branched or runner.unread or runner.records)
        hand = runner.hands[-1][1] if is_plain else runner.hand_of(self._node())
        return self._own_copy(hand[-1]) if hand else None

    @property
    def incoming_messages(self) -> list[Message]:
        """The message in hand as a list, or all that one `WaitMessage(count=...)` gathered."""
        return [self._own_copy(message) for message in self.runner.hand_of(self._node())]

    @property
    def incoming_envelopes(self) -> list[MessageEnvelope]:
        """`incoming_messages`, each with its routing."""
        return [MessageEnvelope.of(message) for message in self.incoming_messages]

    def send(
        self,
        content: Any,
        *,
        to_agent_id: str | None = None,
        group_id: str | None = None,
        topic: str | None = None,
        metadata: dict[str, Any] | None = None,
        call_key: Hashable = None,
    ) -> int:
        """Send *content* to exactly one agent, group or topic, and return its `seq`."""
        frame, content = self._frame(), json_value(content, "The message")
        agent = self.runner.agent
        return frame.once(
            "send",
            route_name(to_agent_id, group_id, topic),
            mail_arguments(content, metadata, call_key),
            agent.surroundings.post.send,
            *(agent, content, to_agent_id, group_id, topic, metadata),
        )

    def reply(self, content: Any, *, call_key: Hashable = None) -> int:
        """Answer the sender of the message in hand."""
        frame, runner = self._frame(), self.runner
        hand = runner.hand_of(self._node() if runner.branched else None)
        if not hand:
            raise CallRefusedError("ctx.reply needs a message in hand, and there is none.")
        request, content = hand[-1], json_value(content, "The message")
        given = content if call_key is None else sign_key(call_key)
        sender_id = request.sender_id or ""
        reply = runner.agent.surroundings.post.reply
        return frame.once("reply", sender_id, given, reply, runner.agent, request, content)

    def spawn(
        self,
        role: str | AgentRole,
        task: Any = None,
        mode: SpawnMode = "attached",
        *,
        agent_id: str | None = None,
        call_key: Hashable = None,
        **options: Unpack[AgentOptions],
    ) -> str:
        """Create a child of this agent, with the options of `AgentRuntime.spawn`."""
        if type(frame := self._frame()) is EffectFrame:
            frame.check()
        if not self.runner.hosted:
            raise CallRefusedError("This tree runs alone. Spawn it in an AgentRuntime for this.")
        options.setdefault("parent_id", self.agent_id)
        return self.runtime.spawn(
            role, task, mode=mode, agent_id=agent_id, call_key=call_key, **options
        )

    def ask(
        self,
        content: Any,
        *,
        to_agent_id: str,
        timeout: float | None = None,
        call_key: Hashable = None,
    ) -> Pending[Message]:
        """Send a request, and wait for its reply or an `AskError`."""
        frame = self._task_frame("ask")
        return frame.surroundings.calls.ask(
            frame, sign_key(call_key), content, to_agent_id, timeout
        )

    def sleep(self, seconds: float, *, call_key: Hashable = None) -> Pending[None]:
        """Wait until a saved deadline, so that a restart waits only for the rest."""
        frame = self._task_frame("sleep")
        return frame.surroundings.calls.sleep(frame, sign_key(call_key), seconds)

    def timeout(
        self, seconds: float | None, *, call_key: Hashable = None
    ) -> AbstractAsyncContextManager[None]:
        """Like `asyncio.timeout`, with a saved deadline that a restart does not start again."""
        frame = self._task_frame("timeout")
        return frame.surroundings.calls.timeout(frame, sign_key(call_key), seconds)

    @typed_as_effect
    def effect(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        retry_safe: bool = False,
        needs_approval: bool = False,
        timeout: float | None = None,
        call_key: Hashable = None,
        **keywords: Any,
    ) -> Pending[Any]:
        """Run `function(*args, **keywords)` once, and record its result or its error.

        A sync function gets a thread. If the process dies meanwhile, it runs again only if
        *retry_safe*, and otherwise waits in the approval queue. A parameter named
        `idempotency_key` receives the call's key. The result has the type that the function
        declares.
        """
        frame = self._task_frame("effect")
        return frame.surroundings.calls.effect(
            frame,
            sign_key(call_key),
            Invocation(function, args, keywords),
            EffectOptions(retry_safe, needs_approval, timeout),
        )

    def nested(
        self,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        call_key: Hashable = None,
        **keywords: Any,
    ) -> Pending[T]:
        """Run an async function that makes `ctx` calls of its own, as one call.

        After a crash it resumes through its own record, which its result then replaces.
        """
        frame = self._task_frame("nested")
        return frame.surroundings.calls.nested(
            frame, sign_key(call_key), Invocation(function, args, keywords)
        )

    def map(
        self,
        role: str | AgentRole,
        items: Iterable[Any],
        concurrency: int = 8,
        timeout: float | None = None,
        *,
        call_key: Hashable = None,
    ) -> Pending[list[Any]]:
        """Ask a pool of new workers about each item, and give the replies' contents in order.

        An item that gets no reply, within *timeout* if given, yields its `AskError` as a value.
        """
        frame = self._task_frame("map")
        return frame.surroundings.calls.map(
            frame, sign_key(call_key), role, items, concurrency, timeout
        )

    def call_tool(
        self,
        tool: Tool,
        arguments: dict[str, Any],
        *,
        call_id: str | None = None,
        call_key: Hashable = None,
    ) -> Pending[Any]:
        """Run a tool as an effect, through middleware, approval and the budget."""
        frame = self._task_frame("call_tool")
        return frame.surroundings.calls.tool(frame, sign_key(call_key), tool, arguments, call_id)

    def call_model(
        self,
        request: ModelRequest,
        client: ModelClient | None = None,
        *,
        stream: bool = True,
        call_key: Hashable = None,
    ) -> Pending[ModelResponse]:
        """Call a model, through middleware and the budget. A recorded response is reused."""
        chosen = client or self.model_client
        if chosen is None:
            raise ConfigError("No model client was given, and the runtime has no default one.")
        frame = self._task_frame("call_model")
        return frame.surroundings.calls.model(frame, sign_key(call_key), chosen, request, stream)

    def spend(self, usage: Usage, *, call_key: Hashable = None) -> None:
        """Charge *usage* to this agent and its ancestors, or raise if a budget is already spent."""
        given = sign_key(call_key) or describe(usage)
        agent = self.runner.agent
        self._frame().once("spend", "", given, agent.surroundings.calls.spend, agent, usage)

    def now(self) -> datetime.datetime:
        """The time in UTC. A replay gets the same."""
        return datetime.datetime.fromtimestamp(self._frame().draw("now", time.time), datetime.UTC)

    def random(self) -> float:
        """A number from 0 up to 1. A replay gets the same."""
        return self._frame().draw("random", random.random)

    def uuid(self) -> UUID:
        """A new version 4 UUID. A replay gets the same."""
        return self._frame().draw("uuid", self._new_uuid)

    def _new_uuid(self) -> UUID:
        # The runtime's ids are seeded in a simulation, but need not look like UUIDs.
        unique = self.runner.agent.surroundings.new_id()
        digest = hashlib.blake2b(unique.encode(), digest_size=16).digest()
        return UUID(bytes=digest, version=4)

    def take_messages(self) -> list[Message]:
        """Take all waiting mail into the hand and the history."""
        frame, runner = self._frame(), self.runner
        if type(frame) is TaskFrame and not runner.agent.has_mail and frame.note_empty_take():
            return []
        frame.check()
        if frame.replay is not None and frame.replay.skips_take():
            return []
        taken = frame.once("take", "", NO_ARGUMENTS, runner.take_all, frame.node)
        if not taken:
            return []
        if frame.draft is not None:
            frame.draft.outdate(HISTORY)
        if type(frame) is not TaskFrame or asyncio.current_task() is frame.task:
            frame.serve(runner.request_of(frame.node))
        held = {message.seq: message for _, hand in runner.hands for message in hand}
        return [self._own_copy(held[seq]) for seq in taken if seq in held]

    def offer_answer(self, content: Any, *, call_key: Hashable = None) -> None:
        """Give a provisional reply to the asks that this run serves, from a `conversational` node.

        The last one offered is sent once all the mail that the ask caused has been handled.
        """
        frame, content = self._frame(), json_value(content, "The answer")
        agent, given = self.runner.agent, sign_key(call_key) or content
        frame.once("offer", "", given, agent.surroundings.post.offer_answer, agent, content)

    @property
    def is_replaying(self) -> bool:
        """Whether this node has started again, and has recorded calls yet to make."""
        replay = self._frame().replay
        return replay is not None and not replay.is_used_up

    @property
    def progress(self) -> Any:
        """What this node last gave `save_progress`, or None if it is starting afresh."""
        saved = self._task_frame("progress").record.progress
        return None if saved is None else copy_value(saved.value)

    def save_progress(self, progress: Any, history: Sequence[Message] = ()) -> None:
        """Publish this node's state writes, and replace its record of calls with *progress*.

        *history* is appended to `state["messages"]` in the same step. A node that starts again
        must read `ctx.progress` and continue from that point.
        """
        frame, runner = self._task_frame("save_progress"), self.runner
        frame.check()
        if frame.awaited or frame.current_task() is not frame.task:
            raise CallRefusedError(
                "ctx.save_progress is for the node's own task, once every earlier ctx call has "
                "ended."
            )
        if frame.replay is not None:
            frame.check_used_up("it saved its progress")
        if type(progress) is not str:
            progress = state_value(progress, "A node's progress")
        runner.save_progress(frame, progress, list(map(stored_message, history)))

    def _node(self) -> Any:
        frame = CURRENT.get()
        if frame is None or frame.runner is not self.runner or type(frame) is EffectFrame:
            return None
        return frame.node

    def _own_copy(self, message: Message) -> Message:
        """Other recipients, the history and a retry must all see the message as it was sent."""
        frame = CURRENT.get()
        if frame is None or frame.runner is not self.runner or type(frame) is EffectFrame:
            return copy_message(message)
        # Most nodes read one message, which is not worth a draft.
        if frame.message is None:
            frame.message, frame.used = copy_message(message), True
        if frame.message.seq == message.seq:
            return frame.message
        frame.draft = frame.draft or Draft()
        if message.seq not in frame.draft.messages:
            frame.draft.messages[message.seq] = copy_message(message)
        return frame.draft.messages[message.seq]

    def _frame(self) -> Frame:
        frame = CURRENT.get()
        if frame is None or frame.runner is not self.runner:
            raise CallRefusedError(
                f"The ctx of agent {self.agent_id!r} was used outside its running node. "
                "For concurrent work, use an async node with asyncio.gather or ctx.map."
            )
        return frame

    def _task_frame(self, name: str) -> TaskFrame:
        frame = CURRENT.get()
        if not isinstance(frame, TaskFrame) or frame.runner is not self.runner:
            self._frame().check()
            raise CallRefusedError(f"ctx.{name} needs an async role or an AsyncNode.")
        return frame
