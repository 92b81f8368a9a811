"""The team whose half-done session is stored here, once for each format.

After a change of format, add the new files with `python -m tests.core.formats.team`, and leave the
old ones as they are.
"""

import asyncio
import contextlib
import datetime
import json
import sqlite3
import tempfile
from pathlib import Path

from py_trees.decorators import Repeat

from jianmu_core import AgentTeam, BudgetSpec, ModelRequest, ModelResponse, Usage, WaitMessage, role
from tests.support.trees import TreeRole, echo, note, steps

FOLDER = Path(__file__).parent
performed = []


class Model:
    async def complete(self, request):
        performed.append("model")
        return ModelResponse("thought", usage=Usage(3, 4))


@role
async def boss(profile, state, ctx):
    thought = await ctx.call_model(ModelRequest([]), Model())
    doubled = await ctx.map("echo", [1, 2])
    await ctx.effect(performed.append, "paid", needs_approval=True)
    reply = await ctx.ask("question", to_agent_id="paused")
    return {"output": [thought.content, doubled, reply.content]}


ROLES = [
    boss,
    echo,
    TreeRole("gather", lambda: Repeat("twice", steps(WaitMessage(count=2), note()), 2)),
]


async def leave_half_done(team):
    team.spawn("boss", agent_id="boss", constraints=BudgetSpec(max_tokens=100))
    team.spawn("gather", agent_id="gather", topics=["t"], state={"day": datetime.date(2027, 1, 2)})
    team.runtime.pause(team.spawn("echo", agent_id="paused"))
    team.runtime.kill(team.spawn("echo", agent_id="gone"))
    await team.send("for the user", to_agent_id="paused")
    await team.send("undeliverable", to_agent_id="gone")
    for number in (1, 2, 3):
        await team.send(number, topic="t", dedupe_key=str(number))
    await team.wait_idle()


async def write_files():
    with tempfile.TemporaryDirectory() as folder:
        async with AgentTeam(ROLES, store=f"sqlite:///{folder}/team.db") as team:
            await leave_half_done(team)
            snapshot = await team.save_snapshot()
        with contextlib.closing(sqlite3.connect(f"{folder}/team.db")) as connection:
            (schema,) = connection.execute("PRAGMA user_version").fetchone()
            connection.execute(
                "VACUUM INTO ?", (str(FOLDER / f"sqlite-{schema}-format-{snapshot['format']}.db"),)
            )
    name = f"snapshot-{snapshot['version']}-format-{snapshot['format']}.json"
    (FOLDER / name).write_text(json.dumps(snapshot, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(write_files())
