"""Telling the story of a trial that failed, from what it committed."""

from __future__ import annotations

import asyncio
import traceback
from typing import Any

from jianmu_core import USER, AgentEvent, connect
from jianmu_core.cli.kit import short_names
from jianmu_testing.simulation.clock import START, HangError
from jianmu_testing.simulation.trial import Trial

REPLAY_VARIABLE = "JIANMU_REPLAY"

_LINES_SHOWN = 40
_WIDTH = 80
_STARTED_AGAIN = (
    "The program runs again after a crash, and it started some work twice. Give `run` and `spawn` "
    "an agent_id, and `send` and `ask` a dedupe_key, so that they attach to the first attempt."
)


class History:
    """The events that a trial committed, and who was still waiting at its end."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._events: list[AgentEvent] = []
        self.waits: list[str] = []
        # Not asyncio.run, which would unset the thread's own event loop.
        loop = asyncio.new_event_loop()
        try:
            loop.run_until_complete(self._read())
        finally:
            loop.close()

    async def _read(self) -> None:
        for name in sorted(info.id for info in self._trial.disk.sessions()):
            client = connect(self._trial.disk, name)
            self._events += await client.events(limit=1_000_000)
            self.waits += map(str, (await client.explain()).waits)
        self._events.sort(key=lambda event: event.created_at or 0)

    @property
    def requests(self) -> int:
        """How many agents and messages came from the program itself."""
        return sum(
            (event.event_type == "agent_created" and not event.payload.get("parent_id"))
            or (event.event_type == "message_sent" and event.agent_id == USER)
            for event in self._events
        )

    def lines(self) -> list[str]:
        """One line for each message, call and failure, and one for the crash."""
        trial = self._trial
        created = [event for event in self._events if event.event_type == "agent_created"]
        names = short_names({event.agent_id or "": event.payload["role"] for event in created})
        timed = [
            ((event.created_at or 0) - START, text)
            for event in self._events
            if (text := _told(event, names))
        ]
        if trial.crashed_at is not None:
            lost = "is lost" if trial.plan.side == "before" else "is kept"
            at = sum(moment <= trial.crashed_at + 1e-6 for moment, _ in timed)
            crash = (
                f"*** CRASH: commit {trial.plan.commit} {lost}, and the program starts again ***"
            )
            timed.insert(at, (trial.crashed_at, crash))
        return [f"{moment:9.3f} s  {text}" for moment, text in timed]


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


def _told(event: AgentEvent, names: dict[str, str]) -> str | None:
    field, who = event.payload.get, names.get(event.agent_id or "", event.agent_id)
    match event.event_type:
        case "message_sent":
            target = field("to_agent_id") or field("group_id") or field("topic")
            return f"{who} -> {names.get(str(target), target)}: {_short(field('content'))}"
        case "agent_created":
            return f"{who} is created"
        case "tool_started":
            return f"{who} calls {field('name')} with {_short(field('arguments'))}"
        case "tool_finished":
            return f"{who} gets {_short(field('error') or field('result'))} from {field('name')}"
        case "model_completed":
            return f"{who}'s model gives {_short(field('tool_calls') or field('content'))}"
        case "approval_requested":
            return f"{who} waits for a decision on {field('name')} ({field('reason')})"
        case "agent_error" | "agent_failed" | "message_dead_letter":
            return f"{who}: {event.event_type}: {_short(field('error') or field('reason'))}"
    return None


def _excerpt(lines: list[str]) -> list[str]:
    """The end of a long history, and the part around its crash."""
    crash = next((at for at, line in enumerate(lines) if "s  *** CRASH" in line), len(lines))
    half = _LINES_SHOWN // 2
    shown, skipped = [], 0
    for at, line in enumerate(lines):
        if at < len(lines) - half and not -_LINES_SHOWN <= at - crash <= half:
            skipped += 1
            continue
        if skipped:
            shown.append(f"{'...':>11}  {skipped:,} more")
        shown.append(line)
        skipped = 0
    return shown


def _described(error: BaseException | None) -> str:
    text = str(error)
    if not text and error is not None:
        # Outside pytest, a bare assert says nothing.
        text = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return f"{type(error).__name__}: {text}"


def explain(failed: Trial, again: Trial, calm: Trial | None) -> str:
    """The report on *failed*. *again* is its replay, and *calm* its seed's trial with no crash."""
    plan, history = failed.plan, History(failed)
    crash = f"a crash {plan.side} commit {plan.commit}" if plan.side else "no crash"
    parts = [
        f"The simulation failed with seed {plan.seed} and {crash}.",
        _described(failed.error),
        "\n".join(
            ["What led to it:", *(_excerpt(history.lines()) or ["  (nothing was committed)"])]
        ),
    ]
    if isinstance(failed.error, HangError) and history.waits:
        parts.append("\n  ".join(["Still waiting:", *history.waits[:_LINES_SHOWN]]))
    if calm is not None and history.requests > History(calm).requests:
        parts.append(_STARTED_AGAIN)
    if again.error is None or History(again).lines() != history.lines():
        parts.append(
            "A second run of this trial went differently, so something outside the simulation "
            "affects it: state kept between trials (make it in `world`), real I/O, uuid4 or "
            "datetime.now."
        )
    parts.append(f'Replay it with replay="{plan}", or with {REPLAY_VARIABLE}={plan} set.')
    return "\n\n".join(parts)
