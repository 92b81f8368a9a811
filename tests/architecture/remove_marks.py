"""`python -m tests.architecture.remove_marks`: removing any mark that saves an agent fails a test.

Each is taken out of a copy of the kernel in turn, against which the kernel's tests then run.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

MARK = re.compile(r"(self|agent|journal)\.(_?mark|_mark_also)\(.*\)$")
TESTS = ["tests/core", "tests/api", "tests/replay", "--ignore=tests/replay/test_generated.py"]
OPTIONS = ["-q", "-x", "-n", "auto", "--stores=sqlite", "--timeout=20", "-p", "no:cacheprovider"]


def survivors(copy):
    for path in sorted((copy / "jianmu_core").rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        lines = source.split("\n")
        for number, line in enumerate(lines):
            if MARK.search(line):
                without = [*lines[:number], re.match(" *", line)[0] + "pass", *lines[number + 1 :]]
                path.write_text("\n".join(without), encoding="utf-8")
                command = [sys.executable, "-B", "-m", "pytest", *OPTIONS, *TESTS]
                is_missed = not subprocess.run(command, cwd=copy, capture_output=True).returncode
                place = f"{path.relative_to(copy)}:{number + 1}"
                print(f"{place}: {'NOT NOTICED' if is_missed else 'noticed'}", flush=True)
                yield from [place] * is_missed
        path.write_text(source, encoding="utf-8")


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("jianmu_core", "tests", "docs", "contrib"):
            shutil.copytree(
                ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(ROOT / "pyproject.toml", folder)
        command = [sys.executable, "-B", "-m", "pytest", *OPTIONS, *TESTS]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        return bool(list(survivors(Path(folder))))


if __name__ == "__main__":
    sys.exit(main())
