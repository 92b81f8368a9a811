"""The log: one line of JSON for each event."""

import json
import os
from collections.abc import Collection
from pathlib import Path

from jianmu_core import AgentEvent, SetupError


class JsonLinesSink:
    """Appends each event to *path*, unless its type is in *skip*."""

    def __init__(self, path: Path, skip: Collection[str] = ()) -> None:
        self._path = path
        self._skip = frozenset(skip)

    async def initialize(self) -> None:
        """Refuse to open a team whose log cannot be written, since `handle` cannot refuse."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")
        except OSError as error:
            text = f"The audit log {self._path} cannot be written: {error.strerror}."
            raise SetupError(text) from error

    def handle(self, event: AgentEvent) -> None:
        if event.event_type not in self._skip:
            record = {
                "time": event.created_at,
                "type": event.event_type,
                "agent_id": event.agent_id,
                "payload": event.payload,
            }
            # JSON escapes line breaks and controls, so no message can forge a line of its own.
            self._append(json.dumps(record, default=repr).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        # Opened for each line, so that any number of sessions and processes can share the file,
        # it can be rotated at any time, and a killed process leaves nothing in a buffer.
        with open(self._path, "ab", opener=_private) as file:
            file.write(line)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
