"""Requests and replies. A reply goes straight to whoever waits for it, never through a mailbox."""

from __future__ import annotations

import asyncio
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from jianmu_core.contracts.codec import message_from_json, message_to_json
from jianmu_core.contracts.errors import AskCycleError, ConfigError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import USER, Message
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.mail.backpressure import Backpressure
from jianmu_core.runtime.engine.mail.dead_letters import DeadLetters
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.runtime.engine.tasks import Tasks
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.storage.tables import Table
from jianmu_core.tree.replay.call import STARTED, Call

Outcome = Message | Failure


@dataclass(slots=True)
class OutsideAsk:
    """An open ask of the calling program."""

    target_id: str
    request_id: str | None
    kept: bool
    """It has a `dedupe_key`, so its outcome is stored and it outlives its callers."""
    waiters: list[tuple[asyncio.Future[Any], bool]] = field(default_factory=list)
    """Each caller's future, and whether that caller has a time-out."""

    def drop_waiters(self, told: list[asyncio.Future[Any]]) -> None:
        """These callers have been given an error, and wait no more."""
        self.waiters = [each for each in self.waiters if each[0] not in told]


def outcome_from_json(data: dict[str, Any]) -> Outcome:
    """The reply or the error that is stored for an ask with a `dedupe_key`."""
    return message_from_json(data["reply"]) if "reply" in data else Failure(*data["error"])


def _outcome_to_json(outcome: Outcome) -> dict[str, Any]:
    if isinstance(outcome, Message):
        return {"reply": message_to_json(outcome)}
    return {"error": list(outcome)}


def timed_out(target_id: str) -> Failure:
    """The error of an ask whose time is up."""
    return Failure("AskTimeoutError", f"The ask to agent {target_id!r} timed out with no reply.")


