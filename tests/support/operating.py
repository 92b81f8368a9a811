"""Stores that two processes can share, for tests of the operator's commands and of Studio."""

import pytest

on_both_stores = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def url(request, tmp_path):
    """A store's URL: SQLite, unless the test is marked `on_both_stores`."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return f"sqlite:///{tmp_path}/a team.db"
    from tests.support import postgres

    return postgres.fresh_url(request.getfixturevalue("postgres_dsn"))
