"""Snapshots in PostgreSQL, which may be in the store's own schema."""

from __future__ import annotations

from typing import Any

from jianmu_core import ConfigError
from jianmu_core.stores import dumps, key_part, loads
from jianmu_store_postgres.plugin import DEFAULT_KEEP
from jianmu_store_postgres.schema import open_database

# The DELETE does not see the row that the same statement inserts, so it keeps one fewer.
_SAVE = """
WITH saved AS (INSERT INTO checkpoints (thread, data) VALUES ($1, $2))
DELETE FROM checkpoints WHERE thread = $1
AND id <= (SELECT id FROM checkpoints WHERE thread = $1 ORDER BY id DESC LIMIT 1 OFFSET $3)
"""


class PostgresCheckpointer:
    """Keeps the newest *keep* snapshots of each thread."""

    def __init__(self, url: str, keep: int = DEFAULT_KEEP) -> None:
        if keep < 1:
            raise ConfigError(f"keep must be 1 or more, not {keep}.")
        self._pool = open_database(url)
        self._keep = keep

    def save_checkpoint(self, thread_id: str, checkpoint: dict[str, Any]) -> None:
        """Store *checkpoint* as the newest of its thread."""
        self._pool.query(_SAVE, key_part(thread_id), dumps(checkpoint), self._keep - 1)

    def get_checkpoint(self, thread_id: str) -> dict[str, Any] | None:
        """The newest checkpoint of the thread, or None."""
        return next(iter(self.history(thread_id, 1)), None)

    def history(self, thread_id: str, limit: int | None = None) -> list[dict[str, Any]]:
        """The thread's kept checkpoints, newest first."""
        rows = self._pool.query(
            "SELECT data FROM checkpoints WHERE thread = $1 ORDER BY id DESC LIMIT $2",
            key_part(thread_id),
            limit,
        )
        return [loads(data) for (data,) in rows]

    def close(self) -> None:
        """Close the connections."""
        self._pool.close()
