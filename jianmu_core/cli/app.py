"""Puts the commands together, and turns errors into messages and exit codes."""

from __future__ import annotations

import io
import logging
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer

from jianmu_core import JianmuError, Plugins, __version__, discover
from jianmu_core.cli import check, init, list_plugins, new_plugin, operate, run, worker
from jianmu_core.cli.kit import Exit, Interrupted, exit_code_of, say

DEBUG_VARIABLE = "JIANMU_DEBUG"

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
)


class _ShortLog(logging.Handler):
    """Shows a logged error as its message and the line of the user's code, without a traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        # Indented, so that text from an agent cannot pass for a line of the command's own.
        text = record.getMessage().replace("\n", "\n    ")
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and os.environ.get(DEBUG_VARIABLE):
            text += "\n" + "".join(traceback.format_exception(error))
        elif error is not None:
            frames = traceback.extract_tb(error.__traceback__)
            if own := [each for each in frames if not each.filename.startswith(_LIBRARIES)]:
                text += f" ({Path(own[-1].filename).name}, line {own[-1].lineno})"
        say(text)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"jianmu {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run teams of agents that survive a crash."""


def _add(app: typer.Typer, commands: dict[str, Any], panel: str) -> None:
    for name, command in commands.items():
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=panel)
        else:
            app.command(name, rich_help_panel=panel)(command)


def build_app() -> typer.Typer:
    """The command line, with the commands of every plugin that loads."""
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    running = {"init": init.init, "run": run.run, "resume": run.resume, "ask": run.ask}
    _add(app, {**running, "worker": worker.worker, "check": check.check}, "Run a team")
    _add(app, operate.COMMANDS, "See and steer it")
    # A broken plugin must not take `jianmu plugins` down, since that says what is wrong with it.
    working = Plugins(disabled=[info.name for info in discover() if info.error])
    extending = {"plugins": list_plugins.plugins, "new-plugin": new_plugin.new_plugin}
    _add(app, extending | working.offers("jianmu_commands"), "Plugins")
    return app


def run_app() -> None:
    """Run the command that the arguments name, and exit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("jianmu")
    logger.addHandler(_ShortLog())
    logger.propagate = False
    try:
        build_app()(prog_name="jianmu")
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except JianmuError as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        say(f"Error: {error}")
        sys.exit(exit_code_of(error))
    sys.exit(Exit.OK)
