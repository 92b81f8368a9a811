"""The calling program's mailbox."""

from __future__ import annotations

import asyncio

from jianmu_core.contracts.messages import USER, Message
from jianmu_core.contracts.stores import Batch
from jianmu_core.runtime.engine.mail.mailbox import Mailbox
from jianmu_core.storage import layout
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime, resolve

_PREFIX = layout.data_prefix(USER) + "mail/"


class Inbox:
    """Holds mail to `"user"` until `receive` takes it."""

    def __init__(self, journal: Journal, lifetime: Lifetime) -> None:
        self._journal, self._lifetime = journal, lifetime
        self._arrivals: list[asyncio.Future[None]] = []
        self.mailbox = Mailbox()
        self.mailbox.load(journal.scan(_PREFIX))

    def drain(self, batch: Batch) -> None:
        """Add the changed rows to *batch*."""
        self.mailbox.drain(_PREFIX, (), batch)

    def add(self, message: Message) -> None:
        """Append a numbered message."""
        self.mailbox.add(message, wakes=False)
        self._announce_soon()

    def _announce_soon(self) -> None:
        self._journal.mark(self)
        self._journal.after_commit(self._announce, None)

    def _announce(self, _: None) -> None:
        arrivals, self._arrivals = self._arrivals, []
        for future in arrivals:
            resolve(future)

    async def wait(self) -> None:
        """Return once there is a committed message to take."""
        while not (self.mailbox.queue and self.mailbox.queue[0].seq <= self._journal.visible_seq):
            self._arrivals = [each for each in self._arrivals if not each.done()]
            self._arrivals.append(self._lifetime.new_waiter())
            await self._arrivals[-1]

    def take(self) -> Message:
        """Take the first message. Its removal commits with the next batch."""
        message = self.mailbox.queue.popleft()
        self.mailbox.forget(message.seq)
        self._journal.mark(self)
        return message

    def give_back(self, message: Message) -> None:
        """Undo `take`, for a caller who was cancelled before it could have the message."""
        self.mailbox.restore(message)
        self._announce_soon()
