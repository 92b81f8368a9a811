"""Requests and replies. A reply goes straight to the waiting call, never through a mailbox."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.codec import message_from_json, message_to_json
from jianmu_core.contracts.errors import AskCycleError, ConfigError
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import USER, Message
from jianmu_core.contracts.values import json_value
from jianmu_core.tree.replay.call import DONE, STARTED, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.host import Host
    from jianmu_core.runtime.liveness import Live
    from jianmu_core.runtime.session import Session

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


def outcome_to_json(outcome: Outcome) -> dict[str, Any]:
    """The stored form of a reply or an error."""
    if isinstance(outcome, Message):
        return {"reply": message_to_json(outcome)}
    return {"error": list(outcome)}


def outcome_from_json(data: dict[str, Any]) -> Outcome:
    """The reverse of `outcome_to_json`."""
    return message_from_json(data["reply"]) if "reply" in data else Failure(*data["error"])


def timed_out(target_id: str) -> Failure:
    """The error of an ask whose time is up."""
    return Failure("AskTimeoutError", f"The ask to agent {target_id!r} timed out with no reply.")


class Asks:
    """The open asks of one session, by the `seq` of their request."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._journal = session.journal
        self._inside: dict[int, tuple[Host, Call]] = {}
        self.outside: dict[int, OutsideAsk] = {}
        self.answering: dict[Host, None] = {}
        """Conversational agents that owe a reply once the work that they caused is done."""
        self._seq_at_opening = session.journal.seq

    # The asker's side, for agents.

    def start(self, frame: TaskFrame, call: Call, content: Any, timeout: float | None) -> None:
        """Send the request of a call. *content* is in its stored form."""
        session, target = self._session, call.target
        host: Any = frame.runner.agent
        if target == USER:
            raise ConfigError(
                "The calling program cannot be asked. Send to it, or use an approval."
            )
        deadline = None if timeout is None else time.time() + timeout
        if call.was_acted_on:
            self._wait_again(host, call, deadline)
            return
        message = session.router.compose(host, host.id, content, target, None, None, None, True)
        asked = session.directory.loaded.get(target)
        if asked is host or (asked is not None and (asked.asking or asked.crowded)):
            if cycle := session.room.path(target, host.id, asks_only=True):
                names = " -> ".join(map(repr, (host.id, *cycle)))
                raise AskCycleError(f"This ask would close a cycle, and wait for ever: {names}.")
            session.room.break_cycles(host.id, target)
        call.start(self._journal.seq + 1, deadline=deadline)
        self.track(host, call)
        session.router.post(host, message, is_ask=True)

    def _wait_again(self, host: Host, call: Call, deadline: float | None) -> None:
        """Retry an ask that timed out after it was taken. Its reply may have come since."""
        session, seq = self._session, call.token
        call.start(seq, deadline=deadline)
        self.track(host, call)
        target = session.directory.find(call.target)
        if (reply := session.dead_letters.take_reply(seq)) is not None:
            self._settle(seq, reply)
        elif target is None or seq not in (target.owed or ()):
            text = f"Agent {call.target!r} took the request, and was done with it with no reply."
            self._settle(seq, Failure("NoReplyError", text))

    def note_unsafe_act(self, host: Host) -> None:
        """The agent does what must not be repeated, so the asks that it serves must not be."""
        for seq in host.owed or ():
            asker, call = self._inside.get(seq, (None, None))
            if asker is not None and call is not None and not call.was_acted_on:
                call.note_acted_on()
                self.note_unsafe_act(asker)

    def track(self, host: Host, call: Call) -> None:
        """Note that a call waits for a reply."""
        self._inside[call.token] = (host, call)
        if call.cancelled:
            return
        if host.asking is None:
            host.asking = {}
        host.asking[call.token] = call.target

    async def wait(self, frame: TaskFrame, call: Call) -> None:
        """Return once the call has its reply or its error, and that is committed."""
        session = self._session
        # With other tasks about, their calls belong in the same commit.
        if call.state == STARTED and not frame.is_concurrent:
            session.scheduler.hurry()
        if call.state == STARTED:
            self.track(self._inside[call.token][0], call)
            timer = None
            if (deadline := call.deadline) is not None:
                session.scheduler.add_deadline(frame, deadline)
                timer = asyncio.get_running_loop().call_later(
                    deadline - time.time(), self.give_up, call.token, timed_out(call.target)
                )
            try:
                await session.scheduler.park(frame, call.wait_list())
            finally:
                if timer is not None and deadline is not None:
                    timer.cancel()
                    session.scheduler.remove_deadline(frame, deadline)
        elif call.state == DONE and call.value.seq > self._journal.visible_seq:
            await self._journal.flush()
        await session.calls.pass_gate(frame)

    def stop_waiting(self, call: Call) -> None:
        """Its node has cancelled an ask. If that was taken, a retry may yet want the reply."""
        if call.state != STARTED:
            return
        (self._inside[call.token][0].asking or {}).pop(call.token, None)
        target = self._session.directory.find(call.target)
        if target is not None and target.mailbox.is_untaken(call.token):
            self.give_up(call.token, timed_out(call.target))
            call.reopen(began=False)

    def give_up(self, seq: int, failure: Failure) -> None:
        """End an ask from the asker's side. If it has not been taken, it never will be."""
        session = self._session
        if session.stopped is not None:
            return
        if seq in self._inside:
            target_id = self._inside[seq][1].target
        elif seq in self.outside:
            target_id = self.outside[seq].target_id
        else:
            return
        target = session.directory.find(target_id)
        if seq in self._inside and target is not None and seq in (target.owed or ()):
            self._inside[seq][1].note_acted_on()
        self._settle(seq, failure)
        if target is not None and (request := target.mailbox.remove(seq)) is not None:
            session.dead_letters.bury(target, request, "its asker gave up")

    # The answering side.

    def owed_to(self, host: Host, asker_id: str) -> int:
        """The ask that a direct message from *host* to *asker_id* answers, or 0."""
        served = self._served(host)
        for seq, owed in (host.owed or {}).items():
            if owed.asker_id == asker_id and (seq in served or owed.follows in served):
                return seq
        return 0

    def _served(self, host: Host) -> set[int]:
        return {message.ask_seq for message in host.in_hand()} - {0}

    def answer(self, host: Host, reply: Message) -> None:
        """Pass a posted reply to whoever waits for it."""
        if host.owed:
            host.owed.pop(reply.reply_to, None)
        asker_id = reply.to_agent_id or ""
        if self._settle(reply.reply_to, reply):
            return
        if asker_id == USER and reply.reply_to <= self._seq_at_opening:
            # The program that asked has gone, and the one that resumed its work can `receive`.
            self._session.inbox.deliver(host, reply)
        else:
            self._session.dead_letters.record(asker_id, reply, "its asker gave up")

    def fail(self, seq: int, failure: Failure) -> None:
        """End an ask from the answering side."""
        self._settle(seq, failure)

    def handled(self, host: Host, seq: int) -> None:
        """The agent is done with an ask that it has not answered."""
        if host.runner.conversational:
            self.answering[host] = None
        else:
            self._no_reply(host, seq)

    def _no_reply(self, host: Host, seq: int) -> None:
        (host.owed or {}).pop(seq)
        why = f", and {host.error.text}" if host.error else ""
        text = f"Agent {host.id!r} was done with the request and had not replied{why}."
        self._settle(seq, Failure("NoReplyError", text))

    def drop_owed(self, host: Host, reason: str) -> None:
        """The agent will never give the answers that it still owes."""
        owed, host.owed = host.owed or {}, None
        self.answering.pop(host, None)
        for seq in owed:
            text = f"The request to agent {host.id!r} got no reply, because {reason}"
            self._settle(seq, Failure("NoReplyError", text))

    def offer(self, host: Host, content: Any) -> None:
        """Keep *content* as the answer so far to each ask that the current run serves."""
        content = json_value(content, "The answer")
        served = self._served(host)
        for seq, owed in (host.owed or {}).items():
            if seq in served or owed.follows in served:
                owed.answer, owed.follows = content, host.ask_seq
                self.answering[host] = None
        host.touch()

    def answer_quiet(self, live: Live) -> bool:
        """Send the kept answer to each ask whose work is all done, and say whether any was."""
        seq_before = self._journal.seq
        for host in list(self.answering):
            for seq, owed in list((host.owed or {}).items()):
                if ("ask", seq) in live or (owed.follows and ("ask", owed.follows) in live):
                    continue
                if owed.answer is not None:
                    self._send_answer(host, seq, owed.asker_id, owed.answer)
                elif all(each.seq != seq for each in (*host.in_hand(), *host.mailbox.queue)):
                    self._no_reply(host, seq)
                    host.touch()
            if not host.owed:
                del self.answering[host]
        return self._journal.seq != seq_before

    def _send_answer(self, host: Host, seq: int, asker_id: str, answer: Any) -> None:
        router = self._session.router
        host.touch()
        try:
            reply = router.compose(host, host.id, answer, asker_id, None, None, None)
        except Exception as error:
            (host.owed or {}).pop(seq)
            self._settle(seq, Failure.of(error))
            return
        reply.reply_to = seq
        if seq in self.outside:
            reply.request_id = self.outside[seq].request_id
        router.post(host, reply)

    def _settle(self, seq: int, outcome: Outcome) -> bool:
        """Record how an ask ended, and say whether anyone was waiting."""
        session = self._session
        if seq in self._inside:
            asker, call = self._inside.pop(seq)
            (asker.asking or {}).pop(seq, None)
            if isinstance(outcome, Failure):
                call.fail(outcome)
            else:
                call.succeed(outcome)
                self._journal.emit("message_received", asker, outcome)
            self._journal.after_commit(session.scheduler.wake_all, call.wait_list())
            return True
        ask = self.outside.pop(seq, None)
        outcomes = session.tables.outcomes
        kept = ask.kept if ask else outcomes.rows.get(str(seq), "") is None
        if kept:
            outcomes.put(str(seq), outcome_to_json(outcome))
        if ask is None:
            return kept
        if not (ask.waiters or kept) and type(outcome) is Message:
            # Its caller was told of a stall or a hold, which has since been cleared.
            session.inbox.deliver(None, outcome)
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
            self._session.dead_letters.record(USER, outcome, "its asker gave up")
