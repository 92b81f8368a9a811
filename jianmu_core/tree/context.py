"""The run context: what a node can see and do."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

from jianmu_core.contracts.errors import CallRefusedError, ConfigError
from jianmu_core.contracts.messages import Message, MessageEnvelope
from jianmu_core.contracts.models import ModelClient, ModelRequest, ModelResponse, Usage
from jianmu_core.contracts.profiles import Constraints
from jianmu_core.contracts.tools import Tool
from jianmu_core.contracts.values import MUTABLE_TYPES, copy_value, state_value, stored_message
from jianmu_core.tree.agent import Agent, Calls
from jianmu_core.tree.calls import PROGRESS
from jianmu_core.tree.draft import Draft
from jianmu_core.tree.frame import CURRENT, EffectFrame, Frame, TaskFrame
from jianmu_core.tree.values import HISTORY

if TYPE_CHECKING:
    from jianmu_core.tree.runner import ReactiveRunner


def route_name(to_agent_id: str | None, group_id: str | None, topic: str | None) -> str:
    """The target by which a recorded send is recognised."""
    return to_agent_id or (f"group {group_id}" if group_id else f"topic {topic}")


class RunContext:
    """A node's `ctx`.

    Each call that acts is recorded. If the node starts again, after an exception or a restart,
    the calls that it had made return their recorded results and do not act twice.
    """

    __slots__ = (
        "agent_id",
        "constraints",
        "deps",
        "model_client",
        "prompt_runtime",
        "runner",
        "runtime",
        "runtime_event_bus",
        "sandbox",
    )

    runner: ReactiveRunner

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
        self.model_client = model_client
        self.runtime = runtime
        self.constraints = constraints
        self.sandbox = sandbox
        self.prompt_runtime = prompt_runtime
        self.runtime_event_bus = runtime_event_bus
        self.agent_id = agent_id
        self.deps = deps

    @property
    def message(self) -> Message | None:
        """The message in hand: the last one taken in this branch of the tree."""
        runner = self.runner
        if not runner.hands:
            return None
        is_plain = not (runner.branched or runner.unread)
        hand = runner.hands[-1][1] if is_plain else runner.hand_of(self._node())
        if not hand:
            return None
        message = hand[-1]
        if type(message.content) in MUTABLE_TYPES or message.metadata:
            return self._own_copy(message)
        return message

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
    ) -> int:
        """Send *content* to exactly one agent, group or topic, and return its `seq`."""
        target = route_name(to_agent_id, group_id, topic)
        return self._frame().once(
            "send", target, self._agent().send, content, to_agent_id, group_id, topic, metadata
        )

    def reply(self, content: Any) -> int:
        """Answer the sender of the message in hand."""
        frame, runner = self._frame(), self.runner
        hand = runner.hand_of(self._node() if runner.branched else None)
        if not hand:
            raise CallRefusedError("ctx.reply needs a message in hand, and there is none.")
        request = hand[-1]
        return frame.once("reply", request.sender_id or "", self._agent().reply, request, content)

    def spawn(self, role: Any, task: Any = None, mode: str = "attached", **options: Any) -> str:
        """Create a child of this agent, with the options of `AgentRuntime.spawn`."""
        self._frame().check()
        self._agent()
        options.setdefault("parent_id", self.agent_id)
        return cast("str", self.runtime.spawn(role, task, mode=mode, **options))

    def ask(
        self, content: Any, *, to_agent_id: str, timeout: float | None = None
    ) -> Coroutine[Any, Any, Message]:
        """Send a request, and wait for its reply or an `AskError`."""
        return self._calls().ask(self._task_frame("ask"), content, to_agent_id, timeout)

    def sleep(self, seconds: float) -> Coroutine[Any, Any, None]:
        """Wait until a saved deadline, so that a restart waits only for the rest."""
        return self._calls().sleep(self._task_frame("sleep"), seconds)

    def effect(
        self,
        function: Callable[..., Any],
        *args: Any,
        retry_safe: bool = False,
        needs_approval: bool = False,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Run `function(*args)` once, and record its result. A sync function gets a thread.

        If the process dies meanwhile, it runs again only if *retry_safe*, and otherwise waits
        in the approval queue. A parameter named `idempotency_key` receives the call's key.
        """
        frame = self._task_frame("effect")
        return self._calls().effect(frame, function, args, retry_safe, needs_approval, timeout)

    def map(
        self, role: Any, items: Iterable[Any], concurrency: int = 8, timeout: float | None = None
    ) -> Coroutine[Any, Any, list[Any]]:
        """Ask a pool of new workers about each item, and give the replies' contents in order.

        An item that gets no reply, within *timeout* if given, yields its `AskError` as a value.
        """
        return self._calls().map(self._task_frame("map"), role, items, concurrency, timeout)

    def call_tool(
        self, tool: Tool, arguments: dict[str, Any], *, call_id: str | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Run a tool as an effect, through middleware, approval and the budget."""
        return self._calls().call_tool(self._task_frame("call_tool"), tool, arguments, call_id)

    def call_model(
        self, request: ModelRequest, client: ModelClient | None = None, *, stream: bool = True
    ) -> Coroutine[Any, Any, ModelResponse]:
        """Call a model, through middleware and the budget. A recorded response is reused."""
        chosen = client or self.model_client
        if chosen is None:
            raise ConfigError("No model client was given, and the runtime has no default one.")
        return self._calls().call_model(self._task_frame("call_model"), chosen, request, stream)

    def spend(self, usage: Usage) -> None:
        """Charge *usage* to this agent and its ancestors, or raise if a budget is already spent."""
        self._frame().once("spend", "", self._agent().spend, usage)

    def take_messages(self) -> list[Message]:
        """Take all waiting mail into the hand and the history."""
        frame = self._frame()
        # Finding no mail is not recorded. On replay, the next call's record shows that none came.
        earlier = frame.record.calls.get(frame.count) if frame.record is not None else None
        took_some = self.runner.agent.has_mail() if earlier is None else earlier.kind == "take"
        if not took_some:
            return []
        taken = frame.once("take", "", self.runner.take_all, frame.node)
        if not taken:
            return []
        held = {message.seq: message for _, hand in self.runner.hands for message in hand}
        return [self._own_copy(held[seq]) for seq in taken if seq in held]

    def offer_answer(self, content: Any) -> None:
        """Give a provisional reply to the asks that this run serves, from a `conversational` node.

        The last one offered is sent once all the mail that the ask caused has been handled.
        """
        self._frame().once("offer", "", self._agent().offer_answer, content)

    @property
    def progress(self) -> Any:
        """What this node last gave `save_progress`, or None if it is starting afresh."""
        saved = self._task_frame("progress").record.calls.get(PROGRESS)
        return None if saved is None else copy_value(saved.value)

    def save_progress(self, progress: Any, history: Sequence[Message] = ()) -> None:
        """Publish this node's state writes, and replace its record of calls with *progress*.

        *history* is appended to `state["messages"]` in the same step. A node that starts again
        must read `ctx.progress` and continue from that point.
        """
        frame, runner = self._task_frame("save_progress"), self.runner
        if frame.over or frame.active or frame.blocked or not frame.coroutine.cr_running:
            frame.check_caller()
            raise CallRefusedError("ctx.save_progress needs every earlier ctx call to have ended.")
        if type(progress) is not str:
            progress = state_value(progress, "A node's progress")
        added = list(map(stored_message, history))
        if frame.draft is not None:
            runner.state.publish(frame.draft)
            frame.draft = None
        if added:
            runner.state.committed.extend_history(added)
        runner.restart_record(frame, progress)
        if runner.look_back is not None:
            if added:
                runner.look_back.changed(HISTORY, frame.node)
            if runner.look_back.stale:
                runner.agent.signal()

    def _node(self) -> Any:
        frame = CURRENT.get()
        if frame is None or frame.runner is not self.runner or type(frame) is EffectFrame:
            return None
        return frame.node

    def _own_copy(self, message: Message) -> Message:
        """Other recipients, the history and a retry must all see the message as it was sent."""
        frame = CURRENT.get()
        if frame is None or self._node() is None:
            return cast("Message", copy_value(message))
        if frame.draft is None:
            frame.draft = Draft()
            frame.used = True
        if message.seq not in frame.draft.lent:
            frame.draft.lent[message.seq] = (copy_value(message), message)
        return cast("Message", frame.draft.lent[message.seq][0])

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
        if type(frame) is not TaskFrame or frame.runner is not self.runner:
            self._frame().check()
            raise CallRefusedError(f"ctx.{name} needs an async role or an AsyncNode.")
        return frame

    def _agent(self) -> Agent:
        if not self.runner.hosted:
            raise CallRefusedError("This tree runs alone. Spawn it in an AgentRuntime for this.")
        return self.runner.agent  # type: ignore[return-value]

    def _calls(self) -> Calls:
        runner: Any = self.runner
        return (runner.agent if runner.hosted else self._agent()).calls
