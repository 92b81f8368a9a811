"""Crashing generated programs at every commit: `python -m tests.replay.simulated FIRST COUNT`."""

import sys

from jianmu_testing import SimulationError, simulate
from tests.replay import programs


def crash_everywhere(seed):
    """Run one program, and again with a crash before and after each of its commits."""
    generated = programs.generate(seed)

    async def program(team, world):
        await programs.start(team)
        output = (await team.wait("job")).output
        programs.check(generated, world, output, programs.sent_to_user(await team.save_snapshot()))

    roles = programs.team_of(generated)
    options = {"seeds": [seed], "crash_seeds": 1, **programs.OPTIONS}
    return simulate(program, roles, world=programs.World, **options)


def main(first, count):
    crashes, failed = 0, []
    for seed in range(first, first + count):
        try:
            crashes += crash_everywhere(seed).crashes
        except SimulationError as error:
            failed.append(seed)
            print(f"Program {seed}, trial {error.replay}: {str(error).splitlines()[2]}", flush=True)
    print(f"{count} programs, {crashes} crashes, {len(failed)} failed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
