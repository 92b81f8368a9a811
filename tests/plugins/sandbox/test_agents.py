"""Sandboxes in a team: their tools, and how a child's follows from its parent's."""

import functools
import random
import re
import shutil

import pytest

from jianmu_core import (
    AgentTeam,
    ConfigError,
    NotAllowedError,
    image_part,
)
from jianmu_sandbox import SandboxError, SandboxSpec
from tests.plugins.sandbox.support import sandbox_of, spawn, tools_of, use, user_of_tools
from tests.support import program


@pytest.fixture
async def team(tmp_path):
    async with AgentTeam([user_of_tools], project_dir=tmp_path) as opened:
        yield opened


async def test_an_agent_gets_only_the_tools_that_its_sandbox_allows(team):
    reading = {"read_file", "list_files", "search_files"}
    assert tools_of(team, spawn(team, None)) == set()
    assert tools_of(team, spawn(team, False)) == set()
    assert tools_of(team, spawn(team, True)) == reading | {"write_file", "edit_file", "run_command"}
    assert tools_of(team, spawn(team, SandboxSpec(read_only=True, commands=False))) == reading


async def test_the_tools_work_together(team, workspace):
    program("bwrap")
    call = functools.partial(use, team, spawn(team, "my work"))
    await call("write_file", path="bin/hello.sh", content="echo hello > out.txt\n")
    await call("edit_file", path="bin/hello.sh", old="hello", new="你好")
    assert (await call("run_command", command="sh bin/hello.sh"))["exit_code"] == 0
    assert await call("read_file", path="out.txt") == "你好\n"
    assert await call("list_files") == "bin/\nout.txt"
    assert await call("search_files", expression="^你") == "out.txt:1: 你好"
    assert "outside the workspace" in await call("read_file", path="../secret.txt")
    (workspace / "chart.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    assert await call("read_file", path="chart.png") == [image_part(b"\x89PNG\r\n\x1a\n")]


async def test_long_results_are_cut_and_say_how_to_go_on(team, workspace):
    call = functools.partial(use, team, spawn(team, {"workspace": "my work", "max_output": 20}))
    (workspace / "a").write_text("".join(f"line {n}\n" for n in range(1, 6)))
    (workspace / "b").write_text("x" * 3_000_000 + "\nsecond\n")
    first = await call("read_file", path="a")
    assert first == "line 1\nline 2\n[The file goes on. Read on with start_line=3.]"
    assert await call("read_file", path="a", start_line=5) == "line 5\n"
    assert "only 5 lines" in await call("read_file", path="a", start_line=6)
    assert (await call("read_file", path="b")).startswith("x" * 20 + "[The line is cut here.]")
    assert await call("read_file", path="b", start_line=2) == "second\n"
    assert await call("search_files", expression="second") == "b:2: second"
    assert "There is more" in await call("search_files", expression="line")


async def test_a_file_saved_on_windows_reads_like_any_other_and_an_edit_keeps_its_form(
    team, workspace
):
    call = functools.partial(use, team, spawn(team, "my work"))
    (workspace / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\ntwo\r\n")
    assert await call("read_file", path="a.txt") == "one\ntwo\ntwo\n"
    assert await call("search_files", expression="^one$") == "a.txt:1: one"
    assert "2 times" in await call("edit_file", path="a.txt", old="two", new="2")
    assert "does not contain" in await call("edit_file", path="a.txt", old="three", new="3")
    await call("edit_file", path="a.txt", old="one\ntwo", new="1\n2")
    assert (workspace / "a.txt").read_bytes() == b"\xef\xbb\xbf1\r\n2\r\ntwo\r\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [(b"a\nb\r\nc\r\nd\n", b"a\n2\r\n3\r\nd\n"), (b"a\rb\rc\rd", b"a\r2\r3\rd")],
)
async def test_what_was_read_can_be_edited_whatever_its_line_ends(before, after, team, workspace):
    call = functools.partial(use, team, spawn(team, "my work"))
    (workspace / "a.txt").write_bytes(before)
    assert "b\nc" in await call("read_file", path="a.txt")
    await call("edit_file", path="a.txt", old="b\nc", new="2\n3")
    assert (workspace / "a.txt").read_bytes() == after


@pytest.mark.parametrize(
    ("encoding", "cause"), [("gbk", "byte 0xbd.*iconv"), ("utf-16", "but UTF-16")]
)
async def test_text_in_another_encoding_is_refused_and_never_garbled(
    encoding, cause, team, workspace
):
    call = functools.partial(use, team, spawn(team, "my work"))
    data = "name: 建木\n".encode(encoding)
    (workspace / "a.txt").write_bytes(data)
    for answer in (
        await call("read_file", path="a.txt"),
        await call("edit_file", path="a.txt", old="n", new="名"),
        await call("search_files", expression="name", path="a.txt"),
    ):
        assert re.match(f"Error: 'a.txt' is not UTF-8 text.*{cause}", answer)
    assert (workspace / "a.txt").read_bytes() == data
    found = await call("search_files", expression="建木")
    assert found == "[Not UTF-8, so not searched in full: a.txt.]"


async def test_max_output_counts_bytes_in_any_script(team, workspace):
    call = functools.partial(use, team, spawn(team, {"workspace": "my work", "max_output": 20}))
    (workspace / "a").write_text("木" * 10, encoding="utf-8")
    assert await call("read_file", path="a") == "木" * 6 + "[The line is cut here.]\n"
    assert "木" not in await call("search_files", expression="木")


async def test_each_session_has_its_own_default_workspace_whatever_its_name(tmp_path):
    folders = set()
    names = ["a", "A", "a/b", "a_b", "..", "../..", "会话"]
    for name in names:
        async with AgentTeam([user_of_tools], project_dir=tmp_path, session_id=name) as team:
            folders.add(sandbox_of(team, spawn(team, True)).workspace)
    assert len({folder.name.lower() for folder in folders}) == len(names)
    assert {folder.parent for folder in folders} == {tmp_path / ".jianmu/workspaces"}


async def test_a_child_with_no_settings_has_its_parents_sandbox(team):
    parent = spawn(team, {"workspace": "my work", "timeout": 500, "network": True})
    for settings in (None, True, SandboxSpec()):
        child = spawn(team, settings, parent)
        assert sandbox_of(team, child).policy == sandbox_of(team, parent).policy


async def test_no_line_of_descent_ever_widens_a_sandbox(team):
    chance = random.Random(7)
    choices = {
        **dict.fromkeys(("enabled", "read_only", "commands", "network", "python"), (True, False)),
        "write_git": (True, False),
        **dict.fromkeys(
            ("timeout", "memory", "max_processes", "max_output", "max_file_size"), (5, 50, 500)
        ),
        "pass_env": ([], ["A"], ["A", "B"]),
    }
    for _ in range(40):
        parent = spawn(
            team, True if chance.random() < 0.2 else {"network": True, "pass_env": ["A"]}
        )
        for _ in range(4):
            wanted = {key: chance.choice(choices[key]) for key in chance.sample(list(choices), 5)}
            child = spawn(team, chance.choice([wanted, wanted, None]), parent)
            outer, inner = (sandbox_of(team, each).policy for each in (parent, child))
            assert inner.read_only >= outer.read_only
            assert set(inner.pass_env) <= set(outer.pass_env)
            for key in choices.keys() - {"read_only", "pass_env"}:
                assert getattr(inner, key) <= getattr(outer, key)
            parent = child


@pytest.mark.parametrize(
    "wanted", [".", "my work2", "my work/..", "my work/link", {"mounts": ["my work2"]}]
)
async def test_a_child_cannot_be_given_a_folder_outside_its_parents(wanted, team, workspace):
    (workspace / "link").symlink_to("..")
    parent = spawn(team, "my work")
    with pytest.raises(NotAllowedError, match="cannot be wider than its parent's"):
        spawn(team, wanted, spawn(team, None, parent))
    assert len(team.runtime.list_agents()) == 2


async def test_a_child_stays_narrow_after_its_ancestors_are_killed_and_the_session_reopens(
    open_team, workspace
):
    team = await open_team(user_of_tools, project_dir=workspace.parent)
    top = spawn(team, {"workspace": "my work", "read_only": True, "timeout": 5})
    middle = spawn(team, None, top)
    wanted = {"workspace": "my work/sub", "read_only": False, "network": True, "timeout": 99}
    child = spawn(team, wanted, middle)
    team.runtime.kill(top)
    team.runtime.kill(middle)
    await team.close()

    team = await open_team(user_of_tools, project_dir=workspace.parent)
    for agent_id in (child, spawn(team, None, child)):
        policy = sandbox_of(team, agent_id).policy
        assert (policy.read_only, policy.network, policy.timeout) == (True, False, 5)
        assert "write_file" not in tools_of(team, agent_id)


async def test_a_workspace_that_is_later_swapped_for_a_link_is_refused(open_team, workspace):
    team = await open_team(user_of_tools, project_dir=workspace.parent)
    child = spawn(team, "my work/sub", spawn(team, "my work"))
    (workspace / "sub").symlink_to(workspace.parent)
    await team.close()

    sandbox = sandbox_of(await open_team(user_of_tools, project_dir=workspace.parent), child)
    with pytest.raises(SandboxError):
        sandbox.read_text("secret.txt")
    with pytest.raises(SandboxError):
        await sandbox.run("cat secret.txt")


async def test_a_project_that_was_moved_keeps_its_workspace(open_team, tmp_path):
    team = await open_team(user_of_tools, project_dir=tmp_path / "old")
    agent_id = spawn(team, True)
    await use(team, agent_id, "write_file", path="a", content="kept")
    await team.close()
    shutil.move(tmp_path / "old", tmp_path / "new")
    team = await open_team(user_of_tools, project_dir=tmp_path / "new")
    assert await use(team, agent_id, "read_file", path="a") == "kept"


async def test_a_passed_variables_value_is_never_stored(team, monkeypatch):
    program("bwrap")
    monkeypatch.setenv("API_KEY", "hunter2")
    agent_id = spawn(team, {"pass_env": ["API_KEY"]})
    result = await use(team, agent_id, "run_command", command="echo ${#API_KEY} $API_KEY; env >&2")
    assert result["stdout"] == "7 [hidden]\n"
    assert "hunter2" not in str(await team.save_snapshot())


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        ("    sandbox:\n      netwrok: true", "line 5.*Did you mean 'network'"),
        ("    sandbox:\n      memory: lots", "line 5.*memory"),
        ("    sandbox:\n      timeout: 0", "line 5.*greater than 0"),
        ("plugins:\n  sandbox: {bwrap: x}", "line 5.*No key named 'bwrap'"),
    ],
)
def test_a_mistake_in_jianmu_yaml_gives_its_line_before_any_spawn(lines, text, tmp_path):
    (tmp_path / "boxed.py").write_text(
        "from jianmu_core import role\nidle = role(name='idle')(lambda *_: None)"
    )
    (tmp_path / "jianmu.yaml").write_text(f"roles:\n  idle:\n    use: boxed:idle\n{lines}\n")
    with pytest.raises(ConfigError, match=text):
        AgentTeam.from_config(tmp_path)
