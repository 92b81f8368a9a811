"""Whose files a session finds in its workspace."""

import shutil
from pathlib import Path

import pytest

from jianmu_core import AgentTeam
from tests.plugins.sandbox.support import sandbox_of, spawn, use, user_of_tools

# Written by Jianmu 0.1.0: the session "default", whose agent "old" has `sandbox=True`.
RELEASED_STORE = Path(__file__).with_name("sessions-0.1.0.db")


async def test_teams_with_different_stores_share_no_files(tmp_path):
    for store in (f"sqlite:///{tmp_path}/a.db", f"sqlite:///{tmp_path}/b.db", None, None):
        async with AgentTeam([user_of_tools], project_dir=tmp_path, store=store) as team:
            agent_id = spawn(team, True)
            assert await use(team, agent_id, "list_files") == "No files."
            await use(team, agent_id, "write_file", path="a", content="mine")


@pytest.mark.parametrize("sandbox", [True, "work/{session}"])
async def test_files_last_as_long_as_their_session_and_pass_to_no_namesake(
    sandbox, open_team, store, tmp_path
):
    team = await open_team(user_of_tools, project_dir=tmp_path)
    writer = spawn(team, sandbox)
    await use(team, writer, "write_file", path="a", content="mine")
    team.runtime.kill(writer)
    await team.close()

    team = await open_team(user_of_tools, project_dir=tmp_path)
    assert await use(team, spawn(team, sandbox), "list_files") == "a"
    await team.close()

    store.delete(team.session_id)
    team = await open_team(user_of_tools, project_dir=tmp_path)
    assert await use(team, spawn(team, sandbox), "list_files") == "No files."


async def test_a_workspace_can_go_by_the_sessions_name_alone(open_team, tmp_path):
    team = await open_team(user_of_tools, project_dir=tmp_path, session_id="ada")
    assert sandbox_of(team, spawn(team, "in/{session_name}")).workspace == tmp_path / "in/ada"


async def test_a_session_of_the_first_release_keeps_its_files_for_old_and_new_agents(tmp_path):
    (tmp_path / ".jianmu/workspaces/default").mkdir(parents=True)
    (tmp_path / ".jianmu/workspaces/default/a").write_text("kept")
    store = f"sqlite:///{shutil.copy(RELEASED_STORE, tmp_path / '.jianmu/sessions.db')}"
    for _ in range(2):
        async with AgentTeam([user_of_tools], project_dir=tmp_path, store=store) as team:
            for agent_id in ("old", spawn(team, True)):
                assert await use(team, agent_id, "read_file", path="a") == "kept"
    async with AgentTeam([user_of_tools], project_dir=tmp_path) as team:
        assert await use(team, spawn(team, True), "list_files") == "No files."
