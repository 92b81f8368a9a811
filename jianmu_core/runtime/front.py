"""`AgentRuntime`: the public front of one session."""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.messages import DeadLetter
from jianmu_core.contracts.models import ModelClient
from jianmu_core.contracts.profiles import AgentProfile, AgentRole, AgentStatus, BudgetSpec
from jianmu_core.contracts.tools import Approval, Tool, ToolProvider
from jianmu_core.contracts.values import copy_value, json_value
from jianmu_core.runtime import stepping
from jianmu_core.runtime.base import RuntimeBase
from jianmu_core.runtime.calls.records import Choice
from jianmu_core.runtime.events import Unsubscribe
from jianmu_core.runtime.explain import Explanation
from jianmu_core.runtime.host import Host
from jianmu_core.runtime.liveness import Activity
from jianmu_core.runtime.session import Session
from jianmu_core.runtime.telemetry import TelemetryHub
from jianmu_core.tree.context import mail_arguments, route_name
from jianmu_core.tree.frame import CURRENT, EffectFrame, Frame
from jianmu_core.tree.nodes import Status
from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, describe, sign_key
from jianmu_core.tree.task_frame import TaskFrame

T = TypeVar("T")


def node_frame(session: Session) -> Frame | None:
    """The frame of the session's node from which this call comes, if it comes from one."""
    frame = CURRENT.get()
    if frame is None or frame.runner is None or type(frame) is EffectFrame:
        return None
    return frame if getattr(frame.runner.agent, "session", None) is session else None


