"""Commands under the real bubblewrap."""

import asyncio
import shlex
import socket
import subprocess
import sys
import uuid

import psutil
import pytest

from jianmu_sandbox import NoIsolationError, OutsideSandboxError, Sandbox, SandboxError
from tests.support import program, until


@pytest.fixture(autouse=True)
def needs_bubblewrap():
    program("bwrap")


@pytest.fixture
def sleeper():
    """A `sleep` that no other test runs, and a function that counts its living processes."""
    seconds = f"100.{uuid.uuid4().int % 10**9}"

    def count():
        found = psutil.process_iter(["cmdline"])
        return sum(each.info["cmdline"] == ["sleep", seconds] for each in found)

    return f"sleep {seconds}", count


def python(code):
    return ["python", "-I", "-S", "-c", code]


async def test_a_command_works_in_the_workspace_and_reports_how_it_ended(sandbox, workspace):
    sandbox.write("in.txt", "建木")
    result = await sandbox.run("cat in.txt | tee out.txt; printf 'oops\\377' >&2; cat; exit 3")
    assert result == {"exit_code": 3, "stdout": "建木", "stderr": "oops\ufffd", "stopped": None}
    assert (workspace / "out.txt").read_text() == "建木"
    assert (await sandbox.run(["echo", "$HOME; `id`"]))["stdout"] == "$HOME; `id`\n"


@pytest.mark.parametrize("path", ["../secret.txt", "link", "{outside}/secret.txt"])
async def test_dots_links_and_absolute_paths_lead_a_command_nowhere(path, sandbox, workspace):
    secret = workspace.parent / "secret.txt"
    (workspace / "link").symlink_to(secret)
    quoted = shlex.quote(path.format(outside=workspace.parent))
    assert subprocess.check_output(f"cat {quoted}", shell=True, cwd=workspace) == b"classified"
    for command in (f"cat {quoted}", f"echo changed > {quoted}"):
        result = await sandbox.run(command)
        assert result["exit_code"] > 0
        assert result["stdout"] == ""
    assert secret.read_text() == "classified"


