"""What an earlier release stored opens whole."""

import datetime
import json
import shutil

import pytest

from jianmu_core import AgentTeam, FormatError, connect
from jianmu_core.storage import layout
from jianmu_core.stores import Batch
from tests.core.formats import mid_node
from tests.core.formats.team import FOLDER, ROLES, leave_half_done, performed
from tests.support.trees import dead, value

# The stored program makes an ask early and awaits it late, and is stopped in between.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


async def carry_on(team, day=datetime.date(2027, 1, 2)):
    performed.clear()
    for number in (3, 4):
        await team.send(number, topic="t", dedupe_key=str(number))
    await team.runtime.approve((await team.runtime.approvals())[0].id)
    team.runtime.resume("paused")
    result = await team.wait("boss")
    await team.wait_idle()
    assert (result.output, result.usage.total_tokens) == (["thought", [1, 2], "question"], 7)
    assert (value(team, "gather"), value(team, "gather", "day")) == ([2, 4], day)
    assert (performed, await dead(team)) == (["paid"], ["undeliverable"])
    assert (await team.receive(30)).content == "for the user"


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.db")), ids=lambda file: file.name)
async def test_a_stored_database_continues(file, tmp_path):
    async with AgentTeam(ROLES, store=f"sqlite:///{shutil.copy(file, tmp_path)}") as team:
        await carry_on(team)


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.json")), ids=lambda file: file.name)
async def test_a_stored_snapshot_continues(file, open_team):
    team = await open_team(*ROLES)
    await team.restore_snapshot(json.loads(file.read_text()))
    await carry_on(team)


async def carry_on_from_mid_node(team):
    team.runtime.resume("paused")
    await team.wait_idle()
    waiting = {each.agent_id: each for each in await team.runtime.approvals()}
    assert waiting["refunding"].arguments == ["refund", {"euros": 10}]
    assert waiting["gathering"].reason == "outcome_unknown"
    await team.runtime.resolve(waiting.pop("gathering").id, "resolved")
    for approval in waiting.values():
        await team.runtime.approve(approval.id)
    await team.wait_idle()
    assert {name: value(team, name, "output") for name in (*waiting, "gathering", "retrying")} == {
        "varied": ["stamped", "gate"],
        "gathering": [[1, 2], ["quick", "safe", "resolved"], "late"],
        "batching": ["a", "b", "c"],
        "retrying": "flaky",
        "refunding": "refund",
        "clerk": ["look", "pay 5"],
    }
    assert sorted(mid_node.performed) == ["batch", "flaky", "gate", "pay 5", "refund", "safe"]
    sent = [(await team.receive(30)).content for _ in range(3)]
    assert sorted(each for each in sent if type(each) is str) == ["alarm", "all well"]
    assert (await team.runtime.explain()).waits == []


@pytest.mark.parametrize("restarts", [0, 2])
@pytest.mark.parametrize("file", sorted(mid_node.FOLDER.glob("*.json")), ids=lambda file: file.name)
async def test_nodes_that_were_stored_half_way_carry_on(
    file, restarts, open_team, store, monkeypatch
):
    monkeypatch.setitem(mid_node.world, "mended", True)
    monkeypatch.setitem(mid_node.world, "varies", "format-1" in file.name)
    stored = json.loads(file.read_text())
    if file.name.startswith("records"):
        owned = store.own("default")
        if committing := owned.commit(
            Batch([], {key: raw.encode() for key, raw in stored.items()})
        ):
            await committing
        owned.release()
    mid_node.performed.clear()
    team = await open_team(*mid_node.ROLES, **mid_node.OPTIONS)
    if file.name.startswith("snapshot"):
        await team.restore_snapshot(stored)
    for _ in range(restarts):
        await team.wait_idle()
        await team.close()
        team = await open_team(*mid_node.ROLES, **mid_node.OPTIONS)
    await carry_on_from_mid_node(team)


def test_the_current_format_has_its_files():
    assert len(list(FOLDER.glob(f"*-format-{layout.FORMAT}.*"))) >= 2


async def test_a_session_is_migrated_on_opening_and_an_older_release_then_refuses_it(
    open_team, store, monkeypatch
):
    team = await open_team(*ROLES)
    await leave_half_done(team)
    snapshot = await team.save_snapshot()
    await team.close()
    assert (await connect(store).state("gather"))["day"].year == 2027

    def a_year_later(records):
        return [(key, raw.replace(b'"2027-01-02"', b'"2028-01-02"')) for key, raw in records]

    with monkeypatch.context() as future:
        future.setitem(layout.MIGRATIONS, layout.FORMAT, a_year_later)
        future.setattr(layout, "FORMAT", layout.FORMAT + 1)
        assert (await connect(store).state("gather"))["day"].year == 2028
        for restores in (False, True):
            team = await open_team(*ROLES)
            if restores:
                await team.restore_snapshot(snapshot)
            await carry_on(team, datetime.date(2028, 1, 2))
            await team.close()
            assert (await connect(store).state("gather"))["day"].year == 2028
    before = store.reader("default").scan("")
    with pytest.raises(FormatError, match="Upgrade jianmu-core"):
        await open_team(*ROLES)
    assert store.reader("default").scan("") == before
