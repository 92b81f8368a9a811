"""AutoGen core: routed agents on the single-threaded runtime."""

from dataclasses import dataclass

from autogen_core import (
    AgentId,
    MessageContext,
    RoutedAgent,
    SingleThreadedAgentRuntime,
    TopicId,
    TypeSubscription,
    message_handler,
)

from contrib.benchmarks.harness import PAYLOAD, SUBSCRIBERS, Meter, Tally, expect, main, start_up

FIRST_AGENT = """
import asyncio
from dataclasses import dataclass
from autogen_core import AgentId, MessageContext, RoutedAgent, SingleThreadedAgentRuntime
from autogen_core import message_handler

@dataclass
class Text:
    body: str

class Echo(RoutedAgent):
    @message_handler
    async def on_text(self, message: Text, ctx: MessageContext) -> Text:
        return message

async def main():
    runtime = SingleThreadedAgentRuntime()
    await Echo.register(runtime, "echo", lambda: Echo("echo"))
    runtime.start()
    print((await runtime.send_message(Text("ready"), AgentId("echo", "default"))).body)
    await runtime.stop()

asyncio.run(main())
"""


@dataclass
class Text:
    body: str


class Echo(RoutedAgent):
    def __init__(self, tally: Tally) -> None:
        super().__init__("echo")
        self.tally = tally

    @message_handler
    async def on_text(self, message: Text, ctx: MessageContext) -> Text:
        self.tally.count += 1
        return message


class Caller(RoutedAgent):
    def __init__(self, tally: Tally) -> None:
        super().__init__("caller")
        self.tally = tally

    @message_handler
    async def on_text(self, message: Text, ctx: MessageContext) -> None:
        echo = AgentId("echo", "default")
        while self.tally.count < self.tally.limit:
            message = await self.send_message(message, echo)
            self.tally.count += 1


async def pingpong(n: int, meter: Meter) -> int:
    """A request and its reply count as two messages. This is quicker than publishing them."""
    runtime, tally = SingleThreadedAgentRuntime(), Tally(limit=2 * n)
    await Echo.register(runtime, "echo", lambda: Echo(tally))
    await Caller.register(runtime, "caller", lambda: Caller(tally))
    runtime.start()
    with meter:
        await runtime.send_message(Text(PAYLOAD), AgentId("caller", "default"))
    await runtime.stop_when_idle()
    expect("hops", tally.count, 2 * n)
    return tally.count


async def fanout(n: int, meter: Meter) -> int:
    runtime, tally = SingleThreadedAgentRuntime(), Tally()
    for number in range(SUBSCRIBERS):
        await Echo.register(runtime, f"s{number}", lambda: Echo(tally))
        await runtime.add_subscription(TypeSubscription("news", f"s{number}"))
        await runtime.get(f"s{number}", lazy=False)
    runtime.start()
    with meter:
        for _ in range(n):
            await runtime.publish_message(Text(PAYLOAD), TopicId("news", "default"))
        await runtime.stop_when_idle()
    expect("deliveries", tally.count, n * SUBSCRIBERS)
    return tally.count


async def spawn(n: int, meter: Meter) -> int:
    runtime, tally = SingleThreadedAgentRuntime(), Tally()
    await Echo.register(runtime, "echo", lambda: Echo(tally))
    runtime.start()
    with meter.with_memory(n):
        for number in range(n):
            # A key that is new makes a new agent.
            reply = await runtime.send_message(Text(PAYLOAD), AgentId("echo", str(number)))
            expect("reply", reply.body, PAYLOAD)
    await runtime.stop_when_idle()
    expect("messages handled", tally.count, n)
    return n


async def idle(n: int, meter: Meter) -> int:
    runtime, made = SingleThreadedAgentRuntime(), Tally()

    def make() -> Echo:
        made.count += 1
        return Echo(made)

    await Echo.register(runtime, "echo", make)
    with meter.with_memory(n):
        for number in range(n):
            await runtime.get(AgentId("echo", str(number)), lazy=False)
    expect("agents", made.count, n)
    return n


if __name__ == "__main__":
    workloads = {"pingpong": pingpong, "fanout": fanout, "spawn": spawn, "idle": idle}
    main({**workloads, "start_up": start_up(FIRST_AGENT)}.get)
