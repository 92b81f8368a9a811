"""What a store must also do if its data outlives the process."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pytest

from jianmu_core import MessageStore, SessionOwnedError, open_store
from jianmu_core.stores import COMMAND_PREFIX
from jianmu_testing.contracts.rules import eventually, missing_fixture, rule
from jianmu_testing.contracts.store import StoreContract, assert_whole, commit, step

# The URL may hold a password, so it goes through stdin and not the command line.
_COMMIT_FOR_EVER = """
import asyncio, inspect, itertools
from jianmu_core import open_store
from jianmu_core.stores import Batch

async def main():
    owned = open_store(input()).own("s")
    for number in itertools.count():
        writes = {f"step/{index:03}": b"%d" % number for index in range(40)}
        if inspect.isawaitable(outcome := owned.commit(Batch(["step/"], writes))):
            await outcome
        print(number, flush=True)

asyncio.run(main())
"""


@contextlib.asynccontextmanager
async def _committing_process(url: str) -> AsyncIterator[list[int]]:
    """Run an owner elsewhere, and kill it. The list then has the commits that it had confirmed."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _COMMIT_FOR_EVER, stdin=pipe, stdout=pipe
    )
    assert process.stdin is not None and process.stdout is not None
    confirmed: list[int] = []
    try:
        process.stdin.write(f"{url}\n".encode())
        first = await process.stdout.readline()
        assert first, "another process could not open the store's URL and commit"
        confirmed.append(int(first))
        yield confirmed
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        rest, _ = await process.communicate()
        confirmed += map(int, rest.split())


class DurableStoreContract(StoreContract):
    """`StoreContract`, and the rules of a store that several processes share.

    Give a `store_url` fixture with the URL of a new, empty store. Its plugin must be installed.
    """

    @pytest.fixture
    def store_url(self) -> Any:
        """The URL of the store under test."""
        missing_fixture(self, "store_url")

    @pytest.fixture
    def store(self, store_url: str) -> Iterator[MessageStore]:
        """The store, opened through its plugin."""
        with contextlib.closing(open_store(store_url)) as opened:
            yield opened

    @rule
    async def test_data_outlives_the_store(self, store: MessageStore, store_url: str) -> None:
        """No write is lost when the store is closed and opened again."""
        await commit(store.own("s"), {"key": b"kept"}, wake_at=0)
        store.enqueue("s", f"{COMMAND_PREFIX}1", b"queued")
        store.close()
        with contextlib.closing(open_store(store_url)) as again:
            assert again.sessions_with_work(10) == ["s"]
            assert again.own("s").scan("") == [(f"{COMMAND_PREFIX}1", b"queued"), ("key", b"kept")]

    @rule
    async def test_store_objects_share_sessions(self, store: MessageStore, store_url: str) -> None:
        """A second store object sees the owner and its commits, and its commands reach it."""
        owned, told = store.own("s"), threading.Event()
        owned.watch(told.set, lambda error: None)
        await commit(owned, {"key": b"1"})
        with contextlib.closing(open_store(store_url)) as other:
            assert other.is_owned("s")
            assert other.reader("s").get("key") == b"1"
            with pytest.raises(SessionOwnedError):
                other.own("s")
            with pytest.raises(SessionOwnedError):
                other.delete("s")
            other.enqueue("s", f"{COMMAND_PREFIX}1", b"")
            await eventually(told.is_set, "on_command was not called")
        with pytest.raises(SessionOwnedError):
            store.own("s")

    @rule
    async def test_other_threads_see_whole_commits(self, store: MessageStore) -> None:
        """A commit is applied whole or not at all: no other thread sees a part of a batch."""
        owned, done = store.own("s"), threading.Event()
        await commit(owned, step(0))

        def read() -> None:
            while not done.wait(0.0005):
                assert_whole(store.reader("s").scan("step/"))

        reading = asyncio.ensure_future(asyncio.to_thread(read))
        try:
            for number in range(1, 60):
                await commit(owned, step(number), cleared=["step/"])
                await asyncio.sleep(0)
        finally:
            done.set()
            await reading

    @rule
    async def test_a_killed_owner(self, store: MessageStore, store_url: str) -> None:
        """A commit is applied whole or not at all, and is kept once confirmed, though its process
        is killed. That process's session can then be opened again.
        """
        for _ in range(2):
            async with _committing_process(store_url) as confirmed:
                with pytest.raises(SessionOwnedError):
                    store.own("s")
                for _ in range(20):
                    assert_whole(store.reader("s").scan("step/"))
                    await asyncio.sleep(0.002)
            await eventually(lambda: not store.is_owned("s"), "the session was not set free")
            owned = store.own("s")
            records = owned.scan("step/")
            assert_whole(records)
            assert int(records[0][1]) - confirmed[-1] in (0, 1)
            owned.release()
