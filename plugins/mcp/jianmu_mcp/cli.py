"""`jianmu mcp`. The SDK is slow to import, so each command does that itself."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Annotated

import typer

from jianmu_core import ConfigError, Tool
from jianmu_core.cli import kit

app = typer.Typer(help="Offer a team over MCP, or list its MCP tools.", no_args_is_help=True)


@app.command()
def serve(
    project: kit.ProjectArgument = Path(),
    role: Annotated[
        list[str] | None, typer.Option(help="A role to offer in place of the entry. Repeatable.")
    ] = None,
    http: Annotated[bool, typer.Option("--http", help="Serve HTTP instead of stdio.")] = False,
    host: Annotated[
        str | None, typer.Option(help="By default, 127.0.0.1. Others need JIANMU_MCP_TOKEN.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default, 8000. 0 picks a free one.")
    ] = None,
    max_jobs: Annotated[int, typer.Option(min=1, help="Jobs at once. More calls wait.")] = 16,
    store: kit.StoreOption = None,
    model: kit.ModelOption = None,
) -> None:
    """Offer the project's team as a tool to MCP clients."""
    from jianmu_mcp import serve_http, serve_stdio
    from jianmu_mcp.server import TeamServer

    if http or host is not None or port is not None:
        token = os.environ.get(serve_http.TOKEN_VARIABLE, "").strip() or None
        host = "127.0.0.1" if host is None else host
        serve_http.check_exposure(host, token)
        port = 8000 if port is None else port
        work = functools.partial(serve_http.serve_http, host=host, port=port, token=token)
    else:
        work = functools.partial(serve_stdio.serve_stdio, wire=serve_stdio.claim_standard_streams())
    loaded = kit.load_project(project, model)
    with kit.opened_store(project, store, create=True) as opened:
        kit.run_until_signal(work(TeamServer(loaded, opened, role or (), max_jobs, store)))


@app.command()
def tools(project: kit.ProjectArgument = Path(), as_json: kit.JsonOption = False) -> None:
    """Start the project's MCP servers, and list their tools."""
    from jianmu_mcp.provider import MCPToolProvider

    loaded = kit.load_project(project)
    if not loaded.config.mcp:
        raise ConfigError(f"The project in {loaded.dir} names no servers under `mcp`.")
    with loaded.at():
        provider = MCPToolProvider(loaded.config.mcp, base_dir=loaded.dir)

    async def listed() -> list[Tool]:
        async with provider:
            return provider.get_tools()

    rows = [
        {
            "use": tool.effect_tags[-1].removeprefix("mcp:"),
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
        }
        for tool in kit.run_until_signal(listed())
    ]
    if as_json:
        kit.print_json(rows)
        return
    names = [kit.one_line(row["use"]) for row in rows]
    width = max(map(len, names), default=0)
    for name, row in zip(names, rows, strict=True):
        print(f"{name:{width}}  {kit.one_line(row['description'], 70)}".rstrip())
