"""Offers `sqlite:///PATH` as a store and as a checkpointer."""

from collections.abc import Callable

from jianmu_core import CheckpointerProtocol, ConfigError, MessageStore, hookimpl
from jianmu_store_sqlite.checkpointer import DEFAULT_KEEP, SqliteCheckpointer
from jianmu_store_sqlite.store import SqliteStore

_PREFIX = "sqlite:///"


def _path_in(url: str) -> str:
    if not url.lower().startswith(_PREFIX) or len(url) == len(_PREFIX):
        raise ConfigError(
            f"{url!r} names no file. Use 'sqlite:///relative.db' or 'sqlite:////absolute.db'."
        )
    return url[len(_PREFIX) :]


def _checkpointer(url: str, keep: int = DEFAULT_KEEP) -> CheckpointerProtocol:
    return SqliteCheckpointer(_path_in(url), keep)


@hookimpl
def jianmu_message_store() -> dict[str, Callable[[str], MessageStore]]:
    return {"sqlite": lambda url: SqliteStore(_path_in(url))}


@hookimpl
def jianmu_checkpointer() -> dict[str, Callable[..., CheckpointerProtocol]]:
    return {"sqlite": _checkpointer}
