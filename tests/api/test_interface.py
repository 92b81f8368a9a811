"""`AgentTeam` and `Client` do the same things under the same names."""

import asyncio
import inspect

import pydantic
import pytest

from jianmu_core import (
    WAITING_LOGGER,
    AgentTeam,
    BudgetExceededError,
    BudgetSpec,
    Client,
    ClosedError,
    ConfigError,
    ReplayError,
    RunFailedError,
    UnknownNameError,
    Usage,
    connect,
    role,
)
from tests.support import until
from tests.support.trees import echo, sink


class Receipt(pydantic.BaseModel):
    euros: int


def pay(euros):
    return {"euros": euros}


@role
async def clerk(profile, state, ctx):
    try:
        return {"output": await ctx.effect(pay, profile.task, needs_approval=True)}
    except Exception as error:
        return {"output": str(error)}


@role
def teller(profile, state, ctx):
    ctx.spend(Usage(input_tokens=5))
    ctx.send(profile.task, to_agent_id="user")
    return {"output": {"euros": profile.task}}


@role
async def fickle(profile, state, ctx):
    ctx.deps.append("attempt")
    await ctx.effect(pay, len(ctx.deps))
    if len(ctx.deps) == 1:
        raise ConnectionError


@pytest.fixture(params=["team", "client"])
async def either(request, open_team, store):
    team = await open_team(clerk, teller, fickle, echo, sink, deps=[])
    team.spawn("echo", agent_id="echo", groups=["all"])
    team.spawn("sink", agent_id="sink")
    await team.wait_idle()
    return team if request.param == "team" else connect(store)


def test_a_team_has_each_call_of_a_client_with_its_parameters():
    team = AgentTeam()
    for name, method in inspect.getmembers(Client, inspect.isfunction):
        # A team's `start` with no role opens it, so its overloads are all that can be compared.
        if not name.startswith("_") and name != "start":
            wanted = list(inspect.signature(method).parameters.values())[1:]
            has = inspect.signature(getattr(team, name)).parameters
            assert {each.name for each in wanted if each.name != "options"} <= set(has), name


async def test_reading_agents(either):
    assert await either.is_owned()
    assert [each.id for each in await either.list_agents()] == ["echo", "sink"]
    assert [each.groups for each in await either.agents()] == [["all"], []]
    assert (await either.agent("sink")).status == "created"
    assert (await either.tree("sink")).name == "sink"
    assert (await either.queued(), await either.streaming()) == ([], {})
    assert [host["profile"]["id"] for host in (await either.snapshot())["hosts"]] == [
        "echo",
        "sink",
    ]


@pytest.mark.parametrize("call", ["agent", "tree", "state", "history", "usage", "pause", "wait"])
async def test_an_unknown_agent_is_named(either, call):
    with pytest.raises(UnknownNameError, match="'ecko'"):
        await getattr(either, call)("ecko")


async def test_mail_state_and_history(either):
    for content in "abc":
        await either.send(content, to_agent_id="sink")
    assert (await either.ask(1, to_agent_id="echo", dedupe_key="k")).content == 1
    assert (await either.state("sink"))["seen"] == ["a", "b", "c"]
    for last, expected in [(None, "abc"), (2, "bc"), (0, "")]:
        assert [each.content for each in await either.history("sink", last)] == list(expected)
    assert await either.ask_keys() == ["k"]
    assert [event async for event in either.stream(2, to_agent_id="echo")][-1].payload[
        "content"
    ] == 2


@pytest.mark.parametrize("through", ["team", "client"])
async def test_receiving_makes_room_and_gives_a_copy(open_team, store, through):
    @role
    async def chatty(profile, state, ctx):
        for number in range(6):
            ctx.send({"n": number}, to_agent_id="user")
            await ctx.sleep(0)

    team = await open_team(chatty, mailbox_limit=2)
    team.spawn("chatty")
    receiver = team if through == "team" else connect(store)
    for number in range(6):
        assert (await receiver.receive(10)).content.pop("n") == number
    sent = [e.payload["content"] for e in await team.events() if e.event_type == "message_sent"]
    assert sent == [{"n": number} for number in range(6)]


async def test_events_are_numbered_and_can_be_followed(either):
    last = (await either.events())[-1].payload["number"]
    await either.pause("sink")
    assert (await anext(either.follow(last))).event_type == "agent_paused"


async def test_a_job_gives_a_typed_output(either):
    result = await either.run("teller", 7, agent_id="t", output_type=Receipt)
    assert (result.output, (await either.receive()).content) == (Receipt(euros=7), 7)
    assert (await either.usage("t")).input_tokens == 5
    with pytest.raises(RunFailedError, match="not of the output_type"):
        await either.wait("t", output_type=int)


@pytest.mark.parametrize(
    ("decision", "given", "output"),
    [
        ("approve", (), {"euros": 7}),
        ("resolve", ("by hand",), "by hand"),
        ("deny", ("no",), "The call of pay was denied: no"),
    ],
)
async def test_deciding(either, decision, given, output):
    agent_id = await either.start("clerk", 7)
    (approval,) = await until(either.approvals)
    assert await either.unfinished() == [agent_id]
    assert (await either.explain()).waits[0].target == approval.id
    await getattr(either, decision)(approval.id, *given)
    assert (await either.wait(agent_id)).output == output
    with pytest.raises(UnknownNameError):
        await either.approve(approval.id)


