"""`connect`: using a session from a process that does not own it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, Self, TypeVar

from jianmu_core.contracts.codec import dumps, from_json, to_json
from jianmu_core.contracts.errors import WaitTimeoutError, unknown_name
from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.ids import new_id
from jianmu_core.contracts.messages import DeadLetter, Message
from jianmu_core.contracts.models import Usage
from jianmu_core.contracts.profiles import AgentProfile, BudgetSpec
from jianmu_core.contracts.stores import COMMAND_PREFIX, MessageStore
from jianmu_core.contracts.tools import Approval
from jianmu_core.contracts.values import json_value, state_value
from jianmu_core.plugins import open_store
from jianmu_core.reading import AgentInfo, NodeInfo, SessionView
from jianmu_core.runtime import snapshots
from jianmu_core.runtime.asks import timed_out
from jianmu_core.runtime.calls.records import Choice
from jianmu_core.runtime.eventlog import read_events
from jianmu_core.runtime.events import is_reply_to_user, reply_event
from jianmu_core.runtime.explain import Explanation
from jianmu_core.runtime.jobs import RunResult
from jianmu_core.runtime.options import check_name, check_seconds
from jianmu_core.runtime.router import check_targets
from jianmu_core.tree.state import StateManager

T = TypeVar("T")

_FIRST_POLL = 0.002
_SLOWEST_POLL = 0.1
_WARN_AFTER = 5.0

_command_numbers = itertools.count()

logger = logging.getLogger("jianmu")


def connect(store: str | MessageStore, session_id: str = "default") -> Client:
    """Reach a session wherever it runs, or while nobody runs it. Use it with `async with`."""
    return Client(store, session_id)


async def _polls() -> AsyncIterator[float]:
    """Yield the time waited so far, at growing intervals."""
    delay, started = _FIRST_POLL, time.monotonic()
    while True:
        yield time.monotonic() - started
        await asyncio.sleep(delay)
        delay = min(delay * 1.5, _SLOWEST_POLL)


class Client:
    """Reads what is committed, and queues commands for the session's owner.

    If the session has an owner, a command returns once the owner has committed it, and raises
    its error. If not, it returns once it is queued, and the next owner applies it. `ask`,
    `stream` and `run` wait for an owner.
    """

    def __init__(self, store: str | MessageStore, session_id: str = "default") -> None:
        self.session_id = check_name("session id", session_id)
        self._receiving: list[asyncio.Future[str]] = []
        self._owns_store = isinstance(store, str)
        self.store = open_store(store) if isinstance(store, str) else store

    async def close(self) -> None:
        """Close the store, if it was given as a URL."""
        if self._owns_store:
            await self._call(self.store.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.to_thread(function, *args) if self.store.remote else function(*args)

    async def _read(self, read: Callable[..., T], *args: Any) -> T:
        return await self._call(
            lambda: read(SessionView(self.store.reader(self.session_id), self.session_id), *args)
        )

    # Reading.

    async def is_owned(self) -> bool:
        """Whether a living runtime has the session open."""
        return await self._call(self.store.is_owned, self.session_id)

    async def agents(self) -> list[AgentInfo]:
        """Every agent with its status, mail and spend, oldest first."""
        return await self._read(SessionView.agents)

    async def agent(self, agent_id: str) -> AgentInfo:
        """One agent with its status, mail and spend."""
        return await self._read(SessionView.agent, agent_id)

    async def list_agents(self) -> list[AgentProfile]:
        """Every agent's profile, oldest first."""
        return [info.profile for info in await self.agents()]

    async def tree(self, agent_id: str) -> NodeInfo:
        """An agent's tree, with each node's status."""
        return await self._read(SessionView.tree, agent_id)

    async def state(self, agent_id: str) -> dict[str, Any]:
        """An agent's state."""
        return await self._read(SessionView.state, agent_id)

    async def history(self, agent_id: str, last: int | None = None) -> list[Message]:
        """The mail that an agent has taken, and for a model-driven one its whole transcript."""
        return await self._read(SessionView.history, agent_id, last)

    async def streaming(self) -> dict[str, str]:
        """The text so far of each agent's model call in flight, a few times a second."""
        return await self._read(SessionView.streaming) if await self.is_owned() else {}

    async def usage(self, agent_id: str) -> Usage:
        """What an agent and its descendants have spent."""
        return (await self.agent(agent_id)).usage

    async def approvals(self) -> list[Approval]:
        """The calls that wait for a decision, oldest first."""
        return list((await self._read(SessionView.approvals)).values())

    async def dead_letters(self) -> list[DeadLetter]:
        """The mail that could not be handled, oldest first."""
        return list((await self._read(SessionView.dead_letters)).values())

    async def explain(self) -> Explanation:
        """Say who waits at which node for what."""
        return await self._read(SessionView.explain, await self.is_owned())

    async def queued(self) -> list[tuple[str, dict[str, Any]]]:
        """The name and arguments of each command that no owner has applied, oldest first."""
        return await self._read(SessionView.queued)

    async def unfinished(self) -> list[str]:
        """The agents that `run` or `start` began, and whose work goes on."""
        return await self._read(SessionView.unfinished)

    async def events(self, after: int | None = None, limit: int = 1000) -> list[AgentEvent]:
        """Logged events whose `payload["number"]` is above *after*, or else the newest ones."""
        return await self._read(
            lambda view: read_events(view.records, self.session_id, after, limit)
        )

    async def follow(self, after: int | None = None) -> AsyncIterator[AgentEvent]:
        """Yield the logged events above *after*, or from now on, for as long as it is iterated."""
        last = await self._last_event() if after is None else after
        while True:
            async for _ in _polls():
                if events := await self.events(last):
                    break
            for event in events:
                yield event
            last = events[-1].payload["number"]

    async def _last_event(self) -> int:
        newest = await self.events(limit=1)
        return int(newest[0].payload["number"]) if newest else 0

    async def snapshot(self) -> dict[str, Any]:
        """Export the session, as `save_snapshot` does."""
        return await self._read(
            lambda view: snapshots.export(self.session_id, view.records.scan(""))
        )

    # Commands.

    async def _enqueue(self, name: str, **arguments: Any) -> str:
        command_id = f"{time.time_ns():020}-{next(_command_numbers):09}-{new_id()[:8]}"
        command = dumps([name, to_json(state_value(arguments, f"The {name} command"))])
        await self._call(self.store.enqueue, self.session_id, COMMAND_PREFIX + command_id, command)
        return command_id

    async def _result(self, command_id: str, wait_for_owner: bool) -> Any:
        warned = False
        async for waited in _polls():
            owned = await self.is_owned()
            if (result := await self._read(SessionView.row, "result", command_id)) is not None:
                if "error" in result:
                    raise Failure(*result["error"]).error()
                return from_json(result["value"])
            if not (owned or wait_for_owner):
                break
            if not (owned or warned) and waited > _WARN_AFTER:
                warned = True
                logger.warning("Waiting for a process to open session %r.", self.session_id)
        return None

    async def _command(self, name: str, **arguments: Any) -> Any:
        return await self._result(await self._enqueue(name, **arguments), wait_for_owner=False)

    async def _on_agent(self, name: str, agent_id: str, **arguments: Any) -> None:
        await self._read(SessionView.check_recipient, agent_id)
        await self._command(name, agent_id=agent_id, **arguments)

    async def spawn(
        self, role: str, task: Any = None, *, agent_id: str | None = None, **options: Any
    ) -> str:
        """Create an agent, with the options of `AgentRuntime.spawn`, and return its id."""
        agent_id = agent_id or new_id()
        await self._command("spawn", role=role, task=task, agent_id=agent_id, **options)
        return agent_id

    async def start(
        self, role: str, task: Any = None, *, agent_id: str | None = None, **options: Any
    ) -> str:
        """Begin a job as `run` does, and return its agent's id without waiting for it."""
        agent_id = agent_id or new_id()
        await self._command("start", role=role, task=task, agent_id=agent_id, **options)
        return agent_id

    async def run(
        self, role: str, task: Any = None, *, agent_id: str | None = None, **options: Any
    ) -> RunResult:
        """Begin a job, or attach to *agent_id*, and wait for all the work that it causes."""
        agent_id = agent_id or new_id()
        command_id = await self._enqueue("run", role=role, task=task, agent_id=agent_id, **options)
        last_words = await self._result(command_id, wait_for_owner=True)
        state, usage = last_words or (await self.state(agent_id), await self.usage(agent_id))
        return RunResult(agent_id, StateManager(initial=state), usage)

    async def send(
        self,
        content: Any,
        *,
        to_agent_id: str | None = None,
        group_id: str | None = None,
        topic: str | None = None,
        metadata: dict[str, Any] | None = None,
        dedupe_key: str | None = None,
    ) -> int | None:
        """Send to one agent, group or topic. Gives the `seq`, or None if it is only queued."""
        check_targets(to_agent_id, group_id, topic)
        if to_agent_id:
            await self._read(SessionView.check_recipient, to_agent_id)
        seq: int | None = await self._command(
            "send",
            content=json_value(content, "The message"),
            route=(to_agent_id, group_id, topic),
            metadata=metadata,
            dedupe_key=new_id() if dedupe_key is None else dedupe_key,
        )
        return seq

    async def ask(
        self,
        content: Any,
        *,
        to_agent_id: str,
        timeout: float | None = None,
        dedupe_key: str | None = None,
    ) -> Message:
        """Send a request, and return its reply. The request outlives a time-out."""
        check_seconds("timeout", timeout)
        await self._read(SessionView.check_recipient, to_agent_id)
        command_id = await self._enqueue(
            "ask",
            content=json_value(content, "The message"),
            to_agent_id=to_agent_id,
            dedupe_key=new_id() if dedupe_key is None else dedupe_key,
        )
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                reply: Message = await self._result(command_id, wait_for_owner=True)
                return reply
        raise timed_out(to_agent_id).error()

    async def stream(
        self,
        content: Any,
        *,
        to_agent_id: str,
        timeout: float | None = None,
        dedupe_key: str | None = None,
    ) -> AsyncIterator[AgentEvent]:
        """`ask`, as the logged events of that request. The last is its reply's `message_sent`."""
        key = new_id() if dedupe_key is None else dedupe_key
        last = await self._last_event()
        asking = asyncio.create_task(
            self.ask(content, to_agent_id=to_agent_id, timeout=timeout, dedupe_key=key)
        )
        try:
            async for _ in _polls():
                ended = asking.done()
                request = await self._read(SessionView.row, "dedupe", f"ask {key}")
                while request is not None and (events := await self.events(last)):
                    last = events[-1].payload["number"]
                    for event in events:
                        if event.payload["request_id"] == request[1] and not is_reply_to_user(
                            event
                        ):
                            yield event
                    if len(events) < 1000:
                        break
                if ended:
                    break
            yield reply_event(asking.result(), self.session_id)
        finally:
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)

    async def receive(self, timeout: float | None = None) -> Message:
        """Take the next message that an agent sent to `"user"`. It needs an owner."""
        async for waited in _polls():
            ready = await self._read(SessionView.has_mail_for_user) and await self.is_owned()
            if ready and not self._receiving:
                self._receiving.append(asyncio.ensure_future(self._enqueue("receive")))
            if self._receiving:
                # A caller who is cancelled leaves its command, and so its message, to the next.
                queued = self._receiving.pop()
                try:
                    message = await self._result(await asyncio.shield(queued), wait_for_owner=True)
                except asyncio.CancelledError:
                    self._receiving.append(queued)
                    raise
                if message is not None:
                    return message  # type: ignore[no-any-return]
            if timeout is not None and waited >= timeout:
                break
        raise WaitTimeoutError(f"No message came within {timeout} s.")

    async def pause(self, agent_id: str) -> None:
        """Stop ticking an agent."""
        await self._on_agent("pause", agent_id)

    async def resume(self, agent_id: str, *, diverged: Choice | None = None) -> None:
        """Undo a pause, or let a held agent try again, as `AgentRuntime.resume` does."""
        choice = {} if diverged is None else {"diverged": diverged}
        await self._on_agent("resume", agent_id, **choice)

    async def wake(self, agent_id: str) -> None:
        """Tick an agent or start a run, and let its quiet mail count."""
        await self._on_agent("wake", agent_id)

    async def preempt_agent(self, agent_id: str) -> None:
        """Start an agent's run again, with the same mail."""
        await self._on_agent("preempt", agent_id)

    async def kill(self, agent_id: str) -> None:
        """Remove an agent and its attached descendants."""
        await self._on_agent("kill", agent_id)

    async def set_budget(self, agent_id: str, budget: BudgetSpec | None) -> None:
        """Replace an agent's budget."""
        await self._on_agent("set_budget", agent_id, budget=budget)

    async def _decide(self, name: str, approval_id: str, **arguments: Any) -> None:
        if approval_id not in (waiting := await self._read(SessionView.approvals)):
            raise unknown_name("waiting approval", approval_id, waiting)
        await self._command(name, approval_id=approval_id, **arguments)

    async def approve(self, approval_id: str) -> None:
        """Let a waiting call run. One whose outcome is unknown runs again."""
        await self._decide("approve", approval_id)

    async def deny(self, approval_id: str, reason: str = "") -> None:
        """Make a waiting call raise `ApprovalDeniedError`."""
        await self._decide("deny", approval_id, reason=reason)

    async def resolve(self, approval_id: str, result: Any = None) -> None:
        """Make a waiting call return *result*, without running it."""
        await self._decide("resolve", approval_id, result=result)

    async def redeliver(self, letter_id: str, to_agent_id: str | None = None) -> None:
        """Deliver a dead letter again, to its recipient or to another agent."""
        await self._read(SessionView.check_redelivery, letter_id, to_agent_id)
        await self._command("redeliver", letter_id=letter_id, to_agent_id=to_agent_id)
