"""The store contract.

A store keeps, for each session, an ordered map from ASCII keys to bytes. It lets one runtime at a
time own a session, and applies each batch of that owner whole or not at all. What the records
mean is the kernel's business, so every store keeps the same promises.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from jianmu_core.contracts.errors import ConfigError, SessionOwnedError

Record = tuple[str, bytes]

COMMAND_PREFIX = "command/"
"""The keys that processes other than the owner may write, through `MessageStore.enqueue`."""


@dataclass(slots=True)
class Batch:
    """The changes of one commit. Applying a batch twice is the same as applying it once."""

    cleared: list[str] = field(default_factory=list)
    """Prefixes whose records are deleted, before any write is applied."""
    writes: dict[str, bytes | None] = field(default_factory=dict)
    """New values. None deletes the key."""
    wake_at: float | None = None
    """The Unix time at which the session next has work: 0 for now, None for never."""

    def drain(self) -> Batch:
        """A finished batch is its own source of `Changes`."""
        return self


class Changes(Protocol):
    """What changed in a session. Encoding it costs nothing until it is drained."""

    def drain(self) -> Batch:
        """Everything that changed since the last drain that was committed."""


@dataclass(slots=True)
class SessionInfo:
    """One line of a store's list of sessions."""

    id: str
    updated_at: float
    owned: bool
    wake_at: float | None


class Readable(Protocol):
    """Committed records of one session. Reads block, and may come from any thread."""

    def get(self, key: str) -> bytes | None:
        """One record's value."""

    def scan(
        self, prefix: str, *, after: str = "", limit: int | None = None, reverse: bool = False
    ) -> list[Record]:
        """The records under *prefix* whose key is above *after*, as of one moment.

        They come in key order, or with *reverse* from the last one down.
        """


class OwnedSession(Readable, Protocol):
    """The one handle through which a session can be changed."""

    def commit(self, changes: Changes) -> Awaitable[None] | None:
        """Drain *changes* and apply the batch atomically. Called on the event loop.

        Return None if that is done, or else an awaitable that ends when it is durable. The
        kernel has one commit in flight for each session, and retries one that raises, unless
        it raises `OwnershipLostError`.

        A store whose data dies with the process may keep *changes* and drain it only when the
        session is next read by others or owned again.
        """

    def watch(self, on_command: Callable[[], None], on_lost: Callable[[Exception], None]) -> None:
        """Ask to be called, from any thread, when a command is queued or ownership is lost."""

    def release(self) -> None:
        """Give the session up. Later commits raise `OwnershipLostError`."""


class MessageStore(Protocol):
    """Keeps sessions. One store object serves any number of runtimes and threads."""

    @property
    def remote(self) -> bool:
        """Whether calls cross a network, so that async callers should make them in a thread."""

    def own(self, session_id: str) -> OwnedSession:
        """Take a session, creating it if need be, or raise `SessionOwnedError`."""

    def reader(self, session_id: str) -> Readable:
        """Read a session without owning it. One that does not exist has no records."""

    def enqueue(self, session_id: str, key: str, value: bytes) -> None:
        """Durably write one record under `COMMAND_PREFIX`, and tell the session's owner."""

    def sessions(self) -> list[SessionInfo]:
        """All sessions, the most recently changed first."""

    def is_owned(self, session_id: str) -> bool:
        """Whether a living runtime owns the session."""

    def sessions_with_work(self, limit: int) -> list[str]:
        """Sessions with no owner that have a queued command, or whose `wake_at` has come."""

    def delete(self, session_id: str) -> None:
        """Delete a session whole, or raise `SessionOwnedError`."""

    def close(self) -> None:
        """Release every session and connection."""


class CheckpointerProtocol(Protocol):
    """Keeps snapshots. Its methods may block, or be async."""

    def save_checkpoint(self, thread_id: str, checkpoint: dict[str, Any]) -> Any:
        """Store *checkpoint* as the newest of its thread, whole or not at all."""

    def get_checkpoint(self, thread_id: str) -> Any:
        """The newest checkpoint of the thread, or None."""


def prefix_end(prefix: str) -> str:
    """A string above every key that starts with *prefix*, for range queries."""
    return prefix + "\x7f"


def owned_error(session_id: str) -> SessionOwnedError:
    """The error for opening or deleting a session that has an owner."""
    return SessionOwnedError(
        f"Session {session_id!r} is open in another runtime. Close that one, use another "
        "session, or reach this one with connect()."
    )


EnvelopeStoreProtocol = MessageStore


def checked_store(store: Any) -> MessageStore:
    """Refuse an object that is not a store, and name what it lacks."""
    if missing := [
        name for name in vars(MessageStore) if name[0] != "_" and not hasattr(store, name)
    ]:
        raise ConfigError(
            f"store must be a URL, such as 'sqlite:///team.db', or a MessageStore. This "
            f"{type(store).__name__} lacks {', '.join(missing)}."
        )
    return store  # type: ignore[no-any-return]
