"""Leases, fencing and the queue of work. The store contract itself is in tests/contracts."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jianmu_core import OwnershipLostError, SessionOwnedError, StoreError
from jianmu_core.stores import Batch
from tests.support import postgres, until
from tests.support.proxy import Proxy

SHORT_LEASE = "&lease=2"


@pytest.fixture
def proxy(url):
    with Proxy(url) as started:
        yield started


def watched(owned):
    """The errors with which a session is reported lost."""
    losses = []
    owned.watch(lambda: None, losses.append)
    return losses


async def take_over(store, session_id):
    await until(lambda: not store.is_owned(session_id))
    return store.own(session_id)


async def test_a_commit_that_arrives_after_a_takeover_is_rejected(url, proxy, opened):
    former = opened(proxy.url + SHORT_LEASE + "&sslmode=disable").own("s")
    losses = watched(former)
    await former.commit(Batch(writes={"k": b"first"}))
    proxy.hold()
    proxy.answers.clear()
    with pytest.raises(OwnershipLostError):
        await former.commit(Batch(writes={"k": b"stale", "stale": b""}))
    assert [type(error) for error in losses] == [OwnershipLostError]

    heir = await take_over(opened(url), "s")
    await heir.commit(Batch(writes={"k": b"second"}))
    proxy.resume()
    await until(lambda: b"commit_batches" in proxy.answers)  # The error names the function.
    assert heir.scan("") == [("k", b"second")]


async def test_the_server_rejects_an_owner_that_believes_its_lease_is_running(url, opened):
    store = opened(url + "&lease=3600")
    owned, other = store.own("s"), store.own("other")
    losses = watched(other)
    postgres.sql(url, "UPDATE owners SET expires_at = now()")
    with pytest.raises(OwnershipLostError):
        await owned.commit(Batch(writes={"k": b"late"}))
    assert store.reader("s").scan("") == [] and len(losses) == 1
    await store.own("s").commit(Batch(writes={"k": b"under a new lease"}))


async def test_a_broken_connection_ends_ownership_without_waiting_for_the_lease(url, proxy, opened):
    store, observer = opened(proxy.url + "&lease=3600"), opened(url)
    owned = store.own("s")
    losses = watched(owned)
    await owned.commit(Batch(writes={"k": b"kept"}, wake_at=0))
    proxy.reset()
    await until(lambda: losses)
    assert await until(lambda: observer.sessions_with_work(5)) == ["s"]
    assert store.own("s").get("k") == b"kept"


async def test_an_idle_owner_keeps_its_session_for_longer_than_a_lease(url, opened):
    owned = opened(url + SHORT_LEASE).own("s")
    await asyncio.sleep(3)
    with pytest.raises(SessionOwnedError):
        opened(url).own("s")
    await owned.commit(Batch(writes={"k": b"v"}))


def test_a_read_from_a_silent_server_times_out_and_the_next_one_reconnects(proxy, opened):
    store = opened(proxy.url + "&timeout=1")
    proxy.hold()
    with pytest.raises(StoreError, match="did not answer in time"):
        store.sessions()
    proxy.resume()
    assert store.sessions() == []


async def test_an_unanswered_commit_leaves_the_event_loop_running(proxy, opened):
    owned = opened(proxy.url + "&lease=3600").own("s")
    proxy.hold()
    durable = owned.commit(Batch(writes={"k": b"v"}))
    await asyncio.sleep(0.05)
    assert not durable.done()
    proxy.resume()
    await durable


async def test_batches_that_are_ready_together_share_one_transaction(url, opened):
    store = opened(url)
    sessions = [store.own(str(number)) for number in range(30)]
    for _ in range(3):
        await asyncio.gather(*(each.commit(Batch(writes={"k": b"v"})) for each in sessions))
        transactions = postgres.sql(url, "SELECT count(DISTINCT xmin::text), count(*) FROM records")
        # The writer's thread looks in now and then, and may take the first few along.
        if transactions == [(1, 30)]:
            break
    assert transactions == [(1, 30)]


async def test_a_batch_that_the_server_refuses_fails_no_other(url, opened):
    store = opened(url)
    good, bad = store.own("good"), store.own("bad")
    too_long = Batch(writes={"fine": b"v", os.urandom(9000).hex(): b"v"})
    outcomes = await asyncio.gather(
        bad.commit(too_long), good.commit(Batch(writes={"k": b"v"})), return_exceptions=True
    )
    assert "index row" in str(outcomes[0]) and outcomes[1] is None
    assert bad.scan("") == [] and bad.get("fine") is None and good.scan("") == [("k", b"v")]
    await bad.commit(Batch(writes={"k": b"still the owner"}))


def test_sessions_on_several_event_loops_share_a_store(url, opened):
    store = opened(url)

    async def count(name):
        owned = store.own(name)
        for number in range(100):
            await owned.commit(Batch(writes={f"{number:03}": name.encode()}))
        owned.release()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: asyncio.run(count(name)), "abcd"))
    for name in "abcd":
        assert [value for _, value in store.reader(name).scan("")] == [name.encode()] * 100


async def test_a_small_session_is_read_locally_and_a_large_one_from_the_server(proxy, opened):
    store = opened(proxy.url + "&lease=3600")
    owned = store.own("s")
    await owned.commit(Batch(writes={"a/1": b"1", "a/2": b"2"}))
    owned.release()
    owned = store.own("s")
    await owned.commit(Batch(writes={"a/1": None, "a/3": b"3"}))
    before = proxy.requests
    assert owned.scan("a/") == [("a/2", b"2"), ("a/3", b"3")] and owned.get("b") is None
    assert proxy.requests == before

    large = os.urandom(8_000_000)
    await owned.commit(Batch(writes={"b": large}))
    before = proxy.requests
    assert owned.get("b") == large and proxy.requests > before


def test_the_pool_is_bounded(proxy, opened):
    store = opened(proxy.url + "&pool=2")
    with ThreadPoolExecutor(10) as threads:
        list(threads.map(lambda n: store.enqueue("s", f"command/{n}", b"x"), range(200)))
    assert len(store.reader("s").scan("")) == 200 and proxy.connections <= 2


def test_workers_that_claim_at_once_get_different_sessions(url, opened):
    stores = [opened(url + "&lease=3600") for _ in range(4)]
    names = [f"s{number:02}" for number in range(60)]
    for name in names:
        stores[0].enqueue(name, "command/1", b"x")

    def claim_all(store):
        claimed = []
        while batch := store.claim_work(3, ["s07"])[0]:
            claimed += batch
        return claimed

    with ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(claim_all, stores))
    assert sorted(name for share in shares for name in share) == sorted({*names} - {"s07"})


async def test_a_claim_that_is_never_opened_lapses(url, opened):
    store = opened(url + SHORT_LEASE)
    store.enqueue("s", "command/1", b"x")
    assert store.claim_work(1, [])[0] == ["s"]
    assert await until(lambda: store.claim_work(1, [])[0]) == ["s"]


async def test_workers_are_told_of_a_timer_and_of_a_command_left_by_an_owner(url, opened):
    worker, owner, calls = opened(url), opened(url), []
    worker.watch_work(lambda: calls.append(None))
    assert worker.claim_work(1, []) == ([], None)
    owned = owner.own("s")
    await owned.commit(Batch(wake_at=time.time() + 1000))
    owned.release()
    await until(lambda: calls)
    assert worker.claim_work(1, []) == ([], pytest.approx(950, abs=50))

    owned = owner.own("s")
    owner.enqueue("s", "command/1", b"x")
    assert worker.claim_work(1, []) == ([], None)
    owned.release()
    assert await until(lambda: worker.claim_work(1, [])[0]) == ["s"]
