"""What Studio remembers of a session's event log, which it reads once from start to end."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from jianmu_core import AgentEvent, Client

CONVERSATION_KEPT = 2000
MARKS_KEPT = 20_000

_PAGE = 10_000
_KILLED_KEPT = 5000
_PATIENCE = 0.1
_CONVERSATION = frozenset(
    {
        "message_sent",
        "model_completed",
        "tool_started",
        "tool_finished",
        "approval_requested",
        "message_dead_letter",
        "agent_created",
        "agent_error",
        "agent_failed",
        "agent_paused",
        "agent_resumed",
        "agent_preempted",
        "agent_killed",
    }
)

Address = tuple[str, str]
"""`("agent", id)`, `("group", name)` or `("topic", name)`."""

WHOLE_TEAM: Address = ("team", "")


class Mark(NamedTuple):
    """Something that an agent did, for the timeline."""

    agent_id: str
    kind: str
    start: float
    end: float
    label: str


def recipient_of(event: AgentEvent) -> Address:
    """Where a `message_sent` went."""
    payload = event.payload
    if payload.get("to_agent_id"):
        return "agent", payload["to_agent_id"]
    group_id = payload.get("group_id")
    return ("group", group_id) if group_id else ("topic", payload["topic"])


class LogIndex:
    """Counts and event numbers. The text stays in the store, so long messages cost no memory."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._reading: asyncio.Task[None] | None = None
        self._start_over()

    def _start_over(self) -> None:
        self.epoch = time.time()
        """When this reading began. What was learnt from an earlier one may no longer be true."""
        self.progress = 0.0
        """How much of the log's first reading is done, from 0 to 1."""
        self.messages = 0
        self.mail: Counter[tuple[str, Address]] = Counter()
        """How many messages each sender sent to each address, in the order of first contact."""
        self.new_mail: Counter[tuple[str, Address]] = Counter()
        """The part of `mail` that came since its reader last cleared this."""
        self.channels: Counter[Address] = Counter()
        """How many messages went to each group and topic."""
        self.roles: dict[str, str] = {}
        self.marks: deque[Mark] = deque(maxlen=MARKS_KEPT)
        self.open_calls: dict[tuple[str, str], Mark] = {}
        self._numbers: dict[Address, deque[int]] = defaultdict(
            lambda: deque(maxlen=CONVERSATION_KEPT)
        )
        self._killed: set[str] = set()
        self._last: AgentEvent | None = None

    async def refresh(self) -> None:
        """Read what is new. A long log goes on being read in the background."""
        if self._reading is None:
            self._reading = asyncio.create_task(self._catch_up())
        reading = self._reading
        await asyncio.wait([reading], timeout=_PATIENCE)
        if reading.done() and reading is self._reading:
            self._reading = None
            reading.result()

    def close(self) -> None:
        """Stop reading."""
        if self._reading is not None:
            self._reading.cancel()

    def numbers(self, addresses: Iterable[Address]) -> list[int]:
        """The numbers of the conversation's latest events that concern any of *addresses*."""
        return sorted({number for each in addresses for number in self._numbers.get(each, ())})

    async def _catch_up(self) -> None:
        client = self._client
        if self._last is not None and await client.events(self._number - 1, 1) != [self._last]:
            # The session was deleted or replaced, or its log was cleaned up past this point.
            self._start_over()
        newest = next((each.payload["number"] for each in await client.events(limit=1)), 0)
        while self._number < newest and (events := await client.events(self._number, _PAGE)):
            for event in events:
                self._add(event)
            self._last = events[-1]
            self.progress = max(self.progress, min(self._number / newest, 1.0))
            await asyncio.sleep(0.005)
        self.progress = 1.0

    @property
    def _number(self) -> int:
        return 0 if self._last is None else int(self._last.payload["number"])

    def _add(self, event: AgentEvent) -> None:
        kind, payload = event.event_type, event.payload
        if kind not in _CONVERSATION:
            return
        agent_id, at, number = event.agent_id or "", event.created_at or 0.0, payload["number"]
        if kind != "model_completed" or payload.get("content"):
            self._numbers[WHOLE_TEAM].append(number)
            self._numbers["agent", agent_id].append(number)
        if kind == "message_sent":
            recipient = recipient_of(event)
            self._numbers[recipient].append(number)
            pair = (agent_id, recipient)
            self.mail[pair] += 1
            self.new_mail[pair] += 1
            if recipient[0] != "agent":
                self.channels[recipient] += 1
            self.messages = payload["seq"]
            self.marks.append(Mark(agent_id, "mail", at, at, "message"))
        elif kind == "model_completed":
            self.marks.append(Mark(agent_id, "model", at - payload["duration"], at, "model call"))
        elif kind == "tool_started":
            started = Mark(agent_id, "tool", at, at, payload["name"])
            self.open_calls[agent_id, payload.get("call_id", "")] = started
        elif kind == "tool_finished":
            self.open_calls.pop((agent_id, payload.get("call_id", "")), None)
            outcome = "error" if payload.get("error") else "tool"
            start = at - payload["duration"]
            self.marks.append(Mark(agent_id, outcome, start, at, payload["name"]))
        elif kind == "agent_error":
            self.marks.append(Mark(agent_id, "error", at, at, payload["type"]))
        elif kind == "agent_created":
            self.roles[agent_id] = payload["role"]
            self._killed.discard(agent_id)
        elif kind == "agent_killed":
            self._killed.add(agent_id)
            if len(self._killed) > _KILLED_KEPT:
                self._forget_killed()

    def _forget_killed(self) -> None:
        killed, self._killed = self._killed, set()
        for agent_id in killed:
            self.roles.pop(agent_id, None)
            self._numbers.pop(("agent", agent_id), None)
        for sender, (kind, name) in list(self.mail):
            if sender in killed or (kind == "agent" and name in killed):
                del self.mail[sender, (kind, name)], self.new_mail[sender, (kind, name)]
        self.open_calls = {
            key: call for key, call in self.open_calls.items() if key[0] not in killed
        }