async def test_pausing_waking_and_preempting(either):
    await either.pause("echo")
    asking = asyncio.create_task(either.ask(1, to_agent_id="echo"))
    assert (await either.agent("echo")).status == "paused"
    await either.resume("echo")
    assert (await asking).content == 1
    await either.send("quiet", to_agent_id="sink", metadata={"wake_agent_ids": []})
    await either.wake("sink")
    await either.preempt_agent("echo")
    assert [each.content for each in await until(lambda: either.history("sink"))] == ["quiet"]
    assert "agent_preempted" in [event.event_type for event in await either.events()]


async def test_killing_and_redelivering(either):
    await either.kill("echo")
    await either.send("late", to_agent_id="echo")
    (letter,) = await either.dead_letters()
    await either.redeliver(letter.id, "sink")
    assert await either.dead_letters() == []
    assert [each.content for each in await until(lambda: either.history("sink"))] == ["late"]


async def test_raising_a_budget(either):
    with pytest.raises(BudgetExceededError):
        await either.run("teller", 1, agent_id="t", constraints=BudgetSpec(max_tokens=0))
    await either.set_budget("t", BudgetSpec(max_tokens=9))
    assert (await either.wait("t")).usage.input_tokens == 5


async def test_mending_a_divergence(either):
    with pytest.raises(ReplayError):
        await either.run("fickle", agent_id="f")
    await either.resume("f", diverged="recorded")
    assert (await either.wait("f")).agent_id == "f"


async def test_a_budget_may_be_a_mapping(either):
    await either.set_budget("echo", {"max_tokens": 3})
    assert (await either.agent("echo")).profile.budget == BudgetSpec(max_tokens=3)
    with pytest.raises(ConfigError, match="A budget is a BudgetSpec"):
        await either.set_budget("echo", 3)


async def test_a_job_takes_any_iterable_of_groups_and_no_empty_id(either):
    await either.start("clerk", 1, agent_id="c", groups=(name for name in "ab"))
    assert (await either.agent("c")).groups == ["a", "b"]
    for begin in (either.run, either.start):
        with pytest.raises(ConfigError, match="The agent id must be 1 to 200"):
            await begin("teller", 1, agent_id="")


async def waiting_calls(either):
    """A `wait` and an `ask` that the owner has taken up, and that cannot end."""
    await either.start("clerk", 1, agent_id="c")
    await until(either.approvals)
    await either.pause("echo")
    calls = [either.wait("c"), either.ask(1, to_agent_id="echo")]
    tasks = list(map(asyncio.create_task, calls))

    async def are_taken_up():
        return (await either.agent("echo")).mail and not await either.queued()

    await until(are_taken_up)
    return tasks


@pytest.mark.parametrize("through", ["team", "client"])
async def test_a_restore_ends_the_calls_that_wait(open_team, store, through):
    team = await open_team(clerk, echo)
    team.spawn("echo", agent_id="echo")
    snapshot = await team.snapshot()
    tasks = await waiting_calls(team if through == "team" else connect(store))
    await team.restore_snapshot(snapshot)
    for task in tasks:
        with pytest.raises(ClosedError, match="A snapshot is replacing"):
            await task


async def test_closing_ends_the_calls_that_wait_and_refuses_new_ones(either):
    tasks = await waiting_calls(either)
    tasks += map(asyncio.ensure_future, [either.receive(), anext(either.follow(10**9))])
    await asyncio.sleep(0)
    await either.close()
    later = [either.agents(), either.send(1, to_agent_id="sink"), either.pause("sink")]
    outcomes = await asyncio.gather(*tasks, *later, return_exceptions=True)
    assert list(map(type, outcomes)) == [ClosedError] * 7


async def test_a_store_that_closed_with_its_team_or_client_gives_no_error_of_its_own(tmp_path):
    url = f"sqlite:///{tmp_path}/team.db"
    async with AgentTeam([echo], store=url) as team:
        team.spawn("echo", agent_id="echo")
    async with AgentTeam([echo], store=url) as team, connect(url) as client:
        pass
    assert (await team.approvals(), await team.dead_letters()) == ([], [])
    for read in (team.explain(), team.state("echo"), client.agents(), client.is_owned()):
        with pytest.raises(ClosedError):
            await read


@pytest.mark.parametrize("delay", [None, 0.01])
async def test_a_send_that_waits_for_the_programs_own_receive_says_so_once(
    open_team, caplog, delay
):
    @role(trigger="message")
    async def replier(profile, state, ctx):
        if delay:
            await ctx.sleep(delay)
        ctx.reply(ctx.message.content)

    async def send_all():
        for number in range(12):
            await team.send(number, to_agent_id="r")

    def warnings():
        return [each.getMessage() for each in caplog.records if each.name == WAITING_LOGGER]

    team = await open_team(replier, mailbox_limit=2)
    team.spawn("replier", agent_id="r")
    sending = asyncio.create_task(send_all())
    await until(warnings)
    assert [(await team.receive()).content for _ in range(12)] == list(range(12))
    await sending
    (warning,) = warnings()
    assert "'user' -> 'r' -> 'user'" in warning
    assert "Receive while sending, or raise mailbox_limit" in warning
