"""The mind of the scripted model, which every side wraps in its own kind of client."""

import asyncio
from collections.abc import Sequence

from contrib.benchmarks.harness import PAYLOAD, expect

CROWD_STEPS = 5
CROWD_LATENCY = 0.05
SDK_STEPS = 20

_STEPS_TIMED = 1000


class Script:
    """Calls `add(last, 1)` until the tool has returned *steps*, and then says so.

    It reads only the last tool result. So a call costs the same at any length of history,
    concurrent runs can share it, and a run ends only if results really reach the model.
    """

    def __init__(self, steps: int, latency: float = 0.0) -> None:
        self.steps = steps
        self.latency = latency
        self.answer = f"done {steps}"
        self.model_calls = self.tool_calls = 0

        async def add(a: int, b: int) -> int:
            """Add two integers."""
            self.tool_calls += 1
            return a + b

        self.add = add

    @property
    def repeats(self) -> int:
        """How many runs make enough steps to time. A run below 10 steps is only a trial."""
        return 1 if self.steps < 10 else max(1, _STEPS_TIMED // self.steps)

    async def next_arguments(self, last: int) -> dict[str, int] | None:
        """The arguments of the next call of `add`, or None when it is time to answer."""
        self.model_calls += 1
        if self.latency:
            await asyncio.sleep(self.latency)
        return {"a": last, "b": 1} if last < self.steps else None

    def check(self, answers: Sequence[object]) -> int:
        """Check that every run did every step, and return the number of steps."""
        expect("answers", set(answers), {self.answer})
        expect("tool calls", self.tool_calls, len(answers) * self.steps)
        expect("model calls", self.model_calls, len(answers) * (self.steps + 1))
        return self.tool_calls

    def check_remote(self, answer: object, history: int) -> int:
        """`check`, for one run against the server, which counts the history that reached it."""
        expect("answer", answer, f"{self.answer} after {history}")
        expect("tool calls", self.tool_calls, self.steps)
        return self.tool_calls


def conversation(length: int) -> list[tuple[str, str]]:
    """An earlier conversation, as roles and texts."""
    return [(("user", "assistant")[turn % 2], f"{turn} {PAYLOAD}") for turn in range(length)]
