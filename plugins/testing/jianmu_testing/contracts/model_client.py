"""What every model client must do."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Callable
from typing import Any

import pytest

from jianmu_core import (
    AgentProfile,
    AgentTeam,
    Message,
    ModelClient,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    RunContext,
    SetupError,
    StateManager,
    ToolCall,
    Usage,
    role,
    tool,
)
from jianmu_testing.contracts.rules import AWKWARD_TEXT, missing_fixture, rule, settled

Answering = Callable[[ModelResponse | None], ModelClient]


@tool
def look(bay: str) -> str:
    """Look into a bay."""
    return "sand"


def _question() -> ModelRequest:
    return ModelRequest([Message("Be brief.", role="system"), Message("What is there?")], [look])


def _text() -> ModelResponse:
    return ModelResponse(AWKWARD_TEXT, usage=Usage(11, 7))


def _calls() -> ModelResponse:
    calls = [ToolCall("a", "look", {"bay": AWKWARD_TEXT}), ToolCall("b", "look", {"bay": "south"})]
    return ModelResponse("", calls, Usage(11, 7))


def _gist(response: ModelResponse) -> tuple[Any, ...]:
    calls = [(call.name, call.arguments) for call in response.tool_calls]
    return (
        response.content or "",
        calls,
        response.usage.input_tokens,
        response.usage.output_tokens,
    )


@contextlib.asynccontextmanager
async def _closing(client: ModelClient) -> AsyncIterator[Any]:
    try:
        yield client
    finally:
        if close := getattr(client, "close", None):
            await settled(close())


class ModelClientContract:
    """The rules of a `ModelClient`. Give an `answering` fixture."""

    @pytest.fixture
    def answering(self) -> Answering:
        """A function that makes a client whose stand-in service always gives one response.

        Given None, the service refuses the client's key.
        """
        missing_fixture(self, "answering")

    @rule
    async def test_text_and_usage(self, answering: Answering) -> None:
        """The model's text arrives unaltered, with the tokens that it used."""
        async with _closing(answering(_text())) as client:
            assert _gist(await client.complete(_question())) == _gist(_text())

    @rule
    async def test_tool_calls(self, answering: Answering) -> None:
        """Tool calls arrive in order, each with parsed arguments and an id of its own."""
        async with _closing(answering(_calls())) as client:
            response = await client.complete(_question())
        assert _gist(response) == _gist(_calls())
        assert len({call.id for call in response.tool_calls if call.id}) == 2

    @rule
    async def test_a_whole_transcript(self, answering: Answering) -> None:
        """A client takes calls with their results and any JSON content, and changes no message."""
        messages = [
            *_question().messages,
            Message("", role="assistant", tool_calls=_calls().tool_calls),
            Message({"depth": [3, None]}, role="tool", tool_call_id="a"),
            Message("", role="tool", tool_call_id="b"),
            Message(["more", 1], "scout"),
            Message(AWKWARD_TEXT, "user"),
        ]
        before = copy.deepcopy((messages, look.parameters))
        async with _closing(answering(_text())) as client:
            assert _gist(await client.complete(ModelRequest(messages, [look]))) == _gist(_text())
        assert (messages, look.parameters) == before

    @rule
    async def test_agents_share_a_client(self, answering: Answering) -> None:
        """Calls may overlap, and cancelling one does not disturb the others."""
        async with _closing(answering(_text())) as client:
            cancelled, *others = (asyncio.create_task(client.complete(_question())) for _ in "abcd")
            await asyncio.sleep(0)
            cancelled.cancel()
            assert [_gist(each) for each in await asyncio.gather(*others)] == [_gist(_text())] * 3

    @rule
    async def test_streaming_agrees(self, answering: Answering) -> None:
        """If a client streams, its deltas add up to the text, and the whole response comes last."""
        for expected in (_text(), _calls()):
            async with _closing(answering(expected)) as client:
                if getattr(client, "stream", None) is None:
                    pytest.skip("The client does not stream.")
                *deltas, response = [item async for item in client.stream(_question())]
            shown = ""
            for delta in deltas:
                assert isinstance(delta, ModelDelta)
                shown = ("" if delta.reset else shown) + delta.text
            assert (shown, _gist(response)) == (expected.content, _gist(expected))

    @rule
    async def test_a_refused_key(self, answering: Answering) -> None:
        """A failure that trying again cannot mend is a `SetupError`, which holds the agent."""
        async with _closing(answering(None)) as client:
            with pytest.raises(SetupError):
                await client.complete(_question())

    @rule
    async def test_a_team_can_record_the_answer(self, answering: Answering) -> None:
        """A response, with its `extra`, is JSON data that a team can record and charge for."""

        @role
        async def asker(profile: AgentProfile, state: StateManager, ctx: RunContext) -> Any:
            return {"output": await ctx.call_model(_question())}

        async with (
            _closing(answering(_calls())) as client,
            AgentTeam([asker], default_model_client=client, restart_policy="never") as team,
        ):
            result = await team.run("asker")
        assert _gist(result.output) == _gist(_calls())
        assert result.usage.total_tokens == 18
