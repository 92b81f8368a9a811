"""A snapshot is a session's records, regrouped by agent as one JSON document."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from jianmu_core.contracts.codec import dumps, key_part, loads
from jianmu_core.contracts.errors import FormatError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.stores import (
    COMMAND_PREFIX,
    Batch,
    Changes,
    Readable,
    Record,
)
from jianmu_core.storage import layout
from jianmu_core.storage.migration import upgraded

SNAPSHOT_VERSION = 1
"""The version of the document's outline. `format` in it is the version of its records."""

# Other processes' commands belong to the place where the session lives, not to its content.
_NOT_EXPORTED = (COMMAND_PREFIX, "accepted/", "result/", "streaming/")
_SEEDED = ("agent_id", "role", "task")


def export(session_id: str, records: Iterable[Record]) -> dict[str, Any]:
    """Make a snapshot of records that were read as of one moment."""
    rest = {key: loads(raw) for key, raw in records if not key.startswith(_NOT_EXPORTED)}
    states: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in [key for key in rest if key.startswith("data/") and key.split("/")[2] == "state"]:
        state_key, value = rest.pop(key)
        state = states[key.split("/")[1]]
        if key.endswith("/"):
            state[state_key] = value
        else:
            state.setdefault(state_key, []).append(value)
    hosts = []
    for key in [key for key in rest if key.startswith(layout.PROFILES)]:
        name = key.removeprefix(layout.PROFILES)
        profile, record = rest.pop(key), rest.pop(layout.AGENTS + name)
        seeded = dict(zip(_SEEDED, (profile["id"], profile["role"], profile["task"]), strict=True))
        hosts.append(
            {
                "profile": profile,
                "number": profile.pop("number"),
                "state": seeded | states[name],
                "mailbox_cursor_seq": _last_received(states[name]),
                "groups": profile.pop("groups"),
                "topics": profile.pop("topics"),
                "attached_to": record.get("attached_to"),
                "paused": record.get("paused", False),
                "auto_mode": record.get("auto_mode", False),
                "record": record,
            }
        )
    hosts.sort(key=lambda host: host["number"])
    meta = rest.setdefault(layout.META, {"format": layout.FORMAT})
    return {
        "version": SNAPSHOT_VERSION,
        "format": meta["format"],
        "session_id": session_id,
        "hosts": hosts,
        "message_store": rest,
    }


def _last_received(state: dict[str, Any]) -> int:
    history = state.get("messages") or []
    messages = (
        each["v"] for each in history if isinstance(each, dict) and each.get("$") == "message"
    )
    return max((message.get("seq", 0) for message in messages), default=0)


def records_of(snapshot: Any) -> dict[str, bytes]:
    """The records in a snapshot, in the current format. A damaged or newer one is refused."""
    if not isinstance(snapshot, dict) or "version" not in snapshot:
        raise FormatError("This is not a Jianmu snapshot: it has no version.")
    if snapshot["version"] != SNAPSHOT_VERSION:
        raise FormatError(
            f"The snapshot has version {snapshot['version']!r}, but this Jianmu reads version "
            f"{SNAPSHOT_VERSION}. If a newer Jianmu wrote it, upgrade jianmu-core."
        )
    layout.check_format(snapshot.get("format"), "The snapshot")
    try:
        records = {key: dumps(data) for key, data in snapshot["message_store"].items()}
        if not all(key.isascii() and key.isprintable() for key in records):
            raise ValueError("a record has an impossible key")
        for host in snapshot["hosts"]:
            name = key_part(host["profile"]["id"])
            # Snapshots from 0.1.0 have the number inside the profile.
            beside = {key: host[key] for key in ("number", "groups", "topics") if key in host}
            records[layout.PROFILES + name] = dumps(host["profile"] | beside)
            records[layout.AGENTS + name] = dumps(_edited_record(host, records))
            for key, value in host["state"].items():
                records[f"data/{name}/state/{key_part(key)}/"] = dumps([key, value])
        if loads(records[layout.META]).get("agents", 0) != len(snapshot["hosts"]):
            raise ValueError("agents are missing from it")
        return upgraded(sorted(records.items()), snapshot["format"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"The snapshot is damaged: {describe_error(error)}") from error


def _edited_record(host: dict[str, Any], records: dict[str, bytes]) -> dict[str, Any]:
    """An agent's record, with any change that was made to the fields beside it."""
    record, name = dict(host["record"]), key_part(host["profile"]["id"])
    if host["paused"] != record.get("paused", False):
        record["paused"] = host["paused"]
    if host["auto_mode"] != record.get("auto_mode", False):
        record["started_by_hand"], record["kept_manual"] = host["auto_mode"], not host["auto_mode"]
    if (parent := host["attached_to"]) != record.get("attached_to"):
        records.pop(f"children/{key_part(record.get('attached_to') or '')}/{name}", None)
        if parent is not None:
            records[f"children/{key_part(parent)}/{name}"] = dumps([0, record["id"], None])
        record["attached_to"] = parent
    if record == host["record"]:
        return record
    if record["status"] in ("paused", "running", "idle", "created"):
        at_rest = "idle" if record.get("run") else "created"
        record["status"] = (
            "paused" if host["paused"] else "running" if record.get("running") else at_rest
        )
    # Loading the agent works out when it has work.
    records[layout.ACTIVE + name] = dumps([record["id"], 0, None, 0, parent])
    return {key: value for key, value in record.items() if value is not False and value is not None}


def replacing(stored: Readable, records: dict[str, bytes]) -> Batch:
    """The batch that puts *records* in place of the session's own."""
    old = (key for key, _ in stored.scan("") if not key.startswith(COMMAND_PREFIX))
    # Event numbers keep rising, so that a reader's place in the log stays good.
    meta, logged = loads(records[layout.META]), loads(stored.get(layout.META) or b"{}")
    meta["events"] = max(meta.get("events", 0), logged.get("events", 0))
    return Batch([], {**dict.fromkeys(old), **records, layout.META: dumps(meta)}, wake_at=0)


class Trial:
    """Records as a session that can be loaded, but never changed."""

    def __init__(self, records: Readable) -> None:
        self.get, self.scan = records.get, records.scan

    def commit(self, changes: Changes) -> None:
        """What happens on trial stays in memory."""

    def watch(self, on_command: Callable[[], None], on_lost: Callable[[Exception], None]) -> None:
        """It takes no commands."""

    def release(self) -> None:
        """It was never owned."""
