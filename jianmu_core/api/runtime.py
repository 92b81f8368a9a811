"""`AgentRuntime`: the public front of one session."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self, Unpack

from jianmu_core.api.checkpoints import Checkpoints
from jianmu_core.api.host import HostView
from jianmu_core.api.owner import Owner
from jianmu_core.api.session import Session
from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.explain import Explanation, Wait
from jianmu_core.contracts.messages import DeadLetter
from jianmu_core.contracts.models import ModelClient
from jianmu_core.contracts.profiles import (
    AgentProfile,
    AgentRole,
    AgentStatus,
    BudgetSpec,
    SpawnMode,
    checked_budget,
)
from jianmu_core.contracts.stores import MessageStore
from jianmu_core.contracts.tools import Approval, Tool, ToolProvider
from jianmu_core.contracts.values import copy_value, json_value
from jianmu_core.extensions.options import GivenRoles, Options, RuntimeOptions
from jianmu_core.extensions.parts import Extensions
from jianmu_core.extensions.roles import Roles
from jianmu_core.extensions.telemetry import TelemetryHub, traces_of_calls
from jianmu_core.runtime.outside.liveness import Activity
from jianmu_core.storage import snapshots
from jianmu_core.storage.events import InMemoryEventBus, Unsubscribe, bridge_to
from jianmu_core.tree.context import mail_arguments, route_name
from jianmu_core.tree.frame import Frame
from jianmu_core.tree.nodes import Status
from jianmu_core.tree.protocols import Pending
from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, describe, sign_key
from jianmu_core.tree.runtime_view import AgentHost, Choice
from jianmu_core.tree.task_frame import TaskFrame


class AgentRuntime:
    """Runs the agents of one session. `RuntimeOptions` documents the keyword arguments.

    An awaited call returns once it is committed, and a sync one commits with the next batch.
    Inside a node, calls that act are recorded like those of `ctx`.
    """

    def __init__(self, roles: GivenRoles | None = None, **options: Unpack[Options]) -> None:
        self.options = RuntimeOptions.of({"roles": roles or (), **options})
        self.session_id = self.options.session_id
        self.event_bus = InMemoryEventBus(session_id=self.session_id)
        extensions = self._extensions = Extensions(self, self.options)
        self._roles = Roles(self.options.roles, extensions.plugins.collect("jianmu_roles"))
        self._owner = Owner(self.options, extensions, self._roles, self.event_bus)
        self._checkpoints = Checkpoints(self.options, extensions)
        extensions.collect()
        self._roles.check_setup(self, started=False)
        # Opened now, so that a wrong URL raises here.
        _ = self.store
        for sink in extensions.sinks:
            self.event_bus.subscribe(sink.handle)
        if self.options.runtime_event_bus is not None:
            self.event_bus.subscribe(bridge_to(self.options.runtime_event_bus))

    # Opening, closing and snapshots.

    @property
    def store(self) -> MessageStore:
        """The store, which `connect` can share."""
        return self._owner.store

    async def initialize_async(self) -> None:
        """Open the session, resuming it if it exists, and start the tool providers."""
        await self._owner.open()

    async def close_async(self) -> None:
        """Let effects in flight end, commit, and give the session up. Its work can be resumed."""
        await self._owner.close()

    async def __aenter__(self) -> Self:
        await self.initialize_async()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    async def save_snapshot(self, thread_id: str | None = None) -> dict[str, Any]:
        """Export the session as JSON data, and give that to the checkpointer if there is one."""
        journal = (await self._owner.opened()).journal
        journal.changed()
        await journal.flush()
        snapshot = snapshots.export(self.session_id, self.store.reader(self.session_id).scan(""))
        await self._checkpoints.save(thread_id, snapshot)
        return snapshot

    async def restore_snapshot(self, thread_id: str | dict[str, Any] | None = None) -> None:
        """Replace the session with a snapshot: one that is given, or a thread's newest.

        Nothing is replaced until every agent in the snapshot has been built.
        """
        given = (
            thread_id if isinstance(thread_id, dict) else await self._checkpoints.newest(thread_id)
        )
        records = snapshots.records_of(given)
        if not self._owner.is_initialized:
            await self._owner.opened()
        # A caller that gave up half-way would leave the old session closed, and no new one open.
        await asyncio.shield(self._owner.replace(records))

    def check_stored(self, *, replay: bool = True) -> list[Wait]:
        """Which of the session's stored agents today's roles would hold, and why.

        With *replay*, each node that was interrupted is run through its record of calls, and no
        call acts. That blocks for up to 10 s, and a node that needs longer is listed as
        `unchecked`. It only reads the store, so it is safe while another process runs the session.
        """
        return self._owner.held_in(self.store.reader(self.session_id), replay)

    # Roles, tools and models.

    def register_role(self, role: Any, other: Any = None) -> None:
        """Add a role, as `(role)` or `(name, role)`, and release the agents that lacked it."""
        name, role = (role, other) if isinstance(role, str) else (other, role)
        name = self._roles.register(role, name)
        if (session := self._owner.current) is not None and session.lifetime.stopped is None:
            session.lifecycle.unhold_where(lambda held: held.profile.role == name)

    @property
    def roles(self) -> Mapping[str, AgentRole]:
        """The registered roles, by name."""
        return self._roles.registered

    @property
    def default_model_client(self) -> ModelClient | None:
        """The model of roles that name none."""
        return self._extensions.defaults.model_client

    @property
    def context_builder(self) -> Any:
        """The context builder that was configured, if any."""
        return self._extensions.defaults.context_builder

    @property
    def tool_providers(self) -> list[ToolProvider]:
        """The chain of providers, in which a later tool replaces an earlier namesake."""
        return self._extensions.tool_providers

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
        mode: SpawnMode = "detached",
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
        session = self._owner.session()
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
        if (frame := session.calling_frame()) is None:
            return session.spawner.spawn(None, *given)
        name = role if isinstance(role, str) else getattr(role, "name", "")
        others = describe(given[4:]) if any(given[4:]) else None
        arguments = sign_key(call_key) or [describe(task), mode, others]
        return frame.once(
            "spawn", name, arguments, session.spawner.spawn, frame.runner.agent, *given
        )

    def get_host(self, agent_id: str) -> AgentHost:
        """A view of the agent, with its `state`, `status`, `runner` and `task`."""
        session = self._owner.session(reading=True)
        return HostView(session.directory.lend(agent_id), session)

    def get_profile(self, agent_id: str) -> AgentProfile:
        """An agent's profile. It works inside `build_tree` for the agent being built."""
        session = self._owner.current or self._owner.session()
        if (agent := session.directory.loaded.get(agent_id)) is not None:
            return agent.profile
        return session.builder.building.get(agent_id) or session.directory.get(agent_id).profile

    def list_agents(self) -> list[AgentProfile]:
        """The profile of every agent that has not been killed, oldest first."""
        return self._owner.session(reading=True).directory.profiles()

    def exists(self, agent_id: str) -> bool:
        """Whether there is such an agent. One that was killed no longer exists."""
        return self._owner.session(reading=True).directory.find(agent_id) is not None

    def is_alive(self, agent_id: str) -> bool:
        """Whether the agent exists, and has neither finished nor failed."""
        agent = self._owner.session(reading=True).directory.find(agent_id)
        return agent is not None and agent.takes_mail

    def start_agent(self, agent_id: str) -> None:
        """Let one agent run by itself, although `auto_start` is off."""
        self._owner.perform("start_agent", agent_id=agent_id)

    def pause(self, agent_id: str) -> None:
        """Stop ticking an agent. A task in flight stops at its next awaited `ctx` call."""
        self._owner.perform("pause", agent_id=agent_id)

    def resume(self, agent_id: str, *, diverged: Choice | None = None) -> None:
        """Undo a pause, or let a held agent try again.

        For one that has *diverged*, `"recorded"` gives its new call the recorded call's outcome,
        and `"new"` lets the new call run.
        """
        self._owner.perform("resume", agent_id=agent_id, diverged=diverged)

    def wake(self, agent_id: str) -> None:
        """Tick an agent or start a run, and let its quiet mail count. It revives no agent."""
        self._owner.perform("wake", agent_id=agent_id)

    def preempt_agent(self, agent_id: str) -> None:
        """Start the agent's run again, with the same mail. It also revives a failed agent."""
        self._owner.perform("preempt", agent_id=agent_id)

    def kill(self, agent_id: str) -> None:
        """Remove an agent and its attached descendants. Their mail becomes dead letters."""
        self._owner.perform("kill", agent_id=agent_id)

    def kill_async(self, agent_id: str) -> Pending[None]:
        """`kill`, and wait until that is committed and the cancelled tasks have ended."""
        self.kill(agent_id)
        return _after_cancelled_tasks(self._owner.session())

    def set_budget(self, agent_id: str, budget: BudgetSpec | Mapping[str, Any] | None) -> None:
        """Replace an agent's budget. Agents that it held carry on."""
        self._owner.perform("set_budget", agent_id=agent_id, budget=checked_budget(budget))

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
    ) -> Pending[int]:
        """Send to exactly one agent, group or topic. Awaiting it gives the message's `seq`.

        In *metadata*, `suppress_group_wake` delivers a broadcast quietly, and `wake_agent_ids`
        lists the only recipients to wake.
        """
        route = (to_agent_id, group_id, topic)
        session = self._owner.current
        if session is None or (frame := session.calling_frame()) is None:
            return self._send_from_outside(sender_id, content, route, metadata, dedupe_key)
        content = json_value(content, "The message")
        given = mail_arguments(content, metadata, dedupe_key if call_key is None else call_key)
        send = (session.post.send, frame.runner.agent, content, *route, metadata, sender_id)
        seq = frame.once("send", route_name(*route), given, session.mail.once, dedupe_key, *send)
        return _after_the_gate(session, frame, seq)

    async def _send_from_outside(self, *arguments: Any) -> int:
        return await (await self._owner.opened()).mail.send(*arguments)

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
        given = {"source": mailbox_source, "wake": wake, "metadata": dict(metadata or {})}
        return int(self._owner.perform("enqueue", agent_id=agent_id, content=content, **given))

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
        session = self._owner.session()
        change = (session.operations.set_membership, agent_id, kind, name, member)
        if (frame := session.calling_frame()) is None:
            session.operations.set_membership(agent_id, kind, name, member)
        else:
            frame.once("join" if member else "leave", f"{kind} {name}", agent_id, *change)

    # Decisions and repairs.

    async def flush(self) -> None:
        """Return once everything so far is committed."""
        await (await self._owner.opened()).journal.flush()

    async def dead_letters(self) -> list[DeadLetter]:
        """The mail that could not be handled, oldest first."""
        letters = (await self._owner.committed()).tables.dead_letters.rows.values()
        return [dataclasses.replace(each, message=copy_value(each.message)) for each in letters]

    async def redeliver(self, letter_id: str, to_agent_id: str | None = None) -> int:
        """Deliver a dead letter again, to its recipient or to another agent."""
        return int(
            await self._owner.perform_and_commit(
                "redeliver", letter_id=letter_id, to_agent_id=to_agent_id
            )
        )

    async def approvals(self) -> list[Approval]:
        """The calls that wait for a decision, oldest first."""
        waiting = (await self._owner.committed()).tables.approvals.rows.values()
        return [dataclasses.replace(each, arguments=copy_value(each.arguments)) for each in waiting]

    async def approve(self, approval_id: str) -> None:
        """Let a waiting call run. One whose outcome is unknown runs again."""
        await self._owner.perform_and_commit("approve", approval_id=approval_id)

    async def deny(self, approval_id: str, reason: str = "") -> None:
        """Make a waiting call raise `ApprovalDeniedError`."""
        await self._owner.perform_and_commit("deny", approval_id=approval_id, reason=reason)

    async def resolve(self, approval_id: str, result: Any = None) -> None:
        """Make a waiting call return *result*, without running it."""
        await self._owner.perform_and_commit("resolve", approval_id=approval_id, result=result)

    async def explain(self) -> Explanation:
        """Say who waits at which node for what."""
        session = await self._owner.committed()
        directory = session.directory
        if session.lifetime.stopped is None:
            # Only building an agent shows whether today's code can continue it.
            for record in directory.records():
                needs_code = record["status"] not in (AgentStatus.FINISHED, AgentStatus.FAILED)
                if needs_code and (record.get("running") or not self._roles.find(record["role"])):
                    directory.find(record["id"])
        return Explanation.of(directory.records(), session.tables.approvals.rows)

    # Stepping by hand.

    async def step_agent(self, agent_id: str) -> Status:
        """Tick one agent, and return its root's status. Between runs, with no mail, it rests."""
        session = await self._owner.opened()
        status = await session.stepping.step(session.directory.get(agent_id))
        await session.stepping.settle()
        return status

    async def step_agent_with_actions(self, agent_id: str) -> tuple[Status, dict[str, Any]]:
        """`step_agent`, and the values that this tick left in the state's action fields."""
        session = await self._owner.opened()
        agent = session.directory.get(agent_id)
        agent.state.reset_actions()
        status = await session.stepping.step(agent)
        actions = agent.state.actions()
        await session.stepping.settle()
        return status, actions

    async def step_all(self) -> dict[str, Status]:
        """Tick every agent once, oldest first."""
        return await (await self._owner.opened()).stepping.step_all(None)

    async def step_all_concurrent(self, max_concurrency: int | None = None) -> dict[str, Status]:
        """Tick every agent once, with the tasks of at most *max_concurrency* in flight."""
        return await (await self._owner.opened()).stepping.step_all(max_concurrency)

    async def run_until_idle(self, max_steps: int = 200) -> dict[str, Any]:
        """Step in rounds until idle. Gives `idle`, `exhausted`, `steps` and `statuses`."""
        stepping = (await self._owner.opened()).stepping
        return await stepping.step_until_idle(max_steps, not self.options.auto_start)

    def is_idle(self) -> bool:
        """Whether nothing is runnable, in flight or on a timer."""
        scheduler = self._owner.session(reading=True).scheduler
        return not (scheduler.is_busy() or scheduler.timers.by_agent)

    def next_work_at(self) -> float | None:
        """0 if there is work now, or else the Unix time of the next timer, or None.

        It raises if the session has stopped, as it does when its ownership is lost.
        """
        return self._owner.session().scheduler.quiet_until()

    # Events.

    def activity(self) -> Activity:
        """Which requests still have work, and how much mail waits. Idle agents cost it nothing."""
        return self._owner.session(reading=True).liveness.activity()

    @property
    def session_uid(self) -> str | None:
        """What tells the session from others of its name. None if Jianmu 0.1.0 began it."""
        return (self._owner.current or self._owner.session()).journal.uid

    @property
    def times_closed(self) -> int:
        """How often the session had been closed when this runtime opened it. A crash is not one."""
        return self._owner.session(reading=True).journal.times_closed

    def emit(self, event: AgentEvent) -> None:
        """Publish an event of your own. From a node, it goes out when that step is committed."""
        event.payload = {**event.payload, "session_id": self.session_id, "agent_id": event.agent_id}
        event.created_at = event.created_at or time.time()
        session = self._owner.current
        if session is None or (frame := session.calling_frame()) is None:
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
        """Subscribe to this runtime's events, to trace events, or to both.

        Trace events are those of the default `TelemetryHub`, and one for each model and tool call.
        """
        ends = [self.event_bus.subscribe(callback)] if runtime_events else []
        if trace_events:
            ends.append(TelemetryHub.follow_default(callback))
            ends.append(self.event_bus.subscribe(traces_of_calls(callback)))

        def unsubscribe() -> None:
            for end in ends:
                end()

        return unsubscribe


async def _after_the_gate(session: Session, frame: Frame, seq: int) -> int:
    """A node that awaits its send waits for room, if that overfilled a mailbox."""
    if isinstance(frame, TaskFrame) and not frame.over:
        await session.scheduler.tasks.pass_gate(frame)
    return seq


async def _after_cancelled_tasks(session: Session) -> None:
    await session.wait_for_cancelled_tasks()
    await session.journal.flush()
