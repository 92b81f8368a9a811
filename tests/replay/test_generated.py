"""Generated programs replay as they first ran, or are held."""

import asyncio
import contextlib
import random

import pytest

from jianmu_core import AgentTeam, ReplayError, RunResult, UnknownNameError, connect, open_store
from jianmu_core.tree.replay import arguments, matching
from jianmu_core.worker import Worker
from jianmu_testing import SimulationError
from tests.replay import killed, programs, simulated
from tests.support import until

TWISTS = ("other arguments", "other function", "left out", "one more", "a send", "early return")
# Each of these hands an outcome over in the instant in which a replay starts a timer afresh.
RARE = (1658, 2324, 3357, 3444)


@pytest.mark.parametrize("seed", [*range(100), *RARE])
def test_a_crash_at_any_commit_repeats_no_effect_and_holds_no_agent(seed):
    assert simulated.crash_everywhere(seed).crashes > 0


@pytest.mark.parametrize("seed", range(8))
def test_a_program_comes_through_real_kills_with_other_hash_seeds(seed, tmp_path):
    assert killed.kill_until_done(seed, tmp_path) > 0


async def on_a_worker(seed, store):
    """Every effect waits for approval, which comes once the worker has closed the session."""
    generated, world = programs.generate(seed), programs.World()
    options = {"roles": programs.team_of(generated, 0.02, True), "deps": world, **programs.OPTIONS}
    async with AgentTeam(store=store, auto_start=False, **options) as team:
        await programs.start(team)
    working = asyncio.create_task(Worker(store, linger=0, **options).run())
    client, waits = connect(store), 0

    async def is_closed():
        is_due = store.sessions_with_work(1) or await client.is_owned()
        return not is_due and (
            (await client.agent("job")).status != "running" or await client.approvals()
        )

    try:
        while await until(is_closed) and (approvals := await client.approvals()):
            waits += 1
            with contextlib.suppress(UnknownNameError):
                await client.approve(random.Random(seed + waits).choice(approvals).id)
    finally:
        working.cancel()
        await asyncio.wait([working])
    job = await client.agent("job")
    assert job.status == "finished", job.error
    output = (await client.state("job"))["output"]
    programs.check(generated, world, output, programs.sent_to_user(await client.snapshot()))
    return waits


async def test_a_worker_that_closes_the_session_at_each_wait_changes_nothing(tmp_path):
    stores = [open_store(f"sqlite:///{tmp_path}/{seed}.db") for seed in range(16)]
    waits = await asyncio.gather(*map(on_a_worker, range(16), stores))
    for store in stores:
        store.close()
    assert sum(waits) > len(stores)


class Stop(Exception):
    pass


def twisted(target, twist):
    """An interpreter that does something else where it acts on *target*."""

    class Twisted(programs.Interpreter):
        async def run(self, program):
            if program[1] != "all":
                return await super().run(program)
            with contextlib.suppress(Stop, ExceptionGroup):
                await super().run(program)
                await self.ctx.effect(print, needs_approval=True)
            return None

        async def act(self, label, finding, seconds=0.0, function=None):
            how = twist if label == target else None
            if how == "early return":
                raise Stop
            if how == "one more":
                await super().act(label, "more")
            if how == "a send":
                self.ctx.send("extra", to_agent_id="user")
            if how == "other function":
                function = self.happen_in_a_thread if function is None else self.happen
            if how != "left out":
                await super().act(
                    label, "other" if how == "other arguments" else finding, seconds, function
                )

    return Twisted


async def differ_on_replay(seed):
    """Run a program up to a last wait, and then a changed one. Gives the error, if it is held."""
    banned = ("flaky", "stumble", "nested", "race", "timeout", "ctx_timeout", "wait_for")
    generated, world = programs.generate(seed, banned=banned), programs.World()
    generated[3].append(("effect", "last", 0, []))
    store, rng = open_store("memory:"), random.Random(seed)

    def team_with(*twist):
        roles = programs.team_of(generated, 0.002, interpreter_class=twisted(*twist))
        return AgentTeam(roles, store=store, deps=world)

    async with team_with(None, None) as team:
        await programs.start(team)
        (approval,) = await until(team.runtime.approvals)
        sent = programs.sent_to_user(await team.save_snapshot())
    acted = world.entries("acted")
    await connect(store).approve(approval.id)
    async with team_with(rng.choice(acted)[0], TWISTS[seed % len(TWISTS)]) as team:
        (outcome,) = await asyncio.gather(team.wait("job"), return_exceptions=True)
        assert world.entries("acted") == acted
        assert programs.sent_to_user(await team.save_snapshot()) == sent
    return outcome


async def test_a_program_that_differs_on_replay_is_held_and_repeats_nothing():
    outcomes = await asyncio.gather(*map(differ_on_replay, range(120)))
    assert {seed: each for seed, each in enumerate(outcomes) if type(each) is not ReplayError} == {}


async def test_without_fingerprints_a_changed_argument_goes_unnoticed(monkeypatch):
    monkeypatch.setattr(arguments, "_digest", lambda text: "the same")
    assert type(await differ_on_replay(TWISTS.index("other arguments"))) is RunResult


def test_without_the_order_of_outcomes_a_race_goes_another_way(monkeypatch):
    in_order = matching.Replay.__init__

    def by_call_number(replay, record):
        for turn, call in enumerate(call for call in record.calls if call.turn is not None):
            call.turn, call.batch = turn, None
        in_order(replay, record)
        monkeypatch.setattr(replay, "missing", lambda by_turn=None: None)

    monkeypatch.setattr(matching.Replay, "__init__", by_call_number)
    with pytest.raises(SimulationError):
        for seed in range(100):
            simulated.crash_everywhere(seed)
