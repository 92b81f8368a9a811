"""Snapshots in a SQLite file, which may be the store's own."""

from __future__ import annotations

import os
import sqlite3
from typing import Any

from jianmu_core import ConfigError
from jianmu_core.stores import dumps, key_part, loads
from jianmu_store_sqlite.database import Database

DEFAULT_KEEP = 10
_NEWEST = "FROM checkpoints WHERE thread = ? ORDER BY id DESC LIMIT ?"


class SqliteCheckpointer:
    """Keeps the newest *keep* snapshots of each thread."""

    def __init__(self, path: str | os.PathLike[str], keep: int = DEFAULT_KEEP) -> None:
        if keep < 1:
            raise ConfigError(f"keep must be 1 or more, not {keep}.")
        self._database = Database(path)
        self.path = self._database.path
        self._keep = keep

    def save_checkpoint(self, thread_id: str, checkpoint: dict[str, Any]) -> None:
        """Store *checkpoint* as the newest of its thread."""
        thread, data = key_part(thread_id), dumps(checkpoint)

        def insert(connection: sqlite3.Connection) -> None:
            connection.execute(
                "INSERT INTO checkpoints (thread, data) VALUES (?, ?)", (thread, data)
            )
            connection.execute(
                f"DELETE FROM checkpoints WHERE thread = ? AND id NOT IN (SELECT id {_NEWEST})",
                (thread, thread, self._keep),
            )

        self._database.write(insert)

    def get_checkpoint(self, thread_id: str) -> dict[str, Any] | None:
        """The newest checkpoint of the thread, or None."""
        return next(iter(self.history(thread_id, 1)), None)

    def history(self, thread_id: str, limit: int | None = None) -> list[dict[str, Any]]:
        """The thread's kept checkpoints, newest first."""
        rows = self._database.query(
            f"SELECT data {_NEWEST}", key_part(thread_id), -1 if limit is None else limit
        )
        return [loads(data) for (data,) in rows]

    def close(self) -> None:
        """Close the file."""
        self._database.close()
