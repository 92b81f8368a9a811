"""Sending: who gets a message is fixed here, at send time."""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.messages import NO_CALLS, NO_FIELDS, USER, Message
from jianmu_core.contracts.profiles import AgentStatus
from jianmu_core.contracts.values import MAX_VALUE_SIZE, copy_value, json_value, state_value
from jianmu_core.runtime.options import check_name
from jianmu_core.tree.agent import Match
from jianmu_core.tree.values import HISTORY

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.session import Session


class Router:
    """Checks, numbers and delivers messages, and keeps groups and topics."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._journal = session.journal
        self._directory = session.directory
        self._limit = session.options.mailbox_limit
        self._screens = session.extensions.overriding("on_message")

    def compose(
        self,
        cause: Host | None,
        sender_id: str,
        content: Any,
        to_agent_id: str | None,
        group_id: str | None,
        topic: str | None,
        metadata: dict[str, Any] | None,
        is_stored_form: bool = False,
    ) -> Message:
        """Make a message that is sure to be accepted, or raise. Nothing changes until `post`."""
        if not to_agent_id or group_id or topic:
            check_targets(to_agent_id, group_id, topic)
        elif to_agent_id not in self._directory.loaded and to_agent_id != USER:
            self._directory.check_known(to_agent_id)
        if not is_stored_form and (type(content) is not str or len(content) > MAX_VALUE_SIZE):
            content = json_value(content, "The message")
        metadata = _checked_metadata(metadata) if metadata else NO_FIELDS
        if sender_id is not (USER if cause is None else cause.id):
            check_name("sender id", sender_id)
        request_id: str | None
        if cause is None:
            request_id, hops, ask_seq, run = self._session.new_request_id(), 0, 0, 0
        else:
            request_id, hops, ask_seq, run = (
                cause.request_id,
                cause.hops + 1,
                cause.ask_seq,
                cause.run,
            )
        message = Message(
            content, sender_id, "user", metadata, NO_CALLS, None, NO_FIELDS, 0,
            to_agent_id, group_id, topic, request_id, hops, ask_seq, run, 0,
        )  # fmt: skip
        for screen in self._screens:
            message.content, message.metadata = copy_value(message.content), dict(message.metadata)
            screened = screen(message)
            message.content = json_value(screened.content, "The message from middleware")
            message.metadata = _checked_metadata(screened.metadata)
        return message

    def post(self, cause: Host | None, message: Message, is_ask: bool = False) -> None:
        """Number a composed message, and put it into its recipients' mailboxes."""
        journal = self._journal
        journal.seq = message.seq = journal.seq + 1
        if is_ask:
            message.ask_seq = message.seq
        journal.notes.append(
            (
                "message_sent",
                message.sender_id,
                time.time(),
                message.request_id,
                message.sender_run,
                message,
            )
        )
        if not journal.pending:
            journal.changed()
        if cause is not None:
            cause.sent = True
        target = message.to_agent_id
        if message.reply_to and cause is not None:
            self._session.asks.answer(cause, message)
        elif not target:
            self.deliver(cause, message, self.audience(message))
        elif target == USER:
            self._session.inbox.deliver(cause, message)
        elif host := self._directory.loaded.get(target) or self._directory.find(target):
            self.deliver(cause, message, (host,))
        else:
            self._session.dead_letters.record(target, message, "its recipient was killed")

    def audience(self, message: Message) -> list[Host]:
        """The members of the message's group or topic, apart from its sender."""
        tables = self._session.tables
        if message.group_id:
            members = tables.groups.members(message.group_id)
        else:
            members = tables.topics.members(message.topic or "")
        loaded, get, sender_id = self._directory.loaded, self._directory.get, message.sender_id
        return [loaded.get(member) or get(member) for member in members if member != sender_id]

    def deliver(self, cause: Host | None, message: Message, hosts: Iterable[Host]) -> None:
        """Append a numbered message to mailboxes. They see it after the next commit."""
        changed, woken = self._journal.hosts, self._journal.woken
        only = _who_wakes(message) if message.metadata else None
        for host in hosts:
            if host.ended is not None and not host.takes_mail:
                reason = f"its recipient has {host.ended}"
                if host.ended is AgentStatus.FINISHED:
                    reason += ": its role has trigger='once', not 'always' or 'message'"
                self._session.dead_letters.record(host.id, message, reason)
                continue
            mailbox = host.mailbox
            mailbox.add(message)
            changed[host] = None
            if only is None or host.id in only:
                mailbox.wake_seq = message.seq
                woken.append(host)
            if len(mailbox.queue) > self._limit and cause is not None:
                self._session.room.overfilled(cause, host.id, mailbox)

    def pick(self, host: Host, match: Match, after: int) -> Message | None:
        """Remove and return the first committed message above *after* that *match* accepts."""
        picked = None
        broken = []
        for message in host.mailbox.newer_than(after):
            if message.seq > self._journal.visible_seq:
                break
            try:
                if match(message):
                    picked = message
                    break
            except Exception as error:
                broken.append((message, error))
        for message, cause in broken:
            self._sync_error(host, cause, message.seq)
            host.mailbox.remove(message.seq)
            reason = f"the match predicate raised {describe_error(cause)}"
            self._session.dead_letters.bury(host, message, reason)
        return picked and host.mailbox.remove(picked.seq)

    def shape_history(self, host: Host) -> None:
        """Let the runtime's context builder shape a plain agent's older history."""
        older = host.state.committed.read(HISTORY, None)
        if not older or host.runner.conversational:
            return
        try:
            shaped = self._session.extensions.context_builder.transform(list(older))
            if inspect.iscoroutine(shaped):
                # Taking mail cannot wait, so an async builder shapes only prompts.
                shaped.close()
            elif shaped != older:
                host.state.committed.set(HISTORY, state_value(list(shaped), "The shaped history"))
        except Exception as error:
            self._sync_error(host, error, None)

    def _sync_error(self, host: Host, error: Exception, seq: int | None) -> None:
        self._journal.emit("mailbox_sync_error", host, {"error": describe_error(error), "seq": seq})

    def set_membership(self, host: Host, kind: str, name: str, member: bool) -> None:
        """Join or leave a `"group"` or a `"topic"`."""
        check_name(kind, name)
        is_group = kind == "group"
        names = host.groups if is_group else host.topics
        if (name in names) == member:
            return
        sets = self._session.tables.groups if is_group else self._session.tables.topics
        (sets.add if member else sets.remove)(name, host.id)
        names = names or set()
        names ^= {name}
        if is_group:
            host.groups = names
            self._journal.emit("group_joined" if member else "group_left", host, {"group_id": name})
        else:
            host.topics = names
            event_type = "topic_subscribed" if member else "topic_unsubscribed"
            self._journal.emit(event_type, host, {"topic": name})
        host.touch_profile()


def check_targets(to_agent_id: str | None, group_id: str | None, topic: str | None) -> None:
    """Refuse a message that has no target, or several."""
    given = {"to_agent_id": to_agent_id, "group_id": group_id, "topic": topic}
    named = [f"{name}={value!r}" for name, value in given.items() if value]
    if len(named) != 1:
        raise ConfigError(
            "A message needs exactly one of to_agent_id, group_id and topic, and this one has "
            f"{' and '.join(named) or 'none'}."
        )
    check_name("recipient", to_agent_id or group_id or topic)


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
