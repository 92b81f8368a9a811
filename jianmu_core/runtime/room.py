"""Back-pressure: senders wait for room in full mailboxes, unless that would be for ever."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import MailboxFullError
from jianmu_core.contracts.messages import USER, Message
from jianmu_core.runtime.host import Host
from jianmu_core.runtime.mailbox import Mailbox

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session

logger = logging.getLogger("jianmu")


class Room:
    """Who waits for room, and the graph of waits that asks and full mailboxes make."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._limit = session.options.mailbox_limit

    def overfilled(self, sender: Host, owner_id: str, mailbox: Mailbox) -> None:
        """Hold back the next step of an agent whose send overfilled a mailbox."""
        if (sender.crowded and owner_id in sender.crowded) or self.path(owner_id, sender.id):
            return
        sender.crowded = {*(sender.crowded or ()), owner_id}
        _waiters_of(mailbox).append(sender)
        sender.refresh_gate()

    def wait_again(self, sender: Host, owner_id: str) -> None:
        """Go on waiting after a restart, if the mailbox is still full."""
        owner = self._session.inbox if owner_id == USER else self._session.directory.find(owner_id)
        if owner is not None and len(owner.mailbox.queue) >= self._limit:
            self.overfilled(sender, owner_id, owner.mailbox)

    def check(self, mailbox: Mailbox, owner_id: str) -> None:
        """Release as many of those who wait for this mailbox as it has room for, oldest first."""
        waiters = mailbox.room_waiters
        room = self._limit - len(mailbox.queue)
        while waiters and room > 0:
            waiter = waiters.popleft()
            if isinstance(waiter, Host):
                # An agent may never send again, so it is not counted on to use the room.
                self.stop_waiting(waiter, owner_id)
            elif not waiter.done():
                waiter.set_result(None)
                room -= 1

    def stop_waiting(self, sender: Host, owner_id: str) -> None:
        """Let *sender* go on, as far as this mailbox is concerned."""
        if sender.crowded and owner_id in sender.crowded:
            sender.crowded.remove(owner_id)
            sender.refresh_gate()

    def full_recipient(self, message: Message) -> Host | None:
        """A recipient of a composed message whose mailbox is full."""
        session = self._session
        hosts: Iterable[Host | None]
        if message.to_agent_id:
            hosts = (
                None
                if message.to_agent_id == USER
                else session.directory.find(message.to_agent_id),
            )
        else:
            hosts = session.router.audience(message)
        for host in hosts:
            if host is not None and len(host.mailbox.queue) >= self._limit:
                return host
        return None

    async def wait_outside(self, message: Message) -> None:
        """Make the calling program wait until every recipient has room."""
        session = self._session
        while (host := self.full_recipient(message)) is not None:
            if not session.scheduler.is_driven(host):
                raise self.full_error(host)
            if not host.mailbox.room_waiters and (host.paused or session.scheduler.is_idle()):
                logger.warning("A send waits, because the mailbox of agent %r is full.", host.id)
            future: asyncio.Future[None] = session.new_waiter()
            _waiters_of(host.mailbox).append(future)
            try:
                await future
            finally:
                # Once this caller has sent, given up or gone on to wait elsewhere, the next may.
                asyncio.get_running_loop().call_soon(self.check, host.mailbox, host.id)

    def full_error(self, host: Host) -> MailboxFullError:
        """The error for a sender that cannot wait."""
        return MailboxFullError(
            f"The mailbox of agent {host.id!r} is full ({self._limit:,} messages), so nothing "
            "was sent. Let the agent run, or raise mailbox_limit."
        )

    def path(self, start: str, goal: str, asks_only: bool = False) -> list[str] | None:
        """A chain of agents from *start* to *goal*, in which each waits for the next."""
        loaded = self._session.directory.loaded
        came_from: dict[str, str | None] = {start: None}
        pending = [start]
        while pending:
            agent_id = pending.pop()
            if agent_id == goal:
                chain = [goal]
                while (previous := came_from[chain[-1]]) is not None:
                    chain.append(previous)
                return chain[::-1]
            if (host := loaded.get(agent_id)) is None:
                continue
            awaited = [*(host.asking or {}).values(), *(() if asks_only else host.crowded or ())]
            for other in awaited:
                if other not in came_from:
                    came_from[other] = agent_id
                    pending.append(other)
        return None

    def break_cycles(self, asker_id: str, target_id: str) -> None:
        """End each wait for room that a new ask would turn into a deadlock."""
        loaded = self._session.directory.loaded
        while chain := self.path(target_id, asker_id):
            for waiter_id, owner_id in pairwise(chain):
                self.stop_waiting(loaded[waiter_id], owner_id)


def _waiters_of(mailbox: Mailbox) -> deque[Any]:
    if mailbox.room_waiters is None:
        mailbox.room_waiters = deque()
    return mailbox.room_waiters
