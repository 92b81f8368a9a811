"""The outside world: a file that outlives every kill, and that the runtime knows nothing about."""

import asyncio
import json
import os
import time
from typing import NamedTuple

# A kill can cut a write at the edge of a page, and lines of this length never cross one.
_LINE = 256
_PAUSE = 0.001


class Entry(NamedTuple):
    life: int
    kind: str
    key: str
    token: str


def read(path):
    return [Entry(*json.loads(line)) for line in path.read_bytes().splitlines()]


class Ledger:
    """One process's handle. Each action takes time, so a kill can fall before or after it."""

    def __init__(self, path, life, on_entry):
        self._path, self._life, self._on_entry = path, life, on_entry
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def note(self, kind, key="", token=""):
        line = json.dumps([self._life, kind, key, token]).ljust(_LINE - 1) + "\n"
        assert os.write(self._file, line.encode()) == _LINE
        self._on_entry()

    def close(self):
        os.close(self._file)

    def has_paid(self, key):
        return any((entry.kind, entry.key) == ("pay", key) for entry in read(self._path))

    def pay(self, key):
        """Must never happen twice. It is sync, so it runs in a thread."""
        time.sleep(_PAUSE)
        self.note("pay", key)
        time.sleep(_PAUSE)
        return key

    async def fetch(self, key, idempotency_key):
        """May happen again if it was cut off, with the same idempotency key."""
        await asyncio.sleep(_PAUSE)
        self.note("fetch", key, idempotency_key)
        await asyncio.sleep(_PAUSE)
        return key

    async def think(self, key):
        """A model call, which may happen again only if its response was never recorded."""
        self.note("think", key)
        await asyncio.sleep(_PAUSE)
        return key
