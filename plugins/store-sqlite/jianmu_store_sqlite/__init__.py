"""A durable SQLite store and checkpointer for Jianmu."""

from jianmu_store_sqlite.checkpointer import SqliteCheckpointer
from jianmu_store_sqlite.store import SqliteStore

__all__ = ["SqliteCheckpointer", "SqliteStore"]
