"""Three workers and 200 busy sessions, through every kind of failure in turn."""

import asyncio
import contextlib
import itertools
import signal
import time
from collections import Counter, defaultdict

import pytest

from jianmu_core import connect, open_store
from tests.support import postgres
from tests.support.fleet import Fleet
from tests.support.proxy import Proxy

JOBS = [f"job-{number}" for number in range(200)]
MOVE_WITHIN = 10

# Every commit writes its session's "meta". This notes, behind the store's back, who did.
AUDIT = """
CREATE TABLE audit (id serial, session text, backend integer, seq integer);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO audit (session, backend, seq)
    VALUES (new.session, pg_backend_pid(), (convert_from(new.value, 'UTF8')::json->>'seq')::int);
    RETURN NULL;
END $$;
CREATE TRIGGER audit AFTER INSERT OR UPDATE ON records
FOR EACH ROW WHEN (new.key = 'meta') EXECUTE FUNCTION audit();
"""


def hosts(fleet):
    """The process that last worked on each job."""
    return {entry.job: entry.pid for entry in fleet.ledger()}


def busiest(fleet, workers):
    load = Counter(hosts(fleet).values())
    return max(workers, key=lambda process: load[process.pid])


async def carry_on(fleet, since, victim=None):
    """Wait until every job has gone on, away from *victim*. Gives the seconds that it took."""
    while True:
        resumed = {}
        for entry in fleet.ledger():
            if entry.at > since and entry.pid != victim:
                resumed.setdefault(entry.job, entry.at - since)
        if len(resumed) == len(JOBS):
            return round(max(resumed.values()), 1)
        assert time.time() < since + 40, f"these never went on: {set(JOBS) - set(resumed)}"
        await asyncio.sleep(0.25)


async def break_everything(fleet, cluster, workers, start_worker):
    took = {}

    victim = busiest(fleet, workers)
    since = time.time()
    victim.kill()
    del workers[victim]
    await start_worker()
    took["kill"] = await carry_on(fleet, since, victim.pid)

    victim = busiest(fleet, workers)
    victim.send_signal(signal.SIGSTOP)
    took["freeze"] = await carry_on(fleet, time.time(), victim.pid)
    thaw = (victim.pid, time.time())
    victim.send_signal(signal.SIGCONT)
    await carry_on(fleet, time.time())
    assert "no longer owns" in fleet.log(victim)

    cluster.stop("immediate")
    cluster.start()
    took["restart"] = await carry_on(fleet, time.time())

    victim = busiest(fleet, workers)
    workers[victim].hold()
    took["cut"] = await carry_on(fleet, time.time(), victim.pid)
    # The commits that it sent into the void now arrive.
    workers[victim].resume()
    return took, thaw


@pytest.mark.timeout(300)
async def test_every_job_survives_a_kill_a_freeze_a_restart_and_a_cut(tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(postgres.Cluster())
        url = postgres.fresh_url(cluster.dsn)
        store = stack.enter_context(contextlib.closing(open_store(url)))
        postgres.sql(url, AUDIT)
        fleet = stack.enter_context(Fleet(tmp_path))
        workers = {}

        async def start_worker():
            proxy = stack.enter_context(Proxy(url))
            workers[await fleet.start(proxy.url, "--max-sessions", "150")] = proxy

        await asyncio.gather(*(start_worker() for _ in range(3)))
        since = time.time()
        for job in JOBS:
            await connect(store, job).start("adder", job, agent_id="adder")
        await carry_on(fleet, since)

        took, thaw = await break_everything(fleet, cluster, workers, start_worker)

        fleet.enough()
        outputs = {}
        for job in JOBS:
            client = connect(store, job)
            while "output" not in (state := await client.state("adder")):
                await asyncio.sleep(0.1)
            outputs[job] = state["output"]
            steps = len(outputs[job]["tokens"])
            assert outputs[job]["total"] == sum(number**2 for number in range(1, steps + 1))
            assert (await client.state("squarer"))["asked"] == steps
        assert all(process.poll() is None for process in workers)
        repeats = check_effects(fleet.ledger(), outputs, *thaw)
        moves = check_commits(
            postgres.sql(url, "SELECT session, backend, seq FROM audit ORDER BY id")
        )

    print(f"Seconds until every job went on: {took}. {moves} moves, {repeats} cut-off effects.")
    assert moves > len(JOBS) and repeats > 0
    assert max(took.values()) < MOVE_WITHIN


def check_effects(ledger, outputs, thawed_pid, thawed_at):
    """Only an effect that was cut off runs again. Gives the number that did."""
    finished, began = set(), Counter()
    for entry in ledger:
        effect = (entry.job, entry.step)
        if entry.kind == "began":
            # If it froze between recording an effect's start and the call, the call comes now.
            just_thawed = entry.pid == thawed_pid and 0 <= entry.at - thawed_at < 1
            assert effect not in finished or just_thawed
            began[effect] += 1
        else:
            assert entry.token == outputs[entry.job]["tokens"][entry.step]
            finished.add(effect)
    return began.total() - len(began)


def check_commits(audit):
    """A session never goes back to a former owner, or an earlier state. Gives its moves."""
    commits = defaultdict(list)
    for session, backend, seq in audit:
        commits[session].append((backend, seq))
    moves = 0
    for history in commits.values():
        backends, seqs = zip(*history, strict=True)
        owners = [backend for backend, _ in itertools.groupby(backends)]
        assert len(owners) == len(set(owners))
        assert list(seqs) == sorted(seqs)
        moves += len(owners) - 1
    return moves
