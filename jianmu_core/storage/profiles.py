"""The record of what seldom changes about an agent."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from jianmu_core.contracts.profiles import AgentProfile, BudgetSpec


def profile_to_json(
    profile: AgentProfile, number: int, groups: Iterable[str], topics: Iterable[str]
) -> dict[str, Any]:
    """An agent's profile, its place in the order of creation, and its memberships."""
    return {
        "id": profile.id,
        "role": profile.role,
        "parent_id": profile.parent_id,
        "task": profile.task,
        "budget": profile.budget and asdict(profile.budget),
        "metadata": profile.metadata,
        "number": number,
        "groups": sorted(groups),
        "topics": sorted(topics),
    }


def profile_from_json(data: dict[str, Any]) -> AgentProfile:
    """The profile in what `profile_to_json` gave."""
    budget = data["budget"] and BudgetSpec(**data["budget"])
    return AgentProfile(
        data["id"], data["role"], data["parent_id"], data["task"], budget, data["metadata"]
    )
