"""Every stock checkpointer, through its whole suite."""

import contextlib

import pytest

from jianmu_store_sqlite import SqliteCheckpointer
from jianmu_testing import CheckpointerContract


class TestSqliteCheckpointer(CheckpointerContract):
    @pytest.fixture
    def checkpointer(self, tmp_path):
        with contextlib.closing(SqliteCheckpointer(tmp_path / "team.db")) as checkpointer:
            yield checkpointer
