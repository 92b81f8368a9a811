"""`jianmu new-plugin`. `nox -s scaffolds` also installs and tests each kind in a clean venv."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import jianmu

KINDS = ["store", "checkpointer", "tools", "context", "role", "sink"]


def install(project, site):
    """What an editable install leaves behind, made without the network."""
    metadata = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    info = site / f"{metadata['name'].replace('-', '_')}-0.1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {metadata['name']}\nVersion: 0.1.0\n"
        f"Requires-Dist: {metadata['dependencies'][0]}\n"
    )
    ((name, target),) = metadata["entry-points"]["jianmu.plugins"].items()
    (info / "entry_points.txt").write_text(f"[jianmu.plugins]\n{name} = {target}\n")


@pytest.fixture(scope="module")
def scaffolds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my plugins")
    for kind in KINDS:
        done = jianmu("new-plugin", f"acme-{kind}", "--kind", kind, cwd=folder)
        assert f"pip install -e ./acme-{kind}" in done.stdout, done.stderr
        install(folder / f"acme-{kind}", folder / "site")
    paths = [folder / "site", *(folder / f"acme-{kind}" for kind in KINDS)]
    return folder, {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def test_every_kind_passes_its_tests_and_runs_as_its_readme_says(scaffolds):
    folder, environment = scaffolds
    projects = [f"acme-{kind}" for kind in KINDS]
    tested = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-c", "acme-store/pyproject.toml", *projects],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert tested.returncode == 0, tested.stdout

    jianmu("init", "team", cwd=folder)
    usage = {
        kind: re.search(r"```yaml\n(.*?)```", (folder / name / "README.md").read_text(), re.S)[1]
        for kind, name in zip(KINDS, projects, strict=True)
    }
    with (folder / "team" / "jianmu.yaml").open("a") as file:
        file.write(usage.pop("role").removeprefix("roles:\n"))
        sink = usage.pop("sink").removeprefix("plugins:\n")
        file.write(usage.pop("tools") + sink + "".join(usage.values()))
    done = jianmu("run", "team", "Count these words.", cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    assert " -> " in (folder / "team" / "logs" / "messages.log").read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("../outside", "such as acme-redis"),
        ("json", "taken in Python"),
        ("store-sqlite", "Try acme-store-sqlite"),
    ],
)
def test_an_unusable_name_is_refused_and_nothing_is_written(tmp_path, name, text):
    done = jianmu("new-plugin", name, "--kind", "role", cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert text in done.stderr


def test_an_existing_folder_is_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "README.md").write_text("precious")
    done = jianmu("new-plugin", "mine", "--kind", "role", cwd=tmp_path)
    assert done.returncode == 2
    assert "exists already" in done.stderr
    assert (tmp_path / "mine" / "README.md").read_text() == "precious"


def test_a_missing_kind_lists_the_kinds(tmp_path):
    done = jianmu("new-plugin", "mine", cwd=tmp_path)
    assert done.returncode == 2
    assert [kind for kind in KINDS if kind not in done.stderr] == []
