"""Spawning, pausing, waking, preempting and killing."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ConfigError, SetupError, unknown_name
from jianmu_core.contracts.failures import Failure
from jianmu_core.contracts.messages import RUNTIME, USER
from jianmu_core.contracts.profiles import (
    AgentProfile,
    AgentRole,
    AgentStatus,
    BudgetSpec,
    Constraints,
)
from jianmu_core.contracts.values import json_value
from jianmu_core.runtime.host import Host
from jianmu_core.runtime.options import check_name
from jianmu_core.tree.frame import CURRENT
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.calls.records import Choice
    from jianmu_core.runtime.session import Session

_MODES = ("detached", "attached")


class Lifecycle:
    """Each method is one step: it changes all that it must, or raises and changes nothing."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._journal = session.journal
        self._directory = session.directory
        self._finished: deque[str] = deque()
        self._screens = session.extensions.overriding("on_spawn")

    def spawn(
        self,
        cause: Host | None,
        role: str | AgentRole,
        task: Any = None,
        parent_id: str | None = None,
        mode: str = "detached",
        constraints: Any = None,
        agent_id: str | None = None,
        groups: Iterable[str] = (),
        topics: Iterable[str] = (),
        state: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Create an agent, or attach to the one that has *agent_id*."""
        session, directory, journal = self._session, self._directory, self._journal
        role_name, role = session.roles.resolve(role)
        if mode not in _MODES:
            raise unknown_name("spawn mode", mode, _MODES)
        parent = None if parent_id is None else directory.get(parent_id)
        if agent_id is not None and check_name("agent id", agent_id) in (USER, RUNTIME):
            raise ConfigError(f"The agent id {agent_id!r} is reserved.")
        profile = AgentProfile(agent_id or session.options.id_factory(), role_name, parent_id)
        if task is not None:
            profile.task = json_value(task, "The task")
        if metadata:
            profile.metadata = json_value(dict(metadata), "The agent's metadata")
        own = getattr(role, "constraints", None)
        if constraints is not None or own is not None or (parent and parent.profile.metadata):
            _constrain(profile, constraints, own, parent)
        for screen in self._screens:
            screened = screen(profile)
            profile.task = json_value(screened.task, "The task from middleware")
            profile.metadata = json_value(screened.metadata, "The metadata from middleware")
        if agent_id is not None and (existing := directory.find(agent_id)) is not None:
            _check_same(existing.profile, profile)
            return agent_id
        memberships = _memberships(groups, topics) if groups or topics else ()

        host = Host(session, profile, journal.next_number())
        host.anonymous = agent_id is None
        host.state = directory.new_state(profile)
        directory.build(host, role)
        if state:
            host.state.initialize(state)
        if cause is None:
            # A generated id is unique already, and sharing it saves memory in every agent.
            host.request_id = session.new_request_id(None if agent_id else host.id)
        else:
            host.request_id, host.hops, host.ask_seq = cause.request_id, cause.hops, cause.ask_seq
        directory.loaded[host.id] = host
        journal.agent_count += 1
        journal.hosts[host] = None
        if parent is not None and mode == "attached":
            host.attached_to = parent.id
            session.tables.children.add(parent.id, host.id)
        if agent_id is not None:
            session.tables.killed.pop(agent_id)
        spawner_id, spawner_run = (None, None) if cause is None else (cause.id, cause.run)
        journal.emit("agent_created", host, (_created, profile, mode, spawner_id, spawner_run))
        for kind, name in memberships:
            session.router.set_membership(host, kind, name, True)
        if host.trigger != "message":
            host.start_due = True
            journal.woken.append(host)
        return host.id

    def start(self, agent_id: str) -> None:
        """Put an agent into automatic mode."""
        host = self._directory.get(agent_id)
        host.auto_mode = host.started_by_hand = True
        self._session.scheduler.due_by_hand.pop(host, None)
        host.refresh_gate()

    def pause(self, agent_id: str) -> None:
        """Stop ticking an agent. A task in flight stops at its next awaited `ctx` call."""
        host = self._directory.get(agent_id)
        if not host.paused:
            host.paused = True
            self._session.scheduler.clear_timer(host)
            self._journal.emit("agent_paused", host)
            host.refresh_gate()

    def resume(self, agent_id: str, diverged: Choice | None = None) -> None:
        """Undo a pause, and let a held agent try again."""
        host = self._directory.get(agent_id)
        if diverged is not None:
            self._session.records.mend(host, diverged)
        if host.ended is AgentStatus.HELD:
            self.unhold(host)
        if host.paused:
            host.paused = False
            if host.retry_at is not None:
                self._session.scheduler.set_timer(host, host.retry_at)
            self._journal.emit("agent_resumed", host)
            host.refresh_gate()
            self._wake(host, start=False)

    def unhold(self, host: Host) -> None:
        """Let a held agent continue, if its tree can now be built."""
        problem = None if host.frozen is None else self._directory.rebuild(host)
        if problem is None:
            host.parked_at = -1
            self._session.supervisor.release(host)
        else:
            self._session.supervisor.hold(host, Failure("SetupError", problem))

    def wake(self, agent_id: str) -> None:
        """Tick an agent or start a run, and let its quiet mail count."""
        self._wake(self._directory.get(agent_id), start=True)

    def _wake(self, host: Host, start: bool) -> None:
        if host.ended is not None:
            return
        if host.mailbox.queue:
            host.mailbox.wake_seq = host.mailbox.queue[-1].seq
        elif start and not host.running and host.trigger != "message":
            host.start_due = True
        host.parked_at = -1
        host.runner.state_changed = True
        self._journal.emit("agent_wake", host)
        host.touch()
        if host.is_due:
            self._journal.woken.append(host)

    def preempt(self, agent_id: str) -> None:
        """Abandon the current run and start a new one, which gets the same mail."""
        host = self._directory.get(agent_id)
        if self._deferred([agent_id], self.preempt):
            return
        if host.frozen is not None:
            self._discard_position(host)
        self._session.supervisor.start_over(host)
        if host.ended is AgentStatus.STOPPED:
            return
        host.outcome = None
        self._journal.emit("agent_preempted", host)
        self._session.supervisor.release(host)

    def _discard_position(self, host: Host) -> None:
        role = self._session.roles.find(host.profile.role)
        if role is None:
            raise SetupError(f"Agent {host.id!r} needs its role {host.profile.role!r} registered.")
        old = host.runner
        self._directory.build(host, role)
        old.reset()
        host.runner.dropped_records = old.dropped_records
        for _, seqs, _ in (host.frozen or {}).get("hands", ()):
            for seq in seqs:
                host.mailbox.count_failure(seq, 0)
                host.mailbox.wake_seq = max(host.mailbox.wake_seq, seq)
        host.frozen, host.unsaved = None, (*host.unsaved, "shape")

    def set_budget(self, agent_id: str, budget: BudgetSpec | None) -> None:
        """Replace an agent's budget, and let the agents that a budget holds try again."""
        host = self._directory.get(agent_id)
        context = host.runner.ctx
        context.constraints = Constraints(
            budget, context.constraints and context.constraints.sandbox
        )
        stored = {**host.profile.metadata.get("constraints", {"sandbox": None})}
        stored["budget"] = context.constraints.to_dict()["budget"]
        host.profile.budget, host.profile.metadata["constraints"] = budget, stored
        host.touch_profile()
        for held in list(self._session.watch.held):
            if held.frozen is None and host in self._session.budgets.lineage(held):
                self.unhold(held)

    def family(self, agent_id: str, limit: int | None = None) -> list[str]:
        """An agent and its attached descendants, parents first, up to about *limit* of them."""
        ids = [agent_id]
        for parent_id in ids:
            if limit is not None and len(ids) > limit:
                break
            ids.extend(self._session.tables.children.members(parent_id))
        return ids

    def kill(self, agent_id: str) -> None:
        """Remove an agent and its attached descendants. Their mail becomes dead letters."""
        if (host := self._directory.find(agent_id)) is None:
            self._directory.check_known(agent_id)
            return
        ids = self.family(agent_id)
        if self._deferred(ids, self.kill):
            return
        frame = CURRENT.get()
        if type(frame) is TaskFrame and frame.runner.agent is host and not frame.over:
            # Its step lasts until it next waits. The mark is for a crash before then.
            host.retiring = host.watched = True
            asyncio.get_running_loop().call_soon(self._end_own_life, host, frame, context=Context())
            return
        found = map(self._directory.get, ids)
        hosts = [each for each in found if each.ended is not AgentStatus.STOPPED]
        # Marked first, so that none of them is told of another's dead letters.
        for host in hosts:
            host.ended = AgentStatus.STOPPED
        for host in reversed(hosts):
            self._remove(host)

    def retire(self, agent_id: str) -> None:
        """Kill an agent as soon as neither it nor an attached descendant has work."""
        if (host := self._directory.find(agent_id)) is None:
            return
        descendants = map(self._directory.get, self.family(agent_id)[1:])
        # One that owes a reply is stuck on a request that has timed out.
        is_winding_up = _has_work(host) and not host.owed and (host.runner.tasks or host.is_due)
        if is_winding_up or any(map(_has_work, descendants)):
            self._session.tables.retiring.put(agent_id, None)
        else:
            self.kill(agent_id)

    def came_to_rest(self, host: Host) -> None:
        """An attached agent has ended a run or its life, which may let one above it retire."""
        retiring = self._session.tables.retiring.rows
        above: Host | None = host if retiring else None
        while above is not None:
            if above.id in retiring and above.ended is not AgentStatus.STOPPED:
                self._journal.after_commit(self.retire, above.id)
            above = self._directory.find(above.attached_to)

    def _end_own_life(self, host: Host, frame: TaskFrame) -> None:
        session = self._session
        if session.stopped is None:
            with session.guarded():
                if frame.done and host.ended is None:
                    session.scheduler.step(host)
                if host.ended is not AgentStatus.STOPPED:
                    self.kill(host.id)

    def _remove(self, host: Host) -> None:
        session, journal = self._session, self._journal
        session.supervisor.end(host, AgentStatus.STOPPED, "its recipient was killed")
        for kind, name in _memberships(sorted(host.groups), sorted(host.topics)):
            session.router.set_membership(host, kind, name, False)
        if host.attached_to is not None:
            session.tables.children.remove(host.attached_to, host.id)
        del self._directory.loaded[host.id]
        journal.agent_count -= 1
        journal.hosts.pop(host, None)
        if host.is_stored:
            journal.erased.add(host.id)
        host.runner.close()
        session.tables.retiring.pop(host.id)
        session.tables.killed.put(host.id, None)
        journal.emit("agent_stopped", host)
        journal.emit("agent_killed", host)

    def _deferred(self, ids: list[str], action: Callable[[str], None]) -> bool:
        """Put *action* off until the end of the tick, if it would stop the tree that is ticking."""
        ticking = self._session.scheduler.frame.runner
        if ticking is None or ticking.ctx.agent_id not in ids:
            return False
        self._session.runs.after_tick.append(functools.partial(self._if_alive, action, ids[0]))
        return True

    def note_finished(self, host: Host) -> None:
        """Bound the finished agents that nobody named, where no store takes them off our hands."""
        if not host.anonymous:
            return
        self._finished.append(host.id)
        limit = self._session.options.resident_limit
        if len(self._finished) > limit:
            oldest = self._directory.loaded.get(self._finished.popleft())
            if oldest is None or oldest.is_stored or oldest.watched or oldest is host:
                return
            if oldest.ended is AgentStatus.FINISHED and len(self.family(oldest.id, 1)) == 1:
                self.kill(oldest.id)
                what = {"dropped": "finished", "id": oldest.id, "limit": limit}
                self._journal.emit("message_store_compacted", None, what)

    def kill_after_tick(self, agent_id: str) -> None:
        """Kill an agent as the last act of the step in hand."""
        self._session.runs.after_tick.append(functools.partial(self._if_alive, self.kill, agent_id))

    def _if_alive(self, action: Callable[[str], None], agent_id: str) -> None:
        if self._directory.find(agent_id) is not None:
            action(agent_id)


def _has_work(host: Host) -> bool:
    return host.takes_mail and (host.running or host.is_due)


def _constrain(profile: AgentProfile, given: Any, own: Any, parent: Host | None) -> None:
    """What `spawn` was given wins over the role's own, and a sandbox is inherited."""
    inherited = parent.profile.metadata.get("constraints") if parent else None
    sources = [Constraints.of(each) for each in (given, own) if each is not None]
    budget = next((each.budget for each in sources if each.budget is not None), None)
    sandbox = next((each.sandbox for each in sources if each.sandbox is not None), None)
    if sandbox is None and inherited:
        sandbox = inherited.get("sandbox")
    if sources or sandbox is not None:
        profile.budget = budget
        stored = Constraints(budget, sandbox).to_dict()
        profile.metadata["constraints"] = json_value(stored, "The constraints")


def _memberships(groups: Iterable[str], topics: Iterable[str]) -> list[tuple[str, str]]:
    if isinstance(groups, str) or isinstance(topics, str):
        raise ConfigError("groups and topics are lists of names, not one string.")
    named = [*(("group", name) for name in groups), *(("topic", name) for name in topics)]
    return [(kind, check_name(kind, name)) for kind, name in named]


def _check_same(existing: AgentProfile, wanted: AgentProfile) -> None:
    for what in ("role", "task"):
        has, given = getattr(existing, what), getattr(wanted, what)
        if has != given:
            raise ConfigError(
                f"Agent {existing.id!r} already exists with the {what} {repr(has)[:200]}, not "
                f"{repr(given)[:200]}. Use another agent id or session."
            )


def _created(
    profile: AgentProfile, mode: str, spawner_id: str | None, spawner_run: int | None
) -> dict[str, Any]:
    return {
        "role": profile.role,
        "task": profile.task,
        "parent_id": profile.parent_id,
        "mode": mode,
        "spawner_id": spawner_id,
        "spawner_run": spawner_run,
    }
