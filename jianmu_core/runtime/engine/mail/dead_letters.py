"""Mail that could not be handled: keeping it, telling its sender, and delivering it again."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.checks import check_redeliverable
from jianmu_core.contracts.errors import unknown_name
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import RUNTIME, USER, DeadLetter, Message
from jianmu_core.runtime.engine.agent import Agent, Cause
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.ids import Ids
from jianmu_core.runtime.engine.mail.backpressure import Backpressure
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.runtime.engine.observer import Relay
from jianmu_core.storage.events import detail_of
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.tables import Table

if TYPE_CHECKING:
    from jianmu_core.runtime.engine.mail.asks import Asks

_QUOTED = 200


class DeadLetters:
    """Nothing vanishes: it comes here."""

    _asks: Asks

    def __init__(
        self,
        journal: Journal,
        table: Table[DeadLetter],
        directory: Directory,
        router: Router,
        backpressure: Backpressure,
        ids: Ids,
        observer: Relay,
    ) -> None:
        self._journal, self._table, self._directory = journal, table, directory
        self._router, self._backpressure = router, backpressure
        self._ids, self._observer = ids, observer

    def connect(self, asks: Asks) -> None:
        """A dead ask fails its asker, and an ask that is given up makes a dead letter."""
        self._asks = asks

    def bury(self, agent: Agent, message: Message, reason: str) -> None:
        """Make a dead letter of a message that has left the agent's queue or hand."""
        agent.drop_mail(message.seq)
        if agent.mailbox.room_waiters:
            self._backpressure.check(agent.mailbox, agent.id)
        self._observer.moved(agent.id)
        self.record(agent.id, message, reason)

    def record(self, agent_id: str, message: Message, reason: str) -> None:
        """Keep a message that *agent_id* will not handle, and let its sender know."""
        letter = DeadLetter(self._ids.short(), agent_id, message, reason, time.time())
        self._table.put(letter.id, letter)
        detail = (_payload, letter)
        self._journal.emit_for("message_dead_letter", agent_id, message.request_id, 0, detail)
        text = f"The message to agent {agent_id!r} became a dead letter, because {reason}"
        if message.ask_seq == message.seq:
            self._asks.settle(message.seq, Failure("DeadLetterError", text))
        elif not message.reply_to and (sender := self._directory.find(message.sender_id)):
            same_run = sender.running and sender.run == message.sender_run
            if same_run and message.to_agent_id and sender.runner.waits_for_mail:
                sender.note_bounce(text)
                self._journal.wake(sender)
            self.tell(sender, f"{text}. It began: {str(message.content)[:_QUOTED]}", message)

    def take_reply(self, ask_seq: int) -> Message | None:
        """Remove and return the reply that came after its asker had given up, if there is one."""
        for letter in self._table.rows.values():
            if letter.message.reply_to == ask_seq:
                self._table.pop(letter.id)
                return letter.message
        return None

    def tell(self, agent: Agent, text: str, cause: Cause) -> None:
        """Give a model-driven agent bad news, since it would not otherwise find out."""
        if not (agent.runner.conversational and agent.takes_mail):
            return
        notice = Message(text, RUNTIME, metadata={"notice": True}, to_agent_id=agent.id)
        notice.request_id, notice.ask_seq = cause.request_id, cause.ask_seq
        notice.hops = cause.hops + 1
        self._router.post(None, notice)

    def redeliver(self, letter_id: str, to_agent_id: str | None) -> int:
        """Put a dead letter at the end of its recipient's mailbox, or of another agent's."""
        letter = self._table.rows.get(letter_id)
        if letter is None:
            raise unknown_name("dead letter", letter_id, self._table.rows)
        target = to_agent_id or letter.agent_id
        if target != USER:
            check_redeliverable(target, self._directory.get(target).status)
        # Its asker has had an error, so it is now ordinary mail, and any answer will be too.
        metadata = {**letter.message.metadata}
        metadata.pop("wake_agent_ids", None)
        message = dataclasses.replace(
            letter.message, to_agent_id=target, metadata=metadata, ask_seq=0, reply_to=0
        )
        self._table.pop(letter_id)
        self._router.post(None, message)
        return message.seq


def _payload(letter: DeadLetter) -> dict[str, Any]:
    return {**detail_of(letter.message), "id": letter.id, "reason": letter.reason}
