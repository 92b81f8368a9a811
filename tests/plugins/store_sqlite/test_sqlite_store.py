import asyncio
import contextlib
import sqlite3
import stat
import subprocess
import sys

import pytest

from jianmu_core import AgentTeam, FormatError, SessionOwnedError, StoreError, connect
from jianmu_store_sqlite import SqliteStore, database
from tests.support import ROOT, until
from tests.support.trees import sink, value

OWNER = """
import asyncio, sys
from jianmu_core import AgentTeam
from tests.support.trees import echo

async def main():
    async with AgentTeam([echo], store=sys.argv[1]) as team:
        team.spawn("echo", agent_id="a")
        await team.runtime.flush()
        print("open", flush=True)
        await asyncio.sleep(100)

asyncio.run(main())
"""
FILLER = """
import asyncio, resource, signal, sys
from jianmu_core import AgentTeam, StoreError
from tests.support.trees import sink

async def main():
    async with AgentTeam([sink], store=sys.argv[1], store_timeout=0.2) as team:
        team.spawn("sink", agent_id="a")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        try:
            for number in range(1000):
                await team.send([number, "x" * 10_000], to_agent_id="a")
        except StoreError as error:
            print(number, error)

asyncio.run(main())
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "team.db"


async def test_the_files_are_private_and_in_wal_mode(tmp_path):
    path = tmp_path / "new folder" / "team.db"
    async with AgentTeam([sink], store=f"sqlite:///{path}") as team:
        await team.send("x", to_agent_id=team.spawn("sink"))
        modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()}
    assert modes == dict.fromkeys(["team.db", "team.db-wal", "team.db-shm", "team.db-lock"], 0o600)
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


async def test_another_process_owns_a_session_until_it_is_killed(path):
    url = f"sqlite:///{path}"
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, url], cwd=ROOT, stdout=subprocess.PIPE
    ) as owner:
        try:
            owner.stdout.readline()
            with pytest.raises(SessionOwnedError):
                await AgentTeam(store=url).start()
            async with connect(url) as client, AgentTeam(store=url, session_id="other"):
                assert await client.is_owned()
                assert (await client.ask("hi", to_agent_id="a", timeout=60)).content == "hi"
        finally:
            owner.kill()
    async with AgentTeam(store=url) as team:
        assert [profile.id for profile in team.runtime.list_agents()] == ["a"]


def test_closing_one_store_object_keeps_the_locks_of_another(path):
    probe = "import sys, jianmu_store_sqlite as s; print(s.SqliteStore(sys.argv[1]).is_owned('s'))"
    with contextlib.closing(SqliteStore(path)) as first:
        first.own("s")
        with contextlib.closing(SqliteStore(path)) as second, pytest.raises(SessionOwnedError):
            second.own("s")
        assert subprocess.check_output([sys.executable, "-c", probe, path], text=True) == "True\n"


async def test_a_full_disk_gives_a_clear_error_and_loses_nothing_that_was_accepted(path):
    url = f"sqlite:///{path}"
    done = subprocess.run(
        [sys.executable, "-c", FILLER, url], cwd=ROOT, capture_output=True, text=True
    )
    accepted, error = done.stdout.split(" ", 1)
    assert "team.db" in error and "What was committed is safe" in error
    async with AgentTeam([sink], store=url) as team:
        await team.wait_idle()
        assert [number for number, _ in value(team, "a")] == list(range(int(accepted))) != []


async def test_a_locked_database_is_waited_for_without_blocking_the_loop(path):
    async with AgentTeam([sink], store=f"sqlite:///{path}") as team:
        for number in range(10):
            await team.send(number, to_agent_id=team.spawn("sink", agent_id="a"))
        await team.wait_idle()
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as stranger:
            stranger.execute("BEGIN IMMEDIATE")
            sending = asyncio.create_task(team.send(10, to_agent_id="a"))
            await asyncio.sleep(0.2)
            assert not sending.done()
        await sending
        await until(lambda: value(team, "a") == list(range(11)))


async def test_a_database_that_stays_locked_stops_the_runtime_with_the_reason(path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT", 0.02)
    async with AgentTeam([sink], store=f"sqlite:///{path}", store_timeout=0.05) as team:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as stranger:
            stranger.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="database is locked"):
                await team.send(1, to_agent_id=team.spawn("sink"))


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def newer(path):
    SqliteStore(path).close()
    run_sql(path, "PRAGMA user_version = 99")


def truncated(path):
    SqliteStore(path).close()
    path.write_bytes(path.read_bytes()[:6000])


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda path: run_sql(path, "CREATE TABLE customers (name)"), "another program's database"),
        (lambda path: path.write_text("my notes\n" * 100), "not a database"),
        (newer, "Upgrade jianmu-store-sqlite"),
        (truncated, "corrupt"),
    ],
)
def test_a_foreign_newer_or_corrupt_file_is_refused_untouched(path, make, text):
    make(path)
    before = path.read_bytes()
    with pytest.raises(FormatError, match=text):
        SqliteStore(path)
    assert path.read_bytes() == before


def test_a_schema_migration_is_applied_once_and_whole(path, monkeypatch):
    SqliteStore(path).close()
    first = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", [*first, ("CREATE TABLE added (x)", "nonsense")])
    with pytest.raises(StoreError):
        SqliteStore(path)
    monkeypatch.setattr(database, "MIGRATIONS", [*first, ("CREATE TABLE added (x)",)])
    for _ in range(2):
        SqliteStore(path).close()
    run_sql(path, "SELECT x FROM added")


async def test_many_sessions_share_one_store_object(path):
    async def converse(number):
        async with AgentTeam([sink], store=store, session_id=f"tenant {number}") as team:
            await team.send(number, to_agent_id=team.spawn("sink", agent_id="a"))
            await team.wait_idle()
            return value(team, "a")

    with contextlib.closing(SqliteStore(path)) as store:
        assert await asyncio.gather(*map(converse, range(100))) == [[n] for n in range(100)]
        assert len(store.sessions()) == 100
