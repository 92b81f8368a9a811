"""Giving snapshots to a runtime's checkpointer, and getting them back."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jianmu_core.contracts.errors import ConfigError, UnknownNameError
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.extensions.parts import Extensions
from jianmu_core.extensions.tools import call_in_thread


class Checkpoints:
    """With no checkpointer among the options, the project's `jianmu.yaml` may name one."""

    def __init__(self, options: RuntimeOptions, extensions: Extensions) -> None:
        self._options, self._extensions = options, extensions

    async def save(self, thread_id: str | None, snapshot: dict[str, Any]) -> None:
        """Keep *snapshot*. With no checkpointer, that is an error only if a thread was named."""
        given, thread = self._chosen(thread_id)
        if given is not None:
            await self._call(given, "save_checkpoint", thread, snapshot)
        elif thread_id is not None or self._options.checkpoint_thread_id is not None:
            raise ConfigError(
                f"There is no checkpointer to save thread {thread!r} to. Pass one, or name no "
                "thread and keep the snapshot that save_snapshot returns."
            )

    async def newest(self, thread_id: str | None) -> Any:
        """A thread's newest snapshot."""
        given, thread = self._chosen(thread_id)
        if given is None:
            raise ConfigError("There is no checkpointer. Pass one, or pass the snapshot itself.")
        if (snapshot := await self._call(given, "get_checkpoint", thread)) is None:
            raise UnknownNameError(f"There is no snapshot of thread {thread!r}.")
        return snapshot

    def _chosen(self, thread_id: str | None) -> tuple[Any, str]:
        options = self._options
        given, own_thread = options.checkpointer, None
        if given is None:
            # Imported here, since its libraries are slow to import and seldom needed.
            from jianmu_core.config import Project

            with contextlib.suppress(FileNotFoundError):
                file = (Path(options.project_dir or ".") / Project.FILE_NAME).resolve(strict=True)
                given, own_thread = Project.load(file).checkpoint
        return given, thread_id or options.checkpoint_thread_id or own_thread or options.session_id

    async def _call(self, given: Any, method: str, *args: Any) -> Any:
        checkpointer = self._extensions.checkpointer(given)
        call: Callable[..., Any] = getattr(checkpointer, method)
        with contextlib.ExitStack() as cleanup:
            if checkpointer is not given and hasattr(checkpointer, "close"):
                cleanup.callback(checkpointer.close)
            if inspect.iscoroutinefunction(call):
                return await call(*args)
            return await call_in_thread(call, *args)
