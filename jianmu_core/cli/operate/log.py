"""`jianmu log`: a session's conversation and events."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from jianmu_core import AgentEvent, Client, UnknownNameError
from jianmu_core.cli import kit
from jianmu_core.cli.operate.output import DIM, block, show
from jianmu_core.cli.operate.target import AGENT_HELP, Roster, Target, goes_by, on_session

_PAGE = 10_000
_WIDTH = 160
_COMMON_FIELDS = ("session_id", "agent_id", "request_id", "run", "number", "truncated")

# The conversation: for each of its events, a headline, its colour, and the field shown after it.
_LINES: dict[str, tuple[str, str | None, str | None]] = {
    "message_sent": ("→ {recipient}", "cyan", "content"),
    "model_completed": ("says", None, "content"),
    "tool_started": ("calls {name}", "magenta", "arguments"),
    "tool_finished": ("got from {name}", DIM, "result"),
    "approval_requested": ("needs a decision on {name} ({id})", "yellow", "arguments"),
    "call_cancelled": ("ended with {kind} {name} unfinished", "yellow", None),
    "message_dead_letter": ("did not handle a message ({id})", "red", "reason"),
    "agent_created": ("was created as {role}", DIM, "task"),
    "agent_error": ("raised at node {node}", "red", "error"),
    "agent_failed": ("failed", "red", "error"),
    "agent_paused": ("was paused", "yellow", None),
    "agent_resumed": ("was unpaused", DIM, None),
    "agent_preempted": ("was preempted", "yellow", None),
    "agent_killed": ("was killed", DIM, None),
    "command_refused": ("a queued {command} was refused", "red", "error"),
}
_FAILED_CALL = ("got an error from {name}", "red", "error")


@on_session
async def log(
    target: Target,
    agent: Annotated[
        str | None, typer.Argument(help=f"{AGENT_HELP} Shows only what it did or was sent.")
    ] = None,
    last: Annotated[int, typer.Option("--last", "-n", min=0, help="How many entries.")] = 50,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")] = False,
    events: Annotated[
        bool, typer.Option("--events", help="Show every event, not only the conversation.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Do not cut text to one line.")] = False,
) -> None:
    """Show the conversation: messages, model turns, tool calls and failures."""
    client, roster = target.client, await target.roster()
    concerns = None if agent is None else await _concerning(client, roster, agent)

    def is_wanted(event: AgentEvent) -> bool:
        return (events or _is_conversation(event)) and (concerns is None or concerns(event))

    def print_event(event: AgentEvent) -> None:
        if target.as_json:
            print(json.dumps(kit.plain(asdict(event))))
        else:
            _show(event, roster, full)

    newest = await _newest(client)
    earlier = await _last_of(client, roster, newest, is_wanted, last)
    if target.as_json and not follow:
        kit.print_json([asdict(event) for event in earlier])
    else:
        for event in earlier:
            print_event(event)
    sys.stdout.flush()
    await target.note_if_stopped()
    if follow:
        async for event in client.follow(newest):
            roster.learn(event)
            if is_wanted(event):
                print_event(event)
                sys.stdout.flush()


async def _concerning(client: Client, roster: Roster, name: str) -> Callable[[AgentEvent], bool]:
    def created_it(event: AgentEvent) -> bool:
        is_creation = event.event_type == "agent_created"
        return is_creation and goes_by(name, event.agent_id or "", event.payload["role"])

    try:
        agent = roster.find(name)
        agent_id, groups, topics = agent.profile.id, agent.groups, agent.topics
    except UnknownNameError:
        # Only the log remembers an agent that was killed.
        if not (found := await _last_of(client, roster, await _newest(client), created_it, 1)):
            raise
        agent_id, groups, topics = found[0].agent_id or "", [], []

    def concerns(event: AgentEvent) -> bool:
        payload = event.payload
        return agent_id == event.agent_id or (
            event.event_type == "message_sent"
            and (
                payload.get("to_agent_id") == agent_id
                or payload.get("group_id") in groups
                or payload.get("topic") in topics
            )
        )

    return concerns


def _is_conversation(event: AgentEvent) -> bool:
    silent_turn = event.event_type == "model_completed" and not event.payload.get("content")
    return event.event_type in _LINES and not silent_turn


async def _newest(client: Client) -> int:
    return next((event.payload["number"] for event in await client.events(limit=1)), 0)


async def _last_of(
    client: Client, roster: Roster, newest: int, is_wanted: Callable[[AgentEvent], bool], count: int
) -> list[AgentEvent]:
    """The last *count* wanted events up to number *newest*, read backwards by the page."""
    found: list[AgentEvent] = []
    while newest > 0 and len(found) < count:
        start = max(newest - _PAGE, 0)
        read = await client.events(start, newest - start)
        page = [event for event in read if event.payload["number"] <= newest]
        # A restore leaves a gap in the numbers, with older events beyond it.
        if not page and all(each.payload["number"] > newest for each in await client.events(0, 1)):
            kit.say("Older events have been cleaned up. `event_log_limit` sets how many are kept.")
            break
        for event in page:
            roster.learn(event)
        found += filter(is_wanted, reversed(page))
        newest = start
    return found[:count][::-1]


def _show(event: AgentEvent, roster: Roster, full: bool) -> None:
    payload = event.payload
    headline, colour, detail = _describe(event, roster)
    moment = time.strftime("%H:%M:%S", time.localtime(event.created_at))
    start = (f"{moment} ", DIM), roster.name(event.agent_id or "-"), " "
    title = (kit.one_line(headline, _WIDTH), colour)
    if detail is None:
        show(*start, title)
    elif full:
        show(*start, title, (" (the log keeps only its start)" * ("truncated" in payload), DIM))
        block(detail)
    else:
        show(*start, title, ": ", kit.one_line(detail, _WIDTH))


def _describe(event: AgentEvent, roster: Roster) -> tuple[str, str | None, Any]:
    payload = event.payload
    if not _is_conversation(event):
        own = {k: v for k, v in payload.items() if k not in _COMMON_FIELDS and v is not None}
        return event.event_type, DIM, own or None
    failed = event.event_type == "tool_finished" and payload.get("error")
    headline, colour, field = _FAILED_CALL if failed else _LINES[event.event_type]
    if payload.get("to_agent_id"):
        recipient = roster.name(payload["to_agent_id"])
    elif payload.get("group_id"):
        recipient = f"group {payload['group_id']}"
    else:
        recipient = f"topic {payload.get('topic')}"
    detail = payload.get(field or "")
    if field == "reason" and isinstance(detail, str):
        detail = roster.renamed(detail)
    return headline.format(**payload, recipient=recipient), colour, detail
