"""A team with every kind of agent. Its outcome depends on neither timing nor order."""

import asyncio
import re

from py_trees.common import OneShotPolicy, ParallelPolicy
from py_trees.composites import Parallel, Selector
from py_trees.decorators import Inverter, OneShot, Repeat, Retry, Timeout
from py_trees.timers import Timer

from jianmu.swarm import SwarmRole
from jianmu_core import (
    ModelResponse,
    SendMessage,
    SpawnAgent,
    Status,
    ToolCall,
    Usage,
    WaitMessage,
    role,
    tool,
)
from tests.support.trees import Do, DoAsync, TreeRole, mark, note, steps

ROUNDS = 2
BIDDERS = 3
CALLS_FOR_BIDS = 2
NEVER = 3600


async def pay(ctx, key, **options):
    """An effect whose result the node has seen must never run again."""
    ctx.deps.note("finished", await ctx.effect(ctx.deps.pay, key, **options))
    return key


# Async and plain roles.


@role
async def director(profile, state, ctx):
    ctx.spawn("foreman", agent_id="foreman")
    for number in range(BIDDERS):
        ctx.spawn("bidder", agent_id=f"bidder-{number}", topics=["tenders"])
    report = []
    for number in range(ROUNDS):
        name = f"round {number}"
        analyst = ctx.spawn("analyst", agent_id=f"analyst-{number}")
        ctx.send(f"{name} begins", group_id="audit")
        bids, analysis, parcels, fee = await asyncio.gather(
            ctx.ask(name, to_agent_id="foreman", timeout=NEVER),
            ctx.ask(name, to_agent_id=analyst),
            ctx.map("porter", [f"{name} parcel {n}" for n in range(4)], concurrency=2),
            ctx.effect(ctx.deps.pay, f"{name} fee"),
        )
        await ctx.sleep(0.003)
        bonus = await pay(ctx, f"{name} bonus", needs_approval=True)
        report.append([bids.content, analysis.content, parcels, fee, bonus])
        state.append("rounds", number)
        ctx.send(f"{name} is done", to_agent_id="user")
    return {"output": report}


@role(trigger="message")
async def porter(profile, state, ctx):
    parcel = ctx.message.content
    label = await ctx.effect(ctx.deps.fetch, f"{parcel} label", retry_safe=True)
    ctx.deps.note("finished", label)
    ctx.send(f"{parcel} is on its way", group_id="audit")
    ctx.reply([label, await pay(ctx, f"{parcel} postage")])


@role(trigger="message")
def auditor(profile, state, ctx):
    state.update({"count": state.get("count", 0) + 1})


@role(trigger="message")
def cashier(profile, state, ctx):
    """Its forged cheque is retried and ends as a dead letter, yet is reported only once."""
    cheque = ctx.message.content
    ctx.send(f"saw {cheque}", group_id="audit")
    if "forged" in cheque:
        raise ValueError(cheque)
    state.append("cashed", cheque)
    ctx.reply(f"cashed {cheque}")


# Trees of stock composites and decorators.


def _count(state, key):
    state.update({key: state.get(key, 0) + 1})
    return state.get(key)


def _foreman():
    def draft(state, ctx):
        state.update({"message": f"tender {_count(state, 'tenders')}"})

    def compare(state, ctx):
        state.update({"bids": sorted(bid.content for bid in ctx.incoming_messages)})

    def dial(state, ctx):
        ctx.send(f"dialled {_count(state, 'dials')}", group_id="audit")
        return Status.FAILURE

    async def settle(state, ctx):
        await pay(ctx, f"winner of tender {state.get('tenders')}")

    def tender():
        return steps(Do(draft), SendMessage(topic="tenders"), Timer("pause", 0.002))

    bids = WaitMessage(count=BIDDERS * CALLS_FOR_BIDS, match=lambda mail: "bids" in mail.content)
    gathering = [Timeout("in time", steps(bids, Do(compare)), NEVER), Timer("at least", 0.004)]
    silence = WaitMessage(timeout=0.003, match=lambda mail: False)
    return steps(
        WaitMessage(match=lambda mail: mail.sender_id == "director"),
        note("rounds"),
        OneShot("once", mark("opened the site"), OneShotPolicy.ON_COMPLETION),
        SpawnAgent(role="auditor", output_key="clerk", reuse_if_present=True),
        Repeat("tenders", tender(), CALLS_FOR_BIDS),
        Parallel("gather", ParallelPolicy.SuccessOnAll(), gathering),
        Selector("objections", True, [silence, mark("heard no objection")]),
        Inverter("no answer", Retry("redial", steps(Timer("wait", 0.001), Do(dial)), 3)),
        DoAsync(settle),
        SendMessage(to_agent_key="clerk", content_key="bids"),
        SendMessage(to_agent_id="director", content_key="bids"),
    )


def _bidder():
    def price(state, ctx):
        state.update({"message": f"{ctx.agent_id} bids on {ctx.message.content}"})

    serve = steps(WaitMessage(), note(), Do(price), SendMessage(to_agent_id="foreman"))
    return Repeat("for ever", serve, -1)


# Agents that a model drives.


@tool(retry_safe=True)
async def look_up(key: str, step: str, ctx) -> str:
    ctx.deps.note("finished", step)
    return await ctx.deps.fetch(key, ctx.idempotency_key)


@tool
def buy(key: str, step: str, ctx) -> str:
    # The response that asks for a tool is recorded before the tool runs.
    ctx.deps.note("finished", step)
    return ctx.deps.pay(key)


class Model:
    """Follows a script for each role, and finds its place in the transcript alone."""

    def __init__(self, ledger):
        self._ledger = ledger

    async def complete(self, request):
        text = "\n".join(str(message.content) for message in request.messages)
        who = re.search(r"You play the (\w+)", text)[1]
        subject = re.search(r"round \d+", text)[0]
        done = sum(bool(message.tool_calls) for message in request.messages)
        step = f"{who} of {subject}, step {done}"
        fetch = ("look_up", {"key": f"{step} source", "step": step})
        purchase = ("buy", {"key": f"{step} purchase", "step": step})
        if who == "scout":
            tell = ("send_message", {"group_id": "audit", "content": f"{subject} is scouted"})
            script = [[fetch, tell], [purchase], []]
        else:
            hire = ("create", {"role": "scout", "guidance": f"Scout {subject}."})
            script = [[fetch, purchase], [hire], [purchase], []]
            if done == 2 and f"scout of {subject}, step 2" not in text:
                # Whether it has to wait for its scout depends on timing, so waiting is free.
                return ModelResponse("")
        calls = [ToolCall(f"{done}-{at}", *call) for at, call in enumerate(script[done])]
        return ModelResponse(await self._ledger.think(step), calls, Usage(10, 1))


ROLES = [
    director,
    porter,
    auditor,
    cashier,
    TreeRole("foreman", _foreman, trigger="message"),
    TreeRole("bidder", _bidder),
    SwarmRole("analyst", system_prompt="You play the analyst.", tools=[look_up, buy]),
    SwarmRole("scout", system_prompt="You play the scout.", tools=[look_up, buy]),
]
