"""Nodes that are stopped half-way, in each of the states that a stored call can have.

`python -m tests.core.formats.mid_node` stores them, in the format of the release that runs it.
"""

import asyncio
import dataclasses
import json
import time
from pathlib import Path

from jianmu.swarm import SwarmRole
from jianmu_core import (
    AgentTeam,
    BudgetSpec,
    ModelRequest,
    ModelResponse,
    ToolCall,
    open_store,
    role,
    tool,
)
from tests.support import until
from tests.support.trees import Interposed, echo

FOLDER = Path(__file__).parent / "half_way"
world = {"mended": False, "varies": False}
performed = []


@dataclasses.dataclass
class Refund:
    euros: int


def stamp():
    """Format 1 did not compare arguments, so what it stored must go on although they vary."""
    return time.time() if world["varies"] else 1.0


def act(name, *_):
    performed.append(name)
    return name


async def hang(name):
    performed.append(name)
    await asyncio.sleep(0 if world["mended"] else 3600)
    return name


def flaky():
    if not world["mended"]:
        raise ConnectionError("down")
    return act("flaky")


def missing():
    performed.append("missing")
    raise FileNotFoundError("gone")


@tool(needs_approval=True)
def pay(euros: int, currency: str = "EUR") -> str:
    """Pay."""
    return act(f"pay {euros}")


@tool
def look() -> str:
    """Look."""
    return act("look")


class Model:
    async def complete(self, request):
        if request.messages and request.messages[-1].role == "tool":
            return ModelResponse([each.content for each in request.messages[-2:]])
        performed.append("model")
        return ModelResponse("", [ToolCall("1", "look"), ToolCall("2", "pay", {"euros": 5})])


@role
async def varied(profile, state, ctx):
    assert ctx.take_messages() == []
    await ctx.call_model(ModelRequest([]))
    stamped = await ctx.effect(act, "stamped", stamp())
    try:
        await ctx.effect(missing)
    except OSError:
        ctx.send(stamp(), to_agent_id="user")
    return {"output": [stamped, await ctx.effect(act, "gate", needs_approval=True)]}


@role
async def gathering(profile, state, ctx):
    late = ctx.ask("late", to_agent_id="paused")
    early = await ctx.map("echo", [1, 2])
    cut = await asyncio.gather(
        ctx.effect(act, "quick"),
        ctx.effect(hang, "safe", retry_safe=True),
        ctx.effect(hang, "unsafe"),
    )
    return {"output": [early, cut, (await late).content]}


@role(trigger="message")
async def batching(profile, state, ctx):
    if ctx.progress is None:
        ctx.save_progress(ctx.message.content)
    rest = [message.content for message in ctx.take_messages()]
    await ctx.effect(act, "batch", needs_approval=True)
    return {"output": [ctx.progress, *rest]}


@role
async def retrying(profile, state, ctx):
    try:
        result = await ctx.effect(flaky, retry_safe=True)
    except ConnectionError:
        ctx.send("alarm", to_agent_id="user")
        raise
    ctx.send("all well", to_agent_id="user")
    return {"output": result}


@role
async def refunding(profile, state, ctx):
    return {"output": await ctx.effect(act, "refund", Refund(10), needs_approval=True)}


ROLES = [
    varied,
    gathering,
    batching,
    retrying,
    refunding,
    echo,
    SwarmRole("clerk", tools=[look, pay]),
]
OPTIONS = {"default_model_client": Model(), "restart_backoff": 1}


async def leave_in_mid_node(store):
    """Gives a snapshot, and leaves the session as a crash would."""
    crashable = Interposed(store)
    team = await AgentTeam(ROLES, store=crashable, **OPTIONS).start()
    team.runtime.pause(team.spawn("echo", agent_id="paused"))
    for name in ("varied", "gathering", "batching", "retrying", "refunding", "clerk"):
        team.spawn(name, "go", agent_id=name, constraints=BudgetSpec(max_tool_calls=2))
    for content in "abc":
        team.runtime.enqueue_internal_message("batching", content)
    await until(lambda: {"quick", "safe", "unsafe", "missing", "look"} <= set(performed))
    await asyncio.sleep(0.3)
    snapshot = await team.save_snapshot()
    crashable.crash()
    await until(lambda: not store.is_owned("default"))
    return snapshot


async def write_files():
    store = open_store("memory:")
    snapshot = await leave_in_mid_node(store)
    records = {key: raw.decode() for key, raw in store.reader("default").scan("")}
    FOLDER.mkdir(exist_ok=True)
    for name, content in (("snapshot", snapshot), ("records", records)):
        path = FOLDER / f"{name}-format-{snapshot['format']}.json"
        path.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(write_files())
