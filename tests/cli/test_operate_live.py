"""The operator's commands, each in its own process, on a team that runs in this one."""

import asyncio
import json
import shlex
import signal
import subprocess

import pytest
from py_trees.composites import Sequence

from jianmu_core import (
    AgentTeam,
    ApprovalDeniedError,
    BudgetSpec,
    WaitForever,
    WaitMessage,
    role,
    tool,
)
from tests.support import JIANMU, jianmu, until
from tests.support.operating import on_both_stores, url  # noqa: F401

HOSTILE = "\x1b[2J\x1b]0;owned\x07[bold red]loud[/] {name} \u202eevil\rover"


@role(trigger="message")
def echo(profile, state, ctx):
    if state.get("broken"):
        raise ValueError(ctx.message.content)
    state.append("heard", ctx.message.content)


@tool(needs_approval=lambda arguments: arguments["text"] != "free")
def post(text: str) -> str:
    """Post a text."""
    return "posted"


@role
async def poster(profile, state, ctx):
    try:
        return {"output": [await ctx.call_tool(post, {"text": each}) for each in profile.task]}
    except ApprovalDeniedError as error:
        return {"output": str(error)}


@role
async def asker(profile, state, ctx):
    await ctx.ask("well?", to_agent_id=profile.task)


class Listener:
    name = "listener"

    def build_tree(self, profile):
        return Sequence("watch", memory=True, children=[WaitMessage("listen"), WaitForever("rest")])


@pytest.fixture
async def team(url):  # noqa: F811
    roles = [echo, poster, asker, Listener()]
    async with AgentTeam(roles=roles, store=url, restart_backoff=0.001) as team:
        yield team


@pytest.fixture
def cli(url, team, tmp_path):  # noqa: F811
    async def run(*words, code=0):
        await team.wait_idle()
        done = await asyncio.to_thread(jianmu, *words, cwd=tmp_path, env={"JIANMU_STORE": url})
        assert done.returncode == code, done.stderr
        await team.wait_idle()
        if code:
            return done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout

    return run


def state_of(team, agent_id, key):
    return team.runtime.get_host(agent_id).state.get(key)


@on_both_stores
async def test_each_command_that_why_suggests_releases_its_wait(team, cli):
    team.spawn("poster", ["free"] * 2, constraints=BudgetSpec(max_tool_calls=1), agent_id="spent")
    team.spawn("poster", ["news"], agent_id="careful")
    team.runtime.pause(team.spawn("echo", agent_id="-paused one"))
    await team.send("later", to_agent_id="-paused one")
    team.spawn("echo", agent_id="quiet")
    team.runtime.enqueue_internal_message("quiet", "psst", wake=False)
    listener = team.spawn("listener")

    why = await cli("why", "--json")
    assert (why["live"], why["resume"]) == (True, None)
    assert [wait["kind"] for wait in why["waits"]][:3] == ["budget", "approval", "pause"]
    for wait in why["waits"]:
        await cli(*shlex.split(wait["commands"][0])[1:])

    assert state_of(team, "spent", "output") == ["posted", "posted"]
    assert state_of(team, "careful", "output") == ["posted"]
    assert state_of(team, "-paused one", "heard") == ["later"]
    assert state_of(team, "quiet", "heard") == ["psst"]
    assert [(w.agent_id, w.kind) for w in (await team.runtime.explain()).waits] == [
        (listener, "forever")
    ]


async def test_why_for_one_agent_follows_its_asks_and_a_crowd_is_summed_up(team, cli):
    team.runtime.pause(team.spawn("echo", agent_id="slow"))
    team.spawn("asker", "slow", agent_id="boss")
    for _ in range(200):
        team.spawn("listener")
    chain = (await cli("why", "boss", "--json"))["waits"]
    assert [(wait["agent_id"], wait["kind"]) for wait in chain] == [
        ("boss", "ask"),
        ("slow", "pause"),
    ]
    team.spawn("echo", agent_id="free")
    assert "Agent 'free' is created, and waits for nothing." in await cli("why", "free")
    assert "Not shown: 197 more waits (197 mail)" in await cli("why")


async def test_ps_draws_the_family_and_tree_marks_the_running_node(team, cli):
    team.spawn("listener", agent_id="根", constraints=BudgetSpec(max_tool_calls=5))
    team.spawn("echo", parent_id="根", agent_id="first")
    team.spawn("poster", ["free"], parent_id="根", agent_id="second")
    team.runtime.pause(team.spawn("echo", parent_id="first", agent_id="deep"))
    await team.send("hello", to_agent_id="deep")

    assert (await cli("ps")).splitlines() == [
        "AGENT       ROLE      STATUS    WAITING  MAIL  TOOL CALLS",
        "根          listener  running   mail        0       1 / 5",
        "├─ first    echo      created               0",
        "│  └─ deep  echo      paused                1",
        "└─ second   poster    finished              0           1",
    ]
    deep = (await cli("ps", "--json"))[3]
    assert (deep["id"], deep["parent_id"], deep["mail"]) == ("deep", "first", 1)
    assert (await cli("tree")).splitlines()[2:] == [
        "watch      Sequence     RUNNING",
        "├─ listen  WaitMessage  RUNNING  waits for a message.",
        "└─ rest    WaitForever  -",
    ]


