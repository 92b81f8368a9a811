"""One session, as the JSON that the page draws.

Values from agents become text here. A browser would round a large integer, and whoever approves
a call must see exactly what it will get.
"""

from __future__ import annotations

import functools
import json
import time
from dataclasses import asdict
from typing import Any

from jianmu_core import USER, AgentEvent, AgentInfo, Approval, Client, NodeInfo, Wait
from jianmu_core.cli.kit import GENERATED_ID, one_line, plain, safe, short_names
from jianmu_studio.graph import MOST_CHANNELS, Graph, channels_of, parents_of
from jianmu_studio.log_index import WHOLE_TEAM, LogIndex, Mark, recipient_of
from jianmu_studio.timeline import Lane, timeline_of

ENTRIES_AT_ONCE = 60
QUEUE_SHOWN = 100
WAITS_SHOWN = 20

_LETTER_TEXT = 4000
_ONE_LINE = 50
_TEXT_FIELDS = (
    "content",
    "arguments",
    "result",
    "task",
    "error",
    "reason",
    "name",
    "node",
    "model",
)
_PLAIN_FIELDS = (
    "duration",
    "input_tokens",
    "output_tokens",
    "truncated",
    "id",
    "call_id",
    "number",
)

# For each kind of wait, and each status: the colour that the page gives it, and a few words.
_WORKING = ("working", "working")
_STATES = {
    "approval": ("blocked", "needs approval"),
    "budget": ("blocked", "out of budget"),
    "held": ("blocked", "held"),
    "diverged": ("blocked", "diverged"),
    "cut_off": ("blocked", "cut off"),
    "due": ("waiting", "has work to start"),
    "decided": ("waiting", "decision queued"),
    "failed": ("failed", "failed"),
    "retry": ("failed", "about to retry"),
    "pause": ("paused", "paused"),
    "turn": ("waiting", "waits for its turn"),
    "room": ("waiting", "waits for room"),
    "ask": ("waiting", "waits for a reply"),
    "mail": ("waiting", "waits for mail"),
    "sleep": ("waiting", "sleeping"),
    "timer": ("waiting", "sleeping"),
    "forever": ("waiting", "parked"),
    "model": ("working", "thinking"),
    "tool": ("working", "calling a tool"),
    "effect": ("working", "running an effect"),
    "created": ("idle", "idle"),
    "idle": ("idle", "idle"),
    "finished": ("finished", "finished"),
}


def _text(value: Any) -> str:
    if isinstance(value, str):
        return safe(value)
    data = plain(value)
    line = json.dumps(data, ensure_ascii=False)
    return safe(line if len(line) <= _ONE_LINE else json.dumps(data, ensure_ascii=False, indent=2))


