import asyncio

import pytest

from jianmu_core import (
    AgentTeam,
    AskTimeoutError,
    RunFailedError,
    UnknownNameError,
    WaitMessage,
    connect,
    role,
)
from tests.support import until
from tests.support.trees import TreeRole, echo, mark, sink, steps, value

job = role("job")(lambda profile, state, ctx: {"output": 1 / profile.task})


async def test_a_client_works_a_live_session(open_team, store):
    await open_team(echo, job, max_restarts=0)
    async with connect(store) as client:
        agent = await client.spawn("echo")
        assert (await client.ask("a", to_agent_id=agent)).content == "a"
        await client.send("b", to_agent_id=agent)
        assert (await client.receive(30)).content == "b"
        events = [event async for event in client.stream("c", to_agent_id=agent)]
        assert [e.payload["content"] for e in events if e.event_type == "message_sent"] == [
            "c",
            "c",
        ]
        assert [message.content for message in await client.history(agent, last=2)] == ["b", "c"]
        assert (await client.run("job", 4)).output == 0.25
        with pytest.raises(RunFailedError, match="ZeroDivisionError"):
            await client.run("job", 0)
        with pytest.raises(UnknownNameError, match="role"):
            await client.spawn("nobody")


async def test_commands_for_a_stopped_session_are_applied_once_and_in_order_on_opening(
    open_team, store
):
    client = connect(store)
    await client.spawn("sink", agent_id="a")
    for number in range(5):
        assert await client.send(number, to_agent_id="a") is None
    with pytest.raises(UnknownNameError):
        await client.send("x", to_agent_id="typo")
    with pytest.raises(AskTimeoutError):
        await client.ask("x", to_agent_id=await client.spawn("echo"), timeout=0.01)
    assert store.sessions_with_work(10) == ["default"]
    for _ in range(2):
        team = await open_team(sink, echo)
        await until(lambda team=team: len(value(team, "a")) >= 5)
        await team.wait_idle()
        assert value(team, "a") == list(range(5))
        await asyncio.sleep(0.05)
        await team.close()
    assert (await client.queued(), store.sessions_with_work(10)) == ([], [])


async def test_a_clients_ask_outlives_the_owner_that_accepted_it(open_team, store):
    team = await open_team(echo)
    team.runtime.pause(team.spawn("echo", agent_id="a"))
    await team.runtime.flush()
    client = connect(store)
    asking = asyncio.create_task(client.ask("x", to_agent_id="a"))

    async def arrived():
        return (await client.agent("a")).mail

    await until(arrived)
    await team.close()
    await client.resume("a")
    team = await open_team(echo)
    assert (await asking).content == "x"
    assert len(await team.history("a")) == 1


async def test_a_stopped_session_can_be_read_without_its_code(open_team, store):
    team = await open_team(TreeRole("r", lambda: steps(mark(1), WaitMessage("the reply"))))
    team.spawn("r", agent_id="a")
    await team.wait_idle()
    await team.close()
    client = connect(store)
    tree = await client.tree("a")
    assert [(node.name, node.status) for node in tree.children] == [
        ("mark 1", "SUCCESS"),
        ("the reply", "RUNNING"),
    ]
    assert (await client.state("a"))["path"] == [1]
    assert "at node 'the reply' waits for a message" in await client.explain()
    assert [event.event_type for event in await client.events()] == [
        "agent_created",
        "agent_started",
    ]
    assert not await client.is_owned()


async def test_a_quick_command_does_not_overtake_a_send(open_team, store):
    client = connect(store)
    await client.spawn("sink", agent_id="a")
    await client.send("x", to_agent_id="a")
    await client.pause("a")
    team = await open_team(sink)
    await team.wait_idle()
    order = [event.event_type for event in team.runtime.event_bus.get_all()]
    assert order.index("message_sent") < order.index("agent_paused")


async def test_a_queued_command_that_is_refused_leaves_a_trace(store, caplog):
    await connect(store, "default").start("missing")
    async with AgentTeam(roles=[echo], store=store) as team:
        await team.wait_idle()
        [event] = await connect(store, "default").events()
    assert (event.event_type, event.payload["command"]) == ("command_refused", "start")
    assert "missing" in event.payload["error"]
    assert "refused a queued start" in caplog.text


@pytest.mark.parametrize("begin", ["start", "spawn"])
async def test_a_job_that_has_ended_gives_its_result_with_no_owner(open_team, store, begin):
    client = connect(store)
    await getattr(client, begin)("job", 4, agent_id="good")
    await getattr(client, begin)("job", 0, agent_id="bad")
    team = await open_team(job, max_restarts=0)
    await team.wait_idle()
    with pytest.raises(RunFailedError) as from_team:
        await team.wait("bad")
    await team.close()
    assert (await client.wait("good")).output == 0.25
    with pytest.raises(RunFailedError) as from_client:
        await client.wait("bad")
    assert str(from_client.value) == str(from_team.value)
    assert await client.queued() == []


async def test_a_job_whose_mail_is_not_handled_waits_for_an_owner(open_team, store):
    @role
    def sender(profile, state, ctx):
        ctx.send("x", to_agent_id="s")

    team = await open_team(sender, sink)
    await team.pause(team.spawn("sink", agent_id="s"))
    team.spawn("sender", agent_id="a")
    await team.wait_idle()
    await team.close()
    client = connect(store)
    waiting = asyncio.create_task(client.wait("a"))
    assert await until(client.queued) == [("wait", {"agent_id": "a"})]
    await (await open_team(sender, sink)).resume("s")
    await waiting
    assert (await client.state("s"))["seen"] == ["x"]
