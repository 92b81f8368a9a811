"""The names that a store or checkpointer plugin needs."""

from jianmu_core.contracts.codec import dumps, key_part, loads
from jianmu_core.contracts.records import SortedRecords
from jianmu_core.contracts.stores import (
    COMMAND_PREFIX,
    Batch,
    Changes,
    CheckpointerProtocol,
    MessageStore,
    OwnedSession,
    Readable,
    Record,
    SessionInfo,
    owned_error,
    prefix_end,
)

__all__ = [
    "COMMAND_PREFIX",
    "Batch",
    "Changes",
    "CheckpointerProtocol",
    "MessageStore",
    "OwnedSession",
    "Readable",
    "Record",
    "SessionInfo",
    "SortedRecords",
    "dumps",
    "key_part",
    "loads",
    "owned_error",
    "prefix_end",
]
