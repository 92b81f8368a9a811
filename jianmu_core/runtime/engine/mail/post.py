"""What a tree does with mail: sending it, taking it, and being done with it."""

from __future__ import annotations

import inspect
import time
from typing import Any

from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.values import state_value
from jianmu_core.extensions.parts import Extensions
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.mail.asks import Asks
from jianmu_core.runtime.engine.mail.backpressure import Backpressure
from jianmu_core.runtime.engine.mail.dead_letters import DeadLetters
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.storage.journal import Journal
from jianmu_core.tree.protocols import Match
from jianmu_core.tree.state.values import HISTORY


class Post:
    """Each method runs inside a turn or a recorded call of its agent."""

    def __init__(
        self,
        journal: Journal,
        extensions: Extensions,
        router: Router,
        asks: Asks,
        dead_letters: DeadLetters,
        backpressure: Backpressure,
    ) -> None:
        self._journal, self._defaults = journal, extensions.defaults
        self._router, self._asks = router, asks
        self._dead_letters, self._backpressure = dead_letters, backpressure
        self.offer_answer = asks.offer

    @property
    def visible_seq(self) -> int:
        """The highest `seq` that is committed."""
        return self._journal.visible_seq

    def send(
        self,
        agent: Agent,
        content: Any,
        to_agent_id: str | None,
        group_id: str | None = None,
        topic: str | None = None,
        metadata: dict[str, Any] | None = None,
        sender_id: str | None = None,
    ) -> int:
        """Send *content*, which is in its stored form, and return its `seq`."""
        message = self._router.compose(
            agent, sender_id or agent.id, content, to_agent_id, group_id, topic, metadata
        )
        if agent.owed and to_agent_id and message.sender_id == agent.id:
            message.reply_to = self._asks.owed_to(agent, to_agent_id)
            if agent.runner.unread:
                agent.runner.note_read(message.reply_to)
        self._router.post(agent, message)
        return message.seq

    def reply(self, agent: Agent, request: Message, content: Any) -> int:
        """Answer *request* with *content*, which is in its stored form."""
        message = self._router.compose(agent, agent.id, content, request.sender_id)
        if agent.owed and request.seq in agent.owed:
            message.reply_to = request.seq
        self._router.post(agent, message)
        return message.seq

    def take(self, agent: Agent, match: Match | None = None, after: int = 0) -> Message | None:
        """Take the next committed message with a `seq` above *after* that *match* accepts."""
        mailbox = agent.mailbox
        queue = mailbox.queue
        if not queue or queue[0].seq > self._journal.visible_seq:
            return None
        message = queue.popleft() if match is None else self._pick(agent, match, after)
        if message is None:
            return None
        agent.note_taken(message)
        if not (mailbox.failures and message.seq in mailbox.failures):
            agent.state.committed.remember(message)
            if self._defaults.context_builder is not None:
                self._shape_history(agent, message)
            note = ("message_received", agent.id, time.time(), agent.request_id, agent.run, message)
            self._journal.notes.append(note)
            if message.ask_seq == message.seq:
                agent.owe(message)
        if mailbox.room_waiters:
            self._backpressure.check(mailbox, agent.id)
        return message

    def release(self, agent: Agent, messages: list[Message], why_unread: str | None) -> None:
        """These messages have been handled, unless there is a reason why they were not."""
        if why_unread is not None:
            for message in messages:
                self._dead_letters.bury(agent, message, why_unread)
            return
        if agent.restarts:
            agent.note_handled()
        for message in messages:
            agent.mailbox.forget(message.seq)
            if agent.owed and message.seq in agent.owed:
                self._asks.handled(agent, message.seq)

    def _pick(self, agent: Agent, match: Match, after: int) -> Message | None:
        picked = None
        broken = []
        for message in agent.mailbox.newer_than(after):
            if message.seq > self._journal.visible_seq:
                break
            try:
                if match(message):
                    picked = message
                    break
            except Exception as error:
                broken.append((message, error))
        for message, cause in broken:
            self._report(agent, cause, message.seq)
            agent.mailbox.remove(message.seq)
            reason = f"the match predicate raised {describe_error(cause)}"
            self._dead_letters.bury(agent, message, reason)
        return picked and agent.mailbox.remove(picked.seq)

    def _shape_history(self, agent: Agent, newest: Message) -> None:
        """Let the runtime's context builder shape a plain agent's history."""
        if agent.runner.conversational:
            return
        history = agent.state.committed.read(HISTORY, [])
        try:
            shaped = self._defaults.context_builder.transform(list(history))
            if inspect.iscoroutine(shaped):
                # Taking mail cannot wait, so an async builder shapes only prompts.
                shaped.close()
                return
            shaped = list(shaped)
            # The agent has yet to read the newest, so a builder may change it but not drop it.
            is_rewritten = (
                shaped and not getattr(shaped[-1], "seq", 0) and shaped[-1] not in history
            )
            if not is_rewritten and all(getattr(each, "seq", 0) != newest.seq for each in shaped):
                shaped.append(newest)
            if shaped != history:
                agent.state.committed.set(HISTORY, state_value(shaped, "The shaped history"))
        except Exception as error:
            self._report(agent, error, None)

    def _report(self, agent: Agent, error: Exception, seq: int | None) -> None:
        detail = {"error": describe_error(error), "seq": seq}
        self._journal.emit("mailbox_sync_error", agent, detail)
