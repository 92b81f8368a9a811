"""`simulate`: the search through seeds and crash points."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jianmu_core import AgentTeam, CallRefusedError, ConfigError
from jianmu_testing.simulation.report import REPLAY_VARIABLE, History, explain
from jianmu_testing.simulation.trial import Plan, Scenario, Trial

_SET_BY_THE_SIMULATION = ("store", "message_store", "id_factory", "ready_order")


class SimulationError(AssertionError):
    """A trial failed. `replay` names it, and `history` has all that it committed, in lines."""

    def __init__(self, message: str, replay: str = "", history: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.replay = replay
        self.history = list(history)


@dataclass
class SimulationSummary:
    """How much a simulation that passed had tried."""

    trials: int = 0
    crashes: int = 0
    virtual_seconds: float = 0.0


def simulate(
    program: Callable[..., Awaitable[object]],
    team: Any,
    *,
    world: Callable[[], Any] | None = None,
    seeds: int | Iterable[int] = 20,
    crash_seeds: int = 2,
    jitter: float = 0.1,
    max_commits: int = 2000,
    replay: str | int | None = None,
    **options: Any,
) -> SimulationSummary:
    """Run `await program(team)` under many orders of events, and through a crash at each commit.

    After a crash the program is run again from its start, as a restarted process would be. The
    first trial in which it raises, an agent's `assert` fails, or it would never end, raises
    `SimulationError`.

    Args:
        program: An async function of the open team, and of the world if there is one.
        team: Roles, the path of a project, or a function that takes the options of `AgentTeam`
            and gives a team or another async context manager.
        world: Makes what is outside the team, once for each trial. It outlives the crash, and is
            also the team's `deps` unless those are given.
        seeds: How many orders of events to try with no crash, or the seeds themselves.
        crash_seeds: How many of those seeds also get a crash before and after each commit.
        jitter: The most virtual seconds added before and after a tool, an effect or a model call.
        max_commits: The commits after which a trial counts as endless.
        replay: Run only the trial that a failure named.
        **options: Passed on to the team.
    """
    __tracebackhide__ = True
    _check(program, world, options)
    scenario = Scenario(program, _opener(team), world, options, jitter, max_commits)
    summary = SimulationSummary()

    def run(plan: Plan, calm: Trial | None = None) -> Trial:
        __tracebackhide__ = True
        trial = Trial(scenario, plan).run()
        if trial.error is not None:
            if not trial.commits and (not trial.began or isinstance(trial.error, ConfigError)):
                raise trial.error  # A mistake in the set-up, which no seed or replay would explain.
            text = explain(trial, Trial(scenario, plan).run(), calm)
            raise SimulationError(text, str(plan), History(trial).lines()) from trial.error
        summary.trials += 1
        summary.crashes += trial.crashed_at is not None
        summary.virtual_seconds += trial.clock.elapsed
        return trial

    if replay is None:
        replay = os.environ.get(REPLAY_VARIABLE) or None
    if replay is not None:
        plan = Plan.parse(str(replay))
        if (trial := run(plan)).commits < plan.commit:
            raise ConfigError(f"Trial {plan} cannot be replayed: it has {trial.commits} commits.")
        return summary

    chosen = list(range(seeds) if isinstance(seeds, int) else seeds)
    if not chosen or crash_seeds < 0 or jitter < 0:
        raise ConfigError(
            "simulate needs at least one seed, and no negative crash_seeds or jitter."
        )
    # Races first, since a failure with no crash is the easier one to understand.
    calm_trials = [run(Plan(seed)) for seed in chosen[:crash_seeds]]
    for seed in chosen[crash_seeds:]:
        run(Plan(seed))
    for calm in calm_trials:
        for commit in range(1, calm.commits + 1):
            run(Plan(calm.plan.seed, "before", commit), calm)
            run(Plan(calm.plan.seed, "after", commit), calm)
    return summary


def _check(program: object, world: object, options: dict[str, Any]) -> None:
    if not inspect.iscoroutinefunction(program):
        raise ConfigError(f"simulate takes an async function of the team, not {program!r}.")
    if world is not None and not callable(world):
        raise ConfigError("Each trial needs a new world. Give a class or function that makes it.")
    given = ("team",) if world is None else ("team", "world")
    try:
        inspect.signature(program).bind(*given)
    except TypeError as error:
        text = f"The program is called with ({', '.join(given)}): {error}."
        raise ConfigError(f"{text} It gets a world only if `world` is given.") from None
    for name in _SET_BY_THE_SIMULATION:
        if name in options:
            raise ConfigError(f"simulate sets the option {name} itself.")
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        raise CallRefusedError(
            "simulate runs its own event loops. Call it from a plain `def` test."
        )


def _opener(team: Any) -> Callable[..., Any]:
    if isinstance(team, str | os.PathLike):
        return functools.partial(AgentTeam.from_config, team)
    if isinstance(team, AgentTeam):
        raise ConfigError(
            "Each trial needs a new team. Give its roles, or a function that makes it."
        )
    return team if callable(team) else functools.partial(AgentTeam, team)
