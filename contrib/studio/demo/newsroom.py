"""An editor sends scouts out, has their findings checked, and asks before it publishes."""

import asyncio
import random

from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel, Sequence

from jianmu.swarm import SwarmRole
from jianmu_core import (
    AsyncNode,
    Message,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    Status,
    ToolCall,
    Usage,
    role,
    tool,
)

FINDINGS = {
    "prices": "Installed prices fell in two of the three regions. Labour is now the largest part.",
    "winter": "Cold-climate models kept up at -15 °C, though with lower efficiency.",
    "grants": "Grants cover up to a third of the price, but most expire next spring.",
}
PLAN = "I'll split this three ways: prices, winter performance and grants."
DRAFT = "Heat pumps pay off in most well-insulated homes, and sooner with a grant."
SUMMARY = (
    "While that waits for approval, a summary for the newsletter: prices are falling, the cold "
    "is less of a problem than people fear, and the grants will not last. Insulate first, get "
    "three quotes, and apply before spring."
)


class Recital:
    """A stand-in for a model, which streams what `answer(request)` gives."""

    model = "scripted"

    def __init__(self, answer):
        self._answer = answer

    async def stream(self, request):
        text, calls = self._answer(request)
        await asyncio.sleep(random.uniform(0.4, 1.2))
        for word in text.split():
            yield ModelDelta(word + " ")
            await asyncio.sleep(0.12)
        read, written = 1100 + 420 * len(request.messages), 40 + len(text)
        yield ModelResponse(text, calls, Usage(read, written, (3 * read + 15 * written) / 1e6))

    async def complete(self, request):
        return [item async for item in self.stream(request)][-1]


@tool(retry_safe=True)
async def search(query: str) -> str:
    """Look something up."""
    await asyncio.sleep(random.uniform(0.6, 2))
    return FINDINGS[query]


@tool(needs_approval=True)
def publish(title: str, audience: str) -> str:
    """Publish the report."""
    return f"Published {title!r} to {audience}."


def scouting(request):
    last = request.messages[-1]
    if last.role == "tool":
        return last.content, []
    query = next((each for each in FINDINGS if each in str(last.content)), "prices")
    return "", [ToolCall(f"call-{len(request.messages)}", "search", {"query": query})]


scout = SwarmRole("scout", model_client=Recital(scouting), tools=[search], trigger="message")


@role(trigger="message")
async def checker(profile, state, ctx):
    await ctx.sleep(0.6)
    ctx.send(ctx.message.content, topic="findings")
    ctx.reply("All three findings match their sources.")


@role(trigger="message")
def archivist(profile, state, ctx):
    state.append("filed", ctx.message.content)


@role(trigger="message")
def translator(profile, state, ctx):
    # It fails on every first delivery, which leaves a dead letter that can be redelivered.
    if ctx.message.topic and ctx.message.to_agent_id is None:
        raise ConnectionError("the glossary is offline")


class Step(AsyncNode):
    """A node that awaits `work(ctx, state)`."""

    def __init__(self, name, work):
        super().__init__(name)
        self._work = work

    async def update_async(self):
        await self._work(self.ctx, self.state_manager)
        return Status.SUCCESS


def writing(text):
    async def write(ctx, state):
        request = ModelRequest([Message(state.get("task") or "")])
        await ctx.call_model(request, Recital(lambda _: (text, [])))

    return write


async def research(ctx, state):
    asks = [
        ctx.ask(f"Find recent figures on {each}.", to_agent_id=ctx.spawn("scout", agent_id=each))
        for each in FINDINGS
    ]
    state.update({"findings": [reply.content for reply in await asyncio.gather(*asks)]})


async def check(ctx, state):
    ctx.spawn("checker", agent_id="checker")
    for name in ("archivist", "translator"):
        ctx.spawn(name, agent_id=name, parent_id="checker", topics=["findings"])
    await ctx.ask(" ".join(state.get("findings")), to_agent_id="checker")


async def release(ctx, state):
    arguments = {"title": "Do heat pumps pay off?", "audience": "subscribers"}
    state.update({"output": await ctx.call_tool(publish, arguments)})


class Editor:
    name = "editor"
    trigger = "once"

    def build_tree(self, profile):
        ending = [Step("publish", release), Step("summarise", writing(SUMMARY))]
        steps = [
            Step("plan", writing(PLAN)),
            Step("research", research),
            Step("check facts", check),
            Step("draft", writing(DRAFT)),
            Parallel("release", ParallelPolicy.SuccessOnAll(), ending),
        ]
        return Sequence("report", memory=True, children=steps)
