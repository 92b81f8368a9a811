"""Microsoft Agent Framework: workflow executors for messages, and `Agent` for ReAct."""

import asyncio
from typing import Any

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatResponse,
    Content,
    Executor,
    FunctionInvocationLayer,
    Message,
    WorkflowBuilder,
    WorkflowContext,
    handler,
    tool,
)

from contrib.benchmarks.harness import (
    MODEL_SERVER,
    PAYLOAD,
    SUBSCRIBERS,
    Meter,
    expect,
    main,
    service,
    start_up,
)
from contrib.benchmarks.script import CROWD_LATENCY, CROWD_STEPS, SDK_STEPS, Script, conversation

FIRST_AGENT = """
import asyncio
from agent_framework import Agent, BaseChatClient, ChatResponse, FunctionInvocationLayer, Message

class Echo(FunctionInvocationLayer, BaseChatClient):
    async def _inner_get_response(self, *, messages, **_):
        return ChatResponse(messages=[Message(role="assistant", contents=[messages[-1].text])])

async def main():
    print((await Agent(client=Echo()).run("ready")).text)

asyncio.run(main())
"""


class Relay(Executor):
    """Counts messages, and sends *copies* on for each of the first *forwarded*."""

    def __init__(self, name: str, forwarded: int, copies: int = 1) -> None:
        super().__init__(id=name)
        self.forwarded, self.copies = forwarded, copies
        self.handled = 0

    @handler
    async def on_text(self, text: str, ctx: WorkflowContext[str]) -> None:
        self.handled += 1
        if self.handled <= self.forwarded:
            for _ in range(self.copies):
                await ctx.send_message(text)


async def pingpong(n: int, meter: Meter) -> int:
    a, b = Relay("a", n), Relay("b", n - 1)
    builder = WorkflowBuilder(max_iterations=2 * n + 1, start_executor=a)
    workflow = builder.add_edge(a, b).add_edge(b, a).build()
    with meter:
        await workflow.run(PAYLOAD)
    expect("hops", (a.handled, b.handled), (n, n))
    return 2 * n


async def fanout(n: int, meter: Meter) -> int:
    publisher = Relay("publisher", 1, copies=n)
    subscribers = [Relay(f"s{number}", 0) for number in range(SUBSCRIBERS)]
    builder = WorkflowBuilder(start_executor=publisher)
    workflow = builder.add_fan_out_edges(publisher, subscribers).build()
    with meter:
        await workflow.run(PAYLOAD)
    expect("deliveries", {each.handled for each in subscribers}, {n})
    return n * SUBSCRIBERS


class ScriptedClient(FunctionInvocationLayer, BaseChatClient):
    def __init__(self, script: Script) -> None:
        super().__init__(function_invocation_configuration={"max_iterations": script.steps + 2})
        self.script = script

    async def _inner_get_response(self, *, messages: Any, **_: Any) -> ChatResponse:
        tail = messages[-1].contents[0]
        last = int(tail.result) if tail.type == "function_result" else 0
        arguments = await self.script.next_arguments(last)
        call = arguments and Content.from_function_call(f"c{last}", "add", arguments=arguments)
        reply = Message(role="assistant", contents=[call or self.script.answer])
        return ChatResponse(messages=[reply])


async def ask(agent: Agent) -> str:
    return (await agent.run("go")).text


async def react(n: int, meter: Meter) -> int:
    script = Script(n)
    agent = Agent(client=ScriptedClient(script), tools=[tool(script.add)])
    with meter:
        answers = [await ask(agent) for _ in range(script.repeats)]
    return script.check(answers)


async def crowd(n: int, meter: Meter) -> int:
    script = Script(CROWD_STEPS, CROWD_LATENCY)
    agent = Agent(client=ScriptedClient(script), tools=[tool(script.add)])
    with meter:
        answers = await asyncio.gather(*(ask(agent) for _ in range(n)))
    return script.check(answers)


async def sdk(n: int, meter: Meter) -> int:
    from agent_framework.openai import OpenAIChatCompletionClient

    script = Script(SDK_STEPS)
    client = OpenAIChatCompletionClient(
        "scripted",
        api_key="unused",
        base_url=service(MODEL_SERVER),
        function_invocation_configuration={"max_iterations": script.steps + 2},
    )
    agent = Agent(client=client, tools=[tool(script.add)])
    earlier = [Message(role=role, contents=[text]) for role, text in conversation(n)]
    with meter:
        response = await agent.run([*earlier, "go"])
    await client.client.close()
    return script.check_remote(response.text, n)


if __name__ == "__main__":
    workloads = {"pingpong": pingpong, "fanout": fanout, "react": react, "crowd": crowd}
    main({**workloads, "sdk": sdk, "start_up": start_up(FIRST_AGENT)}.get)
