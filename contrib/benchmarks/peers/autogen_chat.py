"""AutoGen AgentChat: `AssistantAgent`, with a scripted client or its own OpenAI one."""

import asyncio
import json
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_core import FunctionCall
from autogen_core.models import (
    AssistantMessage,
    ChatCompletionClient,
    CreateResult,
    FunctionExecutionResultMessage,
    ModelInfo,
    RequestUsage,
    UserMessage,
)
from autogen_core.tools import FunctionTool

from contrib.benchmarks.harness import MODEL_SERVER, Meter, main, service
from contrib.benchmarks.script import CROWD_LATENCY, CROWD_STEPS, SDK_STEPS, Script, conversation

MODEL_INFO = ModelInfo(
    vision=False,
    function_calling=True,
    json_output=False,
    structured_output=False,
    family="unknown",
)


class ScriptedClient(ChatCompletionClient):
    model_info = capabilities = MODEL_INFO

    def __init__(self, script: Script) -> None:
        self.script = script

    async def create(self, messages: Any, **_: Any) -> CreateResult:
        tail = messages[-1]
        is_result = isinstance(tail, FunctionExecutionResultMessage)
        last = int(tail.content[0].content) if is_result else 0
        arguments = await self.script.next_arguments(last)
        calls = arguments and [FunctionCall(f"c{last}", json.dumps(arguments), "add")]
        return CreateResult(
            finish_reason="function_calls" if calls else "stop",
            content=calls or self.script.answer,
            usage=RequestUsage(1, 1),
            cached=False,
        )

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    create_stream = close = actual_usage = total_usage = count_tokens = remaining_tokens = _unused


def assistants(script: Script, count: int, client: ChatCompletionClient) -> list[AssistantAgent]:
    """An assistant keeps its conversation, so each run needs its own. Making them is not timed."""
    tools: list[Any] = [FunctionTool(script.add, "Add two integers.")]
    return [
        AssistantAgent("a", client, tools=tools, max_tool_iterations=script.steps + 1)
        for _ in range(count)
    ]


async def ask(agent: AssistantAgent) -> str:
    return (await agent.run(task="go")).messages[-1].to_text()


async def react(n: int, meter: Meter) -> int:
    script = Script(n)
    agents = assistants(script, script.repeats, ScriptedClient(script))
    with meter:
        answers = [await ask(agent) for agent in agents]
    return script.check(answers)


async def crowd(n: int, meter: Meter) -> int:
    script = Script(CROWD_STEPS, CROWD_LATENCY)
    agents = assistants(script, n, ScriptedClient(script))
    with meter:
        answers = await asyncio.gather(*map(ask, agents))
    return script.check(answers)


async def sdk(n: int, meter: Meter) -> int:
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    script = Script(SDK_STEPS)
    client = OpenAIChatCompletionClient(
        model="scripted", api_key="unused", base_url=service(MODEL_SERVER), model_info=MODEL_INFO
    )
    (agent,) = assistants(script, 1, client)
    for role, text in conversation(n):
        kind = UserMessage if role == "user" else AssistantMessage
        await agent.model_context.add_message(kind(content=text, source=role))
    with meter:
        answer = await ask(agent)
    await client.close()
    return script.check_remote(answer, n)


if __name__ == "__main__":
    main({"react": react, "crowd": crowd, "sdk": sdk}.get)
