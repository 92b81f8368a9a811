"""Files: nothing outside the workspace is read or written."""

import contextlib
import os
import random
import threading

import pytest

from jianmu_sandbox import OutsideSandboxError, SandboxError


def test_files_are_written_read_listed_and_searched(sandbox, workspace):
    sandbox.write("src/笔记 1.py", "a = 1\nb = 'Two'\n")
    sandbox.write("src/deep/c.py", "two\n")
    sandbox.write("picture.bin", b"\0two")
    (workspace / ".git").mkdir()
    (workspace / ".git/x.py").write_text("two")
    assert (workspace / "src/笔记 1.py").read_text() == sandbox.read_text(
        "/workspace/src/笔记 1.py"
    )
    assert list(sandbox.list_files()) == [".git/", "picture.bin", "src/"]
    for pattern in ("*.py", "**/*.py", "src/**/*.py"):
        assert list(sandbox.list_files(pattern=pattern)) == ["src/deep/c.py", "src/笔记 1.py"]
    assert list(sandbox.search("(?i)two")) == ["src/deep/c.py:1: two", "src/笔记 1.py:2: b = 'Two'"]
    assert list(sandbox.search("two", "src/deep/c.py")) == ["src/deep/c.py:1: two"]


@pytest.mark.parametrize(
    "path",
    [
        "../secret.txt",
        "..",
        "a/../../secret.txt",
        "../my work2/secret.txt",
        "/workspace/../secret.txt",
        "{outside}/secret.txt",
        "link-to-file",
        "link-to-folder/secret.txt",
        "link-to-folder",
        "link-to-link",
        "dangling",
    ],
)
def test_dots_links_and_absolute_paths_cannot_leave_the_workspace(path, sandbox, workspace):
    outside = workspace.parent
    (workspace / "link-to-file").symlink_to(outside / "secret.txt")
    (workspace / "link-to-folder").symlink_to("..")
    (workspace / "link-to-link").symlink_to("link-to-file")
    (workspace / "dangling").symlink_to(outside / "new.txt")
    before = {each: each.read_text() for each in outside.glob("*.txt")}
    path = path.format(outside=outside)
    for attempt in (
        lambda: sandbox.read_text(path),
        lambda: sandbox.write(path, "changed"),
        lambda: list(sandbox.lines(path)),
        lambda: list(sandbox.list_files(path)),
        lambda: list(sandbox.search(".", path)),
    ):
        with pytest.raises(OutsideSandboxError):
            attempt()
    assert list(sandbox.search("classified")) == []
    assert {each: each.read_text() for each in outside.glob("*.txt")} == before


def test_links_that_stay_inside_work(sandbox, workspace):
    sandbox.write("real/a.txt", "one")
    (workspace / "alias").symlink_to("real")
    sandbox.write("alias/a.txt", "two")
    assert (
        sandbox.read_text("real/../alias/a.txt") == (workspace / "real/a.txt").read_text() == "two"
    )


def test_no_path_through_a_maze_of_links_reaches_outside(sandbox, workspace):
    chance = random.Random(4)
    (workspace / "a/b").mkdir(parents=True)
    for folder in (workspace, workspace / "a", workspace / "a/b"):
        (folder / "secret.txt").write_text("public")
        for name, target in {
            "up": "..",
            "here": ".",
            "loop": "loop",
            "out": workspace.parent,
        }.items():
            (folder / name).symlink_to(target)
    names = ["a", "b", "up", "here", "loop", "out", "..", ".", "", "my work", "my work2"]
    found = set()
    for _ in range(1000):
        path = "/".join([*chance.choices(names, k=chance.randint(1, 5)), "secret.txt"])
        with contextlib.suppress(SandboxError):
            found.add(sandbox.read_text(path))
    assert found == {"public"}


def test_a_folder_swapped_for_a_link_in_mid_read_leads_nowhere(sandbox, workspace):
    sandbox.write("folder/secret.txt", "public")
    (workspace / "link").symlink_to(workspace.parent)
    done = threading.Event()

    def swap():
        while not done.is_set():
            for name in ("folder", "link"):
                (workspace / name).rename(workspace / "it")
                (workspace / "it").rename(workspace / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    found = set()
    try:
        for _ in range(2000):
            with contextlib.suppress(SandboxError):
                found.add(sandbox.read_text("it/secret.txt"))
    finally:
        done.set()
        swapper.join()
    assert "classified" not in found


def test_writing_keeps_a_files_mode_and_does_not_change_its_hard_links(sandbox, workspace):
    secret = workspace.parent / "secret.txt"
    secret.chmod(0o750)
    (workspace / "twin").hardlink_to(secret)
    sandbox.write("twin", "changed")
    assert secret.read_text() == "classified"
    assert (workspace / "twin").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("missing", "No such file"),
        ("folder", "Is a folder"),
        ("pipe", "Not an ordinary file"),
        ("loop", "links"),
        ("a\0b", "no NUL"),
        ("\ud800", "not valid Unicode"),
        ("x" * 300, "too long"),
        ("big", "larger than 10 bytes"),
        ("latin", "not UTF-8"),
    ],
    ids=ascii,
)
def test_what_cannot_be_read_is_explained_without_the_real_path(
    path, text, open_sandbox, workspace
):
    (workspace / "folder").mkdir()
    os.mkfifo(workspace / "pipe")
    (workspace / "loop").symlink_to("loop")
    (workspace / "big").write_text("x" * 11)
    (workspace / "latin").write_bytes(b"caf\xe9")
    with pytest.raises(SandboxError, match=text) as raised:
        open_sandbox(max_file_size=10).read_text(path)
    assert str(workspace) not in str(raised.value)


