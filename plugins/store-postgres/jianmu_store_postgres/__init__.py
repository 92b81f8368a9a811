"""A PostgreSQL store and checkpointer for Jianmu, for fleets of workers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_store_postgres.checkpointer import PostgresCheckpointer
    from jianmu_store_postgres.store import PostgresStore

__all__ = ["PostgresCheckpointer", "PostgresStore"]

_MODULES = {"PostgresCheckpointer": "checkpointer", "PostgresStore": "store"}


def __getattr__(name: str) -> Any:
    # Every runtime imports this package, and few of them need the driver.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
