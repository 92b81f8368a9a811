"""How much one process and one file can hold."""

import asyncio
import statistics
import subprocess
import sys

from contrib.benchmarks.harness import PAYLOAD, Meter, Workload, expect, memory_kb, scratch_file
from contrib.benchmarks.ours.parts import Rally, boss, echo
from jianmu_core import AgentTeam, open_store

_MB = 1024 / 1e6
_PARTS = 10
_SPAWNS_A_COMMIT = 1000
_OPENINGS = 5

_OPEN_AND_ASK = """
import asyncio, sys, time
from contrib.benchmarks.ours.parts import echo
from jianmu_core import AgentTeam

async def main(store, agent_id):
    started = time.perf_counter()
    async with AgentTeam([echo], store=store) as team:
        reply = await team.ask("awake", to_agent_id=agent_id)
        print(reply.content, time.perf_counter() - started)

asyncio.run(main(*sys.argv[1:]))
"""


def _note_growth(meter: Meter, readings: list[int]) -> None:
    """Bounded buffers fill in the first half, so growth in the second half is a leak."""
    meter.figures["half_mb"] = readings[_PARTS // 2 - 1] * _MB
    meter.figures["end_mb"] = readings[-1] * _MB
    meter.figures["growth"] = readings[-1] / readings[_PARTS // 2 - 1]


async def endless_mail(n: int, meter: Meter) -> int:
    rally, readings, hops = Rally(-(-n // (2 * _PARTS))), [], 0
    async with AgentTeam([rally.role]) as team:
        await rally.line_up(team)
        with meter:
            for _ in range(_PARTS):
                rally.tallies[0].count = 0
                hops += await rally.play(team)
                readings.append(memory_kb())
    _note_growth(meter, readings)
    return hops


async def churn(n: int, meter: Meter) -> int:
    each, readings = -(-n // _PARTS), []
    async with AgentTeam([echo]) as team:
        with meter:
            for _ in range(_PARTS):
                for _ in range(each):
                    agent_id = team.spawn("echo", topics=["news"])
                    reply = await team.ask(PAYLOAD, to_agent_id=agent_id)
                    expect("reply", reply.content, PAYLOAD)
                    team.runtime.kill(agent_id)
                readings.append(memory_kb())
        expect("agents left", team.runtime.list_agents(), [])
    _note_growth(meter, readings)
    return each * _PARTS


async def parked(n: int, meter: Meter) -> int:
    with scratch_file() as path:
        store = f"sqlite:///{path}"
        async with AgentTeam([echo], store=store) as team:
            with meter:
                for number in range(n):
                    team.spawn("echo", agent_id=f"agent-{number}")
                    if number % _SPAWNS_A_COMMIT == 0:
                        await team.runtime.flush()
                await team.wait_idle()
            for number in range(0, n, max(1, n // 100)):
                reply = await team.ask(number, to_agent_id=f"agent-{number}")
                expect("a parked agent's reply", reply.content, number)
        meter.figures["peak_mb"] = memory_kb("VmHWM") * _MB
        meter.figures["file_mb"] = path.stat().st_size / 1e6
        openings = (_open_and_ask(store, f"agent-{n - 1}") for _ in range(min(n, _OPENINGS)))
        meter.figures["open_ms"] = statistics.median(openings) * 1e3
    return n


def _open_and_ask(store: str, agent_id: str) -> float:
    command = [sys.executable, "-c", _OPEN_AND_ASK, store, agent_id]
    reply, seconds = subprocess.check_output(command, text=True).split()
    expect("the reply after opening", reply, "awake")
    return float(seconds)


async def sessions(n: int, meter: Meter) -> int:
    with scratch_file() as path:
        store = open_store(f"sqlite:///{path}")

        async def open_team(number: int) -> AgentTeam:
            return await AgentTeam([boss, echo], store=store, session_id=f"s{number}").start()

        with meter.with_memory(n):
            teams = await asyncio.gather(*map(open_team, range(n)))
            results = await asyncio.gather(*(team.run("boss", team.session_id) for team in teams))
        meter.figures["peak_mb"] = memory_kb("VmHWM") * _MB
        expect("sessions open together", sum(each.owned for each in store.sessions()), n)
        expect("outputs", [each.output for each in results], [f"s{i}" for i in range(n)])
        await asyncio.gather(*(team.close() for team in teams))
        store.close()
    return n


WORKLOADS: dict[str, Workload] = {
    "endless_mail": endless_mail,
    "churn": churn,
    "parked": parked,
    "sessions": sessions,
}
