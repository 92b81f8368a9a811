"""`jianmu new-plugin`."""

from __future__ import annotations

import enum
import importlib.util
import keyword
import re
import shutil
import string
from pathlib import Path
from typing import Annotated

import typer

from jianmu_core import ConfigError, __version__, discover

_TEMPLATES = Path(__file__).with_name("templates")
_LONGEST_NAME = 40
_RESERVED = ("jianmu", "tests")


class Kind(enum.StrEnum):
    """What the plugin adds. Each has a folder of templates."""

    STORE = "store"
    CHECKPOINTER = "checkpointer"
    TOOLS = "tools"
    CONTEXT = "context"
    ROLE = "role"
    SINK = "sink"


def new_plugin(
    name: Annotated[str, typer.Argument(help="The distribution's name, such as acme-redis.")],
    kind: Annotated[Kind, typer.Option(help="What the plugin adds.")],
) -> None:
    """Write a small working plugin in ./NAME, with its entry point and contract tests."""
    fields = _fields(name)
    package, folder = fields["package"], Path(name)
    templates = {
        "pyproject.toml": "common/pyproject.toml",
        "README.md": "common/README.md",
        f"{package}/__init__.py": "common/init.py",
        f"{package}/plugin.py": f"{kind}/plugin.py",
        f"{package}/{kind}.py": f"{kind}/code.py",
        f"tests/test_{package}.py": f"{kind}/test.py",
    }
    fields["kind"] = kind
    fields["usage"] = _filled(f"{kind}/usage.yaml", fields).rstrip()
    files = {path: _filled(template, fields) for path, template in templates.items()}
    try:
        _write(folder, files)
    except FileExistsError:
        raise ConfigError(f"{folder} exists already, so nothing was written.") from None
    except OSError as error:
        raise ConfigError(f"The plugin cannot be written in {folder}: {error.strerror}.") from None
    print(f"Wrote {folder}. Your code goes in {folder / package / f'{kind}.py'}. Try it:")
    print(f"  pip install -e ./{name}\n  pytest {name}\n  jianmu plugins")
    if importlib.util.find_spec("jianmu_testing") is None:
        print("Its tests need jianmu-testing. In a clone of Jianmu:")
        print("  pip install plugins/testing plugins/store-memory")


def _fields(name: str) -> dict[str, str]:
    if len(name) > _LONGEST_NAME or not re.fullmatch(
        r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name
    ):
        raise ConfigError(
            f"A plugin's name is up to {_LONGEST_NAME} ASCII letters and digits in words joined by "
            f"'-', and starts with a letter, such as acme-redis. {name[:100]!r} is not."
        )
    package = name.lower().replace("-", "_")
    plugin = package.replace("_", "-").removeprefix("jianmu-")
    # The new folder itself would be found as a namespace package, which has no origin.
    module = importlib.util.find_spec(package)
    if keyword.iskeyword(package) or package in _RESERVED or (module and module.origin):
        raise ConfigError(f"The name {package} is taken in Python. Try acme-{plugin}.")
    if not plugin[0].isalpha() or plugin in [info.name for info in discover()]:
        raise ConfigError(f"A plugin cannot be called {plugin!r} here. Try acme-{plugin}.")
    major, minor = __version__.split(".")[:2]
    return {
        "name": name,
        "package": package,
        "plugin": plugin,
        "kernel": f">={__version__},<{major}.{int(minor) + 1}",
    }


def _filled(template: str, fields: dict[str, str]) -> str:
    text = (_TEMPLATES / f"{template}.tmpl").read_text(encoding="utf-8")
    return string.Template(text).substitute(fields)


def _write(folder: Path, files: dict[str, str]) -> None:
    folder.mkdir()
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