class Asks:
    """The open asks of one session, by the `seq` of their request."""

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        outcomes: Table[Any],
        directory: Directory,
        tasks: Tasks,
        router: Router,
        dead_letters: DeadLetters,
        backpressure: Backpressure,
    ) -> None:
        self._journal, self._lifetime, self._outcomes = journal, lifetime, outcomes
        self._directory, self._tasks, self._router = directory, tasks, router
        self._dead_letters, self._backpressure = dead_letters, backpressure
        self._inside: dict[int, tuple[Agent, Call]] = {}
        self.outside: dict[int, OutsideAsk] = {}
        self.answering: dict[Agent, None] = {}
        """Conversational agents that owe a reply once the work that they caused is done."""
        self._seq_at_opening = journal.seq

    # The asker's side.

    def send(self, agent: Agent, call: Call, content: Any, deadline: float | None) -> None:
        """Send the request of an agent's call. *content* is in its stored form."""
        if (target := call.target) == USER:
            raise ConfigError(
                "The calling program cannot be asked. Send to it, or use an approval."
            )
        if call.was_acted_on:
            self._wait_again(agent, call, deadline)
            return
        message = self._router.compose(agent, agent.id, content, target)
        asked = self._directory.loaded.get(target)
        if asked is agent or (asked is not None and (asked.asking or asked.waits_for_room)):
            if cycle := self._backpressure.path(target, agent.id, asks_only=True):
                names = " -> ".join(map(repr, (agent.id, *cycle)))
                raise AskCycleError(f"This ask would close a cycle, and wait for ever: {names}.")
            self._backpressure.break_cycles(agent.id, target)
        # Posting may settle it at once, so the call must be known by its number before that.
        call.start(self._journal.seq + 1, deadline=deadline)
        self.track(agent, call)
        self._router.post(agent, message, is_ask=True)

    def _wait_again(self, agent: Agent, call: Call, deadline: float | None) -> None:
        """Retry an ask that timed out after it was taken. Its reply may have come since."""
        call.start(seq := call.token, deadline=deadline)
        self.track(agent, call)
        target = self._directory.find(call.target)
        if (reply := self._dead_letters.take_reply(seq)) is not None:
            self.settle(seq, reply)
        elif target is None or seq not in (target.owed or ()):
            text = f"Agent {call.target!r} took the request, and was done with it with no reply."
            self.settle(seq, Failure("NoReplyError", text))

    def note_unsafe_act(self, agent: Agent) -> None:
        """The agent does what must not be repeated, so the asks that it serves must not be."""
        for asker, call in (self._inside[seq] for seq in agent.owed or () if seq in self._inside):
            if not call.was_acted_on:
                call.note_acted_on()
                self.note_unsafe_act(asker)

    def open_outside(self, seq: int, ask: OutsideAsk) -> OutsideAsk:
        """Note an ask of the calling program, and give the one that is open under *seq*."""
        return self.outside.setdefault(seq, ask)

    def track(self, agent: Agent, call: Call) -> None:
        """Note that a call wants a reply."""
        self._inside[call.token] = (agent, call)
        if not call.cancelled:
            agent.start_asking(call.token, call.target)

    def stop_waiting(self, call: Call) -> None:
        """Its node has cancelled an ask. If that was taken, a retry may yet want the reply."""
        if call.state != STARTED:
            return
        self._inside[call.token][0].stop_asking(call.token)
        target = self._directory.find(call.target)
        if target is not None and target.mailbox.is_untaken(call.token):
            self.give_up(call.token, timed_out(call.target))
            call.reopen(began=False)

    def give_up(self, seq: int, failure: Failure) -> None:
        """End an ask from the asker's side. If it has not been taken, it never will be."""
        if self._lifetime.stopped is not None:
            return
        if seq in self._inside:
            target_id = self._inside[seq][1].target
        elif seq in self.outside:
            target_id = self.outside[seq].target_id
        else:
            return
        target = self._directory.find(target_id)
        if seq in self._inside and target is not None and seq in (target.owed or ()):
            self._inside[seq][1].note_acted_on()
        self.settle(seq, failure)
        if target is not None and (request := target.mailbox.remove(seq)) is not None:
            self._dead_letters.bury(target, request, "its asker gave up")

    # The answering side.

    def owed_to(self, agent: Agent, asker_id: str) -> int:
        """The ask that a direct message from *agent* to *asker_id* answers, or 0."""
        owed = agent.owed or {}
        return next((seq for seq in _served(agent) if owed[seq].asker_id == asker_id), 0)

    def answer(self, agent: Agent, reply: Message) -> None:
        """Pass a posted reply to whoever waits for it."""
        agent.settle_debt(reply.reply_to)
        asker_id = reply.to_agent_id or ""
        if self.settle(reply.reply_to, reply):
            return
        if asker_id == USER and reply.reply_to <= self._seq_at_opening:
            # The program that asked has gone, and the one that resumed its work can `receive`.
            self._router.deliver_to_user(agent, reply)
        else:
            self._dead_letters.record(asker_id, reply, "its asker gave up")

    def handled(self, agent: Agent, seq: int) -> None:
        """The agent is done with an ask that it has not answered."""
        if agent.runner.conversational:
            self.answer_when_done(agent)
        else:
            self._no_reply(agent, seq)

    def answer_when_done(self, agent: Agent) -> None:
        """The agent's answers are sent once the work that each ask caused is done."""
        self.answering[agent] = None

    def _no_reply(self, agent: Agent, seq: int) -> None:
        agent.settle_debt(seq)
        why = f", and {agent.error.text}" if agent.error else ""
        text = f"Agent {agent.id!r} was done with the request and had not replied{why}."
        self.settle(seq, Failure("NoReplyError", text))

    def drop_owed(self, agent: Agent, reason: str) -> None:
        """The agent will never give the answers that it still owes."""
        self.answering.pop(agent, None)
        for seq in list(agent.owed or ()):
            agent.settle_debt(seq)
            text = f"The request to agent {agent.id!r} got no reply, because {reason}"
            self.settle(seq, Failure("NoReplyError", text))

    def offer(self, agent: Agent, content: Any) -> None:
        """Keep *content* as the answer so far to each ask that the current run serves."""
        for seq in _served(agent):
            agent.offer(seq, content)
            self.answer_when_done(agent)

    def send_due_answers(self, live: Container[Any]) -> bool:
        """Send the kept answer to each ask with no *live* work, and say whether any was sent."""
        seq_before = self._journal.seq
        for agent in list(self.answering):
            for seq, owed in list((agent.owed or {}).items()):
                if ("ask", seq) in live or (owed.follows and ("ask", owed.follows) in live):
                    continue
                if owed.answer is not None:
                    self._send_answer(agent, seq, owed.asker_id, owed.answer)
                elif all(each.seq != seq for each in (*agent.in_hand(), *agent.mailbox.queue)):
                    self._no_reply(agent, seq)
            if not agent.owed:
                del self.answering[agent]
        return self._journal.seq != seq_before

    def _send_answer(self, agent: Agent, seq: int, asker_id: str, answer: Any) -> None:
        try:
            reply = self._router.compose(agent, agent.id, answer, asker_id)
        except Exception as error:
            agent.settle_debt(seq)
            self.settle(seq, Failure.of(error))
            return
        reply.reply_to = seq
        if seq in self.outside:
            reply.request_id = self.outside[seq].request_id
        self._router.post(agent, reply)

    def settle(self, seq: int, outcome: Outcome) -> bool:
        """Record how an ask ended, and say whether anyone was waiting."""
        if seq in self._inside:
            asker, call = self._inside.pop(seq)
            asker.stop_asking(seq)
            if isinstance(outcome, Failure):
                call.fail(outcome)
            else:
                call.succeed(outcome)
                self._journal.emit("message_received", asker, outcome)
            self._tasks.wake_after_commit(call.wait_list())
            return True
        ask = self.outside.pop(seq, None)
        kept = ask.kept if ask else self._outcomes.rows.get(str(seq), "") is None
        if kept:
            self._outcomes.put(str(seq), _outcome_to_json(outcome))
        if ask is None:
            return kept
        if not (ask.waiters or kept) and type(outcome) is Message:
            # Its caller was told of a stall or a hold, which has since been cleared.
            self._router.deliver_to_user(None, outcome)
        self._journal.after_commit(self._hand_over, (ask, outcome, bool(ask.waiters)))
        return True

    def _hand_over(self, settled: tuple[OutsideAsk, Outcome, bool]) -> None:
        ask, outcome, was_awaited = settled
        unclaimed = was_awaited and not ask.kept and type(outcome) is Message
        for future, _ in ask.waiters:
            if not future.done():
                future.set_result(outcome)
                unclaimed = False
        if unclaimed and isinstance(outcome, Message):
            self._dead_letters.record(USER, outcome, "its asker gave up")


def _served(agent: Agent) -> list[int]:
    """The asks that the agent owes a reply to, and that its mail in hand is for."""
    if not agent.owed:
        return []
    in_hand = {message.ask_seq for message in agent.in_hand()} - {0}
    return [seq for seq, owed in agent.owed.items() if seq in in_hand or owed.follows in in_hand]
