"""The worker, on SQLite by polling and on PostgreSQL by notification."""

import asyncio
import contextlib
import json
import logging
import signal
import socket
import time
import urllib.error
import urllib.request

import pytest

from jianmu_core import AgentTeam, ConfigError, connect, open_store, role
from jianmu_core.stores import Batch
from jianmu_core.worker import Worker
from tests.support import jianmu, postgres, until
from tests.support.fleet import PROJECT, Fleet
from tests.support.proxy import Proxy


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/team.db"
    return postgres.fresh_url(request.getfixturevalue("postgres_dsn"))


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as started:
        yield started


@pytest.fixture
def openings(caplog):
    """Counts how often a worker in this process has opened a session."""
    caplog.set_level(logging.DEBUG, "jianmu.worker")
    return lambda name: caplog.messages.count(f"Opened session {name!r}.")


@contextlib.asynccontextmanager
async def working(store, *roles, **options):
    worker = Worker(store, roles=roles, **{"linger": 0, **options})
    running = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running


@role(trigger="message")
def counter(profile, state, ctx):
    state.update({"count": state.get("count", 0) + 1})
    ctx.reply(state.get("count"))


@role
async def sleeper(profile, state, ctx):
    await ctx.sleep(profile.task)
    return {"output": time.time()}


def fetch(url, method="GET"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(urllib.request.Request(url, method=method), timeout=30)


def health(url):
    try:
        answer = fetch(url)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, json.load(answer).get("status")


async def test_an_idle_session_is_released_and_mail_reopens_it(store):
    client = connect(store, "chat")
    async with working(store, counter) as worker:
        await client.spawn("counter", agent_id="c")
        for expected in (1, 2, 3):
            assert (await client.ask("", to_agent_id="c")).content == expected
            await until(lambda: not worker.sessions and not store.is_owned("chat"))


async def test_a_command_is_not_lost_to_a_session_that_is_closing(store):
    client = connect(store, "chat")
    async with working(store, counter):
        await client.spawn("counter", agent_id="c")
        for number in range(1, 25):
            assert (await client.ask("", to_agent_id="c", timeout=30)).content == number
            await asyncio.sleep(number / 1000)


async def test_a_session_in_steady_use_stays_open_however_quick_its_work(store, openings):
    client = connect(store, "chat")
    async with working(store, counter, linger=1.5):
        await client.spawn("counter", agent_id="c")
        longest_gap, began = 0, time.monotonic()
        while (asked := time.monotonic()) < began + 3:
            await client.ask("", to_agent_id="c")
            await asyncio.sleep(0.2)
            longest_gap = max(longest_gap, time.monotonic() - asked)
    # On a machine that stalls, the session may really have been idle for that long.
    assert openings("chat") == 1 or longest_gap > 0.75


async def test_a_worker_that_was_stopped_can_run_again(store, openings):
    async with working(store, sleeper) as worker:
        await until(lambda: worker.status == "ok")
    running = asyncio.create_task(worker.run())
    await asyncio.wait_for(connect(store, "job").run("sleeper", 0.3), 30)
    running.cancel()
    await asyncio.wait([running])
    assert openings("job") == 1


async def test_a_far_timer_holds_no_place_and_still_fires(store, openings):
    async with working(store, sleeper, max_sessions=1):
        began = time.time()
        await connect(store, "tomorrow").start("sleeper", 86400)
        await until(lambda: openings("tomorrow"))
        result = await asyncio.wait_for(connect(store, "soon").run("sleeper", 2), 30)
    assert result.output >= began + 2 and openings("tomorrow") == 1


async def test_no_more_sessions_are_hosted_than_the_limit(store):
    loads = []

    @role
    async def gauge(profile, state, ctx):
        await until(lambda: loads or len(worker.sessions) >= 3)
        loads.append(len(worker.sessions))

    async with working(store, gauge, max_sessions=3) as worker:
        await asyncio.gather(*(connect(store, str(number)).run("gauge") for number in range(12)))
    assert len(loads) == 12 and max(loads) == 3


async def test_a_session_waits_for_approval_with_no_owner(store):
    @role
    async def careful(profile, state, ctx):
        return {"output": await ctx.effect(abs, -7, needs_approval=True)}

    client = connect(store, "job")
    async with working(store, careful) as worker:
        running = asyncio.create_task(client.run("careful"))
        (approval,) = await until(client.approvals)
        await until(lambda: not worker.sessions)
        await client.approve(approval.id)
        assert (await running).output == 7


async def test_neither_a_corrupt_session_nor_a_held_one_makes_it_spin(store, openings, caplog):
    corrupt = store.own("corrupt")
    await corrupt.commit(Batch(writes={"meta": b"{"}, wake_at=0))
    corrupt.release()
    async with AgentTeam([counter], store=store, session_id="held") as team:
        team.spawn("counter", agent_id="c")
    await connect(store, "held").send("for a role that the worker lacks", to_agent_id="c")

    def failures():
        return [text for text in caplog.messages if "'corrupt' failed" in text]

    async with working(store, sleeper, max_sessions=2) as worker:
        began = time.monotonic()
        await connect(store, "healthy").run("sleeper", 0)
        await until(lambda: len(failures()) == 2)
        assert worker.failing == ["corrupt"]
    assert time.monotonic() - began >= 1 and "for 2 s" in failures()[1]
    assert openings("held") == 1


@pytest.mark.parametrize("mistake", [{"max_sessions": 0}, {"linger": -1}, {"histry_limit": 1}])
async def test_a_mistake_in_the_options_ends_the_worker_at_once(mistake):
    with pytest.raises(ConfigError, match=next(iter(mistake))):
        await Worker(open_store("memory:"), **mistake).run()


async def test_an_idle_worker_only_renews_its_lease(postgres_dsn):
    with (
        Proxy(postgres.fresh_url(postgres_dsn)) as proxy,
        contextlib.closing(open_store(proxy.url + "&lease=3600")) as store,
    ):
        async with working(store, counter) as worker:
            await until(lambda: worker.status == "ok")
            before = proxy.requests
            await asyncio.sleep(1)
            assert proxy.requests == before


async def test_sigterm_lets_an_effect_end_and_hands_the_job_over(store, store_url, fleet):
    first = await fleet.start(store_url, "--health", "0")
    url = fleet.health_url(first)
    await until(lambda: health(url) == (200, "ok"))
    assert health(url.replace("/health", "/other"))[0] == 404
    with fetch(url) as whole, fetch(url, "HEAD") as head:
        assert json.load(whole)["failing"] == 0 and head.status == 200
    given = ("--role", "payer", "--session", "bill", "--store", store_url, "--detach")
    assert jianmu("run", PROJECT, "pay", *given, env=fleet.environment).stdout == "bill\n"
    await until(fleet.ledger)
    second = await fleet.start(store_url)

    first.send_signal(signal.SIGTERM)
    await until(lambda: health(url) == (503, "draining"))
    fleet.enough()
    result = await connect(store, "bill").run("payer", "pay", agent_id="payer")
    assert result.output == [first.pid, second.pid] and len(fleet.ledger()) == 1
    assert first.wait(30) == 0


async def test_sigterm_ends_a_worker_whose_threads_outlast_close_timeout(fleet, tmp_path):
    url = f"sqlite:///{tmp_path}/team.db"
    fleet.environment["FLEET_CLOSE_TIMEOUT"] = "0.1"
    process = await fleet.start(url)
    async with connect(url, "job") as client:
        await client.start("blocker", "effect")
        await client.start("blocker", "plain")
        await until(lambda: len(fleet.ledger()) == 2)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0


@pytest.mark.parametrize("url", ["memory:", "sqlite:///:memory:"])
def test_a_store_that_no_other_process_can_reach_is_refused(url, fleet):
    done = jianmu("worker", PROJECT, "--store", url, env=fleet.environment)
    assert done.returncode == 2 and "No other process" in done.stderr


async def test_an_unsafe_effect_cut_off_by_a_kill_waits_for_a_decision(store, store_url, fleet):
    first, client = await fleet.start(store_url), connect(store, "bill")
    running = asyncio.create_task(client.run("payer", "pay"))
    await until(fleet.ledger)
    second = await fleet.start(store_url)
    first.kill()
    (approval,) = await until(client.approvals)
    await client.resolve(approval.id, "paid")
    assert (await running).output == ["paid", second.pid] and len(fleet.ledger()) == 1


async def test_the_health_check_fails_while_the_store_is_out_of_reach(postgres_dsn, fleet):
    with Proxy(postgres.fresh_url(postgres_dsn)) as proxy:
        process = await fleet.start(proxy.url + "&lease=2&connect_timeout=2", "--health", "0")
        url = fleet.health_url(process)
        await until(lambda: health(url) == (200, "ok"))
        proxy.hold()
        await until(lambda: asyncio.sleep(0.1, health(url) == (503, "store failing")))
        proxy.resume()
        await until(lambda: health(url) == (200, "ok"))


def test_a_bad_health_address_is_explained(fleet, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, cause in (("http", "HOST:PORT"), (taken.getsockname()[1], "already in use")):
            given = ("--store", f"sqlite:///{tmp_path}/team.db", "--health", address)
            done = jianmu("worker", PROJECT, *given, env=fleet.environment)
            assert done.returncode == 2 and cause in done.stderr
