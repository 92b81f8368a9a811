"""The calling program's sends and asks."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import RUNTIME, USER, Message
from jianmu_core.contracts.values import copy_value
from jianmu_core.runtime.asks import OutsideAsk, outcome_from_json, timed_out
from jianmu_core.runtime.options import check_seconds

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session

Route = tuple[str | None, str | None, str | None]


class Outside:
    """Each message sent from here starts a new request."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def send(
        self,
        sender_id: str,
        content: Any,
        route: Route,
        metadata: dict[str, Any] | None,
        dedupe_key: str | None,
    ) -> int:
        """Send once there is room, and return the `seq` once it is committed."""
        session = self._session
        session.enter()
        message = session.router.compose(None, sender_id, content, *route, metadata)
        if self._earlier("send", dedupe_key) is None:
            await session.room.wait_outside(message)
        if (earlier := self._earlier("send", dedupe_key)) is None:
            session.router.post(None, message)
            self._remember("send", dedupe_key, message)
        await session.journal.flush()
        return message.seq if earlier is None else int(earlier[0])

    def once(self, dedupe_key: str | None, send: Callable[..., int], *arguments: Any) -> int:
        """Make a node's send, unless one with this key has been made."""
        if (earlier := self._earlier("send", dedupe_key)) is not None:
            return int(earlier[0])
        seq = send(*arguments)
        self._remember("send", dedupe_key, Message(seq=seq))
        return seq

    def enqueue(
        self, agent_id: str, content: Any, source: str | None, wake: bool, metadata: dict[str, Any]
    ) -> int:
        """Put runtime-local input into one mailbox, without waiting."""
        session = self._session
        sender_id = RUNTIME
        if isinstance(content, Message):
            sender_id = content.sender_id or RUNTIME
            content, metadata = content.content, {**content.metadata, **metadata}
        if source is not None:
            metadata["mailbox_source"] = source
        if not wake:
            metadata["wake_agent_ids"] = []
        message = session.router.compose(None, sender_id, content, agent_id, None, None, metadata)
        if host := session.room.full_recipient(message):
            raise session.room.full_error(host)
        session.router.post(None, message)
        return message.seq

    async def ask(
        self,
        content: Any,
        target_id: str,
        timeout: float | None,
        dedupe_key: str | None,
        on_request: Callable[[str | None], None] | None = None,
        driving: bool = False,
    ) -> Message:
        """Ask an agent. *on_request* is given the request's id before any event can carry it."""
        session = self._session
        session.enter()
        if not (session.options.auto_start or driving):
            with session.scheduler.driving():
                return await self.ask(content, target_id, timeout, dedupe_key, on_request, True)
        if target_id == USER:
            raise ConfigError("The calling program cannot ask itself.")
        loop: Any = session.loop
        deadline = None
        if timeout is not None:
            check_seconds("timeout", timeout)
            deadline = loop.time() + timeout
        message = session.router.compose(None, USER, content, target_id, None, None, None)
        if session.room.full_recipient(message) and self._earlier("ask", dedupe_key) is None:
            try:
                async with asyncio.timeout_at(deadline):
                    await session.room.wait_outside(message)
            except TimeoutError:
                raise timed_out(target_id).error() from None

        kept = dedupe_key is not None
        earlier = self._earlier("ask", dedupe_key) if kept else None
        seq, request_id = earlier[:2] if earlier else (session.journal.seq + 1, message.request_id)
        if on_request is not None:
            on_request(request_id)
        if (
            earlier
            and seq not in session.asks.outside
            and (stored := self._outcome(seq, dedupe_key))
        ):
            await session.journal.flush()
            return _reply(stored)
        ask = session.asks.outside.setdefault(seq, OutsideAsk(target_id, request_id, kept))
        waiter = (loop.create_future(), timeout is not None)
        ask.waiters.append(waiter)
        if not earlier:
            if kept:
                session.tables.outcomes.put(str(seq), None)
                self._remember("ask", dedupe_key, Message(seq=seq, request_id=request_id))
            session.router.post(None, message, is_ask=True)
        session.scheduler.hurry()
        future = waiter[0]
        if future.done():
            return _reply(future.result())
        session.watch.look_again()
        session.protect(future)
        try:
            async with asyncio.timeout_at(deadline):
                outcome = await future
        except (TimeoutError, asyncio.CancelledError) as error:
            with contextlib.suppress(ValueError):
                ask.waiters.remove(waiter)
            if not kept:
                session.asks.give_up(seq, timed_out(target_id))
            if not isinstance(error, TimeoutError):
                raise
            await session.journal.flush()
            outcome = timed_out(target_id)
        return _reply(outcome)

    def ask_keys(self) -> list[str]:
        """The dedupe keys of asks, oldest first."""
        rows = self._session.tables.dedupe.rows
        asks = sorted((first[0], key) for key, first in rows.items() if key.startswith("ask "))
        return [key.removeprefix("ask ") for _, key in asks]

    def _outcome(self, seq: int, dedupe_key: str | None) -> Message | Failure | None:
        stored = self._session.tables.outcomes.rows.get(str(seq), "")
        if stored == "":
            text = f"The ask with dedupe_key {dedupe_key!r} is so old that its reply is gone."
            return Failure("AskError", text)
        return None if stored is None else outcome_from_json(stored)

    def _earlier(self, kind: str, dedupe_key: str | None) -> list[Any] | None:
        if dedupe_key is None:
            return None
        return self._session.tables.dedupe.rows.get(f"{kind} {dedupe_key}")

    def _remember(self, kind: str, dedupe_key: str | None, message: Message) -> None:
        if dedupe_key is not None:
            first = [message.seq, message.request_id and str(message.request_id)]
            self._session.tables.dedupe.put(f"{kind} {dedupe_key}", first)


def _reply(outcome: Message | Failure) -> Message:
    if isinstance(outcome, Failure):
        raise outcome.error()
    return copy_value(outcome)  # type: ignore[no-any-return]
