"""The tools with which a model organises its team. The runtime enforces what they may do."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any

from pydantic import WithJsonSchema

from jianmu.swarm.roles import SwarmRole
from jianmu_core import (
    AgentStatus,
    TeamAccess,
    Tool,
    ToolArgumentError,
    ToolContext,
    UnknownNameError,
    tool,
)
from jianmu_react.text import is_blank

_AGENTS_LISTED = 200
_AGENTS_IN_AN_ERROR = 30
_ENDED = (AgentStatus.FINISHED, AgentStatus.FAILED, AgentStatus.STOPPED)

# Some providers refuse a parameter with no type, yet a plain agent may want JSON.
Content = Annotated[Any, WithJsonSchema({"type": "string"})]
OptionalText = Annotated[str | None, WithJsonSchema({"type": "string"})]


def create_agent(
    ctx: ToolContext, role: str, guidance: Content = "", reuse_key: OptionalText = ""
) -> dict[str, str]:
    """Create a helper agent. It works while you do, and its answer arrives as a message.

    Args:
        role: One of the roles that you may create.
        guidance: Its task. It sees nothing of your conversation, so include all that it needs.
        reuse_key: Any name. Using it again gives the same agent, with no new task.
    """
    task = None if is_blank(guidance) else guidance
    # With the role in the key, asking for another role never gives an agent of the first.
    key = reuse_key and json.dumps([role, reuse_key])
    created = {"agent_id": ctx.team.spawn(role, task, reuse_key=key), "role": role}
    chosen = ctx.team.creatable_roles().get(role)
    is_idle_model = task is None and isinstance(chosen, SwarmRole)
    if is_idle_model or getattr(chosen, "trigger", None) == "message":
        created["note"] = "It starts work only when you send it a message."
    return created


def send_message(
    ctx: ToolContext,
    content: Content,
    to: OptionalText = "",
    group_id: OptionalText = "",
    topic: OptionalText = "",
    dedupe_key: OptionalText = "",
) -> dict[str, Any]:
    """Send a message. Give exactly one of to, group_id and topic.

    Args:
        content: What to say.
        to: An agent's id, or "user".
        group_id: A group, whose members all get it.
        topic: A topic, whose subscribers all get it.
        dedupe_key: Any name. A second message with the same one is not sent.
    """
    if sum(map(bool, (to, group_id, topic))) != 1:
        raise ToolArgumentError("Give exactly one of to, group_id and topic.")
    if is_blank(content):
        raise ToolArgumentError("The message is empty. With nothing to say, just end your turn.")
    route = {"to_agent_id": to or None, "group_id": group_id or None, "topic": topic or None}
    try:
        seq = ctx.team.send(content, **route, dedupe_key=dedupe_key)
    except UnknownNameError:
        raise _no_such_agent(ctx.team, to) from None
    return {"sent": True, "seq": seq}


def send_direct_message(
    ctx: ToolContext, to_agent_id: str, content: Content, dedupe_key: OptionalText = ""
) -> dict[str, Any]:
    """Send a message to one agent. Any reply arrives as a message.

    Args:
        to_agent_id: The agent's id, or "user".
        content: What to say.
        dedupe_key: Any name. A second message with the same one is not sent.
    """
    if not to_agent_id:
        raise _no_such_agent(ctx.team, to_agent_id)
    return send_message(ctx, content, to=to_agent_id, dedupe_key=dedupe_key)


def send_topic_message(
    ctx: ToolContext, topic: str, content: Content, dedupe_key: OptionalText = ""
) -> dict[str, Any]:
    """Publish a message to the agents that now subscribe to a topic.

    Args:
        topic: The topic's name.
        content: What to say.
        dedupe_key: Any name. A second message with the same one is not sent.
    """
    return send_message(ctx, content, topic=topic, dedupe_key=dedupe_key)


def list_agents(ctx: ToolContext) -> list[Any]:
    """List the team's live agents, with each one's id, role, status and parent."""
    live = _live_agents(ctx.team)
    more = [f"and {len(live) - _AGENTS_LISTED} more"] if len(live) > _AGENTS_LISTED else []
    return [*live[:_AGENTS_LISTED], *more]


def own_profile(ctx: ToolContext) -> dict[str, Any]:
    """Show your own id, role, parent, task and budget, and the roles that you may create."""
    profile = ctx.team.profile
    return {
        "id": profile.id,
        "role": profile.role,
        "parent_id": profile.parent_id,
        "task": profile.task,
        "budget": profile.budget,
        "can_create": list(ctx.team.creatable_roles()),
    }


def pause_agent(ctx: ToolContext, agent_id: str) -> dict[str, str]:
    """Pause yourself or one of your descendants. The job cannot end until it is resumed."""
    return _control(ctx.team, ctx.team.pause, agent_id, "paused")


def resume_agent(ctx: ToolContext, agent_id: str) -> dict[str, str]:
    """Let a paused descendant of yours carry on."""
    return _control(ctx.team, ctx.team.resume, agent_id, "resumed")


def kill_agent(ctx: ToolContext, agent_id: str) -> dict[str, str]:
    """Remove yourself or one of your descendants for good, with all the agents that it created."""
    return _control(ctx.team, ctx.team.kill, agent_id, "killed")


def join_group(ctx: ToolContext, group_id: str) -> dict[str, str]:
    """Receive what is sent to a group from now on."""
    ctx.team.set_group(group_id, True)
    return {"joined": group_id}


def leave_group(ctx: ToolContext, group_id: str) -> dict[str, str]:
    """Stop receiving what is sent to a group."""
    ctx.team.set_group(group_id, False)
    return {"left": group_id}


def subscribe_topic(ctx: ToolContext, topic: str) -> dict[str, str]:
    """Receive what is published on a topic from now on."""
    ctx.team.set_topic(topic, True)
    return {"subscribed": topic}


def unsubscribe_topic(ctx: ToolContext, topic: str) -> dict[str, str]:
    """Stop receiving what is published on a topic."""
    ctx.team.set_topic(topic, False)
    return {"unsubscribed": topic}


def _control(team: TeamAccess, action: Any, agent_id: str, done: str) -> dict[str, str]:
    try:
        action(agent_id)
    except UnknownNameError:
        raise _no_such_agent(team, agent_id) from None
    return {done: agent_id}


def _live_agents(team: TeamAccess) -> list[dict[str, Any]]:
    return [
        {"id": each.id, "role": each.role, "status": status.value, "parent_id": each.parent_id}
        for each, status in team.agents()
        if status not in _ENDED
    ]


def _no_such_agent(team: TeamAccess, agent_id: str | None) -> UnknownNameError:
    """Models often give a role where an id is wanted, so the error shows both."""
    live = _live_agents(team)
    live.sort(key=lambda each: (each["role"] != agent_id, each["parent_id"] != team.profile.id))
    listed = ", ".join(f"{each['id']} ({each['role']})" for each in live[:_AGENTS_IN_AN_ERROR])
    return UnknownNameError(f"No live agent has the id {agent_id!r}. Ids and roles: {listed}.")


def _inline(function: Any, *tags: str, **options: Any) -> Tool:
    made = tool(function, inline=True, effect_tags=tags, **options)
    for parameter in made.parameters["properties"].values():
        # An empty default says nothing, and every request would pay for it.
        parameter.pop("default", None)
    return made


_create_agent = _inline(create_agent)

TOOLS: tuple[Tool, ...] = (
    dataclasses.replace(
        _create_agent,
        name="create",
        description="The same as create_agent.",
        effect_tags=("alias:create_agent",),
    ),
    _create_agent,
    _inline(send_message, "message_send"),
    _inline(send_direct_message, "message_send"),
    _inline(send_topic_message, "message_send"),
    _inline(list_agents),
    _inline(own_profile, name="self"),
    _inline(pause_agent),
    _inline(resume_agent),
    _inline(kill_agent),
    _inline(join_group),
    _inline(leave_group),
    _inline(subscribe_topic),
    _inline(unsubscribe_topic),
)
