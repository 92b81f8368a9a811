"""`simulate` finds planted faults, passes their repairs, and replays exactly."""

import asyncio
import contextlib
import functools
import logging
import os
import random
import subprocess
import sys
import time

import pytest
from py_trees.composites import Sequence
from py_trees.timers import Timer

from jianmu_core import (
    AgentTeam,
    CallRefusedError,
    ConfigError,
    Message,
    ModelRequest,
    SendMessage,
    role,
    tool,
)
from jianmu_testing import ScriptedModel, SimulationError, call, simulate
from tests.support import ROOT


def failure_of(*arguments, **options):
    with pytest.raises(SimulationError) as caught:
        simulate(*arguments, **options)
    return caught.value


# A race: two clerks read a balance, and then each writes back its own sum.


@role(trigger="message")
def account(profile, state, ctx):
    match ctx.message.content:
        case {"set": balance}:
            state.update({"balance": balance})
        case {"add": amount}:
            state.update({"balance": state.get("balance", 0) + amount})
    ctx.reply(state.get("balance", 0))


async def check_the_paperwork(seconds):
    await asyncio.sleep(seconds)


@role(name="clerk", trigger="message")
async def racing_clerk(profile, state, ctx):
    # The second deposit's check takes longer, which hides the race in most runs.
    await ctx.effect(check_the_paperwork, ctx.message.content * 0.002, retry_safe=True)
    balance = (await ctx.ask("read", to_agent_id="account")).content
    await ctx.ask({"set": balance + ctx.message.content}, to_agent_id="account")
    ctx.reply("done")


@role(name="clerk", trigger="message")
async def careful_clerk(profile, state, ctx):
    await ctx.effect(check_the_paperwork, ctx.message.content * 0.002, retry_safe=True)
    await ctx.ask({"add": ctx.message.content}, to_agent_id="account")
    ctx.reply("done")


@role
async def branch(profile, state, ctx):
    ctx.spawn("account", agent_id="account")
    await ctx.map("clerk", [1, 20])
    return {"output": (await ctx.ask("read", to_agent_id="account")).content}


async def deposits(team):
    assert (await team.run("branch", agent_id="job")).output == 21


def test_a_race_that_a_calm_run_hides_is_found():
    roles = [branch, account, racing_clerk]
    simulate(deposits, roles, jitter=0, crash_seeds=0)
    error = failure_of(deposits, roles)
    assert f"seed {error.replay} and no crash" in str(error)
    assert " == 21" in str(error)
    assert "-> account: {'set': 1}" in str(error)
    assert "-> account: {'set': 20}" in str(error)
    assert "went differently" not in str(error)


def test_the_repaired_race_passes_every_crash():
    summary = simulate(deposits, [branch, account, careful_clerk], crash_seeds=1)
    assert summary.crashes > 20
    assert summary.trials == 20 + summary.crashes


# An unrecorded side effect: the card is charged by plain code.


class Bank:
    def __init__(self):
        self.charges = []

    def charge(self, amount):
        self.charges.append(amount)
        return ("receipt", len(self.charges))

    async def charge_slowly(self, amount):
        await asyncio.sleep(1)
        receipt = self.charge(amount)
        await asyncio.sleep(1)
        return receipt

    def charge_once(self, amount, idempotency_key):
        if (amount, idempotency_key) not in self.charges:
            self.charges.append((amount, idempotency_key))


@role(name="cashier")
async def careless_cashier(profile, state, ctx):
    ctx.send("charging", to_agent_id="user")
    return {"output": ctx.deps.charge(30)}


async def checkout(team, bank):
    result = await team.run("cashier", agent_id="order-1")
    assert bank.charges == [30]
    assert result.output == ("receipt", 1)


def test_an_unrecorded_side_effect_is_found_with_its_crash_point():
    error = failure_of(checkout, [careless_cashier], world=Bank)
    seed, side, commit = error.replay.split(":")
    assert f"seed {seed} and a crash {side} commit {commit}" in str(error)
    assert "assert [30, 30] == [30]" in str(error)
    assert f"*** CRASH: commit {commit}" in str(error)
    assert "order-1 -> user: 'charging'" in str(error)
    assert isinstance(error.__cause__, AssertionError)


