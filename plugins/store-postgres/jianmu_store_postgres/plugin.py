"""Offers `postgresql://...` as a store and as a checkpointer."""

from collections.abc import Callable

from jianmu_core import CheckpointerProtocol, MessageStore, hookimpl

SCHEMES = ("postgresql", "postgres")
DEFAULT_KEEP = 10


def _store(url: str) -> MessageStore:
    from jianmu_store_postgres.store import PostgresStore

    return PostgresStore(url)


def _checkpointer(url: str, keep: int = DEFAULT_KEEP) -> CheckpointerProtocol:
    from jianmu_store_postgres.checkpointer import PostgresCheckpointer

    return PostgresCheckpointer(url, keep)


@hookimpl
def jianmu_message_store() -> dict[str, Callable[[str], MessageStore]]:
    return dict.fromkeys(SCHEMES, _store)


@hookimpl
def jianmu_checkpointer() -> dict[str, Callable[..., CheckpointerProtocol]]:
    return dict.fromkeys(SCHEMES, _checkpointer)
