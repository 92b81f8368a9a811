"""What commands share, including those of plugins: options, stores, safe printing, exit codes."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import json
import os
import re
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Coroutine, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from jianmu_core import (
    ConfigError,
    HaltError,
    JianmuError,
    MessageStore,
    PluginError,
    StalledError,
    StoreError,
    UnstorableError,
    json_value,
    open_store,
    unknown_name,
)

if TYPE_CHECKING:
    from jianmu_core.config import Project

__all__ = [
    "GENERATED_ID",
    "Exit",
    "Interrupted",
    "JsonOption",
    "ModelOption",
    "ProjectArgument",
    "ProjectOption",
    "SessionOption",
    "StoreOption",
    "command_line",
    "default_store_file",
    "existing_session",
    "exit_code_of",
    "load_project",
    "one_line",
    "opened_store",
    "plain",
    "print_json",
    "run_until_signal",
    "safe",
    "say",
    "short_names",
    "store_url",
]

T = TypeVar("T")


class Exit(enum.IntEnum):
    """What the exit code says. A signal gives 128 plus its number."""

    OK = 0
    FAILED = 1
    """The job or command failed."""
    MISTAKE = 2
    """The arguments, the project or a plugin are wrong."""
    WAITING = 3
    """The job is intact, and waits for a decision, a fix or a message."""
    STORE = 4
    """The store is unreachable, damaged, or the session is open elsewhere."""


def exit_code_of(error: JianmuError) -> Exit:
    """The exit code for an error."""
    if isinstance(error, StoreError):
        return Exit.STORE
    if isinstance(error, HaltError | StalledError):
        return Exit.WAITING
    return Exit.MISTAKE if isinstance(error, ConfigError | PluginError) else Exit.FAILED


ProjectArgument = Annotated[Path, typer.Argument(help="The project's folder, or its YAML file.")]
ProjectOption = Annotated[Path, typer.Option("--project", "-p", help="The project's folder.")]
StoreOption = Annotated[
    str | None,
    typer.Option(
        envvar="JIANMU_STORE", help="A store URL. By default, SQLite in the project's .jianmu/."
    ),
]
SessionOption = Annotated[str | None, typer.Option(help="The session's name.")]
ModelOption = Annotated[str | None, typer.Option(help="The default model, such as openai:NAME.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON on stdout.")]

# Controls that a terminal would obey, marks that reorder text, and halves of characters.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: object) -> str:
    """Text from an agent, tool or user, with whatever a terminal would act on made visible."""
    lines = str(text).replace("\r\n", "\n")
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), lines)


def one_line(value: object, width: int = 100) -> str:
    """A safe excerpt of any value."""
    text = value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)
    excerpt = " ".join(safe(text[: width * 4]).split())
    return excerpt if len(excerpt) <= width else excerpt[: width - 1] + "…"


GENERATED_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def short_names(roles: Mapping[str, str]) -> dict[str, str]:
    """Names such as `scout-60c8` for the generated ids in *roles*, longer where two would clash."""
    names = {id_: f"{role}-{id_[:4]}" for id_, role in roles.items() if GENERATED_ID.fullmatch(id_)}
    uses = Counter([*names.values(), *roles])
    return {id_: name + id_[4:8] if uses[name] > 1 else name for id_, name in names.items()}


def plain(value: Any) -> Any:
    """Any stored value as JSON data. What has no JSON form, such as a set, is approximated."""
    with contextlib.suppress(UnstorableError):
        return json_value(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    return str(value)


def print_json(value: Any) -> None:
    """Print *value* on stdout, as ASCII JSON that no terminal or locale can misread."""
    print(json.dumps(plain(value), indent=2))


def say(text: object) -> None:
    """Tell the person something, on stderr."""
    print(safe(text), file=sys.stderr, flush=True)


def load_project(path: Path, model: str | None = None) -> Project:
    """Read a project. Its parsers are imported only now, to keep other commands quick."""
    from jianmu_core.config import Project

    return Project.load(path, model)


def default_store_file(project: Project) -> Path:
    """Where a project's sessions are kept when no store is named."""
    return project.dir / ".jianmu" / "sessions.db"


def store_url(project: Path, given: str | None, create: bool = False) -> str:
    """The store that was given, or the project's own, or the file under its `.jianmu/`."""
    if given:
        path = given.removeprefix("sqlite:///")
        if not (create or path in (given, ":memory:", "") or Path(path).expanduser().exists()):
            raise ConfigError(f"There is no file {path}.")
        return given
    loaded = load_project(project)
    if loaded.store_url is not None:
        return loaded.store_url
    file = default_store_file(loaded)
    folder = file.parent
    if not file.exists():
        if not create:
            raise ConfigError(
                f"The project in {loaded.dir} has no sessions. `jianmu run` starts one."
            )
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
        except OSError as error:
            raise ConfigError(f"{folder} cannot be made: {error.strerror}. Pass --store.") from None
    return f"sqlite:///{file}"


@contextlib.contextmanager
def opened_store(project: Path, given: str | None, create: bool = False) -> Iterator[MessageStore]:
    """Open the store that `store_url` chooses, and close it afterwards."""
    with contextlib.closing(open_store(store_url(project, given, create))) as store:
        yield store


def existing_session(store: MessageStore, name: str | None) -> str:
    """The session that was named, which must exist, or else the most recently changed one."""
    names = [info.id for info in store.sessions()]
    if name is not None and name not in names:
        raise unknown_name("session", name, names)
    if not names:
        raise ConfigError("The store has no sessions. `jianmu run` starts one.")
    return name or names[0]


def command_line(*words: object, store: str | None = None) -> str:
    """A command to suggest, quoted for a shell. A URL that may hold a password is left out."""
    parts = ["jianmu", *(shlex.quote(str(word)) for word in words)]
    if store and store != os.environ.get("JIANMU_STORE"):
        parts += ["--store", shlex.quote(store) if store.startswith("sqlite:") else "URL"]
    return " ".join(parts)


class Interrupted(Exception):
    """A signal ended the command, after its clean-up had run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.exit_code = 128 + signal_number


def run_until_signal(work: Coroutine[Any, Any, T]) -> T:
    """Run *work*. Ctrl-C or SIGTERM cancels it, and a second one ends the process at once."""
    received: list[int] = []

    async def main() -> T:
        task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()

        def on_signal(number: int, _frame: object) -> None:
            if received:
                # All that was committed is safe, as after any crash.
                os._exit(128 + number)
            received.append(number)
            loop.call_soon_threadsafe(task.cancel)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        if not received:
            raise
        raise Interrupted(received[0]) from None
