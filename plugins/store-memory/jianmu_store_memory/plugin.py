"""Offers the store `memory:`."""

from collections.abc import Callable

from jianmu_core import ConfigError, MessageStore, hookimpl
from jianmu_store_memory.store import MemoryStore


def _open(url: str) -> MessageStore:
    if url.lower() not in ("memory:", "memory://"):
        raise ConfigError(f"The memory store's URL is just 'memory:', not {url!r}.")
    return MemoryStore()


@hookimpl
def jianmu_message_store() -> dict[str, Callable[[str], MessageStore]]:
    return {"memory": _open}