def test_a_write_that_is_refused_leaves_nothing_behind(open_sandbox, workspace):
    (workspace / "folder").mkdir()
    for path, content in [("folder", "x"), (".", "x"), ("a", "x" * 11), ("a", "\ud800")]:
        with pytest.raises(SandboxError):
            open_sandbox(max_file_size=10).write(path, content)
    with pytest.raises(OutsideSandboxError, match="read-only"):
        open_sandbox(read_only=True).write("a", "x")
    assert [each.name for each in workspace.iterdir()] == ["folder"]


def test_a_search_that_would_never_end_is_stopped(open_sandbox):
    sandbox = open_sandbox(timeout=0.2)
    sandbox.write("a.txt", "a" * 80 + "!")
    with pytest.raises(SandboxError, match=r"more than 0\.2 s"):
        list(sandbox.search("(a|aa)+$"))
    with pytest.raises(SandboxError, match="not a regular expression"):
        list(sandbox.search("("))


def test_a_skills_folder_can_be_read_and_not_written_or_left(sandbox, tmp_path):
    (tmp_path / "skill").mkdir()
    (tmp_path / "skill/SKILL.md").write_text("How to.")
    seen = sandbox.mount_skill("pdf", tmp_path / "skill")
    assert sandbox.read_text(f"{seen}/SKILL.md") == "How to."
    assert list(sandbox.list_files(seen)) == ["/skills/pdf/SKILL.md"]
    with pytest.raises(OutsideSandboxError):
        sandbox.write(f"{seen}/SKILL.md", "changed")
    with pytest.raises(OutsideSandboxError):
        sandbox.read_text(f"{seen}/../secret.txt")
    with pytest.raises(SandboxError):
        sandbox.mount_skill("../usr", tmp_path / "skill")


def test_a_skill_in_the_workspace_cannot_be_turned_into_a_way_out(sandbox, workspace):
    (workspace / "skill").symlink_to(workspace.parent)
    seen = sandbox.mount_skill("pdf", workspace / "skill")
    with pytest.raises(OutsideSandboxError):
        sandbox.read_text(f"{seen}/secret.txt")


def test_a_link_that_names_its_target_as_commands_see_it_works_and_is_no_way_out(
    sandbox, workspace
):
    sandbox.write("data/a.txt", "inside")
    targets = {"in": "/workspace/data", "out": "/workspace/../secret.txt", "on": "/workspace/up"}
    for name, target in {**targets, "up": "..", "loop": "/workspace/loop"}.items():
        (workspace / name).symlink_to(target)
    assert sandbox.read_text("in/a.txt") == "inside"
    for path in ("out", "on/secret.txt"):
        with pytest.raises(OutsideSandboxError):
            sandbox.read_text(path)
    with pytest.raises(SandboxError, match="Too many links"):
        sandbox.read_text("loop")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.{py,md}", [".a.md", "src/a/b/c.py"]),
        ("src/**", ["src/a/", "src/a/b/", "src/a/b/c.py"]),
        ("src/**/b/**/*.py", ["src/a/b/c.py"]),
        ("/workspace/src/**/*.py", ["src/a/b/c.py"]),
        ("b/*.py", ["src/a/b/c.py"]),
        (".", []),
    ],
)
def test_patterns_match_as_they_do_in_a_shell(pattern, expected, sandbox):
    for name in (".a.md", "src/a/b/c.py", "x.txt"):
        sandbox.write(name, "")
    assert list(sandbox.list_files(".", pattern)) == expected


def test_a_pattern_or_an_expression_that_is_too_large_is_refused(sandbox):
    with pytest.raises(SandboxError, match="not a usable pattern"):
        list(sandbox.list_files(".", "{a,b}" * 40))
    with pytest.raises(SandboxError, match="not a regular expression"):
        list(sandbox.search("(" * 2000 + ")" * 2000))
