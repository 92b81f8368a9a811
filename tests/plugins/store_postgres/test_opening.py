"""URLs, privileges and migrations."""

import contextlib
import socket
import subprocess
import sys
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jianmu_core import AgentTeam, ConfigError, FormatError, StoreError, open_store
from tests.support import jianmu, postgres
from tests.support.fleet import PROJECT

SECRET = "hunter2"


def refusal(url, kind):
    """The error's text, having checked that neither it nor its causes show the password."""
    with pytest.raises(kind) as caught:
        open_store(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def as_user(url, user):
    return f"postgresql://{user}:{SECRET}@{url.partition('@')[2]}"


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture
def user(url):
    name = f"user_{uuid.uuid4().hex}"
    postgres.sql(url, f"CREATE ROLE {name} LOGIN PASSWORD '{SECRET}'")
    yield name
    postgres.sql(url, f"DROP OWNED BY {name}; DROP ROLE {name}")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("postgresql:me:{secret}@{place}", "malformed"),
        ("postgresql://me:a@{secret}@{place}/db", "percent-encode"),
        ("postgresql://me:a/{secret}@{place}/db", "percent-encode"),
        ("postgresql://me:%zz{secret}@{place}/db", "percent-encode"),
        ("postgresql://me:a {secret}@{place}/db", "percent-encode"),
        ("postgresql://me:{secret}%ff@{place}/db", "malformed"),
        ("postgresql://127.0.0.1:{secret}/db", "port is not a number"),
        ("postgresql://me:{secret}@[::1/db", "malformed"),
        ("postgresql://{place}/db?password=a&{secret}", "parameter"),
        ("postgresql://me:{secret}@{place}/db?shema=x", "schema, lease, timeout, pool"),
        ("postgresql://me:{secret}@{place}/db?schema=a;b", "schema must be"),
        ("postgresql://me:{secret}@{place}/db?lease=0", "lease must be"),
        ("postgresql://me:{secret}@{place}/db?timeout=nan", "timeout must be"),
        ("postgresql://me:{secret}@{place}/db?pool=1.5", "pool must be a whole number"),
    ],
)
def test_a_malformed_url_is_explained_without_its_password(template, cause, closed_port):
    url = template.format(secret=SECRET, place=f"127.0.0.1:{closed_port}")
    assert cause in refusal(url, ConfigError)


def test_no_password_is_shown_whatever_punctuation_surrounds_it(closed_port):
    punctuation = st.text("@:/?&=%#[], '\\é", max_size=3)

    @given(punctuation, punctuation)
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    def check(before, after):
        url = f"postgresql://me:{before}{SECRET}{after}@127.0.0.1:{closed_port}/db"
        refusal(url, (ConfigError, StoreError))

    check()


def test_an_unreachable_server_is_named(closed_port):
    text = refusal(f"postgres://me:{SECRET}@127.0.0.1:{closed_port}/db", StoreError)
    assert f"'db' at 127.0.0.1:{closed_port}" in text and "refused" in text


def test_a_server_that_never_answers_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://me:{SECRET}@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=2"
        assert "timeout" in refusal(url, StoreError)


def test_the_variable_for_the_connection_time_out_is_obeyed(closed_port, monkeypatch):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "soon")
    url = f"postgresql://me:{SECRET}@127.0.0.1:{closed_port}/db"
    assert "connect_timeout" in refusal(url, StoreError)
    assert "refused" in refusal(url + "?connect_timeout=2", StoreError)


def test_a_wrong_password_ends_the_worker_with_the_servers_reason(url, tmp_path):
    environment = {"FLEET_FOLDER": str(tmp_path)}
    done = jianmu("worker", PROJECT, "--store", as_user(url, "nobody"), env=environment)
    assert done.returncode == 4
    assert "password authentication failed" in done.stderr
    assert SECRET not in done.stderr and "Traceback" not in done.stderr


def test_a_missing_database_is_named(url, user):
    assert '"nowhere" does not exist' in refusal(as_user(url, user) + "&dbname=nowhere", StoreError)


def test_a_missing_privilege_is_named_and_those_that_it_lists_suffice(url, user, opened):
    limited, schema = as_user(url, user), url.rpartition("=")[2]
    assert "permission denied for database" in refusal(limited, StoreError)
    opened(url)
    text = refusal(limited, StoreError)
    assert "permission denied for schema" in text and "USAGE" in text

    postgres.sql(url, f"GRANT USAGE ON SCHEMA {schema} TO {user}")
    postgres.sql(url, f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {user}")
    store = opened(limited)
    assert store.sessions() == []
    with pytest.raises(StoreError, match="permission denied for table"):
        store.own("a")

    postgres.sql(url, f"GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {user}")
    store.enqueue("a", "command/1", b"x")
    assert store.own("a").scan("") == [("command/1", b"x")]


async def test_owning_an_empty_schema_is_enough(url, user):
    postgres.sql(url, f"CREATE SCHEMA {url.rpartition('=')[2]} AUTHORIZATION {user}")
    limited = as_user(url, user)
    async with AgentTeam(store=limited, checkpointer=limited) as team:
        await team.save_snapshot()
    assert postgres.sql(url, "SELECT thread FROM checkpoints") == [("default",)]


def test_many_workers_can_start_at_once_on_an_empty_database(url):
    def start(number):
        with contextlib.closing(open_store(url)) as store:
            store.enqueue(str(number), "command/1", b"x")

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(start, range(12)))
    assert postgres.sql(url, "SELECT count(*) FROM sessions") == [(12,)]


def test_another_programs_schema_is_left_alone(url):
    postgres.sql(url, f"CREATE SCHEMA {url.rpartition('=')[2]}; CREATE TABLE orders ()")
    assert "another program's tables" in refusal(url, FormatError)
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    assert postgres.sql(url, tables) == [("orders",)]


def test_a_newer_schema_is_refused(url, opened):
    opened(url)
    postgres.sql(url, "INSERT INTO jianmu_migrations VALUES (99)")
    assert "Upgrade jianmu-store-postgres" in refusal(url, FormatError)


def test_the_driver_is_imported_only_when_it_is_used():
    script = "import sys, jianmu_core; jianmu_core.AgentTeam(); print('psycopg' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
