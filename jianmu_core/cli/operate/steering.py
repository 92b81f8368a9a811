"""Commands that act on an agent: send, pause, unpause, wake, preempt, kill and budget."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from enum import Enum
from typing import Annotated, Any

import typer

from jianmu_core import AgentInfo, AgentStatus, BudgetSpec, ConfigError, unknown_name
from jianmu_core.cli import kit
from jianmu_core.cli.operate.output import amount, spending, table
from jianmu_core.cli.operate.target import AGENT_HELP, AgentArgument, Target, on_session

DataOption = Annotated[bool, typer.Option("--data", help="Read it as JSON, not as text.")]


class Diverged(Enum):
    """The ways on from a divergence."""

    RECORDED = "recorded"
    NEW = "new"


def content_of(argument: str, is_json: bool) -> Any:
    """What an argument stands for: its own text or that of stdin, perhaps read as JSON."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if argument == "-" else argument
        return json.loads(text) if is_json else text
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"That is not {'JSON' if is_json else 'UTF-8 text'}: {error}.") from None


@on_session
async def send(
    target: Target,
    to: Annotated[str, typer.Argument(help=AGENT_HELP)],
    message: Annotated[str, typer.Argument(help="What to send. - reads stdin.")],
    group: Annotated[bool, typer.Option("--group", help="TO is a group.")] = False,
    topic: Annotated[bool, typer.Option("--topic", help="TO is a topic.")] = False,
    data: DataOption = False,
) -> None:
    """Send a message, without waiting for an answer."""
    if group and topic:
        raise ConfigError("Give --group or --topic, not both.")
    roster = await target.roster()
    route: dict[str, Any]
    if group or topic:
        agents = roster.agents.values()
        joined = {name for each in agents for name in (each.groups if group else each.topics)}
        if to not in joined:
            raise unknown_name(f"{'group' if group else 'topic'} with members", to, joined)
        route = {"group_id" if group else "topic": to}
    else:
        agent = roster.find(to)
        to, route = roster.name(agent.profile.id), {"to_agent_id": agent.profile.id}
        if agent.status in (AgentStatus.FINISHED, AgentStatus.FAILED):
            kit.say(f"{to} has {agent.status}, so this becomes a dead letter.")
    sending = target.client.send(content_of(message, data), **route)
    await target.steer("send", sending, f"Sent to {to}.", **route)


async def _on_agent(
    target: Target, agent: str, name: str, action: Callable[[str], Awaitable[None]], done: str
) -> None:
    roster = await target.roster()
    agent_id = roster.find(agent).profile.id
    text = f"{done} {roster.name(agent_id)}."
    await target.steer(name, action(agent_id), text, agent_id=agent_id)


@on_session
async def pause(target: Target, agent: AgentArgument) -> None:
    """Stop an agent at its next step. Its mail waits."""
    await _on_agent(target, agent, "pause", target.client.pause, "Paused")


@on_session
async def unpause(
    target: Target,
    agent: AgentArgument,
    diverged: Annotated[
        Diverged | None,
        typer.Option(help="For one that diverged: take the recorded outcome, or run the new call."),
    ] = None,
) -> None:
    """Undo a pause, or let a held agent try again."""
    resume = functools.partial(target.client.resume, diverged=diverged and diverged.value)
    await _on_agent(target, agent, "resume", resume, "Unpaused")


@on_session
async def wake(target: Target, agent: AgentArgument) -> None:
    """Let an agent read the mail that was delivered without waking it."""
    await _on_agent(target, agent, "wake", target.client.wake, "Woke")


@on_session
async def preempt(target: Target, agent: AgentArgument) -> None:
    """Start an agent's run again, with the same mail. It revives a failed agent."""
    await _on_agent(target, agent, "preempt", target.client.preempt_agent, "Preempted")


@on_session
async def kill(target: Target, agent: AgentArgument) -> None:
    """Remove an agent and its attached descendants. Their mail becomes dead letters."""
    await _on_agent(target, agent, "kill", target.client.kill, "Killed")


@on_session
async def budget(
    target: Target,
    agent: AgentArgument,
    max_tokens: Annotated[int | None, typer.Option(help="A new limit on tokens.")] = None,
    max_tool_calls: Annotated[int | None, typer.Option(help="A new limit on tool calls.")] = None,
    max_cost: Annotated[float | None, typer.Option(help="A new limit on cost.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Drop every limit not given.")] = False,
) -> None:
    """Show or change what an agent and its descendants may spend."""
    roster = await target.roster()
    info = roster.find(agent)
    agent_id, current = info.profile.id, await _budget_to_be(target, info)
    given = {"max_tokens": max_tokens, "max_tool_calls": max_tool_calls, "max_cost": max_cost}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if changes or clear:
        new = replace(BudgetSpec() if clear else current, **changes)
        setting = target.client.set_budget(agent_id, None if new == BudgetSpec() else new)
        done = f"Changed the budget of {roster.name(agent_id)}."
        await target.steer("set_budget", setting, done, agent_id=agent_id, budget=asdict(new))
    elif target.as_json:
        kit.print_json({"agent_id": agent_id, "budget": asdict(current), "usage": info.usage})
    else:
        rows = [
            (field, amount(used), "none" if limit is None else amount(limit))
            for field, used, limit in spending(info.usage, current)
        ]
        table(("BUDGET", "USED", "LIMIT"), rows, ("USED", "LIMIT"))


async def _budget_to_be(target: Target, agent: AgentInfo) -> BudgetSpec:
    """An agent's budget once the queued commands apply, so that one change keeps another."""
    found = agent.profile.budget
    for name, arguments in await target.client.queued():
        if name == "set_budget" and arguments["agent_id"] == agent.profile.id:
            found = arguments["budget"]
    return found or BudgetSpec()