class SessionViews:
    """Reads one session through its client."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.index = LogIndex(client)
        self._drawn: tuple[object, Graph] | None = None
        self._names: dict[str, str] = {}

    def _name(self, agent_id: str) -> str:
        return "You" if agent_id == USER else self._names.get(agent_id, agent_id)

    def _renamed(self, text: str) -> str:
        return safe(GENERATED_ID.sub(lambda match: self._name(match[0]), text))

    async def team(self, window: float | None) -> dict[str, Any]:
        """The agents, their graph and timeline, and what waits for a person."""
        client, index = self.client, self.index
        await index.refresh()
        live, agents = await client.is_owned(), await client.agents()
        waits = (await client.explain()).waits
        approvals, letters = await client.approvals(), await client.dead_letters()
        index.roles.update((each.profile.id, each.profile.role) for each in agents)
        self._names = short_names(index.roles)
        graph, parents = self._graph_of(agents), parents_of(agents)
        boxes, links = graph.drawing()
        # Waits come most urgent first, so going backwards leaves each agent its most urgent one.
        urgent = {wait.agent_id: wait for wait in reversed(waits)}
        marks = self._marks(waits, approvals)
        return {
            "live": live,
            "messages": index.messages,
            "queued": len(await client.queued()),
            "agents": [
                self._summary(each, parents[each.profile.id], urgent.get(each.profile.id))
                for each in agents
            ],
            "boxes": [{**vars(box), "label": safe(box.label)} for box in boxes],
            "links": [vars(link) for link in links],
            "timeline": timeline_of(marks, functools.cache(lambda a: self._lane(graph, a)), window),
            "waits": [self._wait(wait) for wait in waits[:WAITS_SHOWN]],
            "wait_count": len(waits),
            "approval_count": len(approvals),
            "approvals": [
                {
                    **asdict(each),
                    "agent": self._name(each.agent_id),
                    "name": safe(each.name),
                    "arguments": _text(each.arguments),
                }
                for each in approvals[:QUEUE_SHOWN]
            ],
            "letter_count": len(letters),
            "letters": [
                {
                    "id": each.id,
                    "agent_id": each.agent_id,
                    "agent": self._name(each.agent_id),
                    "sender": self._name(each.message.sender_id or ""),
                    "content": _text(each.content)[:_LETTER_TEXT],
                    "reason": self._renamed(each.reason),
                    "created_at": each.created_at,
                }
                for each in letters[:QUEUE_SHOWN]
            ],
        }

    def _graph_of(self, agents: list[AgentInfo]) -> Graph:
        """A large team's mail is slow to add up, so only a changed family starts that anew."""
        index = self.index
        channels = sorted(address for address, _ in index.channels.most_common(MOST_CHANNELS))
        family = [
            (a.profile.id, a.profile.role, a.profile.parent_id, channels_of(a)) for a in agents
        ]
        inputs, mail = (index.epoch, channels, family), index.new_mail
        if self._drawn is None or self._drawn[0] != inputs:
            self._drawn, mail = (inputs, Graph(agents, channels)), index.mail
        self._drawn[1].count(mail)
        index.new_mail.clear()
        return self._drawn[1]

    def _marks(self, waits: list[Wait], approvals: list[Approval]) -> list[Mark]:
        """What has ended, and what is under way. Time runs on only while some call is in flight."""
        marks, calls = [*self.index.marks], self.index.open_calls.values()
        busy = {wait.agent_id for wait in waits if wait.kind in ("tool", "effect", "model")}
        end = time.time() if busy else max((mark.end for mark in marks), default=0)
        marks += [call._replace(end=end) for call in calls if call.agent_id in busy]
        for each in approvals:
            at = each.created_at
            marks.append(Mark(each.agent_id, "approval", at, max(at, end), each.name))
        return marks

    def _lane(self, graph: Graph, agent_id: str) -> Lane:
        box = graph.box_of.get(agent_id)
        if box is not None and box.kind == "pool":
            return box.id, f"{one_line(box.label)} × {len(box.members):,}"
        if box is None and agent_id in self.index.roles:
            return "killed", f"{one_line(self.index.roles[agent_id])} (killed)"
        return f"agent:{agent_id}", self._name(agent_id)

    def _summary(self, agent: AgentInfo, parent: str | None, wait: Wait | None) -> dict[str, Any]:
        profile, usage = agent.profile, agent.usage
        tone, doing = _STATES.get(wait.kind if wait else agent.status, _WORKING)
        return {
            "id": profile.id,
            "name": self._name(profile.id),
            "role": one_line(profile.role),
            "parent": parent,
            "status": agent.status,
            "tone": tone,
            "doing": doing,
            "mail": agent.mail,
            "used": [usage.total_tokens, usage.tool_calls, usage.cost],
            "limits": profile.budget and [*asdict(profile.budget).values()],
        }

    def _wait(self, wait: Wait) -> dict[str, Any]:
        return {
            "agent_id": wait.agent_id,
            "agent": self._name(wait.agent_id),
            "node": wait.node and safe(wait.node),
            "tone": _STATES.get(wait.kind, _WORKING)[0],
            "text": self._renamed(wait.text),
        }

    async def agent(self, agent_id: str) -> dict[str, Any]:
        """An agent's task, tree and waits."""
        task = (await self.client.agent(agent_id)).profile.task
        waits = (await self.client.explain()).waits
        return {
            "task": None if task is None else one_line(task, 500),
            "tree": _node(await self.client.tree(agent_id)),
            "waits": [self._wait(wait) for wait in waits if wait.agent_id == agent_id],
        }

    async def conversation(
        self, agent_id: str | None, after: int, before: int | None
    ) -> dict[str, Any]:
        """The latest entries between two event numbers, and the text that models are writing."""
        client, index = self.client, self.index
        await index.refresh()
        addresses = [WHOLE_TEAM]
        if agent_id is not None:
            addresses = [("agent", agent_id), *channels_of(await client.agent(agent_id))]
        known = index.numbers(addresses) if index.progress == 1 else []
        numbers = [n for n in known if n > after and (before is None or n < before)]
        if numbers:
            self._names = short_names(index.roles)
        entries = [
            self._entry(event)
            for number in numbers[-ENTRIES_AT_ONCE:]
            for event in await client.events(number - 1, 1)
            if event.payload["number"] == number
        ]
        streaming = [
            {"agent_id": writer, "agent": self._name(writer), "content": safe(text)}
            for writer, text in (await client.streaming()).items()
            if agent_id in (None, writer)
        ]
        return {
            "epoch": index.epoch,
            "progress": index.progress,
            "entries": entries,
            "skipped": len(numbers) > ENTRIES_AT_ONCE,
            "streaming": streaming[:WAITS_SHOWN],
        }

    def _entry(self, event: AgentEvent) -> dict[str, Any]:
        payload = {name: value for name, value in event.payload.items() if value is not None}
        agent_id = event.agent_id or ""
        entry = {name: payload[name] for name in _PLAIN_FIELDS if name in payload}
        entry.update({name: _text(payload[name]) for name in _TEXT_FIELDS if name in payload})
        entry.update(type=event.event_type, at=event.created_at)
        entry.update(agent_id=agent_id, agent=self._name(agent_id))
        if event.event_type == "message_sent":
            entry.setdefault("content", "null")
            kind, name = recipient_of(event)
            entry["to"] = self._name(name) if kind == "agent" else f"{kind} {name}"
        return entry


def _node(node: NodeInfo) -> dict[str, Any]:
    children = [_node(child) for child in node.children]
    return {"name": safe(node.name), "kind": node.kind, "status": node.status, "children": children}
