"""A generated program under real SIGKILLs: `python -m tests.replay.killed FIRST COUNT`."""

import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from jianmu_core import AgentTeam, UnknownNameError, open_store
from tests.replay import programs
from tests.support import ROOT
from tests.support.trees import Interposed


class Doomed(Interposed):
    """Kills its process around one commit."""

    last_commit = 0

    async def commit(self, batch, apply):
        if self.commits == self.last_commit:
            if self.commits % 2:
                await apply(batch)
            os.kill(os.getpid(), signal.SIGKILL)
        await apply(batch)


async def live(seed, folder, last_commit):
    generated, world = programs.generate(seed), programs.World(folder / "world")
    store = Doomed(open_store(f"sqlite:///{folder}/team.db"))
    store.last_commit = last_commit
    roles = programs.team_of(generated, tick=0.02)
    async with AgentTeam(roles, store=store, deps=world, **programs.OPTIONS) as team:
        for approval in await team.runtime.approvals():
            has_run = json.loads(json.dumps(approval.arguments[:2])) in world.entries("acted")
            with contextlib.suppress(UnknownNameError):
                await (team.runtime.resolve if has_run else team.runtime.approve)(approval.id)
        await programs.start(team)
        output = (await team.wait("job")).output
        programs.check(generated, world, output, programs.sent_to_user(await team.save_snapshot()))


def kill_until_done(seed, folder):
    """Run one program in a new process, with a new hash seed, after each kill. Counts the kills."""
    rng = random.Random(seed)
    for kills in range(100):
        last_commit = rng.randint(3, 8 + 2 * kills)
        life = subprocess.run(
            [sys.executable, "-m", "tests.replay.killed"],
            input=json.dumps([seed, str(folder), last_commit]),
            env={**os.environ, "PYTHONHASHSEED": str(rng.randrange(1, 2**31))},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=60,
        )
        if life.returncode != -signal.SIGKILL:
            assert life.returncode == 0, life.stderr
            return kills
    raise AssertionError("The program made no progress.")


def main(first, count):
    kills = 0
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            kills += kill_until_done(seed, folder)
    print(f"{count} programs came through {kills} kills.")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*map(int, sys.argv[1:]))
    else:
        seed, folder, last_commit = json.load(sys.stdin)
        asyncio.run(live(seed, Path(folder), last_commit))
