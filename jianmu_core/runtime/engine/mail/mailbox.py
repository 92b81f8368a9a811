"""One ordered mailbox, and the rows that store it."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from jianmu_core.contracts.codec import dumps, loads, message_from_json, message_to_json
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.stores import Batch, Record

NO_MAIL: deque[Message] = deque(maxlen=0)
"""Stands in until the first delivery, because an empty deque is a third of an idle agent."""

_seq_of = attrgetter("seq")


class Mailbox:
    """Waiting mail in send order. A message's row stays until it has been handled."""

    __slots__ = (
        "_highest_stored",
        "_stored_seq",
        "failures",
        "handled",
        "queue",
        "room_waiters",
        "wake_seq",
    )

    def __init__(self) -> None:
        self.queue = NO_MAIL
        self.wake_seq = 0
        """Mail up to this `seq` is a reason to run. Later mail was sent quietly."""
        self.failures: dict[int, int] | None = None
        """For each message that was taken and then failed or was put back, its failures."""
        self.handled: list[int] | None = None
        self.room_waiters: deque[Any] | None = None
        self._stored_seq = self._highest_stored = 0

    @property
    def has_waking_mail(self) -> bool:
        """Whether it has mail, committed or not, that is a reason to run."""
        return bool(self.queue) and self.queue[0].seq <= self.wake_seq

    def add(self, message: Message, wakes: bool) -> None:
        """Append a message."""
        if self.queue is NO_MAIL:
            self.queue = deque()
        self.queue.append(message)
        if wakes:
            self.wake_seq = message.seq

    def wake_all(self) -> None:
        """Let all the waiting mail count as a reason to run."""
        self.wake_seq = self.queue[-1].seq

    def shrink(self) -> None:
        """Give up an empty queue. Many agents serve only once."""
        if not self.queue:
            self.queue = NO_MAIL

    def refill(self, messages: Iterable[Message]) -> None:
        """Make *messages* the waiting mail again."""
        self.queue = deque(messages)

    def add_room_waiter(self, waiter: Any) -> None:
        """Queue an agent or a future that waits for room."""
        if self.room_waiters is None:
            self.room_waiters = deque()
        self.room_waiters.append(waiter)

    def newer_than(self, seq: int) -> Iterable[Message]:
        """The waiting messages above *seq*, oldest first, at a cost that follows their number."""
        if not self.queue or self.queue[0].seq > seq:
            return self.queue
        newer = []
        for message in reversed(self.queue):
            if message.seq <= seq:
                break
            newer.append(message)
        return newer[::-1]

    def take_first(self) -> Message | None:
        """Take the oldest message out of the queue."""
        return self.queue.popleft() if self.queue else None

    def remove(self, seq: int) -> Message | None:
        """Take one message out of the queue, wherever it is."""
        at = bisect.bisect_left(self.queue, seq, key=_seq_of)
        if at == len(self.queue) or self.queue[at].seq != seq:
            return None
        message = self.queue[at]
        del self.queue[at]
        return message

    def is_untaken(self, seq: int) -> bool:
        """Whether a message waits, and has never been in hand."""
        at = bisect.bisect_left(self.queue, seq, key=_seq_of)
        is_waiting = at < len(self.queue) and self.queue[at].seq == seq
        return is_waiting and seq not in (self.failures or ())

    def put_back(self, message: Message) -> None:
        """Return a message to its place. It is in the history already."""
        self.queue.insert(bisect.bisect_left(self.queue, message.seq, key=_seq_of), message)
        self.note_returned(message.seq)

    def note_returned(self, seq: int) -> None:
        """A waiting message has been in hand before, and is a reason to run."""
        self.count_failure(seq, 0)
        self.wake_seq = max(self.wake_seq, seq)

    def restore(self, message: Message) -> None:
        """Return a message that was forgotten to the front, and have its row written again."""
        self.queue.appendleft(message)
        self._stored_seq = min(self._stored_seq, message.seq - 1)

    def count_failure(self, seq: int, more: int = 1) -> int:
        """Add to a message's failures, and return them."""
        if self.failures is None:
            self.failures = {}
        self.failures[seq] = self.failures.get(seq, 0) + more
        return self.failures[seq]

    def forget(self, seq: int) -> None:
        """A message that has left the queue is done with."""
        if self.failures:
            self.failures.pop(seq, None)
        if seq <= self._highest_stored:
            if self.handled is None:
                self.handled = []
            self.handled.append(seq)

    def drain(self, prefix: str, in_hand: Iterable[Message], batch: Batch) -> None:
        """Add the changed rows to *batch*."""
        for seq in self.handled or ():
            batch.writes[f"{prefix}{seq:012}"] = None
        self.handled = None
        stored = self._stored_seq
        for message in (*in_hand, *self.newer_than(stored)):
            if message.seq > stored:
                batch.writes[f"{prefix}{message.seq:012}"] = dumps(message_to_json(message))
                self._highest_stored = max(self._highest_stored, message.seq)
        self._stored_seq = self._highest_stored

    def load(self, rows: Iterable[Record], wake_seq: int = 0, failures: Any = ()) -> None:
        """Take over the rows that `drain` wrote, in key order."""
        self.wake_seq, self.failures = wake_seq, dict(failures) or None
        for _, raw in rows:
            self.add(message_from_json(loads(raw)), wakes=False)
        if self.queue:
            self._stored_seq = self._highest_stored = self.queue[-1].seq
