"""A three-agent job, for tests that look at its trace. `jianmu.yaml` can name its roles."""

import asyncio

from jianmu_core import (
    Message,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    Usage,
    role,
    tool,
)

OUTLINE = """
invoke_workflow lead
  create_agent lead
  invoke_agent lead
    create_agent scout
    create_agent checker
    send scout
      invoke_agent scout
        chat demo-model
        execute_tool search
        chat demo-model
        send lead
    process lead
    send checker
      invoke_agent checker
        execute_tool check_link
        send lead
    process lead
    chat demo-model
"""


class DemoModel:
    model, provider = "demo-model", "demo"

    async def complete(self, request):
        await asyncio.sleep(0.02)
        text = f"About {request.messages[-1].content}"
        return ModelResponse(text, usage=Usage(12, 5, 0.25), finish_reason="stop")


class StreamingDemoModel(DemoModel):
    async def stream(self, request):
        yield ModelDelta("About ")
        yield await self.complete(request)


async def think(ctx, text):
    response = await ctx.call_model(ModelRequest([Message(text)]), ctx.model_client or DemoModel())
    return response.content


@tool
async def search(query: str) -> str:
    """Find a source."""
    await asyncio.sleep(0.03)
    return f"a page on {query}"


async def check_link(source):
    await asyncio.sleep(0.015)
    return f"{source}, checked"


@role(trigger="message")
async def scout(profile, state, ctx):
    query = await think(ctx, ctx.message.content)
    page = await ctx.call_tool(search, {"query": query}, call_id="call-1")
    ctx.reply(await think(ctx, page))


@role(trigger="message")
async def checker(profile, state, ctx):
    ctx.reply(await ctx.effect(check_link, ctx.message.content))


@role
async def lead(profile, state, ctx):
    scout_id, checker_id = ctx.spawn("scout"), ctx.spawn("checker")
    found = await ctx.ask(profile.task, to_agent_id=scout_id)
    checked = await ctx.ask(found.content, to_agent_id=checker_id)
    return {"output": await think(ctx, checked.content)}


ROLES = [lead, scout, checker]

PROJECT = """
entry: lead
roles:
  lead: {use: "tests.support.traced_job:lead"}
  scout: {use: "tests.support.traced_job:scout"}
  checker: {use: "tests.support.traced_job:checker"}
"""