class AgentRuntime(RuntimeBase):
    """Runs the agents of one session. `RuntimeOptions` lists the keyword arguments.

    An awaited call returns once it is committed, and a sync one commits with the next batch.
    Inside a node, calls that act are recorded like those of `ctx`.
    """

    def _act(self, kind: str, target: str, action: Callable[..., T], *args: Any) -> T:
        frame = node_frame(self._session())
        if frame is None:
            return action(*args)
        return frame.once(kind, target, describe(args), action, *args)

    # Roles, tools and models.

    def register_role(self, role: Any, other: Any = None) -> None:
        """Add a role, as `(role)` or `(name, role)`, and release the agents that lacked it."""
        name, role = (role, other) if isinstance(role, str) else (other, role)
        name = self._roles.register(role, name)
        if (session := self._open_session) is not None and session.stopped is None:
            for host in list(session.watch.held):
                if host.profile.role == name:
                    session.lifecycle.unhold(host)

    @property
    def roles(self) -> Mapping[str, AgentRole]:
        """The registered roles, by name."""
        return self._roles.registered

    @property
    def default_model_client(self) -> ModelClient | None:
        """The model of roles that name none."""
        return self._extensions.default_model_client

    @property
    def context_builder(self) -> Any:
        """The context builder that was configured, if any."""
        return self._extensions.context_builder

    @property
    def tool_providers(self) -> list[ToolProvider]:
        """The chain of providers, in which a later tool replaces an earlier namesake."""
        return self._extensions.tool_providers.copy()

    def resolve_model(self, model: Any) -> ModelClient:
        """The client for `"prefix:NAME"` or `{"use": ..., **options}`. Equal ones are shared."""
        return self._extensions.model(model)

    def resolve_context_builder(self, builder: Any) -> Any:
        """A new context builder for a name or `{"use": ..., **options}`."""
        return self._extensions.builder(builder)

    def get_all_tools(self, agent_id: str) -> list[Tool]:
        """The tools that the providers offer an agent now."""
        return self._extensions.tools_for(self.get_profile(agent_id))

    # Agents.

    def spawn(
        self,
        role: str | AgentRole,
        task: Any = None,
        parent_id: str | None = None,
        mode: str = "detached",
        constraints: Any = None,
        *,
        agent_id: str | None = None,
        groups: Iterable[str] = (),
        topics: Iterable[str] = (),
        state: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        call_key: Hashable = None,
    ) -> str:
        """Create an agent and return its id. An `"attached"` one dies with its parent.

        With an *agent_id* that exists, this attaches to that agent, and raises if the role or the
        task differs. In a node, *call_key* stands for the arguments when the node is replayed.
        """
        session = self._session()
        given = (
            role,
            task,
            parent_id,
            mode,
            constraints,
            agent_id,
            groups,
            topics,
            state,
            metadata,
        )
        if (frame := node_frame(session)) is None:
            return session.lifecycle.spawn(None, *given)
        name = role if isinstance(role, str) else getattr(role, "name", "")
        options = {key: value for key, value in enumerate(given[3:]) if value}
        arguments = describe([task, options]) if call_key is None else sign_key(call_key)
        return frame.once(
            "spawn", name, arguments, session.lifecycle.spawn, frame.runner.agent, *given
        )

    def get_host(self, agent_id: str) -> Host:
        """The agent itself, with its `state`, `status`, `runner` and `task`."""
        directory = self._session(reading=True).directory
        host = directory.lent[agent_id] = directory.get(agent_id)
        return host

    def get_profile(self, agent_id: str) -> AgentProfile:
        """An agent's profile. It works inside `build_tree` for the agent being built."""
        directory = (self._open_session or self._session()).directory
        host = directory.loaded.get(agent_id)
        if host is not None:
            return host.profile
        return directory.building.get(agent_id) or directory.get(agent_id).profile

    def list_agents(self) -> list[AgentProfile]:
        """The profile of every agent that has not been killed, oldest first."""
        return self._session(reading=True).directory.profiles()

    def exists(self, agent_id: str) -> bool:
        """Whether there is such an agent. One that was killed no longer exists."""
        return self._session(reading=True).directory.find(agent_id) is not None

    def is_alive(self, agent_id: str) -> bool:
        """Whether the agent exists, and has neither finished nor failed."""
        host = self._session(reading=True).directory.find(agent_id)
        return host is not None and host.takes_mail

    def start_agent(self, agent_id: str) -> None:
        """Let one agent run by itself, although `auto_start` is off."""
        self._act("start", agent_id, self._session().lifecycle.start, agent_id)

    def pause(self, agent_id: str) -> None:
        """Stop ticking an agent. A task in flight stops at its next awaited `ctx` call."""
        self._act("pause", agent_id, self._session().lifecycle.pause, agent_id)

    def resume(self, agent_id: str, *, diverged: Choice | None = None) -> None:
        """Undo a pause, or let a held agent try again.

        For one that has *diverged*, `"recorded"` gives its new call the recorded call's outcome,
        and `"new"` lets the new call run.
        """
        self._act("resume", agent_id, self._session().lifecycle.resume, agent_id, diverged)

    def wake(self, agent_id: str) -> None:
        """Tick an agent or start a run, and let its quiet mail count. It revives no agent."""
        self._act("wake", agent_id, self._session().lifecycle.wake, agent_id)

    def preempt_agent(self, agent_id: str) -> None:
        """Start the agent's run again, with the same mail. It also revives a failed agent."""
        self._act("preempt", agent_id, self._session().lifecycle.preempt, agent_id)

    def kill(self, agent_id: str) -> None:
        """Remove an agent and its attached descendants. Their mail becomes dead letters."""
        self._act("kill", agent_id, self._session().lifecycle.kill, agent_id)

    def kill_async(self, agent_id: str) -> Coroutine[Any, Any, None]:
        """`kill`, and wait until that is committed and the cancelled tasks have ended."""
        self.kill(agent_id)
        return self._killed(self._session())

    async def _killed(self, session: Session) -> None:
        await session.cancelled_tasks()
        await session.journal.flush()

    def set_budget(self, agent_id: str, budget: BudgetSpec | None) -> None:
        """Replace an agent's budget. Agents that it held carry on."""
        self._act("set_budget", agent_id, self._session().lifecycle.set_budget, agent_id, budget)

    # Mail.

    def send_message(
        self,
        sender_id: str,
        content: Any,
        to_agent_id: str | None = None,
        group_id: str | None = None,
        topic: str | None = None,
        metadata: dict[str, Any] | None = None,
        *,
        dedupe_key: str | None = None,
        call_key: Hashable = None,
    ) -> Coroutine[Any, Any, int]:
        """Send to exactly one agent, group or topic. Awaiting it gives the message's `seq`.

        In *metadata*, `suppress_group_wake` delivers a broadcast quietly, and `wake_agent_ids`
        lists the only recipients to wake.
        """
        route = (to_agent_id, group_id, topic)
        session = self._open_session
        if session is None or (frame := node_frame(session)) is None:
            return self._send_from_outside(sender_id, content, route, metadata, dedupe_key)
        host: Any = frame.runner.agent
        content = json_value(content, "The message")

        def send() -> int:
            return session.outside.once(dedupe_key, host.send, content, *route, metadata, sender_id)

        given = mail_arguments(content, metadata, dedupe_key if call_key is None else call_key)
        return self._sent(session, frame, frame.once("send", route_name(*route), given, send))

    async def _send_from_outside(self, *arguments: Any) -> int:
        return await (await self._opened()).outside.send(*arguments)

    async def _sent(self, session: Session, frame: Frame, seq: int) -> int:
        if isinstance(frame, TaskFrame) and not frame.over:
            await session.calls.pass_gate(frame)
        return seq

    def enqueue_internal_message(
        self,
        agent_id: str,
        content: Any,
        *,
        mailbox_source: str | None = None,
        wake: bool = True,
        metadata: Mapping[str, Any] | None = None,
    ) -> int:
        """Put input from this process into a mailbox, without waiting. It may be a `Message`."""
        given = (agent_id, content, mailbox_source, wake, dict(metadata or {}))
        return self._act("enqueue", agent_id, self._session().outside.enqueue, *given)

    def join_group(self, agent_id: str, group_id: str) -> None:
        """Make an agent receive what is sent to a group from now on."""
        self._set_membership(agent_id, "group", group_id, True)

    def leave_group(self, agent_id: str, group_id: str) -> None:
        """Take an agent out of a group. It keeps what was already sent."""
        self._set_membership(agent_id, "group", group_id, False)

    def subscribe_topic(self, agent_id: str, topic: str) -> None:
        """Make an agent receive what is published on a topic from now on."""
        self._set_membership(agent_id, "topic", topic, True)

    def unsubscribe_topic(self, agent_id: str, topic: str) -> None:
        """End a subscription. The agent keeps what was already published."""
        self._set_membership(agent_id, "topic", topic, False)

    def _set_membership(self, agent_id: str, kind: str, name: str, member: bool) -> None:
        session = self._session()

        def change() -> None:
            session.router.set_membership(session.directory.get(agent_id), kind, name, member)

        self._act("join" if member else "leave", f"{kind} {name}", change)

    # Decisions and repairs.

    async def flush(self) -> None:
        """Return once everything so far is committed."""
        await (await self._opened()).journal.flush()

    async def _committed(self) -> Session:
        """The session, for a read that must show nothing uncommitted."""
        if self._open_session is None or self._open_session.stopped is None:
            await self.flush()
        return self._session(reading=True)

    async def _decide(self, kind: str, target: str, *args: Any) -> Any:
        session = await self._opened()
        part = session.dead_letters if kind == "redeliver" else session.approvals
        result = self._act(kind, target, getattr(part, kind), target, *args)
        await session.journal.flush()
        return result

    async def dead_letters(self) -> list[DeadLetter]:
        """The mail that could not be handled, oldest first."""
        letters = (await self._committed()).tables.dead_letters.rows.values()
        return [
            DeadLetter(
                each.id, each.agent_id, copy_value(each.message), each.reason, each.created_at
            )
            for each in letters
        ]

    async def redeliver(self, letter_id: str, to_agent_id: str | None = None) -> int:
        """Deliver a dead letter again, to its recipient or to another agent."""
        return int(await self._decide("redeliver", letter_id, to_agent_id))

    async def approvals(self) -> list[Approval]:
        """The calls that wait for a decision, oldest first."""
        waiting = (await self._committed()).tables.approvals.rows.values()
        return [
            Approval(a.id, a.agent_id, a.name, copy_value(a.arguments), a.reason, a.created_at)
            for a in waiting
        ]

    async def approve(self, approval_id: str) -> None:
        """Let a waiting call run. One whose outcome is unknown runs again."""
        await self._decide("approve", approval_id)

    async def deny(self, approval_id: str, reason: str = "") -> None:
        """Make a waiting call raise `ApprovalDeniedError`."""
        await self._decide("deny", approval_id, reason)

    async def resolve(self, approval_id: str, result: Any = None) -> None:
        """Make a waiting call return *result*, without running it."""
        await self._decide("resolve", approval_id, result)

    async def explain(self) -> Explanation:
        """Say who waits at which node for what."""
        session = await self._committed()
        directory = session.directory
        if session.stopped is None:
            # Only building an agent shows whether today's code can continue it.
            for record in directory.records():
                needs_code = record["status"] not in (AgentStatus.FINISHED, AgentStatus.FAILED)
                if needs_code and (record.get("running") or not self._roles.find(record["role"])):
                    directory.find(record["id"])
        return Explanation.of(directory.records(), session.tables.approvals.rows)

    # Stepping by hand.

    async def step_agent(self, agent_id: str) -> Status:
        """Tick one agent, and return its root's status. Between runs, with no mail, it rests."""
        session = await self._opened()
        status = await stepping.step_one(session, session.directory.get(agent_id))
        await stepping.settle(session)
        return status

    async def step_agent_with_actions(self, agent_id: str) -> tuple[Status, dict[str, Any]]:
        """`step_agent`, and the values that this tick left in the state's action fields."""
        session = await self._opened()
        host = session.directory.get(agent_id)
        host.state.reset_actions()
        status = await stepping.step_one(session, host)
        actions = host.state.actions()
        await stepping.settle(session)
        return status, actions

    async def step_all(self) -> dict[str, Status]:
        """Tick every agent once, oldest first."""
        return await stepping.step_concurrently(await self._opened(), None)

    async def step_all_concurrent(self, max_concurrency: int | None = None) -> dict[str, Status]:
        """Tick every agent once, with the tasks of at most *max_concurrency* in flight."""
        return await stepping.step_concurrently(await self._opened(), max_concurrency)

    async def run_until_idle(self, max_steps: int = 200) -> dict[str, Any]:
        """Step in rounds until idle. Gives `idle`, `exhausted`, `steps` and `statuses`."""
        return await stepping.until_idle(await self._opened(), max_steps)

    def is_idle(self) -> bool:
        """Whether nothing is runnable, in flight or on a timer."""
        scheduler = self._session(reading=True).scheduler
        return not (scheduler.is_busy() or scheduler.timers.by_agent)

    def next_work_at(self) -> float | None:
        """0 if there is work now, or else the Unix time of the next timer, or None.

        It raises if the session has stopped, as it does when its ownership is lost.
        """
        return self._session().scheduler.quiet_until()

    # Events.

    def activity(self) -> Activity:
        """Which requests still have work, and how much mail waits. Idle agents cost it nothing."""
        return self._session(reading=True).liveness.activity()

    @property
    def session_uid(self) -> str | None:
        """What tells the session from others of its name. None if Jianmu 0.1.0 began it."""
        return (self._open_session or self._session()).journal.uid

    @property
    def times_closed(self) -> int:
        """How often the session had been closed when this runtime opened it. A crash is not one."""
        return self._session(reading=True).journal.times_closed

    def emit(self, event: AgentEvent) -> None:
        """Publish an event of your own. From a node, it goes out when that step is committed."""
        event.payload = {**event.payload, "session_id": self.session_id, "agent_id": event.agent_id}
        event.created_at = event.created_at or time.time()
        session = self._open_session
        if session is None or (frame := node_frame(session)) is None:
            self.event_bus.emit(event)
        else:
            # A payload often holds a time or a measure, and nothing acts on it.
            publish = (session.journal.after_commit, self.event_bus.emit, event)
            frame.once("emit", event.event_type, NO_ARGUMENTS, *publish)

    def subscribe_events(self, callback: Callable[[AgentEvent], Any]) -> Unsubscribe:
        """Call *callback* with every event, until the returned function is called."""
        return self.event_bus.subscribe(callback)

    def subscribe_observability(
        self,
        callback: Callable[[AgentEvent], Any],
        runtime_events: bool = True,
        trace_events: bool = False,
    ) -> Unsubscribe:
        """Subscribe to this runtime's events, those of the default `TelemetryHub`, or both."""
        ends = [self.event_bus.subscribe(callback)] if runtime_events else []
        if trace_events:
            ends.append(TelemetryHub.follow_default(callback))

        def unsubscribe() -> None:
            for end in ends:
                end()

        return unsubscribe
