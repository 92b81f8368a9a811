"""`jianmu ps` and `jianmu tree`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer

from jianmu_core import AgentInfo, ConfigError, NodeInfo, Wait
from jianmu_core.cli import kit
from jianmu_core.cli.operate.output import DIM, Piece, amount, branch, show, spending, status, table
from jianmu_core.cli.operate.target import AGENT_HELP, Roster, Target, on_session

_DEEPEST_DRAWN = 12
_SAID_BY_STATUS = ("held", "failed", "pause", "task")
_NUMBERS = ("MAIL", "TOKENS", "TOOL CALLS", "COST")


@on_session
async def ps(target: Target) -> None:
    """List the family of agents, with status, waiting mail and spend."""
    roster = await target.roster()
    # Waits come most urgent first, so going backwards leaves each agent its most urgent one.
    waits = {wait.agent_id: wait for wait in reversed((await target.client.explain()).waits)}
    if target.as_json:
        kit.print_json([_as_json(each, waits.get(id_)) for id_, each in roster.agents.items()])
    elif roster.agents:
        rows = [
            _row(agent, lines + roster.name(agent.profile.id), waits.get(agent.profile.id))
            for lines, agent in _family(roster)
        ]
        table(("AGENT", "ROLE", "STATUS", "WAITING", *_NUMBERS), rows, _NUMBERS)
    else:
        show(f"Session {target.session!r} has no agents.")
    await target.note_if_stopped()


def _as_json(agent: AgentInfo, wait: Wait | None) -> dict[str, Any]:
    fields = asdict(agent)
    fields["usage"]["total_tokens"] = agent.usage.total_tokens
    return {**fields.pop("profile"), **fields, "waiting": wait and wait.kind}


def _row(agent: AgentInfo, name: str, wait: Wait | None) -> list[Piece]:
    waiting = "" if wait is None or wait.kind in _SAID_BY_STATUS else wait.kind.replace("_", " ")
    row = [name, agent.profile.role, status(agent.status), waiting, f"{agent.mail:,}"]
    for _, used, limit in spending(agent.usage, agent.profile.budget):
        if limit is None:
            row.append(amount(used) if used else "")
        else:
            row.append((f"{amount(used)} / {amount(limit)}", "red" if used >= limit else None))
    return row


def _family(roster: Roster) -> Iterator[tuple[str, AgentInfo]]:
    """Each agent after its parent, with the lines that are drawn before it."""
    children: dict[str | None, list[AgentInfo]] = defaultdict(list)
    older: set[str] = set()
    for agent_id, agent in roster.agents.items():
        # An agent that took over the id of a dead parent is younger, and is no parent.
        children[agent.profile.parent_id if agent.profile.parent_id in older else None].append(
            agent
        )
        older.add(agent_id)
    pending = [("", "", agent) for agent in reversed(children[None])]
    while pending:
        lines, prefix, agent = pending.pop()
        yield lines, agent
        for place, child in enumerate(reversed(children[agent.profile.id])):
            pending.append((*branch(prefix[: 3 * _DEEPEST_DRAWN], place == 0), child))


@on_session
async def tree(
    target: Target,
    agent: Annotated[
        str | None, typer.Argument(help=f"{AGENT_HELP} By default, the first agent.")
    ] = None,
) -> None:
    """Show an agent's behaviour tree, with each node's status."""
    roster = await target.roster()
    if not roster.agents:
        raise ConfigError(f"Session {target.session!r} has no agents.")
    info = roster.find(agent or next(iter(roster.agents)))
    agent_id = info.profile.id
    root = await target.client.tree(agent_id)
    if target.as_json:
        kit.print_json({"agent_id": agent_id, "status": info.status, "tree": asdict(root)})
    else:
        waits: dict[str | None, list[str]] = defaultdict(list)
        for wait in (await target.client.explain()).waits:
            if wait.agent_id == agent_id:
                waits[wait.node].append(kit.one_line(roster.renamed(wait.text), 200))
        show(f"{roster.name(agent_id)} ({info.profile.role}): ", status(info.status))
        table(("NODE", "KIND", "STATUS", ""), list(_node_rows(root, "", "", waits)))
    await target.note_if_stopped()


def _node_rows(
    node: NodeInfo, lines: str, prefix: str, waits: dict[str | None, list[str]]
) -> Iterator[list[Piece]]:
    reason = " ".join(waits[node.name]) if node.status == "RUNNING" and not node.children else ""
    state = ("-", DIM) if node.status == "INVALID" else status(node.status)
    yield [lines + " ".join(node.name.split()), (node.kind, DIM), state, reason]
    for child in node.children:
        yield from _node_rows(child, *branch(prefix, child is node.children[-1]), waits)