@pytest.mark.parametrize("method", ["charge", "charge_slowly"])
def test_a_recorded_effect_runs_once_and_keeps_its_result_through_every_crash(method):
    @role
    async def cashier(profile, state, ctx):
        return {"output": await ctx.effect(getattr(ctx.deps, method), 30)}

    assert simulate(checkout, [cashier], world=Bank).crashes >= 8


def test_an_effect_that_is_wrongly_called_retry_safe_is_found():
    @role
    async def cashier(profile, state, ctx):
        return {"output": await ctx.effect(ctx.deps.charge, 30, retry_safe=True)}

    assert "[30, 30]" in str(failure_of(checkout, [cashier], world=Bank))


def test_an_idempotency_key_makes_a_retry_safe():
    @role
    async def cashier(profile, state, ctx):
        await ctx.effect(functools.partial(ctx.deps.charge_once, 30), retry_safe=True)

    async def program(team, bank):
        await team.run("cashier", agent_id="order-1")
        assert len(bank.charges) == 1

    simulate(program, [cashier], world=Bank)


def test_calls_that_are_cut_off_together_each_get_their_own_outcome():
    @tool
    def charge(amount: int, ctx) -> int:
        """Charge the card."""
        ctx.deps.charge(amount)
        return amount

    @role
    async def cashier(profile, state, ctx):
        calls = [ctx.call_tool(charge, {"amount": amount}) for amount in (1, 2, 3)]
        return {"output": await asyncio.gather(*calls)}

    async def program(team, bank):
        assert (await team.run("cashier", agent_id="order-1")).output == [1, 2, 3]
        assert sorted(bank.charges) == [1, 2, 3]

    simulate(program, [cashier], world=Bank, crash_seeds=5)


def test_a_script_by_turn_gives_the_same_answer_after_a_crash(scripted_model):
    @role
    async def talker(profile, state, ctx):
        first = await ctx.call_model(ModelRequest([Message("hello")]))
        transcript = [Message("hello"), Message(first.content, role="assistant")]
        second = await ctx.call_model(ModelRequest(transcript))
        return {"output": [first.content, second.tool_calls[0].name]}

    async def program(team):
        assert (await team.run("talker", agent_id="job")).output == ["one", "two"]

    model = ScriptedModel("one", call("two"), by_turn=True)
    simulate(program, [talker], default_model_client=model)


# Replay.


def test_a_failure_replays_exactly(monkeypatch):
    error = failure_of(checkout, [careless_cashier], world=Bank)
    again = failure_of(checkout, [careless_cashier], world=Bank, replay=error.replay)
    assert str(again) == str(error)
    monkeypatch.setenv("JIANMU_REPLAY", "0")
    assert simulate(checkout, [careless_cashier], world=Bank).trials == 1


def test_a_failure_replays_exactly_in_another_process():
    error = failure_of(deposits, [branch, account, racing_clerk])
    script = (
        "from tests.plugins.testing.test_simulate import *\n"
        "print(*failure_of(deposits, [branch, account, racing_clerk]).history, sep='\\n')"
    )
    environment = {**os.environ, "JIANMU_REPLAY": error.replay, "PYTHONHASHSEED": "123"}
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert printed.splitlines() == error.history


def test_state_that_leaks_between_trials_is_pointed_out():
    runs = []

    async def program(team):
        runs.append(1)
        assert len(runs) != 3

    assert "went differently" in str(failure_of(program, []))


def test_a_program_that_starts_its_job_twice_is_told_how_to_attach():
    @role
    async def cashier(profile, state, ctx):
        await ctx.effect(ctx.deps.charge, 30)

    async def program(team, bank):
        await team.run("cashier")
        await team.wait_idle()
        assert bank.charges == [30]

    assert "an agent_id" in str(failure_of(program, [cashier], world=Bank))


def test_a_long_history_is_cut_but_keeps_its_crash():
    @role
    async def cashier(profile, state, ctx):
        if ctx.progress is None:
            ctx.deps.charge(30)
            ctx.save_progress("charged")
        for number in range(200):
            ctx.send(number, to_agent_id="user")
        return {"output": ("receipt", 1)}

    error = failure_of(checkout, [cashier], world=Bank)
    assert len(error.history) > 200
    assert len(str(error).splitlines()) < 100
    assert "*** CRASH" in str(error)
    assert "-> user: 199" in str(error)


# Time.


class Napper:
    name = "sleeper"
    trigger = "once"

    def build_tree(self, profile):
        steps = [Timer("nap", 3600), SendMessage("up", to_agent_id="user", content="awake")]
        return Sequence("day", memory=True, children=steps)


