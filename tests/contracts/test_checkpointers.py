"""Every stock checkpointer, through its whole suite."""

import contextlib

import pytest

from jianmu_checkpoint_file import FileCheckpointer
from jianmu_store_postgres import PostgresCheckpointer
from jianmu_store_sqlite import SqliteCheckpointer
from jianmu_testing import CheckpointerContract
from tests.support import postgres


class TestSqliteCheckpointer(CheckpointerContract):
    @pytest.fixture
    def checkpointer(self, tmp_path):
        with contextlib.closing(SqliteCheckpointer(tmp_path / "team.db")) as checkpointer:
            yield checkpointer


class TestFileCheckpointer(CheckpointerContract):
    @pytest.fixture
    def checkpointer(self, tmp_path):
        return FileCheckpointer(tmp_path / "checkpoints")


class TestPostgresCheckpointer(CheckpointerContract):
    @pytest.fixture
    def checkpointer(self, postgres_dsn):
        with contextlib.closing(PostgresCheckpointer(postgres.fresh_url(postgres_dsn))) as opened:
            yield opened
