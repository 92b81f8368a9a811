"""What every message store must do."""

from __future__ import annotations

import asyncio
import random
import threading
import time
from collections.abc import Iterable
from typing import Any

import pytest

from jianmu_core import (
    AgentProfile,
    AgentTeam,
    MessageStore,
    OwnershipLostError,
    RunContext,
    SessionOwnedError,
    StateManager,
    connect,
    role,
)
from jianmu_core.stores import COMMAND_PREFIX, Batch, OwnedSession, Record, SortedRecords
from jianmu_testing.contracts.rules import (
    AWKWARD_TEXT,
    eventually,
    missing_fixture,
    rule,
    settled,
)

# Keys that a locale's collation, LIKE, a glob or a file system would order or match differently.
AWKWARD_KEYS = ("a", "a b", "a%", "a-b", "a.b", "a/", "a/b", "aB", "a\\", "a_", "ab", "a~", "B")


async def commit(
    owned: OwnedSession,
    writes: dict[str, bytes | None],
    cleared: Iterable[str] = (),
    wake_at: float | None = None,
) -> None:
    """Commit one batch, and wait until it is durable."""
    await settled(owned.commit(Batch(list(cleared), dict(writes), wake_at)))


def step(number: int, width: int = 40) -> dict[str, bytes | None]:
    """A batch in which every record has the same value, so that a torn one shows."""
    return {f"step/{index:03}": b"%d" % number for index in range(width)}


def assert_whole(records: list[Record], width: int = 40) -> None:
    """Fail unless *records* are exactly those of one `step`."""
    steps = sorted({int(value) for _, value in records})
    assert (len(records), len(steps)) == (width, 1), (
        f"a reader saw {len(records)} of {width} records, from the commits {steps}"
    )


class _Journal:
    """Changes as the kernel hands them over: one object, drained again and again."""

    def __init__(self) -> None:
        self.writes: dict[str, bytes | None] = {}

    def drain(self) -> Batch:
        writes, self.writes = self.writes, {}
        return Batch(writes=writes)


