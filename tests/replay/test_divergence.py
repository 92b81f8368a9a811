"""A node that does not repeat its record is held, and a person says how it goes on."""

import asyncio
import dataclasses
import functools
import itertools
import json

import pytest

from jianmu_core import (
    AgentTeam,
    ConfigError,
    Message,
    ModelRequest,
    ModelResponse,
    ReplayError,
    role,
    tool,
)
from jianmu_core.api import rehearsal
from jianmu_testing import SimulationError, simulate
from tests.support import jianmu
from tests.support.trees import Do, TreeRole

paid = []


@pytest.fixture(autouse=True)
def nothing_paid():
    paid.clear()


def pay(euros=0):
    paid.append(euros)
    return euros


@dataclasses.dataclass(frozen=True)
class Bill:
    euros: int

    def settle(self):
        return pay(self.euros)


class Model:
    async def complete(self, request):
        return ModelResponse(pay(request.messages[0].content))


def with_default(euros):
    return lambda amount=euros: pay(amount)


CALLS = {
    "argument": lambda ctx, n: ctx.effect(pay, n),
    "keyword": lambda ctx, n: ctx.effect(pay, euros=n),
    "partial": lambda ctx, n: ctx.effect(functools.partial(pay, euros=n)),
    "closure": lambda ctx, n: ctx.effect(lambda: pay(n)),
    "default": lambda ctx, n: ctx.effect(with_default(n)),
    "method": lambda ctx, n: ctx.effect(Bill(n).settle),
    "dataclass": lambda ctx, n: ctx.effect(Bill.settle, Bill(n)),
    "tool": lambda ctx, n: ctx.call_tool(tool(pay), {"euros": n}),
    "model": lambda ctx, n: ctx.call_model(ModelRequest([Message(n)]), Model()),
    "nested": lambda ctx, n: ctx.nested(lambda: ctx.effect(pay, n)),
}


def stumbling(work):
    """A role whose first attempt does `work(ctx, 1)` and raises. Later ones do `work(ctx, 2)`."""
    attempts = itertools.count(1)

    @role
    async def job(profile, state, ctx):
        attempt = min(next(attempts), 2)
        result = await work(ctx, attempt)
        if attempt == 1:
            raise ConnectionError
        return {"output": result}

    return job


@pytest.mark.parametrize("form", CALLS)
async def test_a_call_with_other_arguments_holds_the_agent(open_team, form):
    team = await open_team(stumbling(CALLS[form]))
    with pytest.raises(ReplayError, match=r"record has the call .*1.*made the call .*2.*call_key="):
        await team.run("job")
    assert paid == [1]


@pytest.mark.parametrize(("choice", "payments"), [("recorded", [1]), ("new", [1, 2])])
async def test_a_person_takes_the_recorded_outcome_or_runs_the_new_call(
    open_team, choice, payments
):
    job = stumbling(CALLS["argument"])
    team = await open_team(job)
    with pytest.raises(ReplayError):
        await team.run("job", agent_id="j")
    await team.close()
    team = await open_team(job)
    team.runtime.resume("j", diverged=choice)
    assert ((await team.wait("j")).output, paid) == (payments[-1], payments)
    with pytest.raises(ConfigError, match="has not diverged"):
        team.runtime.resume("j", diverged=choice)


async def test_catching_the_error_does_not_get_a_node_past_a_divergence(open_team):
    attempts = itertools.count()

    def stubborn(state, ctx):
        try:
            ctx.send(next(attempts), to_agent_id="user")
        except Exception:
            return
        raise ConnectionError

    with pytest.raises(ReplayError):
        await (await open_team(TreeRole("r", lambda: Do(stubborn)))).run("r")


async def test_what_is_no_argument_may_vary(open_team):
    log, client = [], object()

    async def work(ctx, attempt):
        counter = attempt

        def note(names, connection):
            nonlocal counter
            counter += 1
            log.append(len(log))

        names = dict.fromkeys([0, 8] if attempt == 1 else [8, 0])
        await ctx.effect(note, [set(names), names], type(client)(), timeout=attempt)
        await ctx.sleep(attempt / 1000)
        ctx.send(attempt, to_agent_id="user", call_key="greeting")
        return await ctx.effect(pay, attempt, call_key=("order", 7))

    team = await open_team(stumbling(work))
    assert ((await team.run("job")).output, paid, log) == (1, [1], [0])


