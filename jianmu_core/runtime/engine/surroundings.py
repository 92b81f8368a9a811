"""What an agent and its tree can reach of their session. One object serves all its agents."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from jianmu_core.storage.journal import Journal
from jianmu_core.tree.protocols import Calls, Post, Tasks
from jianmu_core.tree.replay.pacer import Pacer
from jianmu_core.tree.replay.secrets import Secrets


class Schedule(Protocol):
    """The scheduler, as an agent sees it."""

    def schedule(self, agent: Any) -> None:
        """Give the agent a turn soon."""

    def gate_changed(self, agent: Any) -> None:
        """The agent has been stopped or let go."""

    def time_of_timer(self, agent_id: str) -> float | None:
        """When the agent's timer fires."""

    def is_guarded(self, agent: Any) -> bool:
        """Whether the agent has a guard that is asked from time to time."""


class Surroundings:
    """The runtime's side of the protocol of this name in `tree/protocols.py`."""

    post: Post
    calls: Calls

    def __init__(
        self,
        session_id: str,
        journal: Journal,
        scheduler: Schedule,
        tasks: Tasks,
        secrets: Secrets,
        auto_start: bool,
        is_screened: bool,
        new_id: Callable[[], str],
    ) -> None:
        self.session_id = session_id
        self.journal, self.scheduler, self.tasks = journal, scheduler, tasks
        self._secrets = secrets
        self.auto_start, self.is_screened, self.new_id = auto_start, is_screened, new_id
        self.pacer = Pacer()
        self.loaded: dict[str, Any] = {}
        """The agents in memory, by id."""

    def secrets_of(self, deps: Any) -> Secrets:
        """What keeps track of the secrets in *deps*. Agents that share their `deps` share this."""
        return self._secrets if deps is self._secrets.deps else Secrets(deps)

    def connect(self, post: Post, calls: Calls) -> None:
        """Give it the parts that work on agents, and so are made after it."""
        self.post, self.calls = post, calls