async def test_a_connection_from_inside_fails_unless_the_network_is_allowed(open_sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        connect = python(f"import socket; socket.create_connection({listener.getsockname()})")
        result = await open_sandbox(python=True).run(connect)
        assert "ConnectionRefusedError" in result["stderr"]
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert (await open_sandbox(python=True, network=True).run(connect))["exit_code"] == 0
        listener.accept()[0].close()


async def test_a_command_sees_only_the_variables_that_it_was_given(open_sandbox, monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "hunter2")
    monkeypatch.setenv("PASSED", "yes")
    sandbox = open_sandbox(env={"LEVEL": 3}, pass_env=["PASSED"])
    seen = dict(line.split("=") for line in (await sandbox.run(["env"]))["stdout"].split())
    assert seen.keys() == {"PATH", "HOME", "LANG", "PWD", "LEVEL", "PASSED"}
    assert (seen["LEVEL"], seen["PASSED"]) == ("3", "yes")
    assert "hunter2" not in (await sandbox.run("cat /proc/*/environ"))["stdout"]


async def test_only_the_workspace_and_scratch_space_can_be_written(open_sandbox, tmp_path):
    for name in ("skill", "data"):
        (tmp_path / name).mkdir()
    (tmp_path / "skill/run.sh").write_text('cat "$1/input"')
    (tmp_path / "data/input").write_text("from the data")
    folders = f"/ /usr /etc /dev /tmp /workspace /skills/demo {tmp_path}/data"
    writable = f"for f in {folders}; do test -w $f && echo $f; done"
    for read_only, expected in [(False, ["/tmp", "/workspace"]), (True, ["/tmp"])]:
        sandbox = open_sandbox(mounts=[tmp_path / "data"], read_only=read_only)
        script = sandbox.mount_skill("demo", tmp_path / "skill") + "/run.sh"
        assert (await sandbox.run(["sh", script, f"{tmp_path}/data"]))["stdout"] == "from the data"
        assert (await sandbox.run(writable))["stdout"].split() == expected


@pytest.mark.parametrize(
    "code",
    [
        "os.chmod('old', {mode})",
        "os.chmod('old', {mode}, dir_fd=os.open('.', os.O_RDONLY))",
        "os.fchmod(os.open('old', os.O_RDONLY), {mode})",
        "os.open('new', os.O_CREAT, {mode})",
        "os.open('.', os.O_TMPFILE | os.O_WRONLY, {mode})",
        "os.mknod('new', {mode})",
    ],
)
async def test_a_command_can_make_no_setuid_or_setgid_file(code, open_sandbox, workspace):
    sandbox = open_sandbox(python=True)
    sandbox.write("old", "")
    for mode in (0o4755, 0o2755):
        result = await sandbox.run(python(f"import os; {code.format(mode=mode)}"))
        assert "PermissionError" in result["stderr"]
    assert not any(each.stat().st_mode & 0o6000 for each in workspace.iterdir())
    assert (await sandbox.run(python(f"import os; {code.format(mode=0o755)}")))["exit_code"] == 0


async def test_a_runaway_command_is_ended_with_all_that_it_started(open_sandbox, sleeper):
    sleep, count = sleeper
    command = f"trap '' TERM; setsid {sleep} & while :; do {sleep}; done"
    running = asyncio.create_task(open_sandbox(timeout=2).run(command, timeout=1000))
    await until(lambda: count() == 2 or running.done())
    result = await running
    assert (result["exit_code"], result["stopped"]) == (None, "It ran for more than 2 s.")
    await until(lambda: count() == 0)


async def test_a_cancelled_command_and_a_finished_one_leave_no_process(sandbox, sleeper):
    sleep, count = sleeper
    running = asyncio.create_task(sandbox.run(sleep))
    await until(count)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (await sandbox.run(f"setsid {sleep} & echo done"))["exit_code"] == 0
    await until(lambda: count() == 0)


async def test_a_command_ends_when_the_process_that_started_it_is_killed(workspace, sleeper):
    sleep, count = sleeper
    script = f"import asyncio, jianmu_sandbox as s; asyncio.run(s.Sandbox.open('.').run({sleep!r}))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=workspace) as owner:
        await until(count)
        owner.kill()
    await until(lambda: count() == 0)


async def test_long_output_keeps_its_ends_and_endless_output_is_stopped(open_sandbox):
    sandbox = open_sandbox(max_output=12)
    result = await sandbox.run("seq 1000")
    assert result["stdout"] == "1\n2\n3\n\n[3,881 bytes left out]\n\n1000\n"
    assert result["exit_code"] == 0
    endless = await sandbox.run("yes")
    assert "bytes of output" in endless["stopped"]
    assert len(endless["stdout"]) < 100


async def test_memory_is_limited_for_one_process_and_for_all_together(open_sandbox):
    sandbox = open_sandbox(python=True, memory="100MB")
    assert "MemoryError" in (await sandbox.run(python("bytearray(200_000_000)")))["stderr"]
    hog = shlex.join(python("import time; kept = b'x' * 50_000_000; time.sleep(100)"))
    assert "memory" in (await sandbox.run(f"{hog} & {hog} & {hog} & wait"))["stopped"]
    filled = await sandbox.run("head -c 60000000 /dev/zero > /tmp/fill")
    assert "No space left" in filled["stderr"]


async def test_processes_and_file_sizes_are_limited(open_sandbox, workspace):
    sandbox = open_sandbox(max_processes=5, max_file_size=1000)
    crowd = await sandbox.run("for i in $(seq 20); do sleep 100 & done; wait")
    # The kernel refuses the fork, except for root, whom only the watch stops.
    assert "fork" in crowd["stderr"] or "more than 5 processes" in crowd["stopped"]
    assert (await sandbox.run("head -c 5000 /dev/zero > big"))["exit_code"] != 0
    assert (workspace / "big").stat().st_size == 1000


async def test_with_no_isolation_a_command_is_refused_and_says_why(sandbox, workspace, tmp_path):
    with pytest.raises(NoIsolationError, match="Install the system package bubblewrap"):
        await Sandbox(sandbox.policy, "no-such-bwrap").run("touch ran")
    denied = tmp_path / "bwrap"
    denied.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    denied.chmod(0o755)
    with pytest.raises(NoIsolationError, match="uid map: Permission denied"):
        await Sandbox(sandbox.policy, str(denied)).run("touch ran")
    assert list(workspace.iterdir()) == []
    assert (await sandbox.run("echo 'bwrap: a joke' >&2; exit 1"))["exit_code"] == 1


async def test_commands_that_cannot_be_run_are_refused(open_sandbox):
    for command in ("a\0b", "\ud800", "x" * 200_000, []):
        with pytest.raises(SandboxError):
            await open_sandbox().run(command)
    with pytest.raises(OutsideSandboxError, match="runs no commands"):
        await open_sandbox(commands=False).run("true")


async def test_commands_leak_no_descriptors(sandbox):
    await sandbox.run("true")
    before = psutil.Process().num_fds()
    await asyncio.gather(*(sandbox.run("true") for _ in range(10)))
    await until(lambda: psutil.Process().num_fds() <= before)