async def test_an_agent_is_found_by_short_name_or_role_but_never_by_guessing(team, cli):
    team.spawn("echo", agent_id="worker-10")
    generated = team.spawn("echo")
    listener = team.spawn("listener")
    assert "No agent named 'worker-1'" in await cli("kill", "worker-1", code=2)
    assert "fits 2 agents" in await cli("kill", "echo", code=2)
    assert (await cli("kill", f"echo-{generated[:4]}", "--json"))["applied"] is True
    assert (await cli("log", f"echo-{generated[:4]}", "-n", "1")).endswith(" was killed\n")
    assert (await cli("log", "-n", "1")).endswith(f" echo-{generated[:4]} was killed\n")
    assert await cli("pause", "listener") == f"Paused listener-{listener[:4]}.\n"
    assert [each.id for each in team.runtime.list_agents()] == ["worker-10", listener]
    assert team.runtime.get_host(listener).status == "paused"


async def test_send_reaches_a_topic_as_json_and_refuses_one_that_nobody_hears(team, cli):
    team.spawn("echo", agent_id="reader", topics=["news"])
    await cli("send", "news", '{"n": 1}', "--topic", "--data")
    assert "Did you mean 'news'" in await cli("send", "new", "lost", "--topic", code=2)
    assert state_of(team, "reader", "heard") == [{"n": 1}]


async def test_a_denial_tells_the_agent_why_and_a_dead_letter_goes_to_another_agent(team, cli):
    team.spawn("poster", ["gossip"], agent_id="poster")
    team.spawn("echo", agent_id="broken", state={"broken": True})
    team.spawn("echo", agent_id="spare")
    await team.send("parcel", to_agent_id="broken")
    (letter,) = await cli("dead-letters", "--json")
    await cli("redeliver", letter["id"], "--to", "spare")
    await cli("deny", (await team.runtime.approvals())[0].id, "not true")
    assert state_of(team, "spare", "heard") == ["parcel"]
    assert state_of(team, "poster", "output").endswith("denied: not true")
    assert "is live, so nothing was deleted" in await cli("sessions", "delete", "default", code=4)


async def test_text_from_agents_stays_text_in_the_terminal(team, cli):
    team.spawn("echo", HOSTILE, agent_id="[red]broken[/red]", state={"broken": True})
    team.spawn("poster", [HOSTILE])
    await team.send(HOSTILE, to_agent_id="[red]broken[/red]")
    for command in ("log", "log --full --events", "why", "approvals", "dead-letters", "sessions"):
        shown = await cli(*command.split())
        assert "[bold red]loud[/]" in shown, command
        assert all(each.isprintable() or each == "\n" for each in shown), command


async def test_the_arguments_to_approve_are_shown_as_the_json_that_they_are(team, cli):
    team.spawn("poster", ["one\u2028line"])
    shown = (await cli("approvals")).split("\n")
    assert json.loads("".join(shown[1:4])) == {"text": "one\u2028line"}


async def test_export_takes_the_session_as_every_other_command_does(team, cli):
    team.spawn("echo")
    assert (await cli("sessions", "export", "--session", "default", "--json"))["hosts"]
    assert "Name one" in await cli("sessions", "export", "a", "--session", "default", code=2)


async def test_log_finds_one_agents_entries_far_back_and_then_follows(team, cli, url):  # noqa: F811
    team.spawn("echo", agent_id="rare")
    team.runtime.pause(team.spawn("echo", agent_id="busy"))
    await team.send("long ago", to_agent_id="rare")
    for number in range(9999):
        team.runtime.enqueue_internal_message("busy", number)
    latest = await cli("log", "-n", "2", "--json")
    assert [event["payload"]["content"] for event in latest] == [9997, 9998]

    words = ("log", "rare", "-n", "1", "--follow", "--store", url)
    process = await asyncio.create_subprocess_exec(JIANMU, *words, stdout=subprocess.PIPE)
    try:
        assert (await process.stdout.readline()).decode().endswith("user → rare: long ago\n")
        team.runtime.kill("busy")
        await team.send("just now", to_agent_id="rare")
        assert (await process.stdout.readline()).decode().endswith("user → rare: just now\n")
    finally:
        process.send_signal(signal.SIGINT)
    await until(lambda: process.returncode is not None)
    assert process.returncode == 130
