"""Names for a node's tasks, which are the same after a restart whatever order they start in.

`asyncio.as_completed` starts its tasks in the order of a set. Their names keep two identical
calls, such as `ctx.uuid()` in each, from changing places.
"""

from __future__ import annotations

import asyncio
import types
import zlib
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

from jianmu_core.tree.replay.call import AWAITED, Call
from jianmu_core.tree.replay.secrets import Secrets

_ITEMS_SEEN = 16
_DEPTH_SEEN = 3


class Lanes:
    """The tasks from which one attempt has made calls, and how they ended."""

    def __init__(
        self,
        secrets: Callable[[], Secrets | None],
        record_error: Callable[[BaseException], dict[str, Any]],
    ) -> None:
        self._secrets, self._record_error = secrets, record_error
        self._names: dict[asyncio.Task[Any] | None, str] = {None: "callback"}
        self._alike: Counter[int] = Counter()
        self._calls: dict[asyncio.Task[Any] | None, list[Call]] = {}
        self.failures: list[tuple[BaseException, int]] = []
        """The error of each task that has raised, and the turn at which it did."""

    def name_of(self, task: asyncio.Task[Any] | None) -> str:
        """A digest of the task's function and arguments, and its count among those alike."""
        if task is not None and task not in self._names:
            sketch = repr(_sketch(task.get_coro(), self._secrets(), _DEPTH_SEEN))
            digest = zlib.crc32(sketch.encode("utf-8", "surrogatepass"))
            self._names[task] = f"{digest:x}-{self._alike[digest]}"
            self._alike[digest] += 1
            task.add_done_callback(self._ended)
        return self._names[task]

    def made(self, task: asyncio.Task[Any] | None, call: Call) -> None:
        """*task* has made *call*."""
        self._calls.setdefault(task, []).append(call)
        if call.during is not None and call.kind not in AWAITED:
            # A commit may come between the end of the task and the news of how it ended.
            call.mark_unwinding(True)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._names[task]
        calls = self._calls.pop(task, ())
        # `task.exception()` would stop asyncio from logging an error that nobody looks at.
        error = getattr(task, "_exception", None)
        if not calls or calls[-1].record.dropped:
            return
        for call in calls:
            if call.during is not None:
                call.mark_unwinding(task.cancelled() or error is not None)
        if isinstance(error, Exception):
            self.failures.append((error, calls[-1].record.turns))
            calls[-1].note_task_error(self._record_error(error))


def _sketch(value: Any, secrets: Secrets | None, depth: int) -> Any:
    """A little of *value*, since a thousand tasks may each be given the same large one."""
    if isinstance(value, str):
        return zlib.crc32(value.encode("utf-8", "surrogatepass"))
    if isinstance(value, int | float | None):
        return hash(value or 0) if value == value else "nan"
    if not depth or (secrets is not None and secrets.path_of(value)):
        return type(value).__name__
    parts: Any = ()
    if isinstance(value, types.CoroutineType) and value.cr_frame is not None:
        code, variables = value.cr_code, value.cr_frame.f_locals
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        parts = [code.co_qualname, *map(variables.get, names)]
    elif isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif hasattr(value, "__dataclass_fields__") or hasattr(value, "model_construct"):
        parts = getattr(value, "__dict__", {}).values()
    return [_sketch(part, secrets, depth - 1) for part in islice(parts, _ITEMS_SEEN)]
