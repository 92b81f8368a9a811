"""Runs a stdio server so that none of its processes outlives it, or the process that started it.

The SDK ends a server that will not stop. It cannot do so when Jianmu itself is killed, and it
leaves the children of a server that has stopped. This file is run as a script, as the leader of
a new process group: `python guard.py PARENT_PID NAMES_OF_VARIABLES COMMAND...`.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

_POLL_INTERVAL = 0.25
_GRACE = 1.0


def _end_group_after(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_POLL_INTERVAL)
    # The server's input has closed with the parent, which is its cue to stop by itself.
    for number in (signal.SIGTERM, signal.SIGKILL):
        time.sleep(_GRACE)
        os.killpg(os.getpid(), number)


def main(parent_pid: str, names: str, *command: str) -> None:
    """Run *command* with only the named variables, and then end the whole group."""
    # A handler, unlike SIG_IGN, is not inherited by the server.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_end_group_after, args=(int(parent_pid),), daemon=True).start()
    environment = {name: os.environ[name] for name in json.loads(names) if name in os.environ}
    try:
        server = subprocess.Popen(command, env=environment)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    # Each end must see the pipes close when the other closes them.
    os.close(0)
    os.close(1)
    if code := server.wait():
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        with contextlib.suppress(OSError):
            print(f"The server {ending}.", file=sys.stderr, flush=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
