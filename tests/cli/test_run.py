import json
import os
import pty
import re
import select
import signal
import subprocess
import time

import pytest

from tests.support import JIANMU, jianmu

ROLES = """
import asyncio
from pathlib import Path
from jianmu_core import role

LEDGER = Path(__file__).with_name("ledger")

async def pay(amount):
    with LEDGER.open("a") as ledger:
        ledger.write(f"{amount}\\n")
    while amount == "slow" and not LEDGER.with_name("go").exists():
        await asyncio.sleep(0.01)
    return "paid"

@role(trigger="always")
async def lead(profile, state, ctx):
    if profile.task == "say loud":
        print("a role's own words")
    if ctx.message:
        if ctx.message.content == "slow":
            await ctx.effect(pay, "slow", retry_safe=True)
        return ctx.reply(f"you said {ctx.message.content}")
    if profile.task == "break":
        return 1 / 0
    if profile.task.startswith("say "):
        return {"output": profile.task[4:]}
    return {"output": await ctx.effect(pay, profile.task, needs_approval=profile.task == "big")}
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "team.py").write_text(ROLES)
    (tmp_path / "jianmu.yaml").write_text(
        "roles: {lead: 'team:lead'}\nruntime: {max_restarts: 0}\n"
    )
    return tmp_path


def started(project, *arguments):
    """A `jianmu run` that is in the middle of its slow effect."""
    process = subprocess.Popen(
        [JIANMU, "run", project, "slow", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    deadline = time.monotonic() + 60
    while not (project / "ledger").exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    return process


def test_init_writes_a_project_that_runs_and_overwrites_nothing(tmp_path):
    assert jianmu("init", "my team", cwd=tmp_path).returncode == 0
    done = jianmu("run", "my team", "One two. Three.", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["output"] == {"sentences": 2, "words": 3}
    again = jianmu("init", "my team", cwd=tmp_path)
    assert (again.returncode, "exists already" in again.stderr) == (2, True)


def test_the_model_driven_project_of_init_loads(tmp_path):
    assert jianmu("init", tmp_path, "--model", "openai:any").returncode == 0
    done = jianmu("check", tmp_path)
    assert done.returncode == 0, done.stderr


def test_run_starts_a_new_session_unless_one_is_named_and_ask_follows_up(project):
    for arguments in ((), (), ("--session", "s"), ("--session", "s")):
        assert jianmu("run", project, "5", *arguments).stdout == "paid\n"
    assert (project / "ledger").read_text() == "5\n" * 3
    assert jianmu("ask", "hello", cwd=project).stdout == "you said hello\n"
    assert jianmu("resume", project).returncode == 2


def test_output_cannot_drive_the_terminal_but_json_is_exact(project):
    text = "\x1b[2J[bold]长[/bold]"
    assert jianmu("run", project, f"say {text}").stdout == "\\x1b[2J[bold]长[/bold]\n"
    assert json.loads(jianmu("run", project, f"say {text}", "--json").stdout)["output"] == text


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (("run", ".", "break"), 1, r"ZeroDivisionError.*team\.py, line \d+"),
        (("run", "nowhere"), 2, "jianmu init"),
        (("run", ".", "--role", "leed"), 2, "Did you mean 'lead'"),
        (("run", ".", "--store", "sqlit:///x"), 2, "Did you mean 'sqlite'"),
        (("run", ".", "--store", "sqlite:///team.py"), 4, "not a database"),
        (("resume", "."), 2, "no sessions"),
        (("resume", ".", "--store", "sqlite:///typo.db"), 2, "no file typo.db"),
    ],
)
def test_a_mistake_has_an_exit_code_and_no_traceback(project, arguments, code, text):
    done = jianmu(*arguments, cwd=project)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False)
    assert re.search(text, done.stderr)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_call_in_flight_end_and_says_how_to_resume(project, stop):
    process = started(project, "--session", "s")
    second = jianmu("run", project, "slow", "--session", "s")
    assert (second.returncode, "open in another runtime" in second.stderr) == (4, True)
    process.send_signal(stop)
    time.sleep(0.3)
    (project / "go").touch()
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in errors) == (128 + stop, False)
    assert f"jianmu resume {project} --session s" in errors
    assert jianmu("resume", project).stdout == "paid\n"
    assert (project / "ledger").read_text() == "slow\n"


def converse(arguments, prompt, answer):
    """Run the command on a terminal, and type *answer* when *prompt* appears."""
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [JIANMU, *arguments], stdin=terminal, stderr=terminal, stdout=subprocess.PIPE, text=True
    )
    shown = b""
    while prompt not in shown:
        assert select.select([screen], [], [], 60)[0], shown
        shown += os.read(screen, 4096)
    os.write(screen, answer)
    output, _ = process.communicate(timeout=60)
    os.close(screen)
    os.close(terminal)
    return process.returncode, output


def test_an_approval_is_asked_for_on_a_terminal(project):
    assert converse(["run", project, "big"], b"Allow it?", b"n\n")[0] == 1
    assert not (project / "ledger").exists()
    assert converse(["run", project, "big"], b"Allow it?", b"y\n") == (0, "paid\n")


def test_after_kill_9_the_person_decides_about_the_call_that_was_cut_off(project):
    process = started(project)
    process.kill()
    process.communicate()
    assert converse(["resume", project], b"Run it again?", b"done by hand\n") == (0, "by hand\n")
    assert (project / "ledger").read_text() == "slow\n"


def test_check_names_the_agents_that_new_code_would_hold(project):
    assert jianmu("run", project, "5", "--session", "s").returncode == 0
    assert jianmu("check", project).returncode == 0
    (project / "jianmu.yaml").write_text("roles: {chief: 'team:lead'}\n")
    done = jianmu("check", project, "--json")
    (held,) = json.loads(done.stdout)["held"]
    assert (done.returncode, held["session"], held["agent_id"]) == (1, "s", "lead")


def test_json_is_one_object_whatever_is_printed_or_goes_wrong(project):
    loud = jianmu("run", project, "say loud", "--json")
    assert json.loads(loud.stdout)["output"] == "loud"
    assert "a role's own words" in loud.stderr
    for mistake in (["run", project / "nowhere"], ["resume", project], ["ask", "a", "b", "c"]):
        assert json.loads(jianmu(*mistake, "--json").stdout)["status"] == "failed"


@pytest.mark.parametrize(
    ("word", "hint"), [("count these words " * 20, "jianmu run . "), ("x" * 300, "jianmu init")]
)
def test_a_task_in_the_place_of_the_project_gets_a_hint(project, word, hint):
    done = jianmu("run", word, cwd=project)
    assert (done.returncode, hint in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_resume_prints_the_reply_to_a_question_that_was_cut_off(project):
    jianmu("run", project, "say first")
    with subprocess.Popen([JIANMU, "ask", project, "slow", "-q"]) as asking:
        while not (project / "ledger").exists():
            assert asking.poll() is None
            time.sleep(0.02)
        asking.kill()
    (project / "go").touch()
    assert jianmu("resume", project).stdout == "you said slow\n"
