"""Which requests and turns of one runtime are open, and when they end."""

from __future__ import annotations

import asyncio
import contextvars
from collections import Counter, OrderedDict
from typing import Any

from opentelemetry.trace import SpanContext

from jianmu_core import USER, AgentProfile, AgentRuntime, UnknownNameError
from jianmu_otel import conventions as names
from jianmu_otel.backend import Backend
from jianmu_otel.spans import RequestTrace, Turn

SWEEP_EVERY = 0.25
_REMEMBERED = 10_000
_GENERATIONS = 100


def _remember(memory: OrderedDict[str, Any], key: str, value: Any) -> None:
    memory[key] = value
    if len(memory) > _REMEMBERED:
        memory.popitem(last=False)


class Tracker:
    """Opens spans on demand, and ends a request's once the runtime has no work left for it."""

    def __init__(self, runtime: AgentRuntime, backend: Backend) -> None:
        self._runtime, self._backend = runtime, backend
        self._requests: dict[str, RequestTrace] = {}
        self._turns: dict[str, dict[tuple[str, int], Turn]] = {}
        self._roles: OrderedDict[str, str] = OrderedDict()
        self._rested: OrderedDict[str, None] = OrderedDict()
        self._ended: OrderedDict[str, int] = OrderedDict()
        self._depths: Counter[str] = Counter()
        self._restore: str | None = None
        self._sweeper: asyncio.Task[None] | None = None
        self._stirred = False

    def _profile(self, agent_id: str | None) -> AgentProfile | None:
        try:
            return self._runtime.get_profile(agent_id) if agent_id else None
        except UnknownNameError:
            return None

    def note_role(self, agent_id: str, role: str) -> None:
        """Keep a role's name, since an agent may be dead by the time its events are committed."""
        _remember(self._roles, agent_id, role)

    def note_rest(self, agent_id: str) -> None:
        """The agent is new, or has ended a run, so its next run will be seen from its start."""
        _remember(self._rested, agent_id, None)

    def has_rested(self, agent_id: str) -> bool:
        """If not, the first that is seen of an agent after a restart may be a run's middle."""
        return agent_id in self._rested

    def role_of(self, agent_id: str) -> str:
        """The name that stands for an agent in span names and metrics."""
        if agent_id == USER:
            return USER
        if agent_id not in self._roles and (profile := self._profile(agent_id)):
            self.note_role(agent_id, profile.role)
        return self._roles.get(agent_id, "unknown")

    def begin(self, request_id: str, name: str, entry_id: str | None, now: float) -> RequestTrace:
        """The request that a spawn or a message from outside belongs to."""
        return self._requests.get(request_id) or self._open(request_id, name, entry_id, False, now)

    def request(self, request_id: str, agent_id: str, now: float) -> RequestTrace:
        """The request that an agent serves. If it is not open, it began in an earlier stretch."""
        if request_id in self._requests:
            return self._requests[request_id]
        profile = self._profile(agent_id)
        for _ in range(_GENERATIONS):
            if profile is None or (profile := self._profile(profile.parent_id)) is None:
                break
            agent_id = profile.id
        return self._open(request_id, self.role_of(agent_id), agent_id, True, now)

    def _open(
        self, request_id: str, name: str, entry_id: str | None, resumed: bool, now: float
    ) -> RequestTrace:
        stretch: object = self._runtime.times_closed
        revivals = self._ended.get(request_id, 0)
        if revivals or (resumed and self._restore):
            # The usual ids have been exported already.
            stretch, resumed = (stretch, revivals, self._restore), True
        request = self._requests[request_id] = RequestTrace(
            self._backend,
            self._runtime.session_id,
            request_id,
            stretch,
            name=name,
            entry_id=entry_id,
            resumed=resumed,
            now=now,
        )
        self.stir()
        return request

    def turn(self, request_id: str, agent_id: str, run: int, now: float) -> Turn:
        """An agent's open turn, or else a new one."""
        turns = self._turns.setdefault(agent_id, {})
        if (turn := turns.get((request_id, run))) is None:
            request = self.request(request_id, agent_id, now)
            context = request.turn_context(agent_id, run)
            turn = Turn(request, agent_id, self.role_of(agent_id), run, context, now, now)
            turns[request_id, run] = turn
            request.turns[turn] = None
        turn.cover(now)
        return turn

    def acting(
        self, request: RequestTrace, agent_id: str, run: int, now: float, late: bool = False
    ) -> SpanContext:
        """The parent of an act. A *late* one, such as a kept answer, may follow its turn's end."""
        last_run, last = request.last_turns.get(agent_id, (0, None))
        is_open = (request.id, run) in self._turns.get(agent_id, ())
        if last is not None and not is_open and (late or run <= last_run):
            return last
        return self.turn(request.id, agent_id, run, now).context

    def turns_of(self, agent_id: str | None) -> list[Turn]:
        """An agent's open turns, oldest first. One run can serve several requests."""
        return list(self._turns.get(agent_id or "", {}).values())

    def open_turn(self, request_id: str, agent_id: str, run: int) -> Turn | None:
        """A turn, if it is open."""
        return self._turns.get(agent_id, {}).get((request_id, run))

    def end_turn(self, turn: Turn, status: str) -> None:
        """Export a turn."""
        request, turns = turn.request, self._turns[turn.agent_id]
        del turns[request.id, turn.run], request.turns[turn]
        if not turns:
            del self._turns[turn.agent_id]
        _remember(request.last_turns, turn.agent_id, (turn.run, turn.context))
        turn.finish(status)

    def _end(self, request: RequestTrace) -> None:
        for turn in list(request.turns):
            self.end_turn(turn, "RUNNING")
        del self._requests[request.id]
        _remember(self._ended, request.id, self._ended.pop(request.id, 0) + 1)
        request.finish()

    def stir(self) -> None:
        """Something has happened, so a request may soon be over."""
        self._stirred = True
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = asyncio.create_task(
                self._keep_sweeping(), context=contextvars.Context()
            )

    async def _keep_sweeping(self) -> None:
        """It stops when events do, so that a parked team uses no CPU."""
        try:
            while self._stirred:
                self._stirred = False
                await asyncio.sleep(SWEEP_EVERY)
                self._sweep(patient=True)
        except asyncio.CancelledError:
            if self._requests:
                # The event loop is ending, and the team was never closed.
                self._sweep(patient=False)
            raise

    def _sweep(self, patient: bool) -> None:
        activity = self._runtime.activity()
        for request in list(self._requests.values()):
            # Events follow their commit, so a request gets one more round for its last ones.
            if patient and request.touched:
                request.touched, self._stirred = False, True
            elif request.id not in activity.requests:
                self._end(request)
        self._set_depths(activity.mail)

    def _set_depths(self, depths: Counter[str]) -> None:
        # Each session adds its own change, so the series is the sum over all of them.
        for role in {*depths, *self._depths}:
            change = depths[role] - self._depths[role]
            self._backend.metrics.mailbox_depth.add(change, {names.AGENT_NAME: role})
        self._depths = depths

    def end_all(self, restore: str | None = None) -> None:
        """End every span, because the session was closed, or replaced by the *restore*."""
        for request in list(self._requests.values()):
            self._end(request)
        for memory in (self._ended, self._roles, self._rested):
            memory.clear()
        self._set_depths(Counter())
        self._restore = restore
        if self._sweeper is not None:
            self._sweeper.cancel()
            self._sweeper = None
