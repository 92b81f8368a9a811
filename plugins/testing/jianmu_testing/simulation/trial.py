"""One trial: a program from its start to its end, with at most one crash."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
import re
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, cast

import pytest

from jianmu_core import (
    AgentEvent,
    AgentRuntime,
    ConfigError,
    ReactiveRunner,
    RunContext,
    StateManager,
)
from jianmu_store_memory import MemoryStore
from jianmu_testing.simulation.clock import Clock, HangError, VirtualLoop
from jianmu_testing.simulation.effects import Witness, WitnessedContext
from jianmu_testing.simulation.store import ProcessStore

# The scheduler ends a slice by the clock, so ticking has to take some time.
_ROUND_TIME = 100e-6
_UNWINDING_TRIES = 5


@dataclass(frozen=True)
class Plan:
    """All that a trial depends on. Its text, such as `7` or `7:before:12`, replays it."""

    seed: int
    side: Literal["before", "after"] | None = None
    """Whether the process dies before the store has the commit, or before it hears that it has."""
    commit: int = 0

    def __str__(self) -> str:
        return f"{self.seed}:{self.side}:{self.commit}" if self.side else str(self.seed)

    @classmethod
    def parse(cls, text: str) -> Plan:
        """The reverse of `str`."""
        match = re.fullmatch(r"(-?\d+)(?::(before|after):([1-9]\d*))?", text.strip())
        if match is None:
            raise ConfigError(f"{text!r} is not a trial to replay, such as '7' or '7:before:12'.")
        return cls(int(match[1]), cast("Any", match[2]), int(match[3] or 0))


@dataclass(frozen=True)
class Scenario:
    """What the user gave `simulate`."""

    program: Callable[..., Awaitable[object]]
    open_team: Callable[..., AbstractAsyncContextManager[Any]]
    world: Callable[[], Any] | None
    options: dict[str, Any]
    jitter: float
    max_commits: int


class Trial:
    """Runs a scenario as a plan says. Afterwards, `error` is what went wrong, if anything."""

    def __init__(self, scenario: Scenario, plan: Plan) -> None:
        self.scenario, self.plan = scenario, plan
        self.chance = random.Random(f"trial {plan.seed}")
        self.clock = Clock()
        self.disk = MemoryStore()
        self.commits = 0
        self.crashed_at: float | None = None
        self.error: BaseException | None = None
        self.began = False
        """Whether the team opened and the program was called."""
        self._agents_assert: AssertionError | None = None

    def run(self) -> Trial:
        """Run the program, and if it crashes, run it again on what it had committed."""
        scenario = self.scenario
        with self.clock.installed(), _seeded_random(self.plan.seed):
            world = () if scenario.world is None else (scenario.world(),)
            try:
                first = _Process(self, world, None)
                first.run()
                if first.witness.crashed:
                    _Process(self, world, first.witness).run()
            except (Exception, pytest.fail.Exception, asyncio.CancelledError) as error:
                self.error = error
        self.error = self._agents_assert or self.error
        return self

    def watch_asserts(self, event: AgentEvent) -> None:
        """A retry, a dead letter or a model would otherwise hide a failed `assert` or replay."""
        is_divergence = event.event_type == "agent_error" and event.payload["type"] == "ReplayError"
        if is_divergence and self._agents_assert is None:
            text = f"Agent {event.agent_id!r} is held: {event.payload['error']}"
            self._agents_assert = AssertionError(text)
        if event.event_type in ("agent_error", "tool_finished") and self._agents_assert is None:
            kind, _, text = (event.payload["error"] or "").partition(": ")
            if kind == "AssertionError":
                place = event.payload.get("node") or event.payload["name"]
                self._agents_assert = AssertionError(
                    f"An assert failed in {place!r} of agent {event.agent_id!r}. {text}".strip()
                )

    def delay(self) -> float:
        """How long something outside takes."""
        jitter = self.scenario.jitter
        # Random delays reorder calls, but seldom make two end together, which is what exposes a
        # narrow race. So with some seeds, every call ends on the same beat.
        if jitter and self.plan.seed % 3 == 1:
            return jitter - self.clock.elapsed % jitter
        return jitter * self.chance.random() ** 3

    def quick_delay(self) -> float:
        """How long a commit takes, or a thread to be heard from."""
        return self.scenario.jitter / 20 * self.chance.random() ** 3

    def new_id(self) -> str:
        """An id that every trial with this seed makes at this point."""
        return str(uuid.UUID(int=self.chance.getrandbits(128), version=4))


@contextlib.contextmanager
def _seeded_random(seed: int) -> Iterator[None]:
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


class _Process:
    """One life of the program, with its own event loop and its own view of the store."""

    def __init__(self, trial: Trial, world: tuple[Any, ...], earlier: Witness | None) -> None:
        self._trial = trial
        self._world = world
        self._earlier = earlier
        self.witness = Witness(trial.delay)
        self._loop = VirtualLoop(trial.clock, trial.quick_delay)
        self._store = ProcessStore(trial.disk, self._write)
        self._settling: list[asyncio.Task[None]] = []
        self._watched: set[AgentRuntime] = set()
        self._doomed = False
        self._verdict: Exception | None = None
        self._ending = contextlib.ExitStack()

    def run(self) -> None:
        with contextlib.closing(self._loop) as loop, self._ending:
            try:
                loop.run_until_complete(self._main())
            except (Exception, pytest.fail.Exception, asyncio.CancelledError):
                if not self.witness.crashed:
                    raise
            finally:
                self._unwind()
        if self._verdict is not None:
            raise self._verdict

    async def _main(self) -> None:
        trial, scenario = self._trial, self._trial.scenario
        options = {"deps": self._world[0]} if self._world else {}
        options |= scenario.options
        options |= {
            "store": self._store,
            "id_factory": trial.new_id,
            "ready_order": self._shuffle,
            "runner_factory": self._make_runner,
        }
        async with scenario.open_team(**options) as team:
            await asyncio.gather(*self._settling)
            trial.began = True
            await scenario.program(team, *self._world)
        if not self._store.was_opened:
            raise ConfigError(
                "No team opened the simulation's store, so nothing was crashed or reordered. A "
                "function that makes the team must pass on every option that it is given."
            )

    def _shuffle(self, hosts: list[Any]) -> None:
        self._trial.clock.advance(_ROUND_TIME)
        if self._doomed:
            hosts.clear()
        self._trial.chance.shuffle(hosts)

    def _make_runner(self, root: Any, state: StateManager, ctx: RunContext) -> ReactiveRunner:
        runtime = cast("AgentRuntime", ctx.runtime)
        if runtime not in self._watched:
            self._watched.add(runtime)
            runtime.subscribe_events(self._trial.watch_asserts)
        earlier = self._earlier
        if earlier is not None and any(call.agent_id == ctx.agent_id for call in earlier.calls):
            self._settling.append(self._loop.create_task(earlier.settle(runtime, ctx.agent_id)))
        factory = self._trial.scenario.options.get("runner_factory", ReactiveRunner)
        return cast("ReactiveRunner", factory(root, state, WitnessedContext(ctx, self.witness)))

    def _write(self, apply: Callable[[], object]) -> asyncio.Future[None] | None:
        trial, confirmation = self._trial, self._loop.create_future()
        if self._doomed:
            return confirmation
        trial.commits += 1
        trial.clock.advance(_ROUND_TIME)
        if trial.commits > trial.scenario.max_commits:
            self._verdict = HangError(
                f"The team was still working after max_commits ({trial.scenario.max_commits:,})."
            )
            self._doom()
        elif trial.commits == trial.plan.commit:
            if trial.plan.side == "after":
                apply()
            trial.crashed_at = trial.clock.elapsed
            self._doom()
        else:
            apply()
            # Some stores confirm at once, and others let agents work on meanwhile.
            if trial.chance.random() < 0.3:
                return None
            self._loop.call_later(trial.quick_delay(), confirmation.set_result, None)
        return confirmation

    def _doom(self) -> None:
        """No agent is ticked from now on, and the process ends once this commit has returned."""
        self._doomed = True
        self._loop.call_soon(self._crash)

    def _crash(self) -> None:
        self.witness.crashed = True
        self._stop()

    def _stop(self) -> None:
        """Python cannot drop a task without unwinding it. Whatever that reports is not real."""
        self._doomed = True
        self._ending.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        self._loop.set_exception_handler(lambda loop, context: None)
        self._store.cut_off()
        going_on = {call.task for call in self.witness.calls if self.witness.crashed}
        for task in asyncio.all_tasks(self._loop) - going_on:
            task.cancel()

    def _unwind(self) -> None:
        loop = self._loop
        if not self.witness.crashed:
            self._stop()
        for _ in range(_UNWINDING_TRIES):
            if not (tasks := asyncio.all_tasks(loop)):
                break
            with contextlib.suppress(HangError):
                loop.run_until_complete(asyncio.wait(tasks))
            for task in asyncio.all_tasks(loop):
                task.cancel()
        loop.run_until_complete(loop.shutdown_asyncgens())
        self.witness.close()
