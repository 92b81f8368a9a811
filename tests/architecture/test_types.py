"""Types reach the user: mypy and pyright catch mistakes, and pass the docs' snippets."""

import json
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import fields
from pathlib import Path

import pytest

from jianmu_core import RuntimeOptions
from jianmu_core.extensions.options import Options
from tests.support import program
from tests.test_docs import blocks

PROGRAM = Path(__file__).with_name("typed_program.py").read_text(encoding="utf-8")


def mypy(folder):
    command = [sys.executable, "-m", "mypy", "--config-file=", "--check-untyped-defs", "."]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return [
        (n, int(at), why) for n, at, why in re.findall(r"(\S+):(\d+): error: (.*)", done.stdout)
    ]


def pyright(folder):
    program("node")
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    no_update_check = {**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    done = subprocess.run(
        command, cwd=folder, env=no_update_check, capture_output=True, text=True, timeout=300
    )
    return [
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"])
        for each in json.loads(done.stdout)["generalDiagnostics"]
        if each["severity"] == "error"
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    (folder / "program.py").write_text(PROGRAM, encoding="utf-8")
    for snippet in blocks("python"):
        # A snippet may await at its top level.
        module = "async def snippet() -> None:\n" + textwrap.indent(snippet.values[0], "    ")
        (folder / (re.sub(r"\W", "_", snippet.id) + ".py")).write_text(module, encoding="utf-8")
    return folder


@pytest.mark.timeout(400)
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_checker_finds_each_mistake_and_none_in_the_docs(checker, folder):
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    errors = checker(folder)
    assert [each for each in errors if each[0] != "program.py" or each[1] not in wrong] == []
    assert {at for _, at, _ in errors} == wrong


def test_every_option_is_a_keyword_that_editors_know():
    declared = {each.name: each.type for each in fields(RuntimeOptions) if each.name != "roles"}
    keywords = {name: hint.__forward_arg__ for name, hint in Options.__annotations__.items()}
    assert keywords == declared | {"message_store": declared["store"]}
