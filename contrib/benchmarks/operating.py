"""How long the operator's commands and Studio take on a large session.

python -m contrib.benchmarks.operating [--agents 1000] [--messages 100000] [--store URL] [--json]
"""

import argparse
import asyncio
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jianmu_core import AgentTeam, open_store, role

JIANMU = str(Path(sys.executable).with_name("jianmu"))
SESSION = "operating-benchmark"
LEADS = 4
TRAFFIC = 1000
COMMANDS = (
    "--version",
    "sessions",
    "ps",
    "ps --json",
    "why",
    "tree",
    "log",
    "log worker-500",
    "approvals",
    "pause worker-500",
)
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@role(trigger="always")
def manager(profile, state, ctx):
    """Waits for the reports of those below it."""


@role(trigger="message")
def worker(profile, state, ctx):
    """Passes a parcel to a random worker, so that nearly every message joins a new pair."""
    parcel = ctx.message.content
    if parcel["hops"]:
        after = f"worker-{random.randrange(profile.task)}"
        ctx.send({**parcel, "hops": parcel["hops"] - 1}, to_agent_id=after)
    else:
        ctx.send(f"Parcel {parcel['parcel']} has arrived.", to_agent_id=profile.parent_id)


def new_team(store, session_id=SESSION):
    return AgentTeam(roles=[manager, worker], store=store, session_id=session_id)


async def fill(team, agents, messages):
    """Spawn *agents* agents in three generations, and let them send *messages* messages."""
    workers = agents - LEADS - 1
    team.spawn("manager", agent_id="director")
    for number in range(LEADS):
        team.spawn("manager", parent_id="director", agent_id=f"lead-{number}")
    for number in range(workers):
        team.spawn("worker", workers, f"lead-{number % LEADS}", agent_id=f"worker-{number}")
    parcels = min(workers, messages // 2, 500)
    for number in range(parcels):
        share = len(range(number, messages, parcels))
        parcel = {"parcel": number, "hops": share - 2}
        team.runtime.enqueue_internal_message(f"worker-{number}", parcel)
    await team.wait_idle()


async def keep_sending(team):
    """About `TRAFFIC` more messages a second, so that what is measured is never at rest."""
    while True:
        for number in random.sample(range(500), TRAFFIC // 100):
            team.runtime.enqueue_internal_message(f"worker-{number}", {"parcel": number, "hops": 8})
        await asyncio.sleep(0.1)


async def timed(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def time_commands(url, folder, repeats):
    """Whole processes, from start to exit. `--version` is the cost of starting one."""

    def run(command):
        where = [] if command == "--version" else ["--store", url]
        if command not in ("--version", "sessions"):
            where += ["--session", SESSION]
        subprocess.run(
            [JIANMU, *command.split(), *where], cwd=folder, check=True, capture_output=True
        )

    for command in COMMANDS:
        runs = [await timed(asyncio.to_thread(run, command)) for _ in range(repeats)]
        yield f"jianmu {command}", statistics.median(runs)


async def time_studio(url, folder, repeats):
    """A new `jianmu studio` in Chromium, until what a person waits for is in the page."""
    from playwright.async_api import async_playwright

    arguments = ("studio", "--store", url, "--session", SESSION)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = await asyncio.create_subprocess_exec(JIANMU, *arguments, cwd=folder, **pipes)
    try:
        link = (await server.stdout.readline()).decode().strip()
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
            )
            page = await browser.new_page(viewport={"width": 1440, "height": 900})
            page.set_default_timeout(120_000)

            async def shows(selector, text=""):
                found = "([s, t]) => [...document.querySelectorAll(s)].some((e) => "
                await page.wait_for_function(
                    found + "e.textContent.includes(t))", arg=[selector, text]
                )

            async def select(name):
                await page.fill("#filter", name)
                await page.press("#filter", "Enter")
                await shows(".detail h2", name)
                await shows(".tree")
                await shows(".speech", name)

            async def send(text):
                await page.fill("#composer", text)
                await page.press("#composer", "Enter")
                await shows(".speech.mine", text)

            started = time.perf_counter()
            await page.goto(link)
            await shows(".cells i")
            yield "Studio: first drawing", time.perf_counter() - started
            await shows(".speech")
            yield "Studio: whole log read", time.perf_counter() - started
            refresh = "fetch(`api/team${location.hash.replace('#', '?')}`).then((r) => r.json())"
            runs = [await timed(page.evaluate(refresh + ".then(() => 0)")) for _ in range(repeats)]
            yield "Studio: one refresh of the team", statistics.median(runs)
            runs = [await timed(select(f"worker-{100 + number}")) for number in range(repeats)]
            yield "Studio: find an agent and show it", statistics.median(runs)
            await select("lead-0")
            runs = [await timed(send(f"Hello {number}")) for number in range(repeats)]
            yield "Studio: send a message and see it", statistics.median(runs)
    finally:
        server.terminate()
        await server.wait()


async def measure(url, folder, agents, messages, repeats):
    """Each step's name and seconds."""
    store = open_store(url)
    if any(info.id == SESSION for info in store.sessions()):
        sys.exit(f"The store already has a session named {SESSION}. Delete it first.")
    try:
        async with new_team(store) as team:
            await fill(team, agents, messages)
            traffic = asyncio.create_task(keep_sending(team))
            figures = [each async for each in time_commands(url, folder, repeats)]
            figures += [each async for each in time_studio(url, folder, repeats)]
            traffic.cancel()
            return dict(figures)
    finally:
        store.delete(SESSION)
        store.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--store", help="a store URL; by default, a temporary SQLite file")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if given.agents < 600 or given.messages < 1000:
        parser.error("it needs at least 600 agents and 1,000 messages")
    if shutil.which("chromium") is None:
        parser.error("it needs chromium on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        url = given.store or f"sqlite:///{folder}/team.db"
        figures = asyncio.run(measure(url, folder, given.agents, given.messages, given.repeats))
    if given.json:
        print(json.dumps(figures, indent=2))
        return
    print(f"| {given.agents:,} agents, {given.messages:,} messages | Seconds |\n|---|--:|")
    for name, seconds in figures.items():
        print(f"| {f'`{name}`' if name.startswith('jianmu') else name} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