@role(name="sleeper")
async def durable_sleeper(profile, state, ctx):
    await ctx.sleep(3600)


@role(name="sleeper")
async def sleeper_in_threads(profile, state, ctx):
    await asyncio.gather(*(ctx.effect(lambda: time.sleep(3600)) for _ in range(3)))


@pytest.mark.parametrize("sleeper", [Napper(), durable_sleeper, sleeper_in_threads])
def test_an_hour_of_waiting_takes_under_a_second(sleeper):
    async def program(team):
        before = time.time()
        await team.run("sleeper", agent_id="job")
        assert 3600 <= time.time() - before < 3601

    simulate(program, [sleeper], seeds=1, crash_seeds=0)
    # Processor time, so that a busy machine does not matter. Real waiting would hit the time-out.
    before = time.process_time()
    summary = simulate(program, [sleeper], seeds=1, crash_seeds=0)
    assert time.process_time() - before < 1
    assert summary.virtual_seconds == pytest.approx(3600, abs=1)


def test_a_deadline_outlives_every_crash():
    async def program(team, started):
        await team.run("sleeper", agent_id="job")
        assert 3600 <= time.time() - started < 3601

    simulate(program, [durable_sleeper], world=lambda: time.time(), seeds=2)


def test_a_time_out_cuts_off_a_slow_effect():
    @role
    async def hasty(profile, state, ctx):
        with contextlib.suppress(TimeoutError):
            await ctx.effect(ctx.deps.charge_slowly, 30, timeout=0.5)
        await ctx.sleep(10)

    async def program(team, bank):
        await team.run("hasty", agent_id="job")
        assert bank.charges == []

    simulate(program, [hasty], world=Bank, crash_seeds=0)


def test_a_busy_wait_ends():
    async def program(team):
        deadline = time.monotonic() + 0.1
        while time.monotonic() < deadline:
            pass

    assert simulate(program, [], seeds=1).virtual_seconds >= 0.1


def test_a_real_subprocess_is_given_real_time():
    async def program(team):
        async with asyncio.timeout(50):
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-Sc", "print(7)", stdout=subprocess.PIPE
            )
            assert (await process.communicate())[0].strip() == b"7"

    assert simulate(program, [], seeds=1).virtual_seconds < 50


def test_the_process_is_left_as_it_was(caplog):
    clocks, state = (time.time, time.monotonic, time.sleep), random.getstate()
    failure_of(checkout, [careless_cashier], world=Bank)
    assert (time.time, time.monotonic, time.sleep) == clocks
    assert random.getstate() == state
    logging.getLogger("jianmu").error("heard")
    assert caplog.messages == ["heard"]


# Programs that never end, and mistakes.


def test_a_program_that_waits_for_ever_fails_and_says_for_what():
    @role
    async def cashier(profile, state, ctx):
        await ctx.effect(ctx.deps.charge, 30, needs_approval=True)

    text = str(failure_of(checkout, [cashier], world=Bank))
    assert "will never come" in text
    assert "approval" in text.partition("Still waiting:")[2]


def test_a_team_that_never_settles_fails():
    @role(trigger="always")
    def echo(profile, state, ctx):
        ctx.send("again", to_agent_id=ctx.agent_id)

    async def program(team):
        team.spawn("echo", agent_id="echo")
        await team.wait_idle()

    assert "max_commits (50)" in str(failure_of(program, [echo], max_commits=50))


def test_a_function_can_make_the_team():
    def make_team(**options):
        return AgentTeam([branch, account, careful_clerk], session_id="mine", **options)

    assert simulate(deposits, make_team, seeds=[7], history_limit=5).crashes > 20


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"replay": "7:during:1"}, "not a trial to replay"),
        ({"replay": "7:after:9999"}, "cannot be replayed"),
        ({"world": []}, "needs a new world"),
        ({"world": list}, r"called with \(team, world\)"),
        ({"seeds": 0}, "at least one seed"),
        ({"store": "memory:"}, "sets the option store itself"),
    ],
)
def test_a_wrong_option_is_named(options, text):
    with pytest.raises(ConfigError, match=text):
        simulate(deposits, [branch, account, careful_clerk], **options)


async def test_an_async_test_is_told_to_be_sync():
    with pytest.raises(CallRefusedError, match="plain `def`"):
        simulate(deposits, [])
