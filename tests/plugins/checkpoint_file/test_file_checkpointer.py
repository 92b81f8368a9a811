import codecs
import json
import os
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jianmu_checkpoint_file import FileCheckpointer
from jianmu_core import AgentTeam, ConfigError, FormatError, StoreError, role
from jianmu_testing import CheckpointerContract


class TestTheContract(CheckpointerContract):
    @pytest.fixture
    def checkpointer(self, tmp_path):
        return FileCheckpointer(tmp_path)


@role(name="adder", trigger="message")
def adder(profile, state, ctx):
    state.update({"total": state.get("total", 0) + ctx.message.content})
    ctx.reply(state.get("total"))


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


async def test_a_snapshot_in_the_default_folder_moves_a_session_to_another_store(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    async with AgentTeam([adder], checkpointer=FileCheckpointer()) as team:
        await team.ask(2, to_agent_id=team.spawn("adder", agent_id="a"))
        await team.save_snapshot("monday")
    assert len(files_in(tmp_path / ".jianmu" / "checkpoints")) == 1

    async with AgentTeam([adder], checkpointer="file:", store="sqlite:///team.db") as team:
        await team.restore_snapshot("monday")
        assert (await team.ask(3, to_agent_id="a")).content == 5


async def test_jianmu_yaml_gives_the_folder_the_retention_and_the_thread(tmp_path):
    (tmp_path / "jianmu.yaml").write_text(
        "checkpoint: {use: 'file:my snapshots', keep: 2, thread_id: nightly}\n"
    )
    async with AgentTeam.from_config(tmp_path) as team:
        for _ in range(3):
            await team.save_snapshot()
    assert len(FileCheckpointer(tmp_path / "my snapshots").history("nightly")) == 2


async def test_a_file_url_takes_an_absolute_path_and_refuses_a_host(tmp_path):
    async with AgentTeam(checkpointer=f"file://{tmp_path}") as team:
        await team.save_snapshot()
    assert len(files_in(tmp_path)) == 1
    async with AgentTeam(checkpointer="file://snapshots") as team:
        with pytest.raises(ConfigError, match="names a host"):
            await team.save_snapshot()


def test_each_thread_keeps_its_newest_snapshots_newest_first(tmp_path):
    checkpointer = FileCheckpointer(tmp_path, keep=3)
    checkpointer.save_checkpoint("other", {"n": -1})
    for n in range(12):
        checkpointer.save_checkpoint("t", {"n": n})
    assert checkpointer.history("t") == [{"n": 11}, {"n": 10}, {"n": 9}]
    assert checkpointer.history("t", limit=2) == [{"n": 11}, {"n": 10}]
    assert checkpointer.get_checkpoint("other") == {"n": -1}
    assert len(files_in(tmp_path)) == 4


def test_a_reader_sees_all_that_a_writer_with_longer_retention_kept(tmp_path):
    for n in range(12):
        FileCheckpointer(tmp_path, keep=20).save_checkpoint("t", {"n": n})
    assert len(FileCheckpointer(tmp_path).history("t")) == 12


def test_reading_an_unknown_thread_gives_none_and_creates_nothing(tmp_path):
    assert FileCheckpointer(tmp_path / "new").get_checkpoint("t") is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("keep", [0, -1, 2.5, "3", None])
def test_a_retention_that_is_not_a_positive_whole_number_is_refused(keep):
    with pytest.raises(ConfigError, match="keep must be 1 or more"):
        FileCheckpointer(keep=keep)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.sets(st.text(st.characters(), max_size=60), min_size=1, max_size=3))
@example({"", ".", "..", "../up", "a/b", "a_b", "a\\b", "CON", "nul\0", "\ud800", "线程"})
@example({"Thread", "thread", "x" * 5000, "x" * 5001})
def test_every_thread_id_gets_its_own_folder_inside_the_checkpointers(thread_ids):
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top, "snapshots")
        checkpointer = FileCheckpointer(folder)
        thread_ids = {*thread_ids, f"{top}/absolute"}
        for thread_id in thread_ids:
            checkpointer.save_checkpoint(thread_id, {"of": thread_id})
        assert all(checkpointer.history(each) == [{"of": each}] for each in thread_ids)
        assert {file.parent.parent for file in files_in(top)} == {folder}
        assert len({file.parent.name.lower() for file in files_in(top)}) == len(thread_ids)


