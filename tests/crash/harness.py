"""Kills a working team with SIGKILL, resumes it until its job ends, and checks the job."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import select
import signal
import threading
import time
import traceback
import uuid
from collections import Counter

from jianmu_core import open_store
from tests.crash import checks, ledger, life
from tests.crash.stores import Sound

# The kill comes from another process, so that it can land anywhere, even inside the database's
# own code. A seed picks the ledger entry after which it is sent, and a delay.
_LONGEST_DELAY = 0.0015
_OVERRUN = 12


class FaultError(Exception):
    """The team broke a promise."""


class _Fuse:
    """Tells the parent when to kill. If the parent is slow, the child waits a little further on."""

    def __init__(self, pipe, entries):
        self._pipe, self._entries = pipe, entries
        self._count = itertools.count(1)
        self._lit = False

    def on_entry(self):
        count = next(self._count)
        if count == self._entries:
            self._lit = True
            os.write(self._pipe, b"!")
        elif count >= self._entries + _OVERRUN:
            threading.Event().wait(life.PATIENCE)

    def put_out(self):
        if self._lit:
            threading.Event().wait(life.PATIENCE)
        self._entries = float("inf")


class Harness:
    """`tally` counts the kills, and what they interrupted."""

    def __init__(self, url, folder, store_class=Sound):
        self._url, self._folder, self._store_class = url, folder, store_class
        self.tally = Counter()
        # This run also warms the process up, so that a forked child starts working at once.
        session_id = uuid.uuid4().hex
        self._calm_outcome = self._live(session_id, 0, _Fuse(None, float("inf")), {})
        self._calm_entries = ledger.read(folder / session_id)

    def run(self, seed, kills):
        """Run jobs until *kills* kills have hit unfinished work, or raise `FaultError`."""
        for job in itertools.count():
            if self.tally["kills"] >= kills:
                return
            self._run_job(f"{seed}/{job}", kills)

    def _run_job(self, seed, kills):
        chance, session_id = random.Random(seed), uuid.uuid4().hex
        # Half of the jobs unload every idle agent, and load it again for its next message. That
        # would expose a broken store with no kill, which is not what those are meant to show.
        unloads = chance.random() < 0.5 and self._store_class is Sound
        options = {"resident_limit": 0} if unloads else {}
        for number in itertools.count():
            # Many kills fall early in a life, while it is still recovering from the last.
            span = chance.choice([30, len(self._calm_entries) // 3])
            entries = chance.randint(1, span) if self.tally["kills"] < kills else float("inf")
            delay = chance.uniform(0, _LONGEST_DELAY)
            if number and self._store_class is not Sound:
                # A lost message can hang the job, which is the fault that is hoped for here.
                options["patience"] = 10
            report = self._fork(session_id, number, entries, delay, options)
            noted = ledger.read(self._folder / session_id)
            if report is not None or any(checks.repeats(noted)):
                break
            self._count_kill([entry.kind for entry in noted if entry.life == number])
        if report is None:
            found = list(checks.repeats(noted))
        elif "error" in report:
            found = [f"the job failed: {report['error']}"]
        else:
            found = list(checks.faults(noted, report, self._calm_entries, self._calm_outcome))
        if found:
            raise FaultError(f"Job {seed}, in its process {number + 1}:\n" + "\n".join(found))
        self._count_job(noted)

    def _count_kill(self, kinds):
        if "done" not in kinds:
            self.tally["kills"] += 1
            self.tally["kills during a commit"] += kinds.count("commit") > kinds.count("committed")

    def _count_job(self, entries):
        kinds, calm = (Counter(e.kind for e in each) for each in (entries, self._calm_entries))
        self.tally["jobs"] += 1
        self.tally["unknown outcomes that had happened"] += kinds["resolved"]
        self.tally["unknown outcomes that had not"] += kinds["retried"]
        self.tally["cut-off safe calls made again"] += kinds["fetch"] - calm["fetch"]
        self.tally["cut-off model calls made again"] += kinds["think"] - calm["think"]

    def _fork(self, session_id, number, entries, delay, options):
        """Give the job a process. Return its report, or None if it was killed."""
        (self._folder / session_id).touch()
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                try:
                    report = self._live(session_id, number, _Fuse(writing, entries), options)
                except Exception:
                    report = {"error": traceback.format_exc()}
                with os.fdopen(writing, "w") as pipe:
                    json.dump(report, pipe)
            finally:
                os._exit(0)
        os.close(writing)
        try:
            with os.fdopen(reading, "rb") as pipe:
                while not select.select([pipe], [], [], 0.5)[0]:
                    # A team that has gone wrong may hang, and there is no need to wait for it.
                    if any(checks.repeats(ledger.read(self._folder / session_id))):
                        return None
                if (first := pipe.read(1)) != b"!":
                    return json.loads(first + pipe.read() or b'{"error": "it died by itself"}')
                time.sleep(delay)
                os.kill(child, signal.SIGKILL)
                late = pipe.read()
                return json.loads(late) if late.endswith(b"}") else None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)

    def _live(self, session_id, number, fuse, options):
        book = ledger.Ledger(self._folder / session_id, number, fuse.on_entry)

        def on_done():
            book.note("done")
            fuse.put_out()

        with contextlib.closing(book), contextlib.closing(open_store(self._url)) as store:
            noted = self._store_class(store, book)
            return asyncio.run(life.live(noted, session_id, book, on_done, **options))
