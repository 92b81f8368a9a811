"""A PostgreSQL store and checkpointer for Jianmu, for fleets of workers."""

from typing import TYPE_CHECKING

from jianmu_core import lazy_names

if TYPE_CHECKING:
    from jianmu_store_postgres.checkpointer import PostgresCheckpointer
    from jianmu_store_postgres.store import PostgresStore

__all__ = ["PostgresCheckpointer", "PostgresStore"]

_MODULES = {"PostgresCheckpointer": "checkpointer", "PostgresStore": "store"}

__getattr__ = lazy_names(__name__, _MODULES)
