"""The operator's commands on a project whose process has died."""

import contextlib
import json
import shlex
import stat
import subprocess
import time

import pytest

from tests.support import JIANMU, jianmu
from tests.support.operating import on_both_stores, url  # noqa: F401

ROLES = """
import asyncio
from pathlib import Path
from py_trees.composites import Sequence
from jianmu_core import AsyncNode, Status, WaitMessage, tool

LEDGER = Path(__file__).with_name("ledger")

@tool(needs_approval=lambda arguments: arguments["what"] == "big")
async def pay(what: str) -> str:
    '''Pay for something.'''
    with LEDGER.open("a") as ledger:
        ledger.write(what + "\\n")
    if what == "slow":
        await asyncio.Event().wait()
    return "paid"

class Pay(AsyncNode):
    async def update_async(self):
        receipt = await self.ctx.call_tool(pay, {"what": self.state_manager.get("task")})
        self.state_manager.update({"output": receipt})
        return Status.SUCCESS

class Clerk:
    name, trigger = "clerk", "once"

    def build_tree(self, profile):
        return Sequence("job", memory=True, children=[Pay("settle")])
"""


class Project:
    def __init__(self, folder, store):
        self.folder, self.env = folder, {"JIANMU_STORE": store} if store else {}
        self.ledger = folder / "ledger"
        folder.mkdir()
        (folder / "team.py").write_text(ROLES)
        (folder / "jianmu.yaml").write_text("roles: {clerk: 'team:Clerk'}\n")

    def __call__(self, *words, code=0, **options):
        done = jianmu(*words, cwd=self.folder, env=self.env, **options)
        assert done.returncode == code, done.stderr
        return done

    def json(self, *words):
        return json.loads(self(*words, "--json").stdout)

    def follow(self, suggestion):
        program, *words = shlex.split(suggestion)
        assert program == "jianmu"
        return self(*words)

    @contextlib.contextmanager
    def killed_after(self, *words):
        """Start a command, and SIGKILL it at the end of the block."""
        store = ["--store", *self.env.values()] if self.env else []
        with subprocess.Popen(
            [JIANMU, *words, *store],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def crash_at_approval(self, *words):
        with self.killed_after(*words) as process:
            assert any("jianmu approve" in line for line in process.stderr)


@pytest.fixture
def project(tmp_path, url):  # noqa: F811
    return Project(tmp_path / "my project", None if url.startswith("sqlite") else url)


@on_both_stores
def test_a_killed_job_is_explained_approved_and_resumed_and_its_tool_runs_once(project):
    project.crash_at_approval("run", ".", "big", "--session", "pay day")

    (approval,) = project.json("approvals")
    assert (approval["name"], approval["arguments"]) == ("pay", {"what": "big"})
    why = project("why").stdout
    assert "Session 'pay day' is stopped" in why
    assert "at node 'settle' waits for approval of pay" in why
    suggested = f"jianmu approve {approval['id']} --session 'pay day'"
    assert suggested in why

    assert "jianmu resume --session 'pay day'" in project.follow(suggested).stdout
    assert not project.ledger.exists()
    assert "No waiting approval" in project("deny", approval["id"], code=2).stderr
    why = project.json("why")
    assert ([wait["kind"] for wait in why["waits"]], why["queued"]) == (["decided"], ["approve"])

    assert project.follow(why["resume"]).stdout == "paid\n"
    assert project.ledger.read_text() == "big\n"
    assert "Its work is done" in project("why").stdout


def test_a_call_that_a_crash_cut_off_is_named_and_can_be_resolved_without_running_again(project):
    with project.killed_after("run", ".", "slow") as process:
        while not project.ledger.exists():
            assert process.poll() is None
            time.sleep(0.02)
    assert "was cut off in pay, which may have run" in project("why").stdout

    project.crash_at_approval("resume")
    (wait,) = project.json("why")["waits"]
    assert [each.split()[1] for each in wait["commands"]] == ["resolve", "approve", "deny"]
    assert "not JSON" in project("resolve", wait["target"], "{", "--data", code=2).stderr
    project("resolve", wait["target"], "-", "--data", input='\ufeff{"receipt": "收据"}\r\n')

    assert project.json("resume")["output"] == {"receipt": "收据"}
    assert project.ledger.read_text() == "slow\n"


def test_why_names_the_agents_that_todays_code_cannot_continue(project):
    project.crash_at_approval("run", ".", "big")
    changed = ROLES.replace('[Pay("settle")]', '[WaitMessage(), Pay("settle")]')
    (project.folder / "team.py").write_text(changed)
    (wait,) = project.json("why")["waits"]
    assert (wait["node"], "changed shape" in wait["text"]) == ("settle", True)
    assert wait["commands"][1].startswith("jianmu preempt clerk")

    (project.folder / "jianmu.yaml").write_text("roles: {}\n")
    assert "its role 'clerk' is missing" in project("why").stdout

    (project.folder / "jianmu.yaml").write_text("roles: {clerk: 'gone:Clerk'}\n")
    why = project.json("why")
    assert [wait["kind"] for wait in why["waits"]] == ["approval"]
    assert "No module named 'gone'" in why["project_error"]


def test_a_session_moves_from_sqlite_to_postgresql_and_carries_on(tmp_path, postgres_dsn):
    from tests.support import postgres

    here = Project(tmp_path / "here", None)
    there = Project(tmp_path / "there", postgres.fresh_url(postgres_dsn))
    here.crash_at_approval("run", ".", "big", "--session", "old")
    file = tmp_path / "old session.json"
    here("sessions", "export", "-o", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_text(file.read_text(), encoding="utf-8-sig")

    assert there.json("sessions", "import", file, "--session", "new")["agents"] == 1
    (listed,) = there.json("sessions")
    assert (listed["id"], listed["unfinished"], listed["task"]) == ("new", True, "big")
    there("approve", there.json("approvals")[0]["id"])
    assert there("resume").stdout == "paid\n"
    assert there.json("sessions", "delete", "new") == {"deleted": ["new"]}
    assert there.json("sessions", "list") == []


def test_a_mistaken_import_or_delete_loses_nothing(project):
    project("run", ".", "small", "--session", "kept")
    snapshot = project("sessions", "export").stdout
    damaged = json.dumps({**json.loads(snapshot), "hosts": []})

    def importing(text, *words, code):
        return project("sessions", "import", "-", *words, input=text, code=code).stderr

    assert "--replace" in importing(snapshot, code=2)
    assert "not JSON" in importing(snapshot[:-9], code=2)
    assert "damaged" in importing(damaged, "--replace", code=4)
    assert "damaged" in importing(damaged, "--session", "other", code=4)
    assert "Did you mean 'kept'" in project("sessions", "delete", "kept", "kep", code=2).stderr
    early = project("sessions", "--store", "sqlite:///other.db", "delete", "kept", code=2)
    assert "Put the options after" in early.stderr

    assert [each["id"] for each in project.json("sessions")] == ["kept"]
    assert project("sessions", "export").stdout.count('"output": "paid"') == 1


def test_changes_of_a_stopped_sessions_budget_add_up(project):
    project("run", ".", "small")
    assert project.json("budget", "clerk", "--max-tokens", "5")["applied"] is False
    budget = project.json("budget", "clerk", "--max-cost", "1.5")["budget"]
    assert budget == {"max_tokens": 5, "max_tool_calls": None, "max_cost": 1.5}
