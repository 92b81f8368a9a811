"""The docs' snippets run, their links lead somewhere, and their tables match the code."""

import ast
import importlib
import re
import subprocess
import sys

import pytest

from jianmu_core import RuntimeOptions
from jianmu_core.config import Project, ProjectConfig, RoleConfig
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
QUOTED_FILE = re.compile(
    r"^<!-- source: (\S+) -->\n+(?:```\w+\n(.*?)^```$)?", re.MULTILINE | re.DOTALL
)
RUNNER = """
import ast, asyncio, sys
source = open(sys.argv[1], encoding="utf-8").read()
code = compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
awaitable = eval(code, globals())
if awaitable is not None:
    asyncio.run(awaitable)
"""


def blocks(language, start=""):
    found = []
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for match in BLOCK.finditer(text):
            if match[1] == language and match[2].startswith(start):
                line = text.count("\n", 0, match.start()) + 1
                found.append(
                    pytest.param(match[2], match[3], id=f"{page.relative_to(ROOT)}:{line}")
                )
    return found


@pytest.mark.parametrize(("code", "expected"), blocks("python"))
def test_a_snippet_runs_and_prints_what_the_page_says(code, expected, tmp_path):
    (tmp_path / "snippet.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-c", RUNNER, "snippet.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert expected in (None, done.stdout)


@pytest.mark.parametrize(("code", "_"), blocks("py"))
def test_a_snippet_that_needs_a_service_imports_only_what_exists(code, _):
    tree = compile(code, "snippet", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | ast.PyCF_ONLY_AST)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jianmu"):
            module = importlib.import_module(node.module)
            assert [name.name for name in node.names if not hasattr(module, name.name)] == []


@pytest.mark.parametrize(("text", "_"), blocks("yaml", "# jianmu.yaml"))
def test_a_project_file_is_valid(text, _, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, "1")
    (tmp_path / "jianmu.yaml").write_text(text, encoding="utf-8")
    assert Project.load(tmp_path).config.model_fields_set


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_block_that_names_its_source_is_that_file():
    pages = (page.read_text(encoding="utf-8") for page in PAGES)
    quotes = [quote for text in pages for quote in QUOTED_FILE.findall(text)]
    assert quotes
    for path, code in quotes:
        assert code == (ROOT / path).read_text(encoding="utf-8"), f"Copy {path} into its page."


def test_the_configuration_reference_has_every_key_and_the_true_defaults():
    page = (ROOT / "docs/reference/configuration.md").read_text(encoding="utf-8")
    assert {*ProjectConfig.model_fields, *RoleConfig.model_fields} <= set(
        re.findall(r"`(\w+)`", page)
    )
    rows = re.findall(r"^\| `(\w+)` \| `?([\w.]+)`? \| .* \|$", page, re.MULTILINE)
    defaults = RuntimeOptions()
    assert len(rows) > 10
    assert rows == [(name, str(getattr(defaults, name))) for name, _ in rows]
