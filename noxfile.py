"""The checks. `nox -l` lists them, and `nox -s NAME -- ARGUMENTS` runs one. They need uv."""

import contextlib
import json
import os
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
STORES = ["sqlite", "memory", "postgres"]
PLUGIN_KINDS = ["store", "checkpointer", "tools", "context", "role", "sink"]
KERNEL_AND_KIT = ["jianmu-core", "jianmu-store-memory", "jianmu-store-sqlite", "jianmu-testing"]
KERNEL_TESTS = [
    "tests/api",
    "tests/core",
    "tests/cli/test_new_plugin.py",
    "tests/plugins/testing/test_simulate.py",
]
KERNEL_TEST_TOOLS = ["hypothesis", "pytest-timeout", "pytest-xdist"]

nox.needs_version = ">=2025.10.14"
nox.options.default_venv_backend = "uv"
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = False

# Imports every module of one distribution, and loads its plugin.
WHEEL_CHECK = """
import importlib, importlib.metadata, sys
from jianmu_core import discover

distribution = importlib.metadata.distribution(sys.argv[1])
assert any(file.name == "py.typed" for file in distribution.files), "py.typed is missing"
for file in distribution.files:
    if file.suffix == ".py" and file.stem != "__main__":
        importlib.import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
declared = {each.name for each in distribution.entry_points.select(group="jianmu.plugins")}
loaded = {each.name for each in discover() if each.hooks}
assert declared <= loaded, [each.error for each in discover()]
"""

FIRST_PROGRAM = """
import asyncio
from jianmu_core import AgentTeam, role

@role(name="counter", trigger="message")
def counter(profile, state, ctx):
    ctx.reply(len(ctx.message.content.split()))

@role(name="boss")
async def boss(profile, state, ctx):
    worker = ctx.spawn("counter")
    reply = await ctx.ask(profile.task, to_agent_id=worker, timeout=30)
    return {"output": reply.content}

async def main():
    roles = {"boss": boss, "counter": counter}
    async with AgentTeam(roles=roles, store="sqlite:///team.db") as team:
        result = await team.run("boss", "count these four words", agent_id="job-1")
        assert result.output == 4
        assert len(team.runtime.list_agents()) == 2

asyncio.run(main())
"""


def _distributions() -> dict[str, Path]:
    """The folder of each distribution in the workspace, by name."""

    def read(folder: Path) -> dict:
        return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))

    patterns = read(ROOT)["tool"]["uv"]["workspace"]["members"]
    folders = [ROOT, *(each for pattern in patterns for each in sorted(ROOT.glob(pattern)))]
    return {read(folder)["project"]["name"]: folder for folder in folders}


def _sync(session: nox.Session, *options: str) -> None:
    """Install the workspace at the versions in uv.lock."""
    venv = session.virtualenv.location
    command = ["uv", "sync", "--quiet", "--locked", f"--python={venv}", *options]
    session.run_install(*command, env={"UV_PROJECT_ENVIRONMENT": venv})


def _pytest(session: nox.Session, *arguments: str) -> None:
    session.run("pytest", "-q", *(session.posargs or ["-n", "auto"]), *arguments)


class Workshop:
    """A folder outside the checkout, in which to use the packages as a user would."""

    def __init__(self, session: nox.Session, folder: Path) -> None:
        self.session, self.folder = session, folder
        self._programs = folder

    def run(self, program: str, *arguments: str | Path) -> str:
        """Run a program of the newest venv, and give what it printed on stdout."""
        path = shutil.which(program, path=self._programs) or self.session.error(f"No {program}.")
        env = {"PYTHONPATH": None, "VIRTUAL_ENV": str(self._programs.parent)}
        return self.session.run(
            path, *arguments, env=env, external=True, silent=True, stderr=None, log=False
        )

    def uv(self, *arguments: str | Path) -> None:
        env = {"VIRTUAL_ENV": str(self._programs.parent)}
        self.session.run("uv", "--quiet", *arguments, env=env, external=True, log=False)

    def new_venv(self, name: str, *options: str) -> None:
        self.session.log(f"In a new venv: {name}")
        venv = self.folder / "venvs" / name
        self.uv("venv", *options, venv)
        self._programs = venv / ("Scripts" if os.name == "nt" else "bin")

    def build(self, *names: str) -> dict[str, Path]:
        """Build each wheel from its source distribution, as a release would."""
        wheels = {}
        for name in names:
            self.uv("build", _distributions()[name], "--out-dir", self.folder / "dist" / name)
            (wheels[name],) = (self.folder / "dist" / name).glob("*.whl")
        return wheels


@contextlib.contextmanager
def _workshop(session: nox.Session) -> Iterator[Workshop]:
    with tempfile.TemporaryDirectory(prefix="jianmu-") as folder, session.chdir(folder):
        yield Workshop(session, Path(folder))


@nox.session
def lint(session: nox.Session) -> None:
    """Style, formatting, and the rules on what may import what."""
    _sync(session)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on every package."""
    _sync(session)
    session.run("mypy", *session.posargs)


@nox.session(default=False)
def marks(session: nox.Session) -> None:
    """Removing any one of the marks that save an agent fails a test."""
    _sync(session)
    session.run("python", "-m", "tests.architecture.remove_marks")


@nox.session(python=PYTHONS)
@nox.parametrize("store", STORES, ids=STORES)
def tests(session: nox.Session, store: str) -> None:
    """The whole suite on SQLite, and the kernel's tests on each other store."""
    _sync(session)
    paths = [] if store == "sqlite" else ["tests/api", "tests/core", "tests/crash", "tests/replay"]
    _pytest(session, f"--stores={store}", *paths)


