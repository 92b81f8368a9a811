"""`jianmu plugins`."""

from __future__ import annotations

import typer

from jianmu_core import discover
from jianmu_core.cli import kit


def plugins(as_json: kit.JsonOption = False) -> None:
    """List the installed plugins with their hooks, and say why any failed to load."""
    infos = discover()
    if as_json:
        fields = ("name", "distribution", "version", "hooks", "error")
        kit.print_json([{name: getattr(info, name) for name in fields} for info in infos])
    elif not infos:
        print("No plugins are installed. Start with a store, such as jianmu-store-sqlite.")
    else:
        rows = [("PLUGIN", "DISTRIBUTION", "VERSION", "HOOKS")]
        for info in infos:
            hooks = ", ".join(hook.removeprefix("jianmu_") for hook in info.hooks)
            status = f"FAILED: it {info.error}" if info.error else hooks or "disabled"
            rows.append((info.name, info.distribution or "", info.version or "", status))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        for row in rows:
            print(kit.safe("  ".join([*map(str.ljust, row, widths), row[3]])))
    if any(info.error for info in infos):
        raise typer.Exit(kit.Exit.FAILED)
