"""What every tool provider must do."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import pytest

from jianmu_core import (
    AgentProfile,
    AgentTeam,
    RunContext,
    StateManager,
    Tool,
    describe_error,
    json_value,
    role,
)
from jianmu_testing.contracts.rules import TeamSuite, missing_fixture, rule

Example = tuple[str, dict[str, Any], Any]

_AGENT = "caller"


class _Bench:
    """A team with the provider, and one agent that calls a tool when it is asked to."""

    def __init__(self, provider: Any, options: dict[str, Any], constraints: Any) -> None:
        @role(name="caller", trigger="message", constraints=constraints)
        async def caller(profile: AgentProfile, state: StateManager, ctx: RunContext) -> None:
            assert ctx.message is not None
            name, arguments = ctx.message.content
            tool = {each.name: each for each in self.tools()}[name]
            approved = dataclasses.replace(tool, needs_approval=False)
            try:
                ctx.reply({"result": await ctx.call_tool(approved, arguments)})
            except Exception as error:
                ctx.reply({"error": describe_error(error)})

        is_class = isinstance(provider, type)
        self.team = AgentTeam([caller], tool_providers=[] if is_class else [provider], **options)
        if is_class:
            offered = [each for each in self.team.runtime.tool_providers if type(each) is provider]
            assert offered, f"no installed plugin gives this team a {provider.__name__}"
            provider = offered[0]
        self.provider = provider

    async def __aenter__(self) -> _Bench:
        await self.team.start()
        self.team.spawn("caller", agent_id=_AGENT)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.team.close()

    def tools(self) -> list[Tool]:
        tools = self.provider.get_tools(self.team.runtime.get_profile(_AGENT))
        assert isinstance(tools, Iterable), f"get_tools gave {tools!r}; it must not be async"
        listed = list(tools)
        assert listed, "the provider offers no tools"
        return listed

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        return (await self.team.ask([name, arguments], to_agent_id=_AGENT)).content

    async def check(self, examples: list[Example]) -> None:
        assert examples, "the `examples` fixture is empty"
        for name, arguments, expected in examples:
            assert name in [tool.name for tool in self.tools()]
            assert await self.call(name, arguments) == {"result": expected}


class ToolProviderContract(TeamSuite):
    """The rules of a `ToolProvider`. Give the fixtures `provider` and `examples`."""

    @pytest.fixture
    def provider(self) -> Any:
        """A provider, or else the class of one that an installed plugin gives the team."""
        missing_fixture(self, "provider")

    @pytest.fixture
    def examples(self) -> list[Example]:
        """Calls that are harmless to make twice, each as `(tool, arguments, expected result)`."""
        missing_fixture(self, "examples")

    @pytest.fixture
    def constraints(self) -> Any:
        """The constraints of the agent that gets the tools."""
        return None

    @pytest.fixture
    def bench(self, provider: Any, team_options: dict[str, Any], constraints: Any) -> _Bench:
        return _Bench(provider, team_options, constraints)

    @rule
    async def test_names_are_legal(self, bench: _Bench) -> None:
        """Each tool has a name of its own, of 1 to 64 ASCII letters, digits, `_` and `-`."""
        async with bench:
            names = [tool.name for tool in bench.tools()]
        assert [name for name in names if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)] == []
        assert sorted(set(names)) == sorted(names)

    @rule
    async def test_tools_are_described(self, bench: _Bench) -> None:
        """Each tool has a description, and the JSON Schema of an object for its parameters."""
        async with bench:
            for tool in bench.tools():
                assert tool.description.strip(), f"{tool.name} has no description"
                schema = json_value(tool.parameters, f"The schema of {tool.name}")
                assert schema.get("type") == "object", f"{tool.name} takes no object"
                assert set(schema.get("required", ())) <= set(schema.get("properties", ()))

    @rule
    async def test_the_list_is_steady(self, bench: _Bench) -> None:
        """Asking again gives the same tools in the same order, so that prompts can be cached."""
        async with bench:
            first, second = (
                [(tool.name, tool.description, tool.parameters) for tool in bench.tools()]
                for _ in range(2)
            )
        assert first == second

    @rule
    async def test_missing_arguments_are_refused(
        self, bench: _Bench, examples: list[Example]
    ) -> None:
        """A call that lacks a required argument ends in an error, and never in a result."""
        async with bench:
            required = {tool.name: tool.parameters.get("required") for tool in bench.tools()}
            for name, _, _ in examples:
                if required[name]:
                    outcome = await bench.call(name, {})
                    assert "error" in outcome, f"{name} gave {outcome}"

    @rule
    async def test_an_agent_can_call_the_tools(
        self, bench: _Bench, examples: list[Example]
    ) -> None:
        """An agent that calls a tool gets its result, which is JSON data."""
        async with bench:
            await bench.check(examples)

    @rule
    async def test_it_opens_again(self, bench: _Bench, examples: list[Example]) -> None:
        """A provider that was closed with its team works again when the team is opened again."""
        for _ in range(2):
            async with bench:
                await bench.check(examples)
