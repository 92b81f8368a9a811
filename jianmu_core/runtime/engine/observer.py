"""How the engine tells those who wait for its work, without knowing who they are."""

from __future__ import annotations

from collections.abc import Container
from typing import Protocol

from jianmu_core.runtime.engine.agent import Agent

WAITING_LOGGER = "jianmu.waiting"
"""The logger that says when `run` or `ask` waits for a person, or a send for a `receive`."""


class Observer(Protocol):
    """Follows the engine's work."""

    @property
    def watched(self) -> Container[Agent]:
        """The agents of whose runs it wants to hear. They stay in memory."""

    def run_ended(self, agent: Agent) -> None:
        """A watched agent has ended a run, or its life."""

    def held(self, agent: Agent) -> None:
        """An agent is held."""

    def moved(self, agent_id: str) -> None:
        """An agent has begun or ended a wait, or its mail has changed during one."""

    def slice_ended(self) -> None:
        """The scheduler has given the event loop back."""


class Relay:
    """Stands for the observer, which needs the engine's parts and so is made after them."""

    def connect(self, observer: Observer) -> None:
        """Pass everything on to *observer*."""
        self.watched = observer.watched
        self.run_ended, self.held = observer.run_ended, observer.held
        self.moved, self.slice_ended = observer.moved, observer.slice_ended
