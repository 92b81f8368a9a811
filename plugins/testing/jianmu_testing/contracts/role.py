"""What every role must do."""

from __future__ import annotations

from typing import Any

import pytest

from jianmu_core import AgentProfile, AgentRole, AgentTeam
from jianmu_testing.contracts.rules import TeamSuite, missing_fixture, rule
from jianmu_testing.simulation.search import simulate


class RoleContract(TeamSuite):
    """The rules of a role. Give a `role` fixture, and override `exercise`."""

    task: Any = None
    """The task with which each agent is spawned."""

    @pytest.fixture
    def role(self) -> Any:
        """The role under test."""
        missing_fixture(self, "role")

    async def exercise(self, team: AgentTeam, agent_id: str) -> None:
        """Use one new agent of the role, and assert what it does.

        It is run again after a crash, so give each `send` and `ask` a `dedupe_key`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override exercise(team, agent_id).")

    async def _use(self, team: AgentTeam, role: AgentRole, agent_id: str) -> None:
        await self.exercise(team, team.spawn(role.name, self.task, agent_id=agent_id))

    def _trees(self, team: AgentTeam, role: AgentRole) -> list[list[Any]]:
        profile: AgentProfile = team.runtime.get_profile(team.spawn(role.name, self.task))
        return [list(role.build_tree(profile).iterate()) for _ in range(2)]

    @rule
    async def test_each_tree_is_new(self, role: AgentRole, team_options: dict[str, Any]) -> None:
        """`build_tree` makes new nodes each time, because a node holds one agent's position."""
        async with AgentTeam([role], **{**team_options, "auto_start": False}) as team:
            first, second = self._trees(team, role)
        assert [node.name for node in first if any(node is other for other in second)] == []

    @rule
    async def test_the_tree_is_steady(self, role: AgentRole, team_options: dict[str, Any]) -> None:
        """One profile always gives a tree of one shape, because a saved position refers to it."""
        async with AgentTeam([role], **{**team_options, "auto_start": False}) as team:
            first, second = (
                [(type(node), node.name, len(node.children)) for node in tree]
                for tree in self._trees(team, role)
            )
        assert first == second

    @rule
    async def test_agents_share_nothing(
        self, role: AgentRole, team_options: dict[str, Any]
    ) -> None:
        """An agent keeps what it knows in its state, so a second one behaves as the first did."""
        for _ in range(2):
            async with AgentTeam([role], **team_options) as team:
                await self._use(team, role, "subject")

    @rule
    def test_an_agent_survives_every_crash(
        self, role: AgentRole, team_options: dict[str, Any]
    ) -> None:
        """An agent gives the same results when its process is killed at any commit."""

        async def program(team: AgentTeam) -> None:
            await self._use(team, role, "subject")

        simulate(program, [role], seeds=3, crash_seeds=1, **team_options)