async def test_identical_calls_stay_with_their_tasks_whatever_order_those_start_in(open_team):
    async def work(ctx, attempt):
        async def helper(number):
            await ctx.effect(pay, [number, ctx.uuid()])

        await asyncio.gather(*map(helper, range(5) if attempt == 1 else reversed(range(5))))

    await (await open_team(stumbling(work))).run("job")
    assert sorted(number for number, _ in paid) == list(range(5))


def test_a_simulation_explains_a_divergence():
    counter = itertools.count()

    @role
    async def job(profile, state, ctx):
        await ctx.effect(abs, next(counter))
        await ctx.sleep(1)

    async def program(team):
        await team.run("job", agent_id="j")

    with pytest.raises(SimulationError, match=r"'j' is held.*diverged.*effect abs.*ctx\.uuid\(\)"):
        simulate(program, [job], seeds=1)


PROJECT = """
from jianmu_core import role

def pay(euros):
    print("PAID", euros)

@role
async def job(profile, state, ctx):
    await ctx.effect(pay, {euros})
    await ctx.effect(abs, 0, needs_approval=True)
"""


async def test_check_and_why_explain_a_divergence_and_unpause_ends_it(tmp_path):
    def deploy(euros):
        (tmp_path / "shop.py").write_text(PROJECT.format(euros=euros))

    def command(*words):
        return jianmu(*words, cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"})

    deploy(10)
    (tmp_path / "jianmu.yaml").write_text("store: sqlite:///team.db\nroles: {job: 'shop:job'}\n")
    scope = {}
    exec(PROJECT.format(euros=10), scope)
    async with AgentTeam([scope["job"]], store=f"sqlite:///{tmp_path}/team.db") as team:
        team.spawn("job", agent_id="j")
        await team.wait_idle()
        await team.runtime.flush()
        (approval,) = await team.runtime.approvals()
    assert command("check").returncode == 0
    deploy(9000)
    checked = command("check")
    assert (checked.returncode, "PAID" in checked.stdout) == (1, False)
    assert "effect pay with [10], but it made the call effect pay with [9000]" in checked.stdout
    command("approve", approval.id)
    assert "PAID" not in command("resume").stdout
    (wait,) = json.loads(command("why", "--json").stdout)["waits"]
    assert wait["kind"] == "diverged"
    assert any(each.startswith("jianmu unpause j --diverged recorded") for each in wait["commands"])
    assert command("unpause", "j", "--diverged", "recorded").returncode == 0
    assert "PAID" not in command("resume").stdout
    assert json.loads(command("why", "--json").stdout)["waits"] == []


async def test_the_recorded_outcome_is_only_for_a_call_of_the_same_name(open_team):
    async def work(ctx, attempt):
        await ctx.effect(pay if attempt == 1 else abs, 10)

    team = await open_team(stumbling(work))
    with pytest.raises(ReplayError):
        await team.run("job", agent_id="j")
    assert (await team.runtime.explain()).waits[0].choices == ("new",)
    with pytest.raises(ConfigError, match="Choose 'new'"):
        team.runtime.resume("j", diverged="recorded")


async def test_a_check_names_the_agent_that_it_had_no_time_for(open_team, store, monkeypatch):
    monkeypatch.setattr(rehearsal, "_TIME_LIMIT", 0.05)
    pauses = [0]

    @role
    async def job(profile, state, ctx):
        if not pauses:
            await asyncio.Event().wait()
        pauses.clear()
        await ctx.effect(abs, 0, needs_approval=True)

    team = await open_team(job)
    team.spawn("job", agent_id="j")
    await team.wait_idle()
    assert [(w.agent_id, w.kind) for w in team.runtime.check_stored()] == [("j", "unchecked")]
