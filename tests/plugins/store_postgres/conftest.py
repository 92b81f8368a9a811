import contextlib

import pytest

from jianmu_core import open_store
from tests.support import postgres


@pytest.fixture
def url(postgres_dsn):
    return postgres.fresh_url(postgres_dsn)


@pytest.fixture
def opened():
    """Opens stores, each as a process of its own would, and closes them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda url: stack.enter_context(contextlib.closing(open_store(url)))
