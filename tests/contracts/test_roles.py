"""Every stock kind of role, through its whole suite."""

import pytest

from jianmu.swarm import SwarmRole
from jianmu_core import role, tool
from jianmu_testing import RoleContract, ScriptedModel, call


@role(trigger="message")
def adder(profile, state, ctx):
    state.update({"total": state.get("total", 0) + ctx.message.content})
    ctx.reply(state.get("total"))


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class TestFunctionRole(RoleContract):
    @pytest.fixture
    def role(self):
        return adder

    async def exercise(self, team, agent_id):
        assert (await team.ask(2, to_agent_id=agent_id, dedupe_key="first")).content == 2
        assert (await team.ask(3, to_agent_id=agent_id, dedupe_key="second")).content == 5


class TestSwarmRole(RoleContract):
    @pytest.fixture
    def role(self):
        def report(request):
            return f"It is {request.messages[-1].content}."

        model = ScriptedModel(call("add", a=2, b=3), report, by_turn=True)
        return SwarmRole("mathematician", model_client=model, tools=[add])

    async def exercise(self, team, agent_id):
        reply = await team.ask("What is 2 + 3?", to_agent_id=agent_id, dedupe_key="question")
        assert reply.content == "It is 5."
        assert (await team.usage(agent_id)).tool_calls == 1
