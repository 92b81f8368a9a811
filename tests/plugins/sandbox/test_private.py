"""The store, the project's settings and other sessions' files are out of every agent's reach."""

import shutil
import sys
import types

import pytest

from jianmu_checkpoint_file import FileCheckpointer
from jianmu_core import AgentTeam, ConfigError, open_store
from jianmu_sandbox import OutsideSandboxError, UnsafeFolderError
from jianmu_store_sqlite import SqliteCheckpointer
from tests.plugins.sandbox.support import sandbox_of, spawn, use, user_of_tools
from tests.plugins.sandbox.test_sessions import RELEASED_STORE
from tests.support import program


@pytest.fixture
def project(tmp_path):
    for name in ("work", "data", ".jianmu/workspaces/other"):
        (tmp_path / "project" / name).mkdir(parents=True)
    (tmp_path / "project/.env").write_text("KEY=classified")
    (tmp_path / "project/jianmu.yaml").write_text("roles: {}")
    return tmp_path / "project"


def team_in(project, **options):
    defaults = {
        "store": f"sqlite:///{project}/data/team.db",
        "checkpointer": f"file:{project}/saved",
    }
    return AgentTeam([user_of_tools], project_dir=project, **defaults | options)


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        (".", "the project's own folder"),
        ("..", "the project's own folder"),
        ("work/up", "the project's own folder"),
        ("data", "the stored sessions in team.db"),
        ("saved", "the stored sessions in saved"),
        ("saved/thread", "among the checkpoints"),
        (".jianmu", r"the project's \.jianmu"),
        (".jianmu/workspaces", r"the project's \.jianmu/workspaces"),
        (".jianmu/workspaces/other", "other sessions' files"),
        ("../another/.jianmu/workspaces", "other sessions' files"),
    ],
)
async def test_a_folder_with_the_runtimes_own_files_is_refused(folder, cause, project):
    (project / "work/up").symlink_to("..")
    async with team_in(project) as team:
        for settings in (folder, {"workspace": folder, "read_only": True}, {"mounts": [folder]}):
            with pytest.raises(UnsafeFolderError, match=f"{cause}.*(Choose|choose)"):
                spawn(team, settings)
        assert team.runtime.list_agents() == []


def test_a_role_with_the_project_as_its_workspace_is_refused_with_its_line(project):
    (project / "jianmu.yaml").write_text("roles:\n  coder:\n    sandbox: .\n")
    with pytest.raises(ConfigError, match=r"line 3.*project's own folder.*such as \./work"):
        AgentTeam.from_config(project, default_model_client="openai:none")


async def test_a_store_or_a_checkpointer_is_found_in_whatever_form_it_is_given(project):
    work = project / "work"
    store, saver = open_store(f"sqlite:///{work}/a.db"), SqliteCheckpointer(work / "b.db")
    for options in (
        {"store": store},
        {"checkpointer": saver},
        {"checkpointer": FileCheckpointer(work / "saved")},
        {"checkpointer": {"use": f"sqlite:///{work}/c.db", "keep": 2}},
    ):
        async with team_in(project, **options) as team:
            with pytest.raises(UnsafeFolderError, match="stored sessions"):
                spawn(team, "work")
    store.close()
    saver.close()


async def test_a_workspace_with_a_link_on_the_way_to_the_store_or_env_is_refused(project):
    (project / "work/link").symlink_to("../data")
    async with team_in(project, store=f"sqlite:///{project}/work/link/team.db") as team:
        with pytest.raises(UnsafeFolderError, match="stored sessions"):
            spawn(team, "work")
    async with team_in(project) as team:
        sandbox = sandbox_of(team, spawn(team, "work"))
        (project / ".env").rename(project / "work/keys")
        (project / ".env").symlink_to("work/keys")
        with pytest.raises(UnsafeFolderError, match=r"the project's \.env"):
            sandbox.read_text("keys")


@pytest.mark.parametrize(
    "target", [".env", "jianmu.yaml", "data/team.db", "data/team.db-wal", "saved/*/*.json"]
)
async def test_a_hard_link_to_one_of_them_is_neither_read_nor_shown_to_commands(target, project):
    program("bwrap")
    async with team_in(project) as team:
        inside = sandbox_of(team, spawn(team, "work"))
        beside = sandbox_of(team, spawn(team, {"mounts": ["work"]}))
        await team.save_snapshot()
        (project / "work/deep").mkdir()
        (project / "work/deep/twin").hardlink_to(next(project.glob(target)))
        with pytest.raises(OutsideSandboxError, match="hard link"):
            inside.read_bytes("deep/twin")
        assert list(inside.search(".")) == []
        for sandbox in (inside, beside):
            with pytest.raises(UnsafeFolderError, match=r"deep/twin' is a hard link.*Delete it"):
                await sandbox.run("true")


async def test_another_projects_sessions_in_a_workspace_are_not_shown(sandbox, workspace):
    program("bwrap")
    (workspace / "app/.jianmu").mkdir(parents=True)
    (workspace / "app/.jianmu/notes").write_text("classified")
    (workspace / "link").symlink_to("app/.jianmu")
    assert list(sandbox.list_files(pattern="*")) == ["app/", "link"]
    for path in ("app/.jianmu/notes", "link/notes"):
        with pytest.raises(OutsideSandboxError, match="hidden"):
            sandbox.read_text(path)
    with pytest.raises(UnsafeFolderError, match=r"app/\.jianmu.*Move that out"):
        await sandbox.run("true")


async def test_the_project_cannot_be_mounted_as_a_skill(project):
    async with team_in(project) as team:
        with pytest.raises(UnsafeFolderError, match="skill 'all' holds the project's own folder"):
            sandbox_of(team, spawn(team, True)).mount_skill("all", project)


async def test_a_project_inside_a_folder_that_commands_need_is_covered(project, monkeypatch):
    program("bwrap")
    (project.parent / "library").write_text("public\n")
    (project / "work/input").write_text("mounted\n")
    monkeypatch.setattr(sys, "prefix", str(project.parent))
    async with team_in(project) as team:
        sandbox = sandbox_of(team, spawn(team, {"python": True, "mounts": ["work"]}))
        result = await sandbox.run(f"cd {project}; touch new; ls -A; cat ../library work/input")
        assert result["stdout"].split() == ["work", "public", "mounted"]
        monkeypatch.setattr(sys, "prefix", str(project))
        with pytest.raises(UnsafeFolderError, match="Move it to a folder of its own"):
            await sandbox.run("true")


async def test_a_workspace_with_code_that_the_runtime_runs_must_be_read_only(project, monkeypatch):
    module = types.ModuleType("my_roles")
    module.__file__ = str(project / "work/my_roles.py")
    monkeypatch.setitem(sys.modules, "my_roles", module)
    async with team_in(project) as team:
        with pytest.raises(UnsafeFolderError, match=r"my_roles\.py, which Jianmu runs"):
            spawn(team, "work")
        spawn(team, {"workspace": "work", "read_only": True})


async def test_an_agent_that_the_first_release_gave_the_project_can_no_longer_use_it(project):
    shutil.copy(RELEASED_STORE, project / "data/team.db")
    async with team_in(project) as team:
        for name, arguments in [
            ("read_file", {"path": ".env"}),
            ("write_file", {"path": "roles.py", "content": ""}),
            ("run_command", {"command": "true"}),
        ]:
            assert "holds the project's own folder" in await use(team, "wide", name, **arguments)
