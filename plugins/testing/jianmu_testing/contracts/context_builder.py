"""What every context builder must do."""

from __future__ import annotations

import copy
from typing import Any

import pytest

from jianmu_core import (
    AgentProfile,
    AgentTeam,
    ContextBuilder,
    Message,
    RunContext,
    StateManager,
    ToolCall,
    image_part,
    role,
    text_part,
)
from jianmu_testing.contracts.rules import AWKWARD_TEXT, TeamSuite, missing_fixture, rule, settled


def _transcript() -> list[Message]:
    """Turns of uneven size with up to three calls each, so that a cut can fall anywhere."""
    messages = [Message("Survey the coast.", "user")]
    for turn in range(24):
        calls = [ToolCall(f"call_{turn}_{at}", "look", {"bay": at}) for at in range(turn % 4)]
        messages.append(Message(f"Turn {turn}.", role="assistant", tool_calls=calls))
        for call in calls:
            seen = f"Bay {call.arguments['bay']}: " + "sand " * (turn % 3 * 40)
            messages.append(Message(seen, role="tool", tool_call_id=call.id))
        if not calls:
            messages.append(Message(f"Report {turn} " + "wind " * turn, "scout"))
    return messages


def _prompts() -> list[list[Message]]:
    """The transcript at each point where a model would be asked."""
    whole = _transcript()
    ends = [at for at, message in enumerate(whole) if message.role == "assistant"]
    return [whole[:end] for end in (*ends, len(whole))]


async def _shaped(builder: ContextBuilder, messages: list[Message]) -> list[Message]:
    shaped = await settled(builder.transform(messages))
    assert isinstance(shaped, list), f"transform gave {type(shaped).__name__}, not a list"
    assert all(isinstance(each, Message) for each in shaped), "transform gave more than messages"
    return shaped


@role(name="echo", trigger="message")
def _echo(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    assert ctx.message is not None
    ctx.reply(ctx.message.content)


class ContextBuilderContract(TeamSuite):
    """The rules of a `ContextBuilder`. Give a `builder` fixture.

    The longest transcript has about 70 messages and 2,500 tokens. Set any limit well below that.
    """

    @pytest.fixture
    def builder(self) -> Any:
        """The builder under test."""
        missing_fixture(self, "builder")

    @rule
    async def test_the_history_is_left_alone(self, builder: ContextBuilder) -> None:
        """A builder changes neither the list that it is given nor any message in it."""
        for prompt in _prompts():
            before = copy.deepcopy(prompt)
            await _shaped(builder, prompt)
            assert prompt == before

    @rule
    async def test_the_newest_message_stays(self, builder: ContextBuilder) -> None:
        """The newest message stays last, since the model has yet to read it."""
        for prompt in _prompts():
            newest, shaped = prompt[-1], await _shaped(builder, prompt)
            last = [(each.role, each.sender_id, each.tool_call_id) for each in shaped[-1:]]
            assert last == [(newest.role, newest.sender_id, newest.tool_call_id)]

    @rule
    async def test_calls_keep_their_results(self, builder: ContextBuilder) -> None:
        """Each tool call is followed by its result, and no result is left without its call."""
        for prompt in _prompts():
            awaited: list[str] = []
            for message in await _shaped(builder, prompt):
                if message.role == "tool":
                    assert message.tool_call_id in awaited, f"{message.tool_call_id} has no call"
                    awaited.remove(message.tool_call_id)
                else:
                    assert not awaited, f"{awaited} have no result"
                    awaited = [call.id for call in message.tool_calls]
            assert not awaited, f"{awaited} have no result"

    @rule
    async def test_mail_gains_no_authority(self, builder: ContextBuilder) -> None:
        """Another agent's text never becomes part of a system message."""
        for prompt in _prompts():
            system = [each for each in await _shaped(builder, prompt) if each.role == "system"]
            assert [each for each in system if "wind wind" in str(each.content)] == []

    @rule
    async def test_any_content_is_taken(self, builder: ContextBuilder) -> None:
        """A builder takes no messages, and content that is any JSON value or a list of parts."""
        await _shaped(builder, [])
        parts = [text_part("A map"), image_part(b"\x89PNG")]
        contents = ["", AWKWARD_TEXT, None, 0, 1.5, [], {"depth": [1, None]}, parts, "x" * 200_000]
        assert await _shaped(builder, [Message(content, "scout") for content in contents])

    @rule
    async def test_no_mail_is_hidden(
        self, builder: ContextBuilder, team_options: dict[str, Any]
    ) -> None:
        """In a team with the builder, an agent still handles every message, even a repeated one."""
        async with AgentTeam([_echo], context_builder=builder, **team_options) as team:
            agent_id = team.spawn("echo")
            for content in ["again", "again", {"depth": 3}, *("wind " * 200,) * 20]:
                assert (await team.ask(content, to_agent_id=agent_id)).content == content
