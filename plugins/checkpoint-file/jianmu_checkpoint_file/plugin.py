"""Offers `file:PATH` as a checkpointer."""

from collections.abc import Callable

from jianmu_checkpoint_file.checkpointer import DEFAULT_FOLDER, DEFAULT_KEEP, FileCheckpointer
from jianmu_core import CheckpointerProtocol, ConfigError, hookimpl


def _checkpointer(url: str, keep: int = DEFAULT_KEEP) -> CheckpointerProtocol:
    path = url.partition(":")[2]
    if path.startswith("//") and not path.startswith("///"):
        raise ConfigError(f"{url!r} names a host. Use 'file:relative/folder' or 'file:/absolute'.")
    return FileCheckpointer(path or DEFAULT_FOLDER, keep)


@hookimpl
def jianmu_checkpointer() -> dict[str, Callable[..., CheckpointerProtocol]]:
    return {"file": _checkpointer}
