"""What every event sink must do."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging.handlers
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from jianmu_core import (
    AgentEvent,
    AgentProfile,
    AgentTeam,
    AskError,
    Message,
    ModelRequest,
    RunContext,
    StateManager,
    role,
    tool,
)
from jianmu_testing.contracts.rules import AWKWARD_TEXT, TeamSuite, missing_fixture, rule
from jianmu_testing.scripted import ScriptedModel


@tool
def _repeat(text: str) -> str:
    """Say the text again."""
    return text


@role(name="helper", trigger="message")
async def _helper(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    assert ctx.message is not None
    if ctx.message.content == "fail":
        raise ValueError(AWKWARD_TEXT)
    answer = await ctx.call_model(ModelRequest([Message("Hello")]), ScriptedModel(AWKWARD_TEXT))
    ctx.reply(await ctx.call_tool(_repeat, {"text": answer.content}))


async def _busy_day(team: AgentTeam, agent_id: str) -> None:
    """Mail, a model, a tool, failures, a dead letter, memberships and each lifecycle call."""
    runtime = team.runtime
    team.spawn("helper", {"any": ["json", None]}, agent_id=agent_id, groups=["crew"])
    for content in (AWKWARD_TEXT, "half a character: \ud83d", None, {"n": [1.5]}, "x" * 100_000):
        await team.ask(content, to_agent_id=agent_id)
    with contextlib.suppress(AskError):
        await team.ask("fail", to_agent_id=agent_id)
    await team.send("all", group_id="crew")
    await team.wait_idle()
    runtime.leave_group(agent_id, "crew")
    for change in (runtime.pause, runtime.resume, runtime.wake, runtime.preempt_agent):
        change(agent_id)
    await runtime.kill_async(agent_id)


def _team(options: dict[str, Any], session_id: str = "default") -> AgentTeam:
    return AgentTeam([_helper], restart_backoff=0, session_id=session_id, **options)


@contextlib.contextmanager
def _no_errors_logged() -> Iterator[None]:
    """A runtime only logs what a sink raises."""
    handler = logging.handlers.BufferingHandler(capacity=1_000_000)
    handler.setLevel(logging.ERROR)
    logger = logging.getLogger("jianmu")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    if records := handler.buffer:
        error = records[0].exc_info[1] if records[0].exc_info else None
        raise AssertionError(f"{records[0].getMessage()} {error!r}") from error


class EventSinkContract(TeamSuite):
    """The rules of an `EventSink`. Give `team_options` that turn it on, and an `output` fixture."""

    @pytest.fixture
    def output(self) -> Callable[[], str]:
        """A function that gives all that the sink has put out, as text that names the agents."""
        missing_fixture(self, "output")

    @rule
    async def test_a_real_teams_events(
        self, team_options: dict[str, Any], output: Callable[[], str]
    ) -> None:
        """A sink takes every event of a real team without raising, and has put them out by the
        time the team is closed.
        """
        with _no_errors_logged():
            async with _team(team_options) as team:
                await _busy_day(team, "first-agent")
        assert "first-agent" in output()

    @rule
    async def test_unknown_events(self, team_options: dict[str, Any]) -> None:
        """A sink takes an event of a type that it does not know, with any payload."""
        with _no_errors_logged():
            async with _team(team_options) as team:
                team.runtime.emit(AgentEvent("coffee_brewed"))
                team.runtime.emit(
                    AgentEvent("coffee_brewed", "nobody", {"pot": object(), "n": {1}})
                )

    @rule
    async def test_events_are_left_alone(self, team_options: dict[str, Any]) -> None:
        """A sink does not change an event, since other subscribers get the same object."""
        payload = {"content": {"cups": [2]}, "session_id": "default", "agent_id": "nobody"}
        events = [AgentEvent("coffee_brewed", "nobody", payload, 1.0, "event-1")]
        async with _team({}) as unwatched:
            unwatched.runtime.subscribe_events(events.append)
            await _busy_day(unwatched, "first-agent")
        before = [copy.deepcopy(event.payload) for event in events]
        async with _team(team_options) as team:
            for event in events:
                team.runtime.emit(event)
        pairs = zip(events, before, strict=True)
        assert [event.event_type for event, was in pairs if event.payload != was] == []

    @rule
    async def test_it_opens_again(
        self, team_options: dict[str, Any], output: Callable[[], str]
    ) -> None:
        """A sink works again when its team is opened again, and keeps what it had put out."""
        team = _team(team_options)
        with _no_errors_logged():
            for agent_id in ("first-agent", "second-agent"):
                async with team:
                    await _busy_day(team, agent_id)
        assert "first-agent" in output()
        assert "second-agent" in output()

    @rule
    async def test_sessions_run_side_by_side(
        self, team_options: dict[str, Any], output: Callable[[], str]
    ) -> None:
        """The sinks of sessions that run at once do not overwrite or close each other's output."""
        names = [f"agent-of-session-{number}" for number in range(3)]

        async def run(name: str) -> None:
            async with _team(team_options, session_id=name[-9:]) as team:
                await _busy_day(team, name)

        with _no_errors_logged():
            await asyncio.gather(*map(run, names))
        assert [name for name in names if name not in output()] == []
