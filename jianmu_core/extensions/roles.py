"""The roles that a runtime knows, by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from jianmu_core.contracts.checks import check_name
from jianmu_core.contracts.errors import ConfigError, unknown_name
from jianmu_core.contracts.profiles import AgentRole
from jianmu_core.tree.replay.arguments import describe
from jianmu_core.tree.roles import TRIGGERS


class Roles:
    """Registered roles, those that plugins give, and those that `spawn` was handed."""

    def __init__(self, given: Mapping[str, Any] | Iterable[Any], offered: Iterable[Any]) -> None:
        self.registered: dict[str, AgentRole] = {}
        self._others: dict[str, AgentRole] = {checked_role(role).name: role for role in offered}
        self._unregistered: set[str] = set()
        if isinstance(given, Mapping):
            for name, role in given.items():
                self.register(role, name)
        else:
            for role in given:
                self.register(role, None)

    def register(self, role: Any, name: str | None) -> str:
        """Add or replace a role, and return its name."""
        name = check_name("role name", name or checked_role(role).name)
        self.registered[name] = checked_role(role)
        return name

    def check_setup(self, runtime: Any, started: bool) -> None:
        """Let each registered role refuse a runtime that lacks what it needs."""
        for role in self.registered.values():
            if (check := getattr(role, "check_setup", None)) is not None:
                check(runtime, started)

    def find(self, name: str) -> AgentRole | None:
        """The role that stored agents of this name get."""
        return self.registered.get(name) or self._others.get(name)

    def resolve(self, role: str | AgentRole) -> tuple[str, AgentRole]:
        """The name and object for what `spawn` was given."""
        if isinstance(role, str):
            if (found := self.find(role)) is None:
                raise unknown_name("role", role, [*self.registered, *self._others])
            return role, found
        name = getattr(role, "name", "")
        if self.find(name) is not role:
            aliases = [alias for alias, each in self.registered.items() if each is role]
            if aliases:
                return aliases[0], role
            self._accept(check_name("role name", checked_role(role).name), role)
        return name, role

    def _accept(self, name: str, role: AgentRole) -> None:
        """A stored agent finds its role by name, so one name cannot stand for two."""
        other = self.find(name)
        if other is None:
            self._others[name] = role
            self._unregistered.add(name)
        elif name in self.registered or name not in self._unregistered or not _alike(other, role):
            raise ConfigError(
                f"Another role is already named {name!r}, and this agent would become that one "
                "after a restart. Give this role its own name, or replace the other with "
                "register_role."
            )

    def creatable_by(self, role: AgentRole | None) -> dict[str, AgentRole]:
        """The roles in `can_create`, or by default all that the team registered."""
        allowed = getattr(role, "can_create", None)
        if allowed is None:
            return dict(self.registered)
        return {name: found for name in allowed if (found := self.find(name)) is not None}


def _alike(one: Any, other: Any) -> bool:
    """Whether two role objects were made in the same way, as by one function called twice."""

    def recipe(role: Any) -> Any:
        code = getattr(getattr(role, "handler", None), "__code__", None)
        return type(role).__qualname__, code, describe(getattr(role, "__dict__", None))

    return bool(recipe(one) == recipe(other))


def checked_role(role: Any) -> Any:
    """Refuse what is not a role, with a guess at the mistake."""
    if isinstance(role, type):
        raise ConfigError(f"The role {role.__name__} is a class. Give an instance of it.")
    if not (hasattr(role, "build_tree") and hasattr(role, "name")):
        hint = " Decorate the function with @role." if callable(role) else ""
        raise ConfigError(f"A role has a name and a build_tree method, unlike {role!r}.{hint}")
    trigger = getattr(role, "trigger", None) or "always"
    if trigger not in TRIGGERS:
        raise unknown_name("trigger", trigger, TRIGGERS)
    return role
