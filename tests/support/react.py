"""Helpers for tests of model-driven agents."""

import asyncio
import inspect

from jianmu_core import ModelResponse, ToolCall, Usage, tool


@tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class TreeRole:
    """A role whose tree a function builds."""

    def __init__(self, build, name="agent", **attributes):
        self.name, self._build = name, build
        vars(self).update(attributes)

    def build_tree(self, profile):
        return self._build()


class Gate:
    """A tool that does not return until it is opened."""

    def __init__(self):
        self.entered, self.opened = asyncio.Event(), asyncio.Event()

        async def slow() -> str:
            self.entered.set()
            await self.opened.wait()
            return "slow result"

        self.tool = tool(slow)


def check_pairs(messages):
    """What providers demand: each call is followed at once by its result, and none is empty."""
    owed = []
    for message in messages:
        if message.role == "tool":
            assert owed and owed.pop(0) == message.tool_call_id, messages
            continue
        assert not owed, messages
        assert message.content or message.tool_calls, messages
        owed = [call.id for call in message.tool_calls]
    assert not owed, messages
    assert messages[-1].role in ("user", "tool"), messages


class Policy:
    """A model that a function of the prompt drives. Each response costs 10 tokens."""

    def __init__(self, decide):
        self._decide = decide
        self.prompts = []

    async def complete(self, request):
        self.prompts.append(request.messages)
        step = self._decide(request.messages)
        step = await step if inspect.isawaitable(step) else step
        if isinstance(step, str):
            return ModelResponse(step, usage=Usage(8, 2))
        calls = [step] if isinstance(step, ToolCall) else step
        return ModelResponse("", calls, Usage(8, 2))


def text_of(messages):
    return "\n".join(str(message.content) for message in messages)


def results(messages):
    return [message.content for message in messages if message.role == "tool"]
