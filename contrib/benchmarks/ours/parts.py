"""The roles, nodes and teams that several workloads use."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from py_trees.behaviour import Behaviour
from py_trees.composites import Sequence

from contrib.benchmarks.harness import PAYLOAD, Tally, expect, scratch_file
from jianmu_core import (
    AgentProfile,
    AgentTeam,
    Node,
    RunContext,
    SendMessage,
    StateManager,
    Status,
    WaitMessage,
    role,
)


class Count(Node):
    """Adds one to a tally, and fails once that is at its limit."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def update(self) -> Status:
        tally = self.tally
        tally.count += 1
        return Status.SUCCESS if tally.count < tally.limit else Status.FAILURE


@dataclass
class Handler:
    """A role whose tree waits for a message, and then runs the nodes that *after* builds."""

    name: str
    after: Callable[[AgentProfile], list[Behaviour]]

    def build_tree(self, profile: AgentProfile) -> Behaviour:
        return Sequence(self.name, memory=True, children=[WaitMessage(), *self.after(profile)])


def content(ctx: RunContext) -> Any:
    """The content of the message in hand."""
    message = ctx.message
    return message and message.content


@role(trigger="message")
def echo(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    ctx.reply(content(ctx))


@role
async def boss(profile: AgentProfile, state: StateManager, ctx: RunContext) -> dict[str, object]:
    reply = await ctx.ask(profile.task, to_agent_id=ctx.spawn("echo"))
    return {"output": reply.content}


class Rally:
    """Pairs of three-node trees, each pair passing one message to and fro *n* times."""

    def __init__(self, n: float, pairs: int = 1) -> None:
        self.tallies = [Tally(limit=2 * n) for _ in range(pairs)]
        self.role = Handler("player", self._nodes)

    def _nodes(self, profile: AgentProfile) -> list[Behaviour]:
        pair, partner = profile.task
        return [Count(self.tallies[pair]), SendMessage(to_agent_id=partner, content=PAYLOAD)]

    async def line_up(self, team: AgentTeam) -> None:
        """Spawn the players."""
        for pair in range(len(self.tallies)):
            team.spawn("player", [pair, f"b{pair}"], agent_id=f"a{pair}", groups=["servers"])
            team.spawn("player", [pair, f"a{pair}"], agent_id=f"b{pair}")
        await team.wait_idle()

    async def play(self, team: AgentTeam) -> int:
        """Play every rally to its end, and return the number of hops."""
        await team.send(PAYLOAD, group_id="servers")
        await team.wait_idle()
        hops = [tally.count for tally in self.tallies]
        expect("hops", hops, [tally.limit for tally in self.tallies])
        return sum(hops)


@contextlib.asynccontextmanager
async def sqlite_team(*roles: Any, **options: Any) -> AsyncIterator[AgentTeam]:
    """An open team on a new SQLite file."""
    with scratch_file() as path:
        async with AgentTeam(roles, store=f"sqlite:///{path}", **options) as team:
            yield team
