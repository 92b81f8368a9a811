"""Matching the calls of a node that has started again with those in its record."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from jianmu_core.tree.replay.arguments import NO_ARGUMENTS, Signature
from jianmu_core.tree.replay.call import IN_HANDLER, Call
from jianmu_core.tree.replay.record import CallRecord

Identity = tuple[str, str, str | None]
"""A kind, a target and a fingerprint."""


class Replay:
    """What one attempt has yet to do again."""

    def __init__(self, record: CallRecord) -> None:
        self.recorded = frozenset(record.calls)
        calls = [each for call in record.calls for each in (*_empty_takes_before(call), call)]
        self.unmade = set(calls)
        self.script = deque(
            sorted((call for call in record.calls if call.turn is not None), key=_turn_of)
        )
        """The outcomes that are to be handed over, in their first order."""
        self.due = len(self.script)
        """How many of those the node has yet to be given, or to cancel again."""
        self._required = deque(sorted(filter(_is_required, record.calls), key=_when_needed))
        self._alike: dict[Identity, dict[str, deque[Call]]] = {}
        self._by_position: dict[int, Call] = {}
        self._position = 0
        self._lanes_seen: set[str] = set()
        self._takes = [call for call in record.calls if call.kind == "take" and call.value]
        self._task_errors = {
            call.lane.rstrip(IN_HANDLER): call.task_error
            for call in record.calls
            if call.task_error
        }
        for call in sorted(calls, key=lambda call: (call.optional, call.since)):
            self._index(call)

    def _index(self, call: Call) -> None:
        if call.position is not None:
            self._by_position[call.position] = call
            return
        fingerprint, by_path, _ = call.signature
        for each in {fingerprint, by_path or fingerprint}:
            lanes = self._alike.setdefault((call.kind, call.target, each), {})
            lanes.setdefault(call.lane, deque()).append(call)

    def claim(self, kind: str, target: str, signature: Signature, lane: str) -> Call | None:
        """The recorded call that this one repeats, or None if it is new."""
        if not self.unmade:
            return None
        self._lanes_seen.add(lane)
        call = self._at_next_position(kind, target) if self._by_position else None
        for fingerprint in (
            signature.fingerprint,
            signature.by_path or signature.fingerprint,
            None,
        ):
            if call is None and (lanes := self._alike.get((kind, target, fingerprint))):
                call = self._first_of(lanes, lane, signature is NO_ARGUMENTS or kind == "timeout")
        if call is not None:
            self.unmade.remove(call)
            call.made_again()
        return call

    def _first_of(self, lanes: dict[str, deque[Call]], lane: str, is_bare: bool) -> Call | None:
        """Identical calls go in order, and a task gets its own before any other's."""
        if (own := self._first_unmade(lanes, lane)) is not None:
            return own
        for other in list(lanes):
            call = self._first_unmade(lanes, other)
            # Only its task says whose a `ctx.uuid()` is. The task's name may have changed, though.
            if call is not None and not (is_bare and (call.optional or other in self._lanes_seen)):
                return call
        return None

    def _first_unmade(self, lanes: dict[str, deque[Call]], lane: str) -> Call | None:
        calls = lanes.get(lane)
        while calls and calls[0] not in self.unmade:
            calls.popleft()
        if not calls:
            lanes.pop(lane, None)
        return calls[0] if calls else None

    def _at_next_position(self, kind: str, target: str) -> Call | None:
        call = self._by_position.get(self._position)
        self._position += 1
        if call is None or (call.kind, call.target) != (kind, target):
            return None
        return self._by_position.pop(self._position - 1)

    def error_before(self, call: Call, lane: str) -> dict[str, Any] | None:
        """The recorded error that had ended a task before it came to the new *call*."""
        if call in self.recorded or self.is_used_up:
            return None
        return self._task_errors.pop(lane, None)

    def skips_take(self) -> bool:
        """Whether a `take_messages` here found nothing in format 1, which did not record that."""
        call = self._by_position.get(self._position)
        is_ahead = any(position >= self._position for position in self._by_position)
        return is_ahead and (call is None or call.kind != "take")

    def missing(self, by_turn: int | None = None) -> Call | None:
        """The first call that must yet be made again: at all, or before a given turn."""
        required = self._required
        while required and required[0] not in self.unmade:
            required.popleft()
        if not required or (by_turn is not None and _when_needed(required[0]) > by_turn):
            return None
        return required[0]

    @property
    def is_used_up(self) -> bool:
        """Whether the node has done all that it did before, and so may do something new."""
        return not self.due and self.missing() is None

    def expected(self) -> Call:
        """The call at which a node that is not through its record should go on."""
        pending = self.script[0] if self.script else None
        found = self.missing(None if pending is None else pending.turn) or pending or self.missing()
        assert found is not None
        return found

    def unseen_mail(self) -> set[int]:
        """The `seq` of each message that an earlier attempt took, and this one has not yet."""
        self._takes = [call for call in self._takes if call in self.unmade]
        return {seq for call in self._takes for seq in call.value}


def _empty_takes_before(call: Call) -> Iterator[Call]:
    for _ in range(call.empty_takes):
        take = Call(CallRecord(lambda: None), 0, "take", "", since=call.since)
        take.succeed([])
        yield take


def _turn_of(call: Call) -> int:
    return call.turn or 0


def _is_required(call: Call) -> bool:
    return call.is_required


def _when_needed(call: Call) -> float:
    return math.inf if call.is_unplaced else call.since