def test_files_and_new_folders_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        FileCheckpointer(tmp_path / "a" / "b").save_checkpoint("t", {})
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o700, 0o700, 0o700, 0o600]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[:-7], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"\x80\x04\x95 a pickle", "not JSON"),
        (lambda data: b"[" * 100_000, "not JSON"),
        (lambda data: b'{"checkpoint": {}}', "not a Jianmu checkpoint"),
        (lambda data: b"[1, 2]", "not a Jianmu checkpoint"),
        (lambda data: data.replace(b":1,", b":2,", 1), "format 2.*Upgrade"),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_refused_and_never_touched(tmp_path, damage, complaint):
    checkpointer = FileCheckpointer(tmp_path, keep=1)
    checkpointer.save_checkpoint("t", {"n": 0})
    (file,) = files_in(tmp_path)
    damaged = damage(file.read_bytes())
    file.write_bytes(damaged)

    with pytest.raises(FormatError, match=complaint) as refusal:
        checkpointer.get_checkpoint("t")
    assert str(file) in str(refusal.value)

    checkpointer.save_checkpoint("t", {"n": 1})
    assert checkpointer.get_checkpoint("t") == {"n": 1}
    assert file.read_bytes() == damaged


async def test_a_truncated_snapshot_leaves_the_running_session_as_it_was(tmp_path):
    async with AgentTeam([adder], checkpointer=FileCheckpointer(tmp_path)) as team:
        await team.ask(2, to_agent_id=team.spawn("adder", agent_id="a"))
        await team.save_snapshot()
        (file,) = files_in(tmp_path)
        os.truncate(file, file.stat().st_size // 2)
        with pytest.raises(FormatError):
            await team.restore_snapshot()
        assert (await team.ask(3, to_agent_id="a")).content == 5


def test_a_file_that_an_editor_saved_again_reads_the_same(tmp_path):
    checkpointer = FileCheckpointer(tmp_path)
    checkpointer.save_checkpoint("t", {"text": "建木"})
    (file,) = files_in(tmp_path)
    pretty = json.dumps(json.loads(file.read_bytes()), indent=2, ensure_ascii=False)
    file.write_bytes(codecs.BOM_UTF8 + pretty.replace("\n", "\r\n").encode())
    (file.parent / "notes.json").write_text("mine")
    assert checkpointer.history("t") == [{"text": "建木"}]


SAVE_WITH_NO_ROOM = """
import resource, signal, sys
from jianmu_checkpoint_file import FileCheckpointer
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
FileCheckpointer(sys.argv[1], keep=1).save_checkpoint("t", {"text": "x" * 100_000})
"""


def save_with_no_room(folder, disposition):
    command = [sys.executable, "-B", "-c", SAVE_WITH_NO_ROOM, folder, disposition]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_write_that_runs_out_of_room_says_so_and_keeps_the_last_snapshot(tmp_path):
    checkpointer = FileCheckpointer(tmp_path)
    checkpointer.save_checkpoint("t", {"n": 0})
    assert "StoreError: A snapshot could not be" in save_with_no_room(tmp_path, "SIG_IGN").stderr
    assert checkpointer.history("t") == [{"n": 0}]
    assert len(files_in(tmp_path)) == 1


def test_a_writer_that_dies_half_way_leaves_the_last_snapshot_and_is_cleaned_up_after(tmp_path):
    checkpointer = FileCheckpointer(tmp_path, keep=1)
    checkpointer.save_checkpoint("t", {"n": 0})
    assert save_with_no_room(tmp_path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert checkpointer.history("t") == [{"n": 0}]

    (partial,) = tmp_path.rglob("*.partial")
    os.utime(partial, (0, 0))
    checkpointer.save_checkpoint("t", {"n": 1})
    assert len(files_in(tmp_path)) == 1


def test_a_path_that_is_a_file_is_a_store_error(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(StoreError, match="taken"):
        FileCheckpointer(tmp_path / "taken").save_checkpoint("t", {})


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    checkpointer = FileCheckpointer(tmp_path, keep=100)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: checkpointer.save_checkpoint("t", {"n": n}), range(40)))
    assert sorted(each["n"] for each in checkpointer.history("t")) == list(range(40))


def test_a_reader_always_finds_a_snapshot_while_a_writer_replaces_it(tmp_path):
    checkpointer = FileCheckpointer(tmp_path, keep=1)
    checkpointer.save_checkpoint("t", {"n": 0})
    with ThreadPoolExecutor(1) as pool:
        saves = [pool.submit(checkpointer.save_checkpoint, "t", {"n": n}) for n in range(30)]
        seen = [checkpointer.get_checkpoint("t")["n"]]
        while not saves[-1].done():
            seen.append(checkpointer.get_checkpoint("t")["n"])
    assert seen == sorted(seen)
