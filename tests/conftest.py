"""Kernel tests run once for each store that `--stores` names."""

import os

import pytest

from jianmu_core import AgentTeam, open_store


def pytest_addoption(parser):
    default = os.environ.get("JIANMU_TEST_STORES", "memory,sqlite")
    parser.addoption("--stores", default=default, help="of memory, sqlite and postgres")


def pytest_generate_tests(metafunc):
    if "store_kind" in metafunc.fixturenames:
        metafunc.parametrize("store_kind", metafunc.config.getoption("stores").split(","))


@pytest.fixture(scope="session")
def postgres_dsn():
    from tests.support import postgres

    with postgres.server() as dsn:
        yield dsn


@pytest.fixture
def store_url(store_kind, tmp_path, request):
    if store_kind == "postgres":
        from tests.support import postgres

        return postgres.fresh_url(request.getfixturevalue("postgres_dsn"))
    return {"memory": "memory:", "sqlite": f"sqlite:///{tmp_path}/team.db"}[store_kind]


@pytest.fixture
def store(store_url):
    opened = open_store(store_url)
    yield opened
    opened.close()


@pytest.fixture
async def open_team(store):
    """Opens a team on the test's store. Opening again, after a close, resumes the session."""
    teams = []

    async def open_one(*roles, **options):
        options = {"store": store, "restart_backoff": 0.001, **options}
        teams.append(AgentTeam(roles=roles, **options))
        return await teams[-1].start()

    yield open_one
    for team in teams:
        await team.close()


@pytest.fixture
def crashable(store):
    """The test's store, with a `crash()` that ends its current owner."""
    from tests.support.trees import Interposed

    return Interposed(store)
