"""Reading a session's records without owning it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from jianmu_core.contracts.checks import check_redeliverable
from jianmu_core.contracts.codec import from_json, key_part, loads
from jianmu_core.contracts.errors import unknown_name
from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.explain import Explanation
from jianmu_core.contracts.messages import USER, DeadLetter
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import AgentProfile, AgentStatus
from jianmu_core.contracts.stores import COMMAND_PREFIX, MessageStore, Readable
from jianmu_core.contracts.tools import Approval
from jianmu_core.storage import layout
from jianmu_core.storage.eventlog import read_events
from jianmu_core.storage.migration import Migrating
from jianmu_core.storage.profiles import profile_from_json
from jianmu_core.storage.snapshots import Trial, export
from jianmu_core.storage.tables import APPROVAL_FORMS, DEAD_LETTER_FORMS, read_rows
from jianmu_core.tree.position import STATUS_OF_LETTER
from jianmu_core.tree.state.values import HISTORY, StateValues

T = TypeVar("T")

_CREATIONS = ("spawn", "start", "run")
_DECISIONS = ("approve", "deny", "resolve")


@dataclass(slots=True)
class AgentInfo:
    """One agent, as last committed. `usage` includes its descendants'."""

    profile: AgentProfile
    status: AgentStatus
    attached_to: str | None
    mail: int
    runs: int
    usage: Usage
    groups: list[str]
    topics: list[str]
    error: str | None


@dataclass(slots=True)
class NodeInfo:
    """One node of a stored tree. `status` is the name of a py_trees `Status`."""

    name: str
    kind: str
    status: str
    children: list[NodeInfo]


async def call_store(store: MessageStore, function: Callable[..., T], *args: Any) -> T:
    """Call a blocking method of *store*, in a thread if it waits for the network."""
    return await asyncio.to_thread(function, *args) if store.remote else function(*args)


async def read_session(
    store: MessageStore, session_id: str, read: Callable[..., T], *args: Any
) -> T:
    """Call `read(view, *args)` with a `SessionView` of a session."""
    return await call_store(
        store, lambda: read(SessionView(store.reader(session_id), session_id), *args)
    )


