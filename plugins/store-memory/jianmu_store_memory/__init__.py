"""An in-memory store for Jianmu."""

from jianmu_store_memory.store import InMemoryMessageStore, MemoryStore

__all__ = ["InMemoryMessageStore", "MemoryStore"]
