"""`jianmu worker` processes on the project in tests/fleet/project."""

import json
import os
import re
import subprocess
from collections import namedtuple

from tests.support import JIANMU, ROOT, until

PROJECT = ROOT / "tests" / "fleet" / "project"

Entry = namedtuple("Entry", "kind job step token pid at")


class Fleet:
    """Starts workers, and kills those that are left when its `with` ends."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {"FLEET_FOLDER": str(folder)}
        self._logs = {}
        (folder / "ledger").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._logs:
            process.kill()
            process.wait()
            print(f"Worker {process.pid}:\n{self.log(process)[-3000:]}")

    async def start(self, url, *options):
        path = self.folder / f"worker-{len(self._logs)}.log"
        with path.open("w") as log:
            process = subprocess.Popen(
                [JIANMU, "worker", PROJECT, *options],
                env={**os.environ, **self.environment, "JIANMU_STORE": url},
                stderr=log,
            )
        self._logs[process] = path
        await until(lambda: "is taking" in self.log(process) or process.poll() is not None)
        assert process.poll() is None
        return process

    def log(self, process):
        return self._logs[process].read_text()

    def health_url(self, process):
        return re.search(r"http://\S+", self.log(process))[0]

    def ledger(self):
        whole_lines = (self.folder / "ledger").read_text().split("\n")[:-1]
        return [Entry(*json.loads(line)) for line in whole_lines]

    def enough(self):
        """Let the jobs end."""
        (self.folder / "enough").touch()
