"""The calling program's mailbox."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from jianmu_core.contracts.messages import USER, Message
from jianmu_core.contracts.values import copy_value
from jianmu_core.runtime import layout
from jianmu_core.runtime.mailbox import Mailbox

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session


class Inbox:
    """Holds mail to `"user"` until `receive` takes it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._arrivals: list[asyncio.Future[None]] = []
        self.prefix = layout.data_prefix(USER) + "mail/"
        self.mailbox = Mailbox()
        self.mailbox.load(session.journal.scan(self.prefix))

    def deliver(self, cause: Host | None, message: Message) -> None:
        """Append a numbered message."""
        session = self._session
        self.mailbox.add(message)
        session.journal.after_commit(self._announce, None)
        if cause is not None and len(self.mailbox.queue) > session.options.mailbox_limit:
            session.room.overfilled(cause, USER, self.mailbox)

    def _announce(self, _: None) -> None:
        arrivals, self._arrivals = self._arrivals, []
        for future in arrivals:
            self._session.resolve(future)

    async def wait(self) -> None:
        """Return once there is a committed message to take."""
        journal = self._session.journal
        while not (self.mailbox.queue and self.mailbox.queue[0].seq <= journal.visible_seq):
            self._arrivals = [each for each in self._arrivals if not each.done()]
            self._arrivals.append(self._session.new_waiter())
            await self._arrivals[-1]

    def take(self) -> Message:
        """Take the first message. Its removal commits with the next batch."""
        message = self.mailbox.queue.popleft()
        self.mailbox.forget(message.seq)
        self._session.journal.changed()
        self._session.room.check(self.mailbox, USER)
        return copy_value(message)  # type: ignore[no-any-return]

    def give_back(self, message: Message) -> None:
        """Undo `take`, for a caller who was cancelled before it could have the message."""
        self.mailbox.restore(message)
        self._session.journal.after_commit(self._announce, None)
