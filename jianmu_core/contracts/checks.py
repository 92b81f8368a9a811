"""Checks of the names and numbers that callers pass."""

from __future__ import annotations

from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.profiles import AgentStatus

MAX_NAME_LENGTH = 200


def check_name(what: str, name: object) -> str:
    """Refuse an id that could not be shown or stored as it is."""
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ConfigError(
            f"The {what} must be 1 to {MAX_NAME_LENGTH} printable characters, "
            f"not {repr(name)[:250]}."
        )
    return name


def check_count(what: str, count: object, least: int = 1) -> int:
    """Refuse anything but a whole number from *least* up."""
    if type(count) is not int or count < least:
        raise ConfigError(f"{what} must be a whole number from {least} up, not {count!r}.")
    return count


def check_seconds(what: str, seconds: object) -> None:
    """Refuse a duration that is not a number from 0 up."""
    if not (isinstance(seconds, int | float) and 0 <= seconds < 1e12):
        raise ConfigError(f"{what} must be a number of seconds from 0 up, not {seconds!r}.")


def check_timeout(seconds: object) -> None:
    """Refuse a time-out that is neither a duration nor None."""
    if seconds is not None:
        check_seconds("timeout", seconds)


def check_targets(to_agent_id: str | None, group_id: str | None, topic: str | None) -> None:
    """Refuse a message that has no target, or several."""
    given = {"to_agent_id": to_agent_id, "group_id": group_id, "topic": topic}
    named = [f"{name}={value!r}" for name, value in given.items() if value]
    if len(named) != 1:
        raise ConfigError(
            "A message needs exactly one of to_agent_id, group_id and topic, and this one has "
            f"{' and '.join(named) or 'none'}."
        )
    check_name("recipient", to_agent_id or group_id or topic)


def check_redeliverable(agent_id: str, status: AgentStatus) -> None:
    """Refuse a redelivery that would only make another dead letter."""
    if status in (AgentStatus.FINISHED, AgentStatus.FAILED):
        raise ConfigError(
            f"Agent {agent_id!r} has {status}. Start it again by preempting it, or redeliver to "
            "another agent."
        )
