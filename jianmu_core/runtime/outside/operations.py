"""Everything that can be done to a session from outside, each defined once.

`AgentRuntime` and `AgentTeam` reach these through `Owner.perform`, which records a node's call. A
`Client` queues an operation's name and its keywords in the store, and `Commands` calls it in the
process that owns the session. Queued commands outlive a release, so neither may be renamed.

A team's `spawn`, `send`, `ask`, `receive`, `run` and `wait` call the same parts as the operations
of those names, with what cannot be queued, such as a role object or a time-out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from jianmu_core.contracts.errors import unknown_name
from jianmu_core.contracts.messages import USER, Message
from jianmu_core.contracts.profiles import BudgetSpec
from jianmu_core.contracts.values import state_value
from jianmu_core.runtime.calls.approvals import Approvals
from jianmu_core.runtime.calls.records import Records
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.lifecycle import Lifecycle
from jianmu_core.runtime.engine.mail.dead_letters import DeadLetters
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.runtime.engine.spawning import Spawner
from jianmu_core.runtime.outside.jobs import Jobs
from jianmu_core.runtime.outside.mail import OutsideMail, Route
from jianmu_core.tree.runtime_view import Choice

F = TypeVar("F", bound=Callable[..., Any])

_NAMES: list[str] = []


def operation(method: F) -> F:
    """Make a method of `Operations` one that can be called by name."""
    _NAMES.append(method.__name__)
    return method


class Operations:
    """A sync operation is one step: it changes all that it must, or raises and changes nothing.

    An async one may be cut off and carried out again, so repeating it must be harmless.
    """

    def __init__(
        self,
        directory: Directory,
        spawner: Spawner,
        lifecycle: Lifecycle,
        router: Router,
        dead_letters: DeadLetters,
        approvals: Approvals,
        records: Records,
        jobs: Jobs,
        mail: OutsideMail,
    ) -> None:
        self._directory, self._spawner, self._lifecycle = directory, spawner, lifecycle
        self._router, self._dead_letters = router, dead_letters
        self._approvals, self._records, self._jobs, self._mail = approvals, records, jobs, mail

    def named(self, name: str) -> Callable[..., Any]:
        """The operation of that name."""
        if name not in _NAMES:
            raise unknown_name("command", name, _NAMES)
        return getattr(self, name)  # type: ignore[no-any-return]

    # Agents.

    @operation
    def spawn(self, role: str, task: Any = None, **options: Any) -> str:
        return self._spawner.spawn(None, role, task, **options)

    @operation
    def start(self, role: str, task: Any = None, **options: Any) -> str:
        return self._jobs.start(role, task, **options).agent.id

    @operation
    def start_agent(self, agent_id: str) -> None:
        self._directory.get(agent_id).start_by_hand()

    @operation
    def pause(self, agent_id: str) -> None:
        self._lifecycle.pause(agent_id)

    @operation
    def resume(self, agent_id: str, diverged: Choice | None = None) -> None:
        if diverged is not None:
            self._records.mend(self._directory.get(agent_id), diverged)
        self._lifecycle.resume(agent_id)

    @operation
    def wake(self, agent_id: str) -> None:
        self._lifecycle.wake(agent_id)

    @operation
    def preempt(self, agent_id: str) -> None:
        self._lifecycle.preempt(agent_id)

    @operation
    def kill(self, agent_id: str) -> None:
        self._lifecycle.kill(agent_id)

    @operation
    def set_budget(self, agent_id: str, budget: BudgetSpec | None) -> None:
        self._lifecycle.set_budget(agent_id, budget)

    @operation
    def set_membership(self, agent_id: str, kind: str, name: str, member: bool) -> None:
        self._router.set_membership(self._directory.get(agent_id), kind, name, member)

    # Decisions and repairs.

    @operation
    def approve(self, approval_id: str) -> None:
        self._approvals.approve(approval_id)

    @operation
    def deny(self, approval_id: str, reason: str) -> None:
        self._approvals.deny(approval_id, reason)

    @operation
    def resolve(self, approval_id: str, result: Any) -> None:
        self._approvals.resolve(approval_id, result)

    @operation
    def redeliver(self, letter_id: str, to_agent_id: str | None) -> int:
        return self._dead_letters.redeliver(letter_id, to_agent_id)

    # Mail and jobs.

    @operation
    def enqueue(
        self, agent_id: str, content: Any, source: str | None, wake: bool, metadata: dict[str, Any]
    ) -> int:
        return self._mail.enqueue(agent_id, content, source, wake, metadata)

    @operation
    def receive(self) -> Message | None:
        return self._mail.take()

    @operation
    async def send(self, content: Any, route: Route, metadata: Any, dedupe_key: str) -> int:
        return await self._mail.send(USER, content, route, metadata, dedupe_key)

    @operation
    async def ask(self, content: Any, to_agent_id: str, dedupe_key: str) -> Message:
        return await self._mail.ask(content, to_agent_id, None, dedupe_key)

    @operation
    async def run(self, role: str, task: Any = None, **options: Any) -> Any:
        return await self.wait(self.spawn(role, task, **options))

    @operation
    async def wait(self, agent_id: str) -> Any:
        """Gives nothing, since a client reads the agent's own records, unless those are gone."""
        result = await self._jobs.wait(self._jobs.attach(agent_id))
        is_gone = self._directory.find(agent_id) is None
        return state_value([result.state, result.usage], "The job's result") if is_gone else None
