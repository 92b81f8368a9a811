import asyncio
import json

import pytest

from jianmu_core import (
    AgentTeam,
    FormatError,
    SendMessage,
    UnknownNameError,
    WaitMessage,
    connect,
    role,
)
from tests.support.trees import TreeRole, echo, events_of, note, sink, steps, value

gather = TreeRole(
    "gather", lambda: steps(SendMessage(topic="t", content="hello"), WaitMessage(count=2), note())
)


async def half_done(open_team, **options):
    team = await open_team(gather, sink, **options)
    team.spawn("sink", agent_id="listener", topics=["t"])
    team.spawn("gather", "a task", "listener", "attached", agent_id="a", groups=["g"])
    await team.send(1, to_agent_id="a", dedupe_key="first")
    await team.wait_idle()
    return team


@pytest.mark.parametrize("target", ["memory:", "sqlite:///:memory:"])
async def test_a_snapshot_moves_a_session_in_mid_run_to_any_store(open_team, target):
    snapshot = json.loads(json.dumps(await (await half_done(open_team)).save_snapshot()))
    host = snapshot["hosts"][1]
    assert (snapshot["version"], snapshot["session_id"]) == (1, "default")
    assert (host["profile"]["task"], host["groups"], host["attached_to"]) == (
        "a task",
        ["g"],
        "listener",
    )
    assert (host["paused"], host["auto_mode"], host["mailbox_cursor_seq"]) == (False, True, 1)
    async with AgentTeam([gather, sink], store=target, session_id="moved") as team:
        await team.restore_snapshot(snapshot)
        await team.send(1, to_agent_id="a", dedupe_key="first")
        await team.send(2, group_id="g")
        await team.wait_idle()
        assert (value(team, "a"), value(team, "listener")) == ([2], ["hello"])
        assert value(team, "a", "session_id") == "moved"
        team.runtime.kill("listener")
        assert team.runtime.list_agents() == []


async def test_restoring_replaces_the_session_through_a_checkpointer(open_team, tmp_path):
    options = {"checkpointer": f"sqlite:///{tmp_path}/snapshots.db", "checkpoint_thread_id": "main"}
    team = await half_done(open_team, **options)
    await team.save_snapshot()
    team.spawn("sink", agent_id="newcomer")
    await team.send("discarded", to_agent_id="a")
    await team.wait_idle()
    with pytest.raises(UnknownNameError, match="'other'"):
        await team.restore_snapshot("other")
    await team.restore_snapshot()
    assert events_of(team, "runtime_restored")
    await team.close()
    team = await open_team(gather, sink)
    await team.send(2, to_agent_id="a")
    await team.wait_idle()
    assert ([each.id for each in team.runtime.list_agents()], value(team, "a")) == (
        ["listener", "a"],
        [2],
    )


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda snapshot: snapshot.update(version=2), "version 2"),
        (lambda snapshot: snapshot.update(format=99), "Upgrade jianmu-core"),
        (lambda snapshot: snapshot.clear(), "not a Jianmu snapshot"),
        (lambda snapshot: snapshot["hosts"].pop(), "agents are missing"),
        (lambda snapshot: snapshot["hosts"][1]["record"].pop("status"), "corrupt"),
        (
            lambda snapshot: snapshot["hosts"][1]["record"]["position"].update(statuses="?"),
            "cannot be restored",
        ),
        (
            lambda snapshot: snapshot["hosts"][0]["state"].update(x={"$": "os.system", "v": "id"}),
            "unknown kind",
        ),
    ],
)
async def test_a_damaged_snapshot_is_refused_and_the_team_carries_on(open_team, damage, text):
    team = await half_done(open_team)
    snapshot = await team.save_snapshot()
    damage(snapshot)
    with pytest.raises(FormatError, match=text):
        await team.restore_snapshot(snapshot)
    await team.send(2, to_agent_id="a")
    await team.wait_idle()
    assert value(team, "a") == [2]


async def test_another_process_can_export_without_owning(open_team, store):
    team = await half_done(open_team)
    assert (await connect(store).snapshot())["hosts"] == (await team.save_snapshot())["hosts"]


async def test_a_key_that_was_none_and_is_now_a_list_is_exported(open_team, store):
    team = await open_team(sink)
    team.spawn("sink", agent_id="a", state={"seen": None})
    await team.save_snapshot()
    await team.send(1, to_agent_id="a")
    await team.wait_idle()
    assert (await team.save_snapshot())["hosts"][0]["state"]["seen"] == [1]


async def test_a_restore_whose_caller_gives_up_leaves_a_working_team(store):
    began, release = asyncio.Event(), asyncio.Event()

    async def slow():
        began.set()
        await release.wait()

    @role
    async def busy(profile, state, ctx):
        await ctx.effect(slow)

    async with AgentTeam(roles=[busy, echo], store=store) as team:
        team.spawn("echo", agent_id="e")
        snapshot = await team.save_snapshot()
        team.spawn("busy")
        await began.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(team.restore_snapshot(snapshot), 0.01)
        release.set()
        await asyncio.gather(team.restore_snapshot(snapshot), team.restore_snapshot(snapshot))
        assert (await team.ask("hi", to_agent_id="e")).content == "hi"


async def test_a_reader_keeps_its_place_in_the_log_across_a_restore(store):
    async with AgentTeam(roles=[echo], store=store) as team:
        team.spawn("echo", agent_id="e")
        snapshot = await team.save_snapshot()
        for number in range(5):
            await team.ask(number, to_agent_id="e")
        await team.wait_idle()
        client = connect(store, team.session_id)
        place = (await client.events())[-1].payload["number"]
        await team.restore_snapshot(snapshot)
        assert "runtime_restored" in [each.event_type for each in await client.events(after=place)]
