"""Adds `jianmu studio`."""

from typing import Any

from jianmu_core import hookimpl


@hookimpl
def jianmu_commands() -> dict[str, Any]:
    from jianmu_studio.command import studio

    return {"studio": studio}
