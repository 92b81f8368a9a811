"""Every stock store, through its whole suite."""

import contextlib

import pytest

from jianmu_core import open_store
from jianmu_testing import DurableStoreContract, StoreContract
from tests.support import postgres


class TestMemoryStore(StoreContract):
    @pytest.fixture
    def store(self):
        with contextlib.closing(open_store("memory:")) as store:
            yield store


class TestSqliteStoreInMemory(StoreContract):
    @pytest.fixture
    def store(self):
        with contextlib.closing(open_store("sqlite:///:memory:")) as store:
            yield store


class TestSqliteStore(DurableStoreContract):
    @pytest.fixture
    def store_url(self, tmp_path):
        return f"sqlite:///{tmp_path}/team.db"


class TestPostgresStore(DurableStoreContract):
    @pytest.fixture
    def store_url(self, postgres_dsn):
        return postgres.fresh_url(postgres_dsn)
