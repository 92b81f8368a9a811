"""Sending: who gets a message is fixed here, at send time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.checks import check_name, check_targets
from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.messages import NO_CALLS, NO_FIELDS, USER, Message
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.contracts.values import copy_value, json_value
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.ids import Ids
from jianmu_core.runtime.engine.mail.backpressure import Backpressure
from jianmu_core.runtime.engine.mail.inbox import Inbox
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.tables import Tables

if TYPE_CHECKING:
    from jianmu_core.runtime.engine.mail.asks import Asks
    from jianmu_core.runtime.engine.mail.dead_letters import DeadLetters


class Router:
    """Checks, numbers and delivers messages, and keeps groups and topics.

    *screens* are the `on_message` methods of middleware.
    """

    _asks: Asks
    _dead_letters: DeadLetters

    def __init__(
        self,
        journal: Journal,
        tables: Tables,
        directory: Directory,
        inbox: Inbox,
        backpressure: Backpressure,
        ids: Ids,
        screens: list[Callable[[Message], Message]],
    ) -> None:
        self._journal, self._tables, self._directory = journal, tables, directory
        self._inbox, self._backpressure = inbox, backpressure
        self._ids, self._screens = ids, screens

    def connect(self, asks: Asks, dead_letters: DeadLetters) -> None:
        """Give it the two parts that both get mail from it and send through it."""
        self._asks, self._dead_letters = asks, dead_letters

    def compose(
        self,
        cause: Agent | None,
        sender_id: str,
        content: Any,
        to_agent_id: str | None,
        group_id: str | None = None,
        topic: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Message:
        """Make a message that is sure to be accepted, or raise. Nothing changes until `post`.

        *content* is in its stored form, as `json_value` gives it.
        """
        if not to_agent_id or group_id or topic:
            check_targets(to_agent_id, group_id, topic)
        elif to_agent_id not in self._directory.loaded and to_agent_id != USER:
            self._directory.check_known(to_agent_id)
        metadata = _checked_metadata(metadata) if metadata else NO_FIELDS
        if sender_id is not (USER if cause is None else cause.id):
            check_name("sender id", sender_id)
        message = Message(content, sender_id, "user", metadata, NO_CALLS, None, NO_FIELDS)
        message.to_agent_id, message.group_id, message.topic = to_agent_id, group_id, topic
        if cause is None:
            message.request_id = self._ids.for_request()
        else:
            message.request_id, message.ask_seq = cause.request_id, cause.ask_seq
            message.hops, message.sender_run = cause.hops + 1, cause.run
        for screen in self._screens:
            message.content, message.metadata = copy_value(message.content), dict(message.metadata)
            screened = screen(message)
            message.content = json_value(screened.content, "The message from middleware")
            message.metadata = _checked_metadata(screened.metadata)
        return message

    def post(self, cause: Agent | None, message: Message, is_ask: bool = False) -> None:
        """Number a composed message, and put it into its recipients' mailboxes."""
        self._journal.number(message)
        if is_ask:
            message.ask_seq = message.seq
        if cause is not None and not cause.sent:
            cause.note_sent()
        target = message.to_agent_id
        if message.reply_to and cause is not None:
            self._asks.answer(cause, message)
        elif not target:
            self._deliver(cause, message, self.audience(message))
        elif target == USER:
            self.deliver_to_user(cause, message)
        elif agent := self._directory.loaded.get(target) or self._directory.find(target):
            self._deliver(cause, message, (agent,))
        else:
            self._dead_letters.record(target, message, "its recipient was killed")

    def members(self, group_id: str | None, topic: str | None) -> Iterable[str]:
        """The ids of the agents in a group, or else on a topic."""
        sets = self._tables.groups if group_id else self._tables.topics
        return sets.members(group_id or topic or "")

    def audience(self, message: Message) -> list[Agent]:
        """The members of the message's group or topic, apart from its sender."""
        members = self.members(message.group_id, message.topic)
        loaded, get, sender_id = self._directory.loaded, self._directory.get, message.sender_id
        return [loaded.get(member) or get(member) for member in members if member != sender_id]

    def full_recipient(self, message: Message) -> Agent | None:
        """A recipient of a composed message whose mailbox is full."""
        if message.to_agent_id == USER:
            return None
        find, target = self._directory.find, message.to_agent_id
        for agent in [find(target)] if target else self.audience(message):
            if agent is not None and len(agent.mailbox.queue) >= self._backpressure.limit:
                return agent
        return None

    def deliver_to_user(self, cause: Agent | None, message: Message) -> None:
        """Append a numbered message to the calling program's mailbox."""
        self._inbox.add(message)
        if cause is not None and len(self._inbox.mailbox.queue) > self._backpressure.limit:
            self._backpressure.overfilled(cause, USER, self._inbox.mailbox)

    def _deliver(self, cause: Agent | None, message: Message, agents: Iterable[Agent]) -> None:
        """Append a numbered message to mailboxes. They see it after the next commit."""
        wake, limit = self._journal.woken.append, self._backpressure.limit
        only = _who_wakes(message) if message.metadata else None
        for agent in agents:
            if agent.ended is not None and not agent.takes_mail:
                reason = f"its recipient has {agent.ended}"
                if agent.ended is AgentStatus.FINISHED:
                    reason += ": its role has trigger='once', not 'always' or 'message'"
                self._dead_letters.record(agent.id, message, reason)
                continue
            wakes = only is None or agent.id in only
            agent.receive(message, wakes)
            if wakes:
                wake(agent)
            if cause is not None and len(agent.mailbox.queue) > limit:
                self._backpressure.overfilled(cause, agent.id, agent.mailbox)

    def set_membership(self, agent: Agent, kind: str, name: str, member: bool) -> None:
        """Join or leave a `"group"` or a `"topic"`."""
        check_name(kind, name)
        is_group = kind == "group"
        if (name in (agent.groups if is_group else agent.topics)) == member:
            return
        sets = self._tables.groups if is_group else self._tables.topics
        (sets.add if member else sets.remove)(name, agent.id)
        agent.set_member(kind, name, member)
        if is_group:
            event_type = "group_joined" if member else "group_left"
            self._journal.emit(event_type, agent, {"group_id": name})
        else:
            event_type = "topic_subscribed" if member else "topic_unsubscribed"
            self._journal.emit(event_type, agent, {"topic": name})


def _checked_metadata(metadata: Any) -> dict[str, Any]:
    checked = json_value(metadata, "The message's metadata")
    if not isinstance(checked, dict) or not isinstance(checked.get("wake_agent_ids") or [], list):
        raise ConfigError("A message's metadata is a dict, and its wake_agent_ids is a list.")
    return checked


def _who_wakes(message: Message) -> Any:
    """The recipients that a message wakes, or None for all of them."""
    listed = message.metadata.get("wake_agent_ids")
    if listed is not None:
        return listed
    suppressed = message.metadata.get("suppress_group_wake") and not message.to_agent_id
    return () if suppressed else None
