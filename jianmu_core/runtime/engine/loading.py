"""Bringing a stored agent back into memory, with all that it was waiting for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jianmu_core.contracts.codec import key_part, loads
from jianmu_core.contracts.errors import FormatError
from jianmu_core.contracts.failures import Failure, describe_error
from jianmu_core.runtime.engine import saving
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.building import Builder
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.mail.asks import Asks
from jianmu_core.runtime.engine.mail.backpressure import Backpressure
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.engine.supervision import Supervisor
from jianmu_core.runtime.engine.timers import Timer
from jianmu_core.storage import layout
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.profiles import profile_from_json
from jianmu_core.tree.replay.node_records import NodeRecords


class Loader:
    """Reads an agent from the store. *adopt_calls* takes up its open calls."""

    def __init__(
        self,
        journal: Journal,
        directory: Directory,
        builder: Builder,
        scheduler: Scheduler,
        asks: Asks,
        backpressure: Backpressure,
        supervisor: Supervisor,
        adopt_calls: Callable[[Agent], None],
    ) -> None:
        self._journal, self._directory, self._builder = journal, directory, builder
        self._scheduler, self._asks, self._backpressure = scheduler, asks, backpressure
        self._supervisor, self._adopt_calls = supervisor, adopt_calls

    def load_active(self) -> None:
        """On opening, load the agents that have work, and set the timers of the others."""
        for _, raw in self._journal.scan(layout.ACTIVE):
            timer = Timer(*loads(raw))
            if timer.at:
                self._scheduler.timers.set(timer)
            else:
                self._directory.find(timer.agent_id)

    def load(self, agent_id: str) -> Agent | None:
        """The agent as the store has it, or None."""
        if (raw := self._journal.get(layout.PROFILES + key_part(agent_id))) is None:
            return None
        try:
            agent, record, shape = self._read(agent_id, loads(raw))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            text = f"The records of agent {agent_id!r} are corrupt: {describe_error(error)}"
            raise FormatError(text) from error
        self._directory.add_loaded(agent)
        problem = self._builder.rebuild(agent, shape)
        self._take_up_waits(agent, record)
        if problem is not None and agent.takes_mail:
            self._supervisor.hold(agent, Failure("SetupError", problem))
        elif agent.takes_mail and agent.running and agent.paused:
            agent.signal()
        elif agent.is_due:
            self._scheduler.schedule(agent)
        return agent

    def _read(self, agent_id: str, stored: dict[str, Any]) -> tuple[Agent, dict[str, Any], Any]:
        agent = self._builder.new_agent(profile_from_json(stored), stored["number"])
        record = loads(self._journal.get(layout.AGENTS + key_part(agent_id)) or b"")
        rows = saving.split_rows(agent_id, self._journal.scan(layout.data_prefix(agent_id)))
        agent.load(stored, record)
        agent.mailbox.load(rows["mail"], record.get("wake_seq", 0), record.get("failures", ()))
        agent.state.committed.load(rows["state"])
        self._builder.install_placeholder(agent)
        if rows["call"]:
            agent.runner.take_over_calls(NodeRecords.load(rows["call"], agent.mark))
        return agent, record, loads(rows["shape"][0][1])

    def _take_up_waits(self, agent: Agent, record: dict[str, Any]) -> None:
        self._adopt_calls(agent)
        if agent.owed and agent.runner.conversational:
            self._asks.answer_when_done(agent)
        if (timer := agent.retry_at or record.get("timer")) is not None and not agent.paused:
            self._scheduler.set_timer(agent, timer)
        for owner_id in record.get("crowded", ()):
            self._backpressure.wait_again(agent, owner_id)
