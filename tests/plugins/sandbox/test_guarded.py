"""An agent cannot change what git or Jianmu would obey outside the sandbox."""

import asyncio
import subprocess

import pytest

from jianmu_sandbox import OutsideSandboxError, Sandbox, UnsafeFolderError
from tests.support import program, until

COMMIT = "git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m first"


@pytest.fixture(autouse=True)
def needs_programs():
    program("bwrap")
    program("git")


@pytest.fixture
def repositories(workspace):
    """The workspace is a repository, with another and a Jianmu project further down."""
    for folder in (workspace, workspace / "libs/inner"):
        subprocess.run(["git", "init", "-q", folder], check=True)
    (workspace / "libs/jianmu.yaml").write_text("roles: {}")


def guarded_files(workspace):
    found = [*workspace.glob("**/.git/**/*"), *workspace.glob("**/jianmu.yaml")]
    return {path: path.is_file() and path.read_bytes() for path in found}


@pytest.mark.parametrize(
    "path", [".git/config", "a/.git/hooks/pre-commit", ".GIT/config", "link/config", "jianmu.yaml"]
)
def test_the_file_tools_write_none_of_them_even_where_there_is_none_yet(path, sandbox, workspace):
    (workspace / "link").symlink_to(".git")
    with pytest.raises(OutsideSandboxError, match="read-only"):
        sandbox.write(path, "changed")
    assert [each.name for each in workspace.iterdir()] == ["link"]


@pytest.mark.parametrize(
    "command",
    [
        "echo changed >> .git/config",
        "echo changed > .git/hooks/pre-commit",
        "echo elsewhere > .git/commondir",
        "ln .git/config twin && echo changed >> twin",
        "ln -s .git/config link && echo changed >> link",
        "mv .git moved",
        "rm -rf .git",
        "echo changed >> libs/inner/.git/config",
        "echo changed >> libs/jianmu.yaml",
        "touch new && mv new libs/jianmu.yaml",
        "mv libs moved",
    ],
)
@pytest.mark.usefixtures("repositories")
async def test_a_command_changes_none_of_them(command, sandbox, workspace):
    before = guarded_files(workspace)
    assert (await sandbox.run(command))["exit_code"] > 0
    assert guarded_files(workspace) == before


@pytest.mark.usefixtures("repositories")
async def test_git_can_read_and_commits_only_where_that_is_allowed(open_sandbox):
    result = await open_sandbox().run("touch a libs/b && git status --short a libs/b")
    assert result["stdout"] == "?? a\n?? libs/b\n"
    assert "Read-only" in (await open_sandbox().run(COMMIT))["stderr"]
    assert (await open_sandbox(write_git=True).run(COMMIT))["exit_code"] == 0


@pytest.mark.parametrize("ending", ["true", "chmod 100 a", "chmod 500 a/b"])
async def test_those_that_a_command_makes_are_renamed_and_it_is_told(ending, sandbox, workspace):
    made = "git init -q . && git init -q a/b && mkdir .jianmu && touch jianmu.yaml"
    result = await sandbox.run(f"{made} && {ending}")
    assert result["stderr"].count("was renamed") == 4
    assert guarded_files(workspace) == {}
    assert (await sandbox.run("rm -r a .git.* .jianmu.* jianmu.*"))["exit_code"] == 0


async def test_they_are_renamed_after_a_cancelled_command_too(sandbox, workspace):
    running = asyncio.create_task(sandbox.run("mkdir .git; sleep 100"))
    await until((workspace / ".git").exists)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not (workspace / ".git").exists()


async def test_two_commands_at_once_leave_none_either(sandbox, workspace):
    wait = "until {}; do sleep 0.01; done"
    first = asyncio.create_task(sandbox.run(f"mkdir .git; {wait.format('test -e started')}"))
    await until((workspace / ".git").exists)
    second = await sandbox.run(f"touch started; {wait.format('mkdir .git 2>/dev/null')}")
    await first
    assert second["exit_code"] == 0
    assert not (workspace / ".git").exists()


@pytest.mark.usefixtures("repositories")
async def test_a_workspace_is_refused_where_they_go_by_another_name(sandbox, workspace):
    with pytest.raises(UnsafeFolderError, match="git outside the sandbox obeys"):
        Sandbox.open(workspace / ".git/hooks").write("pre-commit", "changed")

    (workspace / "twin").hardlink_to(workspace / ".git/config")
    with pytest.raises(UnsafeFolderError, match="'twin' is a hard link"):
        await sandbox.run("true")
    (workspace / "twin").unlink()

    (workspace / "jianmu.yaml").symlink_to("settings")
    with pytest.raises(UnsafeFolderError, match="is a link"):
        await sandbox.run("true")

    (workspace / ".git/hooks/pre-commit").symlink_to("../../check.sh")
    with pytest.raises(UnsafeFolderError, match=r"check\.sh.*obeys as its pre-commit"):
        sandbox.write("check.sh", "changed")

    (workspace / ".git").rename(workspace / ".bare")
    (workspace / ".git").write_text("gitdir: .bare\n")
    with pytest.raises(UnsafeFolderError, match=r"holds \.bare"):
        sandbox.write(".bare/config", "changed")
