"""What `jianmu log` shows of things that happened to a session as a whole."""

from jianmu_core import AgentTeam, connect
from tests.support import jianmu
from tests.support.trees import echo, sink


async def test_a_refused_command_is_shown(tmp_path):
    url = f"sqlite:///{tmp_path}/team.db"
    team = AgentTeam(roles=[echo], store=url)
    await connect(team.runtime.store, team.session_id).start("ecko")
    async with team:
        await team.wait_idle()
    assert "a queued start was refused" in jianmu("log", "--store", url).stdout


async def test_the_conversation_of_a_restored_snapshot_is_shown(tmp_path):
    url = f"sqlite:///{tmp_path}/team.db"
    async with AgentTeam(roles=[echo, sink], store=url) as team:
        await team.ask("kept", to_agent_id=team.spawn("echo", agent_id="e"))
        snapshot = await team.save_snapshot()
        quiet = team.spawn("sink", topics=["t"])
        for turn in range(11_000):
            team.runtime.unsubscribe_topic(quiet, "t")
            team.runtime.subscribe_topic(quiet, "t")
            if turn % 1000 == 0:
                await team.send("undone", topic="t")
        await team.wait_idle()
        await team.restore_snapshot(snapshot)
    shown = jianmu("log", "--store", url).stdout
    assert ("kept" in shown, "undone" in shown) == (True, False)
