"""The calling program's sends and asks, and its taking of mail."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from jianmu_core.contracts.checks import check_timeout
from jianmu_core.contracts.errors import ConfigError, MailboxFullError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import RUNTIME, USER, Message
from jianmu_core.contracts.values import copy_value, json_value
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.mail.asks import Asks, OutsideAsk, outcome_from_json, timed_out
from jianmu_core.runtime.engine.mail.backpressure import Backpressure
from jianmu_core.runtime.engine.mail.inbox import Inbox
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.runtime.outside.watch import Watch
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.storage.tables import Tables

Route = tuple[str | None, str | None, str | None]

logger = logging.getLogger("jianmu")


class OutsideMail:
    """Each message sent from here starts a new request."""

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        tables: Tables,
        scheduler: Scheduler,
        router: Router,
        inbox: Inbox,
        asks: Asks,
        backpressure: Backpressure,
        watch: Watch,
        auto_start: bool,
    ) -> None:
        self._journal, self._lifetime, self._scheduler = journal, lifetime, scheduler
        self._dedupe, self._outcomes = tables.dedupe, tables.outcomes
        self._router, self._asks, self._backpressure = router, asks, backpressure
        self._inbox, self._watch, self._auto_start = inbox, watch, auto_start

    async def send(
        self,
        sender_id: str,
        content: Any,
        route: Route,
        metadata: dict[str, Any] | None,
        dedupe_key: str | None,
    ) -> int:
        """Send once there is room, and return the `seq` once it is committed."""
        content = json_value(content, "The message")
        message = self._router.compose(None, sender_id, content, *route, metadata)
        if self._earlier("send", dedupe_key) is None:
            await self._wait_for_room(message)
        if (earlier := self._earlier("send", dedupe_key)) is None:
            self._router.post(None, message)
            self._remember("send", dedupe_key, message)
        await self._journal.flush()
        return message.seq if earlier is None else int(earlier[0])

    def take(self) -> Message | None:
        """Take the next message to `"user"`, if there is one. That commits with the next batch."""
        mailbox = self._inbox.mailbox
        if not mailbox.queue:
            return None
        message = self._inbox.take()
        self._backpressure.check(mailbox, USER)
        return copy_value(message)  # type: ignore[no-any-return]

    async def receive(self, timeout: float | None) -> Message:
        """`take`, waiting for a message if need be, and for the commit."""
        async with asyncio.timeout(timeout):
            await self._inbox.wait()
        message = self.take()
        assert message is not None
        try:
            await self._journal.flush()
        except asyncio.CancelledError:
            self._inbox.give_back(message)
            raise
        return message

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
        sender_id = RUNTIME
        if isinstance(content, Message):
            sender_id = content.sender_id or RUNTIME
            content, metadata = content.content, {**content.metadata, **metadata}
        if source is not None:
            metadata["mailbox_source"] = source
        if not wake:
            metadata["wake_agent_ids"] = []
        message = self._router.compose(
            None, sender_id, json_value(content, "The message"), agent_id, metadata=metadata
        )
        if agent := self._router.full_recipient(message):
            raise self._full_error(agent)
        self._router.post(None, message)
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
        if not (self._auto_start or driving):
            with self._scheduler.driving():
                return await self.ask(content, target_id, timeout, dedupe_key, on_request, True)
        if target_id == USER:
            raise ConfigError("The calling program cannot ask itself.")
        loop: Any = self._lifetime.loop
        deadline = None
        if timeout is not None:
            check_timeout(timeout)
            deadline = loop.time() + timeout
        message = self._router.compose(None, USER, json_value(content, "The message"), target_id)
        if self._router.full_recipient(message) and self._earlier("ask", dedupe_key) is None:
            try:
                async with asyncio.timeout_at(deadline):
                    await self._wait_for_room(message)
            except TimeoutError:
                raise timed_out(target_id).error() from None

        kept = dedupe_key is not None
        earlier = self._earlier("ask", dedupe_key) if kept else None
        seq, request_id = earlier[:2] if earlier else (self._journal.seq + 1, message.request_id)
        if on_request is not None:
            on_request(request_id)
        if earlier and seq not in self._asks.outside and (stored := self._outcome(seq, dedupe_key)):
            await self._journal.flush()
            return _reply(stored)
        ask = self._asks.open_outside(seq, OutsideAsk(target_id, request_id, kept))
        waiter = (loop.create_future(), timeout is not None)
        ask.waiters.append(waiter)
        if not earlier:
            if kept:
                self._outcomes.put(str(seq), None)
                self._remember("ask", dedupe_key, Message(seq=seq, request_id=request_id))
            self._router.post(None, message, is_ask=True)
        self._scheduler.serve_now()
        future = waiter[0]
        if future.done():
            return _reply(future.result())
        self._watch.look_again()
        self._lifetime.protect(future)
        try:
            async with asyncio.timeout_at(deadline):
                outcome = await future
        except (TimeoutError, asyncio.CancelledError) as error:
            with contextlib.suppress(ValueError):
                ask.waiters.remove(waiter)
            if not kept:
                self._asks.give_up(seq, timed_out(target_id))
            if not isinstance(error, TimeoutError):
                raise
            await self._journal.flush()
            outcome = timed_out(target_id)
        return _reply(outcome)

    async def _wait_for_room(self, message: Message) -> None:
        while (agent := self._router.full_recipient(message)) is not None:
            if not self._scheduler.is_driven(agent):
                raise self._full_error(agent)
            mailbox = agent.mailbox
            is_stuck = agent.paused or (
                self._scheduler.is_idle() and not self._backpressure.path(agent.id, USER)
            )
            if is_stuck and not mailbox.room_waiters:
                logger.warning("A send waits, because the mailbox of agent %r is full.", agent.id)
            mailbox.add_room_waiter(future := self._lifetime.new_waiter())
            try:
                with self._backpressure.waiting_outside(agent.id):
                    await future
            finally:
                # Once this caller has sent, given up or gone on to wait elsewhere, the next may.
                asyncio.get_running_loop().call_soon(self._backpressure.check, mailbox, agent.id)

    def _full_error(self, agent: Agent) -> MailboxFullError:
        return MailboxFullError(
            f"The mailbox of agent {agent.id!r} is full ({self._backpressure.limit:,} messages), "
            "so nothing was sent. Let the agent run, or raise mailbox_limit."
        )

    def _outcome(self, seq: int, dedupe_key: str | None) -> Message | Failure | None:
        stored = self._outcomes.rows.get(str(seq), "")
        if stored == "":
            text = f"The ask with dedupe_key {dedupe_key!r} is so old that its reply is gone."
            return Failure("AskError", text)
        return None if stored is None else outcome_from_json(stored)

    def _earlier(self, kind: str, dedupe_key: str | None) -> list[Any] | None:
        if dedupe_key is None:
            return None
        return self._dedupe.rows.get(f"{kind} {dedupe_key}")

    def _remember(self, kind: str, dedupe_key: str | None, message: Message) -> None:
        if dedupe_key is not None:
            first = [message.seq, message.request_id and str(message.request_id)]
            self._dedupe.put(f"{kind} {dedupe_key}", first)


def _reply(outcome: Message | Failure) -> Message:
    if isinstance(outcome, Failure):
        raise outcome.error()
    return copy_value(outcome)  # type: ignore[no-any-return]
