"""The keys of a session's records, and the version of their format.

meta                            counters, and the format
profile/AGENT                   who the agent is, and its groups and topics
agent/AGENT                     where it is: status, tree position, mail in hand, spend
active/AGENT                    present while it has work or a timer, so opening can find it
data/AGENT/shape                its tree's nodes
data/AGENT/state/KEY/[ITEM]     its state
data/AGENT/mail/SEQ             mail that it has not finished handling
data/AGENT/call/NODE/CALL       the ctx calls of a node that has not returned
event/BLOCK/NUMBER              the event log
TABLE/NAME                      rows of the tables that `Tables` lists
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from jianmu_core.contracts.codec import key_part, loads
from jianmu_core.contracts.errors import FormatError
from jianmu_core.contracts.stores import Readable, Record
from jianmu_core.storage import format_1

FORMAT = 2

META = "meta"
PROFILES = "profile/"
AGENTS = "agent/"
ACTIVE = "active/"
EVENTS = "event/"

Migration = Callable[[Iterable[Record]], Iterable[Record]]
MIGRATIONS: dict[int, Migration] = {1: format_1.upgraded}
"""For each older format, the function that rewrites all of a session's records to the next."""


def data_prefix(agent_id: str) -> str:
    """The prefix of an agent's shape, state, mail and calls."""
    return f"data/{key_part(agent_id)}/"


def read_meta(records: Readable, session_id: str) -> dict[str, Any] | None:
    """A session's counters, or None if it is new."""
    raw = records.get(META)
    if raw is None:
        return None
    meta: dict[str, Any] = loads(raw)
    check_format(meta.get("format"), f"Session {session_id!r}")
    return meta


def check_format(found: object, what: str) -> None:
    """Refuse a format that this release cannot read or migrate."""
    if found == FORMAT or (type(found) is int and found in MIGRATIONS):
        return
    if type(found) is int and found > FORMAT:
        raise FormatError(
            f"{what} uses format {found}, but this Jianmu reads formats up to {FORMAT}. "
            "Upgrade jianmu-core."
        )
    raise FormatError(f"{what} is in no format that Jianmu has written (found {found!r}).")
