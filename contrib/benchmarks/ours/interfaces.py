"""The ways in and out of a process: traces, MCP and the command line."""

import asyncio
import subprocess
import sys
from pathlib import Path

from contrib.benchmarks.harness import Meter, Workload, expect, scratch_file
from contrib.benchmarks.ours.parts import Rally
from jianmu_core import AgentProfile, AgentTeam, RunContext, StateManager, role

_MCP_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("adder", log_level="WARNING")

@server.tool(structured_output=False)
async def add(a: int, b: int) -> str:
    return str(a + b)

server.run()
"""

_GREETER = """
from jianmu_core import role

@role
def greeter(profile, state, ctx):
    return {"output": f"Hello, {profile.task}"}
"""


async def tracing(n: int, meter: Meter) -> int:
    import jianmu_otel
    from tests.support.otlp import Collector, http_collector

    # Decoding is the collector's work, so it waits until the clock has stopped.
    collector, bodies = Collector(), list[bytes]()
    decode, collector.take_traces = collector.take_traces, bodies.append
    rally = Rally(-(-n // 2))
    with http_collector(collector):
        config = {"otel": {"endpoint": collector.url, "metrics": False}}
        async with AgentTeam([rally.role], plugin_config=config) as team:
            await rally.line_up(team)
            with meter.with_stalls():
                hops = await rally.play(team)
                await asyncio.to_thread(jianmu_otel.flush)
        jianmu_otel.flush()
    for body in bodies:
        decode(body)
    sends = sum(span.kind == "PRODUCER" for span in collector.spans)
    expect("spans of sends", sends, hops)
    return hops


async def mcp(n: int, meter: Meter) -> int:
    @role
    async def caller(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
        tools = {each.name: each for each in ctx.runtime.get_all_tools(profile.id)}
        total = 0
        for _ in range(n):
            total = int(await ctx.call_tool(tools["adder__add"], {"a": total, "b": 1}))
        state["output"] = total

    servers = {"adder": {"command": [sys.executable, "-c", _MCP_SERVER]}}
    async with AgentTeam([caller], mcp=servers) as team:
        with meter.with_stalls():
            result = await team.run("caller")
    expect("total", result.output, n)
    return n


def command_line(n: int, meter: Meter) -> int:
    roles = "".join(f"  role{number}: {{use: 'greeting:greeter'}}\n" for number in range(n))
    with scratch_file("jianmu.yaml") as path:
        path.write_text(f"entry: role0\nroles:\n{roles}")
        path.with_name("greeting.py").write_text(_GREETER)
        command = [str(Path(sys.executable).with_name("jianmu")), "run", str(path.parent), "world"]
        with meter:
            done = subprocess.run(command, capture_output=True, text=True)
    expect(f"output, with {done.stderr!r}", done.stdout.strip(), "Hello, world")
    return 1


WORKLOADS: dict[str, Workload] = {"tracing": tracing, "mcp": mcp, "command_line": command_line}
