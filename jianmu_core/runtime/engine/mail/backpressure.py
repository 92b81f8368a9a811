"""Senders wait for room in full mailboxes, unless that would be for ever."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from jianmu_core.contracts.messages import USER
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.mail.inbox import Inbox
from jianmu_core.runtime.engine.mail.mailbox import Mailbox
from jianmu_core.runtime.engine.observer import WAITING_LOGGER

logger = logging.getLogger(WAITING_LOGGER)


class Backpressure:
    """Who waits for room, and the graph of waits that asks and full mailboxes make."""

    def __init__(self, directory: Directory, inbox: Inbox, mailbox_limit: int) -> None:
        self._directory, self._inbox = directory, inbox
        self.limit = mailbox_limit
        self._outside_waits: Counter[str] = Counter()
        """How many of the calling program's sends wait for room, by recipient."""
        self._has_warned = False

    def overfilled(self, sender: Agent, owner_id: str, mailbox: Mailbox) -> None:
        """Hold back the next step of an agent whose send overfilled a mailbox."""
        if owner_id in (sender.waits_for_room or ()) or self.path(owner_id, sender.id):
            return
        mailbox.add_room_waiter(sender)
        sender.set_waiting_for_room(owner_id, True)
        self._warn_of_cycle_through_user()

    @contextlib.contextmanager
    def waiting_outside(self, owner_id: str) -> Iterator[None]:
        """Note that a send of the calling program waits for room in that agent's mailbox."""
        self._outside_waits[owner_id] += 1
        self._warn_of_cycle_through_user()
        try:
            yield
        finally:
            self._outside_waits -= Counter([owner_id])

    def _warn_of_cycle_through_user(self) -> None:
        """It may not be a deadlock, since another task of the program may be receiving."""
        for owner_id in self._outside_waits:
            if not self._has_warned and (chain := self.path(owner_id, USER)):
                self._has_warned = True
                logger.warning(
                    "A send waits for room in a cycle of waits: %s. The mailbox of %r is full "
                    "(%s messages), so nothing moves until the program calls receive. Receive "
                    "while sending, or raise mailbox_limit.",
                    " -> ".join(map(repr, (USER, *chain))),
                    USER,
                    f"{self.limit:,}",
                )

    def wait_again(self, sender: Agent, owner_id: str) -> None:
        """Go on waiting after a restart, if the mailbox is still full."""
        owner = self._inbox if owner_id == USER else self._directory.find(owner_id)
        if owner is not None and len(owner.mailbox.queue) >= self.limit:
            self.overfilled(sender, owner_id, owner.mailbox)

    def check(self, mailbox: Mailbox, owner_id: str) -> None:
        """Release as many of those who wait for this mailbox as it has room for, oldest first."""
        waiters = mailbox.room_waiters
        room = self.limit - len(mailbox.queue)
        while waiters and room > 0:
            waiter = waiters.popleft()
            if isinstance(waiter, Agent):
                # An agent may never send again, so it is not counted on to use the room.
                _stop_waiting(waiter, owner_id)
            elif not waiter.done():
                waiter.set_result(None)
                room -= 1

    def path(self, start: str, goal: str, asks_only: bool = False) -> list[str] | None:
        """A chain of agents from *start* to *goal*, in which each waits for the next."""
        came_from: dict[str, str | None] = {start: None}
        pending = [start]
        while pending:
            agent_id = pending.pop()
            if agent_id == goal:
                chain = [goal]
                while (previous := came_from[chain[-1]]) is not None:
                    chain.append(previous)
                return chain[::-1]
            if (agent := self._directory.loaded.get(agent_id)) is None:
                continue
            for_room = () if asks_only else agent.waits_for_room or ()
            for other in (*(agent.asking or {}).values(), *for_room):
                if other not in came_from:
                    came_from[other] = agent_id
                    pending.append(other)
        return None

    def break_cycles(self, asker_id: str, target_id: str) -> None:
        """End each wait for room that a new ask would turn into a deadlock."""
        while chain := self.path(target_id, asker_id):
            for waiter_id, owner_id in pairwise(chain):
                _stop_waiting(self._directory.loaded[waiter_id], owner_id)
        if self._outside_waits and not self._has_warned:
            # The new ask is not in the graph yet.
            asyncio.get_running_loop().call_soon(self._warn_of_cycle_through_user)


def _stop_waiting(sender: Agent, owner_id: str) -> None:
    if owner_id in (sender.waits_for_room or ()):
        sender.set_waiting_for_room(owner_id, False)
