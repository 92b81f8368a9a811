"""`run`: start an agent, or attach to it, and wait for all the work that it causes."""

from __future__ import annotations

import contextlib
import functools
from types import UnionType
from typing import Any, Generic, TypeAlias, _SpecialForm

from typing_extensions import TypeVar

from jianmu_core.contracts.errors import RunFailedError
from jianmu_core.contracts.models import Usage
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.lifecycle import Lifecycle
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.engine.spawning import Spawner
from jianmu_core.runtime.outside.liveness import Liveness
from jianmu_core.runtime.outside.watch import Job, Watch
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.state.manager import StateManager

Output = TypeVar("Output", default=Any)
OutputType: TypeAlias = type[Output] | UnionType | _SpecialForm | None
"""To a type checker `A | B` and `Literal[...]` are not classes, so their output is `Any`."""


class RunResult(Generic[Output]):
    """The end of a job. `usage` includes what its descendants spent."""

    def __init__(
        self, agent_id: str, state: StateManager, usage: Usage, output_type: Any = None
    ) -> None:
        self.agent_id = agent_id
        self.output: Output = state.get("output")
        """The agent's `state["output"]`, as the `output_type` if one was given."""
        self.usage = usage
        self._state = state.frozen()
        if output_type is not None:
            self.output = _validated(agent_id, self.output, output_type)

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The agent's state as it was at the end. It may be large, so it is copied on demand."""
        return self._state.to_dict()

    def __repr__(self) -> str:
        return f"RunResult(agent_id={self.agent_id!r}, output={self.output!r}, usage={self.usage})"


def _validated(agent_id: str, output: Any, output_type: Any) -> Any:
    import pydantic

    try:
        return pydantic.TypeAdapter(output_type).validate_python(output, by_name=True)
    except pydantic.ValidationError as error:
        text = f"The output of agent {agent_id!r} is not of the output_type: {error}"
        raise RunFailedError(text) from None


class Jobs:
    """The caller's side of jobs. `Watch` decides when one has ended."""

    def __init__(
        self,
        lifetime: Lifetime,
        directory: Directory,
        scheduler: Scheduler,
        spawner: Spawner,
        lifecycle: Lifecycle,
        liveness: Liveness,
        watch: Watch,
        auto_start: bool,
    ) -> None:
        self._lifetime, self._directory, self._scheduler = lifetime, directory, scheduler
        self._spawner, self._lifecycle = spawner, lifecycle
        self._liveness, self._watch, self._auto_start = liveness, watch, auto_start

    def start(self, role: Any, task: Any, **options: Any) -> Job:
        """Spawn or attach, and note the job in the same step."""
        return self.attach(self._spawner.spawn(None, role, task, **options))

    def attach(self, agent_id: str) -> Job:
        """Follow an agent that exists."""
        job = self._watch.open_job(self._directory.get(agent_id))
        # Running a job again is how a caller says that what held it has been fixed.
        self._lifecycle.unhold_where(
            lambda held: held.frozen is None and job.is_part_of(self._liveness.work_of(held))
        )
        return job

    async def wait(self, job: Job, output_type: Any = None) -> RunResult:
        """Wait for a job to end. Cancelling this leaves the job running."""
        future = self._lifetime.new_waiter()
        job.waiters.append(future)
        with contextlib.nullcontext() if self._auto_start else self._scheduler.driving():
            self._scheduler.serve_now()
            try:
                failure = await future
            finally:
                if future.cancelled() and future in job.waiters:
                    job.waiters.remove(future)
        if failure is not None:
            raise failure.error()
        return RunResult(job.agent.id, job.agent.state, job.agent.spent(), output_type)