@role(name="collector", trigger="message")
def _collector(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    assert ctx.message is not None
    state.append("seen", ctx.message.content)
    ctx.reply(state.get("seen"))


@role(name="boss")
async def _boss(profile: AgentProfile, state: StateManager, ctx: RunContext) -> dict[str, Any]:
    worker = ctx.spawn("collector")
    await ctx.ask("before", to_agent_id=worker)
    await ctx.effect(str, "checked", needs_approval=True)
    return {"output": (await ctx.ask("after", to_agent_id=worker)).content}


class StoreContract:
    """The rules of a `MessageStore`. Give a `store` fixture that yields a new, empty one."""

    @pytest.fixture
    def store(self) -> Any:
        """The store under test."""
        missing_fixture(self, "store")

    @rule
    async def test_no_write_is_lost(self, store: MessageStore) -> None:
        """No write is lost: what was committed is there for readers and for the next owner."""
        owned = store.own("s")
        expected = [(f"key/{number:03}", b"%d" % number) for number in range(60)]
        for key, value in expected:
            await commit(owned, {key: value})
        assert [(key, owned.get(key)) for key, _ in expected] == expected
        assert dict(store.reader("s").scan("")) == dict(expected)
        owned.release()
        assert dict(store.own("s").scan("")) == dict(expected)

    @rule
    async def test_changes_are_drained(self, store: MessageStore) -> None:
        """No write is lost when each commit is given the same `Changes` object."""
        owned, journal = store.own("s"), _Journal()
        for key in "abc":
            journal.writes[key] = b"1"
            await settled(owned.commit(journal))
        owned.release()
        assert dict(store.own("s").scan("")) == {"a": b"1", "b": b"1", "c": b"1"}

    @rule
    async def test_commits_apply_in_order(self, store: MessageStore) -> None:
        """Commits apply in the order in which they were made: the last write of a key wins."""
        owned = store.own("s")
        for number in range(20):
            await commit(owned, {"key": b"%d" % number})
            assert store.reader("s").get("key") == b"%d" % number
        await commit(owned, {"key": None, "never written": None})
        assert owned.get("key") is None
        assert owned.scan("") == []

    @rule
    async def test_a_commit_is_whole(self, store: MessageStore) -> None:
        """A commit is applied whole or not at all: no reader ever sees a part of a batch."""
        owned, reader = store.own("s"), store.reader("s")
        await commit(owned, step(0))
        assert_whole(reader.scan("step/"))
        for number in range(1, 20):
            committing = asyncio.ensure_future(commit(owned, step(number), cleared=["step/"]))
            while not committing.done():
                await asyncio.sleep(0)
                assert_whole(reader.scan("step/"))
            await committing
        await commit(owned, {f"wide/{index:05}": b"" for index in range(40_000)})
        assert len(reader.scan("wide/")) == 40_000

    @rule
    async def test_a_scan_is_in_key_order(self, store: MessageStore) -> None:
        """A scan gives records in the byte order of their keys, or with `reverse` backwards."""
        owned = store.own("s")
        for key in random.Random(0).sample(AWKWARD_KEYS, len(AWKWARD_KEYS)):
            await commit(owned, {key: b""})
        for records in (owned, store.reader("s")):
            assert [key for key, _ in records.scan("")] == sorted(AWKWARD_KEYS)
            assert [key for key, _ in records.scan("", reverse=True)] == sorted(AWKWARD_KEYS)[::-1]

    @rule
    async def test_a_scan_keeps_to_its_range(self, store: MessageStore) -> None:
        """A scan takes its prefix literally, skips keys up to `after`, and stops at `limit`."""
        owned = store.own("s")
        await commit(owned, dict.fromkeys(AWKWARD_KEYS, b""))

        def keys(prefix: str, **options: Any) -> list[str]:
            return [key for key, _ in owned.scan(prefix, **options)]

        for prefix in AWKWARD_KEYS:
            assert keys(prefix) == sorted(key for key in AWKWARD_KEYS if key.startswith(prefix))
        assert keys("a/", after="a/") == ["a/b"]
        assert keys("a/", after="B") == ["a/", "a/b"]
        assert keys("a/", after="b") == []
        assert keys("a", limit=2) == ["a", "a b"]
        assert keys("a", limit=0) == []
        assert keys("a", limit=1, reverse=True) == ["a~"]
        assert keys("a", after="a_", reverse=True) == ["a~", "ab"]

    @rule
    async def test_prefixes_are_cleared_before_writes(self, store: MessageStore) -> None:
        """A batch clears its prefixes first, and so can be applied twice with the same result."""
        owned = store.own("s")
        await commit(owned, {"a_/1": b"old", "a_/2": b"old", "ab/1": b"kept", "a_": b"kept"})
        for _ in range(2):
            await commit(owned, {"a_/2": b"new"}, cleared=["a_/"])
            assert dict(owned.scan("")) == {"a_": b"kept", "a_/2": b"new", "ab/1": b"kept"}

    @rule
    async def test_values_come_back_unchanged(self, store: MessageStore) -> None:
        """A value is any bytes, from none to over 32 MB, and a key is up to 1,000 characters."""
        owned = store.own("s")
        values = {"empty": b"", "binary": bytes(range(256)), "k" * 1000: b"long key"}
        large = bytes(range(256)) * (33 * 4096)
        await commit(owned, {**values, "large": large})
        assert {key: owned.get(key) for key in values} == values
        assert all(type(value) is bytes for _, value in owned.scan("binary"))
        is_unchanged = owned.get("large") == large
        assert is_unchanged, "a value of 33 MB came back changed"

    @rule
    async def test_random_batches(self, store: MessageStore) -> None:
        """Any series of batches leaves the records that it leaves in `SortedRecords`."""
        chance, model, owned = random.Random(1), SortedRecords(), store.own("s")
        for number in range(80):
            keys = chance.sample(AWKWARD_KEYS, chance.randrange(6))
            writes = {key: None if chance.random() < 0.3 else b"%d" % number for key in keys}
            cleared = chance.sample(AWKWARD_KEYS, chance.randrange(2))
            model.apply(Batch(cleared, writes))
            await commit(owned, writes, cleared)
            if chance.random() < 0.1:
                owned.release()
                owned = store.own("s")
            assert owned.scan("") == model.scan(""), f"after batch {number}"

    @rule
    async def test_sessions_are_apart(self, store: MessageStore) -> None:
        """Sessions share nothing, whatever printable text their names are."""
        names = ["a", "A", "a ", "a/b", "../a", "a%", "a'; --", "建木", "é" * 200]
        sessions = {name: store.own(name) for name in names}
        await asyncio.gather(*(commit(sessions[name], {"name": name.encode()}) for name in names))
        await commit(sessions["a"], {"other": b""}, cleared=["name"])
        for name in names[1:]:
            assert store.reader(name).scan("") == [("name", name.encode())]
        assert sorted(info.id for info in store.sessions()) == sorted(names)

    @rule
    async def test_reading_creates_nothing(self, store: MessageStore) -> None:
        """A session that does not exist has no records, and reading does not create it."""
        reader = store.reader("s")
        assert (reader.get("key"), reader.scan(""), store.is_owned("s")) == (None, [], False)
        assert store.sessions() == []
        await commit(store.own("s"), {"key": b"1"})
        assert reader.get("key") == b"1"

    @rule
    async def test_a_session_has_one_owner(self, store: MessageStore) -> None:
        """A session has one owner at a time, even when several threads race for it."""
        start = threading.Barrier(4)

        def race() -> OwnedSession | None:
            start.wait()
            try:
                return store.own("s")
            except SessionOwnedError:
                return None

        attempts = await asyncio.gather(*(asyncio.to_thread(race) for _ in range(4)))
        owners = [owned for owned in attempts if owned is not None]
        assert len(owners) == 1
        assert store.is_owned("s")
        owners[0].release()
        assert not store.is_owned("s")
        store.own("s")

    @rule
    async def test_a_former_owner_changes_nothing(self, store: MessageStore) -> None:
        """After `release`, a commit raises `OwnershipLostError` and a second release is ignored."""
        former = store.own("s")
        former.release()
        current = store.own("s")
        with pytest.raises(OwnershipLostError):
            await commit(former, {"key": b"stale"})
        former.release()
        assert store.is_owned("s")
        await commit(current, {"other": b""})
        assert current.scan("") == [("other", b"")]

    @rule
    async def test_commands_reach_the_owner(self, store: MessageStore) -> None:
        """A queued command is kept until the owner deletes it, and the owner is told of it."""
        first, second = f"{COMMAND_PREFIX}1", f"{COMMAND_PREFIX}2"
        store.enqueue("s", first, b"early")
        owned, told = store.own("s"), threading.Event()
        assert owned.scan(COMMAND_PREFIX) == [(first, b"early")]
        await commit(owned, {first: None})
        owned.watch(told.set, lambda error: None)
        store.enqueue("s", second, b"late")
        await eventually(told.is_set, "on_command was not called")
        await commit(owned, {"key": b""})
        assert owned.scan(COMMAND_PREFIX) == [(second, b"late")]

    @rule
    async def test_sessions_are_listed(self, store: MessageStore) -> None:
        """`sessions` gives each one's owner and last `wake_at`, the latest to change first."""
        first, second = store.own("first"), store.own("second")
        for owned, wake_at in ((first, 5.0), (second, 4e9 + 0.25), (first, None)):
            await asyncio.sleep(0.02)
            await commit(owned, {"key": b""}, wake_at=wake_at)
        second.release()
        infos = store.sessions()
        listed = [(info.id, info.owned, info.wake_at) for info in infos]
        assert listed == [("first", True, None), ("second", False, 4e9 + 0.25)]
        assert infos[0].updated_at == pytest.approx(time.time(), abs=600)

    @rule
    async def test_sessions_with_work_are_found(self, store: MessageStore) -> None:
        """A session has work if nobody owns it, and it has a command or its time has come."""
        now = time.time()
        times = {"now": 0, "due": now - 600, "later": now + 3600, "never": None, "mail": None}
        for name, wake_at in times.items():
            owned = store.own(name)
            await commit(owned, {"key": b""}, wake_at=wake_at)
            owned.release()
        await commit(store.own("owned"), {"key": b""}, wake_at=0)
        for name in ("mail", "now", "owned"):
            store.enqueue(name, f"{COMMAND_PREFIX}1", b"")
        assert sorted(store.sessions_with_work(10)) == ["due", "mail", "now"]
        assert len(store.sessions_with_work(2)) == 2

    @rule
    async def test_a_session_is_deleted_whole(self, store: MessageStore) -> None:
        """`delete` refuses an owned session, and leaves nothing of one that is free."""
        doomed, other = store.own("doomed"), store.own("other")
        await commit(doomed, {"key": b""}, wake_at=0)
        await commit(other, {"key": b"kept"})
        store.enqueue("doomed", f"{COMMAND_PREFIX}1", b"")
        with pytest.raises(SessionOwnedError):
            store.delete("doomed")
        assert doomed.get("key") == b""
        doomed.release()
        store.delete("doomed")
        assert [info.id for info in store.sessions()] == ["other"]
        assert store.sessions_with_work(10) == []
        assert store.own("doomed").scan("") == []
        assert other.get("key") == b"kept"

    @rule
    async def test_closing_ends_ownership(self, store: MessageStore) -> None:
        """`close` releases every session, and can be called twice."""
        owned = store.own("s")
        await commit(owned, {"key": b""})
        store.close()
        with pytest.raises(OwnershipLostError):
            await commit(owned, {"key": b"late"})
        store.close()

    @rule
    async def test_a_team_resumes(self, store: MessageStore) -> None:
        """A team that is closed in mid-job continues where it was, and repeats nothing."""
        async with AgentTeam([_boss, _collector], store=store) as team:
            team.spawn("boss", agent_id="job")
            await team.wait_idle()
        async with AgentTeam([_boss, _collector], store=store) as team:
            (waiting,) = await team.runtime.approvals()
            await team.runtime.approve(waiting.id)
            assert (await team.run("boss", agent_id="job")).output == ["before", "after"]

    @rule
    async def test_a_team_takes_mail_from_outside(self, store: MessageStore) -> None:
        """Mail sent through `connect`, with or without an owner, is handled once and in order."""
        async with AgentTeam([_collector], store=store) as team:
            team.spawn("collector", agent_id="inbox")
        async with connect(store) as client:
            for number in range(12):
                await client.send(number, to_agent_id="inbox")
            async with AgentTeam([_collector], store=store):
                reply = await client.ask(AWKWARD_TEXT, to_agent_id="inbox", timeout=20)
        assert reply.content == [*range(12), AWKWARD_TEXT]
