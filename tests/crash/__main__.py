"""Kill a team at random moments, and check that it loses and repeats nothing.

python -m tests.crash --kills 1000 [--seed N] [--store postgres | URL]
"""

import argparse
import contextlib
import logging
import sys
import tempfile
from pathlib import Path

from tests.crash.harness import FaultError, Harness
from tests.crash.stores import BROKEN, Sound
from tests.support import postgres


def main():
    parser = argparse.ArgumentParser("python -m tests.crash", description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", default="sqlite", help="sqlite, postgres, or a scratch URL")
    parser.add_argument("--break-commit", choices=BROKEN, help="show that the checks can fail")
    options = parser.parse_args()
    # The team's forged cheque and its waits for approval are meant to happen.
    logging.getLogger("jianmu").setLevel(logging.ERROR)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jianmu-crash-")))
        url = options.store
        if url == "sqlite":
            url = f"sqlite:///{folder}/team.db"
        elif url == "postgres":
            url = postgres.fresh_url(stack.enter_context(postgres.server()))
        harness = Harness(url, folder, BROKEN.get(options.break_commit, Sound))
        try:
            harness.run(options.seed, options.kills)
        except FaultError as fault:
            sys.exit(f"FAULT. {fault}")
    for name, count in harness.tally.items():
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
