"""What `get_host` gives: the part of an agent that users may see."""

from __future__ import annotations

from typing import Any

from jianmu_core.api.session import Session
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.tree.runtime_view import AgentHost

_SHOWN = frozenset(AgentHost.__annotations__)


class HostView(AgentHost):
    """An `AgentHost`, which reads each of its attributes from the agent."""

    __slots__ = ("_agent", "_session")

    def __init__(self, agent: Agent, session: Session) -> None:
        self._agent, self._session = agent, session

    def __getattr__(self, name: str) -> Any:
        if name not in _SHOWN:
            raise AttributeError(f"An AgentHost has {', '.join(sorted(_SHOWN))}, but no {name}.")
        if name != "task":
            return getattr(self._agent, name)
        self._session.enter(reading=True)
        return self._session.watch.next_rest(self._agent)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostView) and other._agent is self._agent

    def __hash__(self) -> int:
        return hash(self._agent)

    def __repr__(self) -> str:
        return repr(self._agent)
