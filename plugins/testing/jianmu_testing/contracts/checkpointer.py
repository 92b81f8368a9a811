"""What every checkpointer must do."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from typing import Any

import pytest

from jianmu_core import (
    AgentProfile,
    AgentTeam,
    CheckpointerProtocol,
    RunContext,
    StateManager,
    role,
)
from jianmu_testing.contracts.rules import AWKWARD_TEXT, missing_fixture, rule, settled


async def _call(method: Any, *arguments: Any) -> Any:
    """Call a checkpointer as a runtime does: in a thread, unless the method is async."""
    if inspect.iscoroutinefunction(method):
        return await method(*arguments)
    return await settled(await asyncio.to_thread(method, *arguments))


@role(name="adder", trigger="message")
def _adder(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
    assert ctx.message is not None
    state.update({"total": state.get("total", 0) + ctx.message.content})
    ctx.reply(state.get("total"))


class CheckpointerContract:
    """The rules of a checkpointer. Give a `checkpointer` fixture that yields a new, empty one."""

    @pytest.fixture
    def checkpointer(self) -> Any:
        """The checkpointer under test."""
        missing_fixture(self, "checkpointer")

    @rule
    async def test_an_unknown_thread(self, checkpointer: CheckpointerProtocol) -> None:
        """A thread that was never saved has the checkpoint None."""
        assert await _call(checkpointer.get_checkpoint, "thread") is None

    @rule
    async def test_the_newest_is_returned(self, checkpointer: CheckpointerProtocol) -> None:
        """A thread gives the checkpoint that was saved last, however quickly they came."""
        for number in range(25):
            await _call(checkpointer.save_checkpoint, "thread", {"number": number})
            assert await _call(checkpointer.get_checkpoint, "thread") == {"number": number}

    @rule
    async def test_threads_are_apart(self, checkpointer: CheckpointerProtocol) -> None:
        """Threads share nothing, whatever text their ids are."""
        names = ["a", "A", "a.json", "a/b", "a_b", "a%2Fb", ".", "..", "../a", "建木", "é" * 200]
        for name in names:
            await _call(checkpointer.save_checkpoint, name, {"name": name})
        for name in names:
            assert await _call(checkpointer.get_checkpoint, name) == {"name": name}

    @rule
    async def test_data_comes_back_unchanged(self, checkpointer: CheckpointerProtocol) -> None:
        """Any JSON data comes back as it was, with its keys in order and its text unaltered."""
        data = {
            "text": [AWKWARD_TEXT, "half a character: \ud83d", "x" * 1_000_000],
            "numbers": [0, 1.0, 0.1, -(2**70), True, None],
            "markers": {"$": "set", "__class__": "os.system", "": {}},
        }
        await _call(checkpointer.save_checkpoint, "thread", data)
        is_unchanged = repr(await _call(checkpointer.get_checkpoint, "thread")) == repr(data)
        assert is_unchanged, "the checkpoint came back changed"

    @rule
    async def test_a_checkpoint_is_a_copy(self, checkpointer: CheckpointerProtocol) -> None:
        """Editing what was saved, or what was read, does not change the checkpoint."""
        saved = {"items": [1]}
        await _call(checkpointer.save_checkpoint, "thread", saved)
        saved["items"].append(2)
        (await _call(checkpointer.get_checkpoint, "thread"))["items"].append(3)
        assert await _call(checkpointer.get_checkpoint, "thread") == {"items": [1]}

    @rule
    async def test_a_failed_save_loses_nothing(self, checkpointer: CheckpointerProtocol) -> None:
        """A checkpoint is saved whole or not at all: one that is refused leaves the last one."""
        await _call(checkpointer.save_checkpoint, "thread", {"number": 1})
        with contextlib.suppress(TypeError, ValueError):
            await _call(checkpointer.save_checkpoint, "thread", {"a": "x" * 99_999, "b": object()})
        assert await _call(checkpointer.get_checkpoint, "thread") == {"number": 1}

    @rule
    async def test_saves_may_overlap(self, checkpointer: CheckpointerProtocol) -> None:
        """A checkpoint is saved whole or not at all, while other threads save and read."""

        async def save_and_read(writer: int) -> None:
            for _ in range(5):
                await _call(checkpointer.save_checkpoint, "thread", {"items": [writer] * 5000})
                items = (await _call(checkpointer.get_checkpoint, "thread"))["items"]
                assert (len(items), len(set(items))) == (5000, 1)

        await asyncio.gather(*map(save_and_read, range(4)))

    @rule
    async def test_a_team_is_restored(self, checkpointer: CheckpointerProtocol) -> None:
        """A new team that restores a snapshot continues with the agents and state that it held."""
        async with AgentTeam([_adder], checkpointer=checkpointer) as team:
            team.spawn("adder", agent_id="sum")
            await team.ask(2, to_agent_id="sum")
            await team.save_snapshot("thread")
            await team.ask(100, to_agent_id="sum")
        async with AgentTeam([_adder], checkpointer=checkpointer) as team:
            await team.restore_snapshot("thread")
            assert (await team.ask(3, to_agent_id="sum")).content == 5
