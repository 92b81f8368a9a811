"""Roles that write what they do to a ledger, so that a test sees it from outside."""

import asyncio
import json
import os
import time
import uuid
from pathlib import Path

from jianmu_core import role

FOLDER = Path(os.environ["FLEET_FOLDER"])


def note(kind, job, step, token):
    with (FOLDER / "ledger").open("a") as ledger:
        ledger.write(json.dumps([kind, job, step, token, os.getpid(), time.time()]) + "\n")


async def act(job, step):
    token = uuid.uuid4().hex
    note("began", job, step, token)
    await asyncio.sleep(1)
    return token, (FOLDER / "enough").exists()


@role(trigger="message")
def squarer(profile, state, ctx):
    state.update({"asked": state.get("asked", 0) + 1})
    ctx.reply(ctx.message.content**2)


@role
async def adder(profile, state, ctx):
    """Sums squares, with an effect, an ask and a timer for each, until the test has had enough."""
    helper = ctx.spawn("squarer", agent_id="squarer")
    tokens, total, enough = [], 0, False
    while not enough:
        token, enough = await ctx.effect(act, profile.task, len(tokens), retry_safe=True)
        note("finished", profile.task, len(tokens), token)
        tokens.append(token)
        total += (await ctx.ask(len(tokens), to_agent_id=helper)).content
        await ctx.sleep(0.5)
    return {"output": {"total": total, "tokens": tokens}}


async def pay(job):
    note("began", job, 0, None)
    while not (FOLDER / "enough").exists():
        await asyncio.sleep(0.02)
    return os.getpid()


@role
async def payer(profile, state, ctx):
    """Makes one effect that must not repeat, and says which processes began and ended the job."""
    began_in = await ctx.effect(pay, profile.task)
    return {"output": [began_in, await ctx.effect(os.getpid)]}


def block(job):
    note("began", job, 0, None)
    time.sleep(600)


@role
async def blocker(profile, state, ctx):
    """Blocks a thread of the runtime's, or one of the event loop's."""
    if profile.task == "effect":
        await ctx.effect(block, profile.task)
    else:
        await asyncio.to_thread(block, profile.task)
