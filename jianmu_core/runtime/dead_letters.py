"""Mail that could not be handled: keeping it, telling its sender, and delivering it again."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ConfigError, unknown_name
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import RUNTIME, USER, DeadLetter, Message
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.runtime.events import detail_of

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session

_QUOTED = 200


class DeadLetters:
    """Nothing vanishes: it comes here."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._table = session.tables.dead_letters

    def bury(self, host: Host, message: Message, reason: str) -> None:
        """Make a dead letter of a message that has left the agent's queue or hand."""
        host.mailbox.forget(message.seq)
        if host.owed:
            host.owed.pop(message.seq, None)
        if host.mailbox.room_waiters:
            self._session.room.check(host.mailbox, host.id)
        host.touch()
        self._session.liveness.moved(host.id)
        self.record(host.id, message, reason)

    def record(self, agent_id: str, message: Message, reason: str) -> None:
        """Keep a message that *agent_id* will not handle, and let its sender know."""
        session = self._session
        letter = DeadLetter(session.short_id(), agent_id, message, reason, time.time())
        self._table.put(letter.id, letter)
        note = ("message_dead_letter", agent_id, letter.created_at, message.request_id, 0)
        session.journal.notes.append((*note, (_payload, letter)))
        text = f"The message to agent {agent_id!r} became a dead letter, because {reason}"
        if message.ask_seq == message.seq:
            session.asks.fail(message.seq, Failure("DeadLetterError", text))
        elif not message.reply_to and (sender := session.directory.find(message.sender_id)):
            same_run = sender.running and sender.run == message.sender_run
            if same_run and message.to_agent_id and sender.runner.waits_for_mail:
                sender.runner.bounced = text
                sender.parked_at = -1
                sender.touch()
                session.journal.woken.append(sender)
            self.tell(sender, f"{text}. It began: {str(message.content)[:_QUOTED]}", message)

    def take_reply(self, ask_seq: int) -> Message | None:
        """Remove and return the reply that came after its asker had given up, if there is one."""
        for letter in self._table.rows.values():
            if letter.message.reply_to == ask_seq:
                self._table.pop(letter.id)
                return letter.message
        return None

    def tell(self, host: Host, text: str, cause: Host | Message) -> None:
        """Give a model-driven agent bad news, since it would not otherwise find out."""
        if not (host.runner.conversational and host.takes_mail):
            return
        notice = Message(text, RUNTIME, metadata={"notice": True}, to_agent_id=host.id)
        notice.request_id, notice.ask_seq = cause.request_id, cause.ask_seq
        notice.hops = cause.hops + 1
        self._session.router.post(None, notice)

    def redeliver(self, letter_id: str, to_agent_id: str | None) -> int:
        """Put a dead letter at the end of its recipient's mailbox, or of another agent's."""
        session = self._session
        letter = self._table.rows.get(letter_id)
        if letter is None:
            raise unknown_name("dead letter", letter_id, self._table.rows)
        target = to_agent_id or letter.agent_id
        if target != USER:
            check_redeliverable(target, session.directory.get(target).status)
        # Its asker has had an error, so it is now ordinary mail, and any answer will be too.
        metadata = {**letter.message.metadata}
        metadata.pop("wake_agent_ids", None)
        message = dataclasses.replace(
            letter.message, to_agent_id=target, metadata=metadata, ask_seq=0, reply_to=0
        )
        self._table.pop(letter_id)
        session.router.post(None, message)
        return message.seq


def check_redeliverable(agent_id: str, status: AgentStatus) -> None:
    """Refuse a redelivery that would only make another dead letter."""
    if status in (AgentStatus.FINISHED, AgentStatus.FAILED):
        raise ConfigError(
            f"Agent {agent_id!r} has {status}. Start it again by preempting it, or redeliver to "
            "another agent."
        )


def _payload(letter: DeadLetter) -> dict[str, Any]:
    return {**detail_of(letter.message), "id": letter.id, "reason": letter.reason}
