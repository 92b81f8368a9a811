import functools

import pytest

from jianmu_sandbox import Sandbox


@pytest.fixture
def workspace(tmp_path):
    """A workspace with a secret beside it, and a namesake whose name starts with its own."""
    for name in ("my work", "my work2"):
        (tmp_path / name).mkdir()
    (tmp_path / "secret.txt").write_text("classified")
    (tmp_path / "my work2/secret.txt").write_text("classified")
    return tmp_path / "my work"


@pytest.fixture
def open_sandbox(workspace):
    return functools.partial(Sandbox.open, workspace)


@pytest.fixture
def sandbox(open_sandbox):
    return open_sandbox()
