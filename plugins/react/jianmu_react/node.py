"""`LLMNode`: a leaf that a model drives."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from py_trees.behaviour import Behaviour
from py_trees.decorators import Timeout

from jianmu_core import (
    USER,
    AsyncNode,
    CallOutcome,
    ConfigError,
    Message,
    ModelClient,
    SetupError,
    StateManager,
    Status,
    ToolCall,
    WaitMessage,
)
from jianmu_react.calls import cut_off
from jianmu_react.config import ReActConfig
from jianmu_react.loop import Ending, Turn
from jianmu_react.output import FINAL_ANSWER, typed_output
from jianmu_react.pairing import tool_error
from jianmu_react.prompts import Conversation, PromptRuntime
from jianmu_react.text import note
from jianmu_react.toolbox import Toolbox, ToolSpec

TRANSCRIPT = "messages"
NO_MODEL = (
    "has no model. Give it a model_client, or give the team a default_model_client "
    "(in jianmu.yaml, `model`)."
)

_DEFAULT_CONFIG = ReActConfig()
_DEFAULT_PROMPTS = PromptRuntime()


class LLMNode(AsyncNode):
    """Runs one turn of the ReAct loop over its agent's transcript, `state["messages"]`.

    It succeeds when the model answers or chooses silence, and fails when a limit of *config* is
    passed. The answer goes to *output_key*. Unless *answers* is false, it is also the agent's
    own answer: `state["output"]`, and the reply to an `ask`.
    """

    conversational = True

    def __init__(
        self,
        name: str | None = None,
        *,
        system_prompt: str = "",
        prompt: str | Callable[[StateManager], Any] | None = None,
        input_key: str | None = None,
        model_client: Any = None,
        tools: Iterable[ToolSpec] | Toolbox = (),
        output: Any = None,
        output_key: str | None = None,
        answers: bool = True,
        config: ReActConfig = _DEFAULT_CONFIG,
        namespace: str | None = None,
        ports: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(name, namespace=namespace, ports=ports)
        self.system_prompt = system_prompt
        self.prompt = prompt
        self.input_key = input_key or self.ports.get("input")
        if prompt is not None and self.input_key is not None:
            raise ConfigError(f"Node {self.name!r} takes a prompt or an input_key, not both.")
        self.model_client = model_client
        self.toolbox = tools if isinstance(tools, Toolbox) else Toolbox(tools)
        self.output = None if output is None else typed_output(output)
        self.output_key = output_key or self.ports.get("output")
        self.answers = answers
        self.config = config
        self._conversation: Conversation | None = None
        self._client: ModelClient | None = None
        self._takes_mail = config.take_mail

    # What subclasses change.

    def build_system_prompt(self) -> str:
        """The system prompt. It is asked for at the start of each turn."""
        return self.system_prompt

    @property
    def must_answer(self) -> bool:
        """Whether it is a step of a larger tree, and so speaks even if nothing is new."""
        return self.parent is not None

    def conclude(self, ending: Ending) -> None:
        """Hand the turn's answer on."""
        if self.output_key is not None and (ending.answer is not None or self.must_answer):
            # The nodes that follow must not mistake an earlier turn's answer for this one's.
            self.write_port("output", ending.answer, state_key=self.output_key)
        if self.answers and ending.answer is not None:
            self.state_manager.update({"output": ending.answer})
            self.ctx.offer_answer(ending.answer, call_key="answer")

    # A turn.

    async def update_async(self) -> Status:
        progress = self.ctx.progress
        conversation = self.conversation
        conversation.set_system_prompt(self.build_system_prompt())
        self.catch_up()
        turn = Turn(self, conversation, progress)
        if progress is None and not self._open(turn):
            return Status.SUCCESS
        ending = await turn.run()
        self.feedback_message = ending.failure or ""
        self.conclude(ending)
        return Status.SUCCESS if ending.failure is None else Status.FAILURE

    def _open(self, turn: Turn) -> bool:
        """Put the turn's input into the transcript, and say whether the model has work."""
        conversation = self.conversation
        task = self._task()
        closing = cut_off(conversation.pairing.unanswered(), None, "The turn was stopped")
        opening = self._opening()
        if not (task or closing or opening or conversation.awaits_model):
            if not self.must_answer:
                return False
            opening = [note("It is your turn. Follow your instructions.")]
        transcript = self.state_manager.view(TRANSCRIPT, ())
        if task is not None and not transcript:
            self.state_manager.append(TRANSCRIPT, task)
        elif task is not None:
            # Mail has been taken already, and the task came before it.
            transcript = list(transcript)
            mail = (place for place, each in enumerate(transcript) if getattr(each, "seq", 0))
            transcript.insert(next(mail, len(transcript)), task)
            self.state_manager.update({TRANSCRIPT: transcript})
        for result in closing:
            # The call may be from another branch, so this carries no mark.
            self.state_manager.append(TRANSCRIPT, result)
        for message in opening:
            self.remember(message)
        turn.save()
        return True

    def _task(self) -> Message | None:
        if self.conversation.has_task:
            return None
        profile = self.ctx.runtime.get_profile(self.ctx.agent_id)
        if profile.task is None or profile.task == "":
            return None
        return Message(profile.task, profile.parent_id or USER, metadata={"task": True})

    def _opening(self) -> list[Message]:
        content = self.prompt(self.state_manager) if callable(self.prompt) else self.prompt
        if self.input_key is not None:
            content = self.read_port("input", state_key=self.input_key)
            if content is None:
                raise ConfigError(f"State key {self.input_key!r}, the node's input, has no value.")
        return [] if content is None else [Message(content, USER)]

    def interrupted(self, calls: Mapping[int, CallOutcome]) -> None:
        """Give each open call a result that says what became of it."""
        self.catch_up()
        unanswered = self.conversation.pairing.unanswered()
        timed_out = any(
            isinstance(each, Timeout) and each.feedback_message == "timed out"
            for each in self._ancestors()
        )
        cause = "The turn ran out of time" if timed_out else "The turn was interrupted"
        runnable = self.runnable(unanswered)
        for result in cut_off(runnable, calls, cause):
            self.remember(result)
        for call in unanswered:
            if call not in runnable:
                self.remember(tool_error(call, f"{cause} before this answer was taken."))

    # What the loop needs from its node.

    @property
    def conversation(self) -> Conversation:
        """This node's view of the transcript."""
        if self._conversation is None:
            runtime, settings = self.ctx.runtime, self.ctx.prompt_runtime or _DEFAULT_PROMPTS
            builder = self.config.context_builder or settings.context_builder
            if builder is None:
                builder = runtime.context_builder
            elif not hasattr(builder, "transform"):
                builder = _or_hold(runtime.resolve_context_builder, builder)
            self._conversation = Conversation(settings, builder, self.parallel_branch)
        return self._conversation

    @property
    def client(self) -> ModelClient:
        """The node's model, or else the team's."""
        if self._client is None:
            chosen = self.ctx.model_client if self.model_client is None else self.model_client
            if chosen is None:
                raise SetupError(f"Node {self.name!r} {NO_MODEL}")
            self._client = _or_hold(self.ctx.runtime.resolve_model, chosen)
        return self._client

    @property
    def branch_suffix(self) -> str:
        """Text that tells this branch of a `Parallel` from the others."""
        return "".join(f".{fork}-{side}" for fork, side in self.parallel_branch)

    def catch_up(self) -> None:
        """Read what is new in the transcript."""
        self.conversation.follow(self.state_manager.view(TRANSCRIPT, ()))

    def remember(self, message: Message) -> None:
        """Add to the transcript."""
        self.state_manager.append(TRANSCRIPT, self.marked(message))

    def marked(self, message: Message) -> Message:
        """*message* as it is stored. Under a `Parallel`, the other branches will not see it."""
        if not self.parallel_branch:
            return message
        return dataclasses.replace(
            message, metadata={**message.metadata, "branch": self.parallel_branch}
        )

    def read_mail(self) -> None:
        """Take the waiting mail, unless that is another node's job."""
        if self._takes_mail is None:
            *_, root = self, *self._ancestors()
            self._takes_mail = not any(isinstance(each, WaitMessage) for each in root.iterate())
        if self._takes_mail and self.ctx.take_messages():
            self.catch_up()

    def runnable(self, calls: list[ToolCall]) -> list[ToolCall]:
        """The calls that go to tools, as opposed to those that give the typed answer."""
        if self.output is None:
            return calls
        return [call for call in calls if call.name != FINAL_ANSWER]

    def _ancestors(self) -> Iterator[Behaviour]:
        node: Behaviour = self
        while node.parent is not None:
            node = node.parent
            yield node


def _or_hold(resolve: Callable[[Any], Any], name: Any) -> Any:
    """Trying again cannot mend a wrong name, so the agent is held with its mail."""
    try:
        return resolve(name)
    except ConfigError as error:
        raise SetupError(str(error)) from error
