"""Getting a record ready for the next attempt, after an exception has ended one.

The record is cut where the error arose. What came before must happen again in the same way. What
came after was a consequence, such as a `finally` block or a `TaskGroup`'s cancellations, which an
attempt that goes well will not repeat.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from jianmu_core.tree.replay.call import AWAITED, FAILED, Call
from jianmu_core.tree.replay.record import CallRecord


def prepare_retry(
    record: CallRecord, error: BaseException, failed_tasks: Iterable[tuple[BaseException, int]] = ()
) -> None:
    """*failed_tasks* has the error of each task of the node that raised, and the turn when."""
    calls = [call for call in record.calls if not call.optional]
    errors: set[int] = set()
    culprits = _behind(error, {id(c.error): c for c in calls if c.error is not None}, errors)
    on_the_way_out = [call for call in calls if call.during and id(call.during) in errors]
    last_decision = max(
        (call.since for call in calls if not _is_unwinding(call, errors)), default=0
    )
    if culprits:
        # Errors that came together are retried together, unless the node has acted on one.
        failed = (call for call in calls if call.state == FAILED and not call.cancelled)
        culprits += [
            call for call in failed if call.turn is not None and call.turn >= last_decision
        ]
    first_signs = [
        *(call.turn for call in culprits if call.turn is not None),
        *(call.since for call in on_the_way_out),
        *(turn for raised, turn in failed_tasks if id(raised) in errors),
    ]
    cut = min(first_signs, default=record.turns)
    handed = {call.turn: call for call in calls if call.turn is not None}
    # The cancellations that led up to the cut are the error's too, unless the node acted on one.
    for turn in sorted((turn for turn in handed if last_decision <= turn < cut), reverse=True):
        if not (handed[turn].cancelled or _is_unwinding(handed[turn], errors)):
            break
        cut = turn
    _reopen_from(record, cut, set(culprits))
    for call in on_the_way_out:
        call.make_optional()


def drop_unwinding(record: CallRecord, expected: Call, was_made: bool) -> bool:
    """Let a replay go on without the clean-up that it *expected*, and say whether it was that.

    A crash came while an error was on its way out, before the record could be cut, and the error
    has not come again. Whatever the node did because of the error is still required.
    """
    if not (expected.cancelled if was_made else expected.unwinding):
        return False
    first = last = (expected.turn or 0) if was_made else expected.since
    handed = {call.turn: call for call in record.calls if call.turn is not None}
    for turn in sorted(turn for turn in handed if turn >= first):
        if not (handed[turn].cancelled or handed[turn].unwinding):
            break
        last = turn + 1
    for call in record.calls:
        is_cleanup = call.unwinding and first <= call.since <= last
        if call.turn is not None and (is_cleanup or first <= call.turn < last):
            was_cancelled = call.cancelled
            call.take_back()
            if was_cancelled and call.can_be_retried:
                call.reopen()
        if is_cleanup:
            call.make_optional()
    return True


def run_instead(record: CallRecord, missed: Call) -> None:
    """Let a node that diverged at *missed* go its new way. No recorded call will act twice."""
    was_made_before = record.calls[: record.calls.index(missed)]
    cut = record.turns if missed.position is not None else missed.since
    _reopen_from(record, cut, set())
    for call in set(record.calls).difference(was_made_before):
        if call.since >= cut or call.position is not None:
            call.make_optional()
    missed.make_optional()


def _reopen_from(record: CallRecord, cut: int, culprits: set[Call]) -> None:
    for call in record.calls:
        if call.task_error is not None:
            call.note_task_error(None)
        is_unseen = call.turn is None and call.rank is None and call.kind in AWAITED
        tries_again = call in culprits or is_unseen
        if call.turn is not None and call.turn >= cut:
            tries_again = tries_again or call.cancelled
            call.take_back()
        if call.since > cut and not call.optional:
            call.make_optional()
        has_expired = call.kind == "timeout" and call in culprits
        if tries_again and call.turn is None and (call.can_be_retried or has_expired):
            call.reopen()


def _is_unwinding(call: Call, errors: set[int]) -> bool:
    during = call.during
    return isinstance(during, asyncio.CancelledError) or bool(during and id(during) in errors)


def _behind(error: BaseException | None, raisers: dict[int, Call], seen: set[int]) -> list[Call]:
    """The calls that raised *error*. One further back in its chain was caught and dealt with."""
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if id(error) in raisers:
            return [raisers[id(error)]]
        if isinstance(error, BaseExceptionGroup):
            return [call for member in error.exceptions for call in _behind(member, raisers, seen)]
        error = error.__cause__ or error.__context__
    return []