class SessionView:
    """Blocking reads of what is committed."""

    def __init__(self, records: Readable, session_id: str) -> None:
        meta = layout.read_meta(records, session_id)
        if meta is not None and meta["format"] != layout.FORMAT:
            records = Migrating(Trial(records), meta["format"])
        self.records = records
        self._session_id = session_id

    def _json(self, prefix: str) -> list[Any]:
        return [loads(raw) for _, raw in self.records.scan(prefix)]

    def _record(self, prefix: str, agent_id: str) -> Any:
        raw = self.records.get(prefix + key_part(agent_id))
        if raw is None:
            known = (
                loads(each)["id"] for _, each in self.records.scan(layout.PROFILES, limit=1000)
            )
            raise unknown_name("agent", agent_id, known)
        return loads(raw)

    def agent(self, agent_id: str) -> AgentInfo:
        """One agent."""
        return _info(self._record(layout.PROFILES, agent_id), self._record(layout.AGENTS, agent_id))

    def agents(self) -> list[AgentInfo]:
        """Every agent, oldest first."""
        profiles = sorted(self._json(layout.PROFILES), key=lambda each: each["number"])
        records = {record["id"]: record for record in self._json(layout.AGENTS)}
        return [_info(each, records[each["id"]]) for each in profiles if each["id"] in records]

    def tree(self, agent_id: str) -> NodeInfo:
        """An agent's tree, with each node's status."""
        record = self._record(layout.AGENTS, agent_id)
        shape = loads(self.records.get(layout.data_prefix(agent_id) + "shape") or b"")["nodes"]
        letters = record.get("position", {}).get("statuses") or "-" * len(shape)
        remaining = zip(shape, letters, strict=False)

        def build() -> NodeInfo:
            (kind, name, children), letter = next(remaining)
            status = STATUS_OF_LETTER[letter].name
            return NodeInfo(name, kind, status, [build() for _ in range(children)])

        return build()

    def state(self, agent_id: str) -> dict[str, Any]:
        """An agent's state."""
        profile = self._record(layout.PROFILES, agent_id)
        seeded = {"agent_id": agent_id, "role": profile["role"], "task": profile["task"]}
        values = StateValues({**seeded, "session_id": self._session_id})
        values.load(self.records.scan(f"{layout.data_prefix(agent_id)}state/"))
        return values.values

    def history(self, agent_id: str, last: int | None) -> list[Any]:
        """An agent's `state["messages"]`, or its *last* items."""
        self._record(layout.PROFILES, agent_id)
        prefix = f"{layout.data_prefix(agent_id)}state/{HISTORY}/"
        values = StateValues({})
        values.load(reversed(self.records.scan(prefix, limit=last, reverse=True)))
        return list(values.values.get(HISTORY, ()))[-(last or 0) :]

    def streaming(self) -> dict[str, str]:
        """The text so far of the model calls in flight, by agent."""
        return read_rows(self.records.scan("streaming/"))

    def queued(self) -> list[tuple[str, dict[str, Any]]]:
        """The name and arguments of each command that no owner has applied, oldest first."""
        return [(name, from_json(arguments)) for name, arguments in self._json(COMMAND_PREFIX)]

    def _queued(self, names: tuple[str, ...], argument: str) -> set[str]:
        return {arguments[argument] for name, arguments in self.queued() if name in names}

    def approvals(self) -> dict[str, Approval]:
        """The undecided calls by id, oldest first."""
        decided = self._queued(_DECISIONS, "approval_id")
        rows = read_rows(self.records.scan("approval/"), APPROVAL_FORMS)
        return {name: row for name, row in rows.items() if name not in decided}

    def dead_letters(self) -> dict[str, DeadLetter]:
        """The dead letters by id, oldest first."""
        redelivered = self._queued(("redeliver",), "letter_id")
        rows = read_rows(self.records.scan("dead/"), DEAD_LETTER_FORMS)
        return {name: row for name, row in rows.items() if name not in redelivered}

    def explain(self, owned: bool) -> Explanation:
        """Who waits at which node for what."""
        return Explanation.of(self._json(layout.AGENTS), self.approvals(), owned)

    def has_mail_for_user(self) -> bool:
        """Whether a message waits for `receive`."""
        return bool(self.records.scan(layout.data_prefix(USER) + "mail/", limit=1))

    def unfinished(self) -> list[str]:
        """The agents that `run` started, and whose work goes on."""
        return list(read_rows(self.records.scan("job/")))

    def ask_keys(self) -> list[str]:
        """The dedupe keys of asks, oldest first."""
        rows = read_rows(self.records.scan("dedupe/"))
        asks = sorted((first[0], key) for key, first in rows.items() if key.startswith("ask "))
        return [key.removeprefix("ask ") for _, key in asks]

    def events(self, after: int | None, limit: int) -> list[AgentEvent]:
        """Logged events above the number *after*, or else the newest ones."""
        return read_events(self.records, self._session_id, after, limit)

    def snapshot(self) -> dict[str, Any]:
        """The whole session as JSON data."""
        return export(self._session_id, self.records.scan(""))

    def row(self, table: str, name: str) -> Any:
        """One row of a table, or None."""
        raw = self.records.get(f"{table}/{key_part(name)}")
        return None if raw is None else loads(raw)[2]

    def check_command(self, name: str, arguments: dict[str, Any]) -> None:
        """Refuse now a command that the next owner would refuse with nobody to tell."""
        if "letter_id" in arguments:
            self._check_redelivery(**arguments)
        elif "approval_id" in arguments:
            if arguments["approval_id"] not in (waiting := self.approvals()):
                raise unknown_name("waiting approval", arguments["approval_id"], waiting)
        elif "agent_id" in arguments and name not in _CREATIONS:
            self.check_recipient(arguments["agent_id"])

    def _check_redelivery(self, letter_id: str, to_agent_id: str | None) -> None:
        if letter_id not in (letters := self.dead_letters()):
            raise unknown_name("dead letter", letter_id, letters)
        target = to_agent_id or letters[letter_id].agent_id
        if target != USER and target not in self._queued(("preempt", *_CREATIONS), "agent_id"):
            check_redeliverable(target, self.agent(target).status)

    def check_recipient(self, agent_id: str) -> None:
        """Refuse an id that no agent has, had or is about to have."""
        expected = self._queued(_CREATIONS, "agent_id")
        if agent_id not in expected and self.records.get("killed/" + key_part(agent_id)) is None:
            self._record(layout.PROFILES, agent_id)


def _info(profile: dict[str, Any], record: dict[str, Any]) -> AgentInfo:
    return AgentInfo(
        profile_from_json(profile),
        AgentStatus(record["status"]),
        record.get("attached_to"),
        record.get("mail", 0),
        record.get("run", 0),
        Usage(*record.get("usage", ())),
        profile["groups"],
        profile["topics"],
        record["error"][1] if "error" in record else None,
    )