@nox.session(python=PYTHONS[0])
@nox.parametrize("scope", ["kernel", "all"], ids=["kernel", "all"])
def lowest(session: nox.Session, scope: str) -> None:
    """The tests with the oldest dependencies that the packages allow."""
    editables = {name: f"--editable={folder}" for name, folder in _distributions().items()}
    # The kernel is also tried alone, because plugins' SDKs raise some of its lowest versions.
    tried = editables if scope == "all" else KERNEL_AND_KIT
    session.install("--resolution=lowest-direct", *(editables[name] for name in tried))
    # The test tools must not raise any either.
    pins = Path(session.create_tmp(), "lowest.txt")
    freeze = ["uv", "--quiet", "pip", "freeze", "--exclude-editable"]
    pins.write_text(session.run(*freeze, silent=True, stderr=None))
    tools = ["--group=test"] if scope == "all" else KERNEL_TEST_TOOLS
    session.install(f"--constraints={pins}", *tools)
    # Some of the kernel's tests name stock plugins, which load without their SDKs.
    session.install("--no-deps", *editables.values())
    _pytest(session, *([] if scope == "all" else KERNEL_TESTS))


@nox.session(python=False)
def wheels(session: nox.Session) -> None:
    """Each wheel, installed with only what it declares, imports and is discovered."""
    with _workshop(session) as shop:
        built = shop.build(*_distributions())
        # So that a wheel's siblings come from this build, and only if it asks for them.
        siblings = shop.folder / "siblings.txt"
        siblings.write_text("".join(f"{name} @ {built[name].as_uri()}\n" for name in built))
        for name, wheel in built.items():
            shop.new_venv(name)
            shop.uv("pip", "install", "--constraints", siblings, wheel)
            shop.run("python", "-c", WHEEL_CHECK, name)
            shop.run("jianmu", "--help")


def _repository(session: nox.Session, folder: Path) -> str:
    """The URL of a new git repository with the working tree's files, committed or not."""
    listing = ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = session.run(*listing, external=True, silent=True, stderr=None, log=False).split("\0")
    for name in names:
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ["user.name=nox", "user.email=nox@localhost", "commit.gpgsign=false"]
    git = ["git", "-C", folder, *(word for each in settings for word in ("-c", each))]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "The working tree"]):
        session.run(*git, *command, external=True, log=False)
    return f"git+{folder.as_uri()}"


@nox.session(python=False)
def install(session: nox.Session) -> None:
    """jianmu-core and jianmu-store-sqlite alone, installed by pip from wheels and from git."""
    with _workshop(session) as shop:
        url = _repository(session, shop.folder / "repository")
        sources = {
            "wheels": shop.build("jianmu-core", "jianmu-store-sqlite").values(),
            "git": [
                f"jianmu-core @ {url}",
                f"jianmu-store-sqlite @ {url}#subdirectory=plugins/store-sqlite",
            ],
        }
        for name, requirements in sources.items():
            shop.new_venv(name, "--seed")
            shop.run("pip", "install", "--quiet", "--no-compile", *requirements)
            (shop.folder / name).mkdir()
            with session.chdir(shop.folder / name):
                # The second run finds the finished job in the file.
                for _ in range(2):
                    shop.run("python", "-c", FIRST_PROGRAM)
                shop.run("jianmu", "init", "team")
                printed = shop.run("jianmu", "run", "team", "One two. Three.", "--json")
            if json.loads(printed)["output"] != {"sentences": 2, "words": 3}:
                session.error(f"jianmu run printed {printed}")


@nox.session(python=False)
def scaffolds(session: nox.Session) -> None:
    """Each kind of `jianmu new-plugin` is generated, installed, discovered and tested."""
    with _workshop(session) as shop:
        kit = shop.build("jianmu-core", "jianmu-store-memory", "jianmu-testing").values()
        for kind in session.posargs or PLUGIN_KINDS:
            name = f"acme-{kind}"
            shop.new_venv(name)
            shop.uv("pip", "install", *kit)
            shop.run("jianmu", "new-plugin", name, "--kind", kind)
            shop.uv("pip", "install", shop.folder / name)
            if name not in shop.run("jianmu", "plugins"):
                session.error(f"jianmu plugins does not list {name}.")
            session.log(shop.run("pytest", "-q", "-W", "error", name).splitlines()[-1])


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site in site/, and check that its API reference has every public name."""
    _sync(session, "--only-group=docs")
    session.run("mkdocs", "build", "--strict", "--config-file", "docs/tools/mkdocs.yml")


@nox.session(default=False)
def real_model(session: nox.Session) -> None:
    """The tests that need llama.cpp and a small real model."""
    _sync(session, "--group=real-model")
    session.run("pytest", "-m", "real_model", *session.posargs)


@nox.session(default=False)
def jaeger(session: nox.Session) -> None:
    """The tests that need a Jaeger server."""
    _sync(session)
    session.run("pytest", "-m", "jaeger", *session.posargs)


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """The benchmarks. Arguments after `--` go to `python -m contrib.benchmarks`."""
    _sync(session)
    session.run("python", "-m", "contrib.benchmarks", *session.posargs)
