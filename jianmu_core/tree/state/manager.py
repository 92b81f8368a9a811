"""An agent's state, as its nodes see it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from jianmu_core.contracts.codec import from_json, to_json
from jianmu_core.contracts.errors import StateConflictError, UnstorableError
from jianmu_core.contracts.profiles import AgentProfile
from jianmu_core.contracts.values import MUTABLE_TYPES, copy_value, state_value
from jianmu_core.tree.frame import CURRENT, Frame
from jianmu_core.tree.protocols import Runner
from jianmu_core.tree.state.draft import Draft, Loan, Seen, differs, merged
from jianmu_core.tree.state.schema import Schema, schema_of
from jianmu_core.tree.state.values import HISTORY, StateValues
from jianmu_core.tree.task_frame import NestedFrame, TaskFrame

_MISSING: Any = object()


class StateManager:
    """One agent's keys and values, with an optional pydantic schema.

    Inside a node, writes are private until the node returns, and are dropped if it raises.
    Outside, a write takes effect at once and commits with the next batch.
    """

    __slots__ = ("committed", "runner", "runtime", "schema")

    def __init__(self, schema: Any = None, initial: Mapping[str, Any] | None = None) -> None:
        self.committed = StateValues({})
        self.runner: Runner | None = None
        self.runtime: Any = None
        self.schema: Schema | None = None
        if schema is not None:
            self.use_schema(schema)
        if initial:
            self.initialize(initial)

    def seed(self, profile: AgentProfile, session_id: str, runtime: Any) -> None:
        """Add the keys with which every agent starts. Its profile stores them."""
        self.runtime = self.runtime or runtime
        values = self.committed.values
        values["agent_id"], values["role"] = profile.id, profile.role
        values["task"], values["session_id"] = profile.task, session_id

    def use_schema(self, model: Any) -> None:
        """Check later writes against *model*, and give missing keys its defaults."""
        schema = schema_of(model)
        for key, stored in self.committed.values.items():
            schema.check_readable(key, stored)
        self.schema = schema
        for key, value in self.schema.defaults().items():
            if key not in self.committed.values:
                self.committed.set(key, value)

    def initialize(self, values: Mapping[str, Any] | None = None) -> None:
        """Set starting values, without going through reducers."""
        for key, value in (values or {}).items():
            if key == "runtime":
                self.runtime = value
            else:
                self.committed.set(key, self._stored(key, value))

    def get(self, key: str, default: Any = None, *, namespace: str | None = None) -> Any:
        """The value of *key*. With a namespace, `"namespace.key"` is tried first.

        A list, dict or model is a copy. In a node, editing it in place counts as a write.
        """
        if namespace and (scoped := f"{namespace}.{key}") in self:
            key = scoped
        draft = self._reading(key, follow=True)
        if draft is not None and key in draft.lent and (loan := self._loan_of(key, draft)):
            if type(frame := CURRENT.get()) is NestedFrame:
                frame.read.add(key, loan.value)
            return loan.value
        stored = self._current(key, draft)
        if stored is _MISSING:
            return self.runtime if key == "runtime" and self.runtime is not None else default
        if type(stored) not in MUTABLE_TYPES:
            return stored if self.schema is None else self.schema.typed(key, stored)
        value = copy_value(stored) if self.schema is None else self.schema.typed(key, stored)
        if type(frame := CURRENT.get()) is NestedFrame:
            frame.read.add(key, value)
        elif type(frame) in (Frame, TaskFrame) and (draft := self._draft()) is not None:
            self._look_at(key, draft)
            draft.lend(key, value, stored)
        return value

    def view(self, key: str, default: Any = None) -> Any:
        """The stored value itself, at no cost whatever its size. Never change it."""
        draft = self._reading(key, follow=key != HISTORY)
        if draft is not None and key in draft.lent and (loan := self._loan_of(key, draft)):
            return loan.value
        stored = self._current(key, draft)
        return default if stored is _MISSING else stored

    def update(self, values: Mapping[str, Any], *, namespace: str | None = None) -> None:
        """Write several keys, all or none. A key with a reducer is folded into its value."""
        own = self._draft()
        draft = own or Draft()
        reducers = self.schema.reducers if self.schema is not None else ()
        checked = []
        for key, value in values.items():
            if namespace:
                key = f"{namespace}.{key}"
            if key == "runtime":
                self.runtime = value
            elif key in reducers:
                self._settle(key, draft)
                delta = state_value(value, f"State key {key!r}")
                folded = self._fold(key, self._current(key, draft), delta)
                checked.append((key, value, folded, delta))
            else:
                checked.append((key, value, self._stored(key, value), _MISSING))
        for key, value, stored, delta in checked:
            replaced = key in draft.appends or (key in draft.writes and key not in draft.deltas)
            if delta is not _MISSING and not replaced:
                draft.deltas.setdefault(key, []).append(delta)
            draft.writes[key] = stored
            draft.appends.pop(key, None)
            if delta is not _MISSING:
                draft.outdate(key)
            elif any(loan.value is value for loan in draft.lent.pop(key, ())):
                # As with a dict, only the copy that was written back is still the key's.
                draft.lend(key, value, stored)
        if own is None:
            self._publish_from_outside(draft)

    def append(self, key: str, item: Any) -> None:
        """Add *item* to the list at *key*, at a cost that does not grow with the list."""
        own = self._draft()
        draft = own or Draft()
        loans = draft.lent.get(key, ())
        # Other edits can be merged later, but what was added to a copy must come first.
        if any(type(each.value) is list and len(each.value) != len(each.base) for each in loans):
            self._settle(key, draft)
        current = draft.writes.get(key, self.committed.values.get(key))
        if type(key) is not str or (current is not None and type(current) is not list):
            raise UnstorableError(f"State key {key!r} holds no list, so nothing can be appended.")
        if self.schema is not None:
            item = self.schema.checked_item(key, item)
            if key in self.schema.checked_whole:
                so_far = self._current(key, draft) if current is not None else []
                whole = [*self.schema.typed(key, so_far), item]
                self.schema.checked(key, whole, self.committed.values)
        stored = state_value(item, f"An item of state key {key!r}")
        if self.schema is not None:
            self.schema.check_round_trip(key, [stored])
        draft.appends.setdefault(key, []).append(stored)
        if loans:
            draft.outdate(key)
        if own is None:
            self._publish_from_outside(draft)

    def keys(self) -> list[str]:
        """The keys that have a value."""
        frame = CURRENT.get()
        draft = frame.draft if frame is not None and frame.runner is self.runner else None
        pending = [*draft.writes, *draft.appends] if draft is not None else []
        return list(dict.fromkeys([*self.committed.values, *pending]))

    def to_dict(self) -> dict[str, Any]:
        """A copy of every value."""
        return {key: self.get(key) for key in self}

    def frozen(self) -> StateManager:
        """A detached state with today's committed values, which it shares until they are read."""
        copy = StateManager()
        copy.schema = self.schema
        self.committed.trim_history()
        copy.committed.values = {
            key: value.copy() if type(value) is list else value
            for key, value in self.committed.values.items()
        }
        return copy

    def checkpoint(self) -> dict[str, Any]:
        """The committed values as JSON data."""
        return {key: to_json(self.committed.read(key, None)) for key in self.committed.values}

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        """Write the values of a `checkpoint()` back."""
        draft = Draft()
        draft.writes = {key: from_json(data) for key, data in checkpoint.items()}
        self._publish_from_outside(draft)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: str) -> bool:
        return self.view(key, _MISSING) is not _MISSING

    def __getitem__(self, key: str) -> Any:
        value = self.get(key, _MISSING)
        if value is _MISSING:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def publish(self, draft: Draft, is_last: bool = True) -> bool:
        """Apply a node's writes, all or none, and say whether there were any."""
        if not (draft.writes or draft.lent or draft.appends):
            return False
        if draft.stale is not None and (edited := draft.stale.edited()) is not None:
            raise StateConflictError(
                f"This node edited a copy of state key {edited!r} that it had read several "
                "changes earlier. Call state.get again just before editing.",
                False,
            )
        for key in draft.lent:
            self._settle(key, draft, exactly=is_last)
        committed = self.committed
        for key in draft.writes if draft.seen else ():
            if key not in draft.deltas and self._is_overtaken(key, draft):
                raise _conflict(key, raced=True)
        if not is_last:
            for key in draft.lent:
                if self._is_overtaken(key, draft):
                    draft.outdate(key, raced=True)
        for key, deltas in draft.deltas.items():
            # Another branch may have updated the key since this node read it.
            stored = committed.read(key, _MISSING)
            for delta in deltas:
                stored = self._fold(key, stored, delta)
            draft.writes[key] = stored
        changed = list(draft.appends)
        for key, stored in draft.writes.items():
            old = committed.values.get(key, _MISSING)
            if type(old) is not type(stored) or old != stored:
                changed.append(key)
            committed.set(key, stored)
        for key, items in draft.appends.items():
            committed.extend(key, items)
        if changed and self.runner is not None:
            self.runner.note_written(changed, getattr(CURRENT.get(), "node", None))
        return bool(changed)

    def publish_so_far(self, draft: Draft) -> None:
        """Apply the writes of a node that goes on, and keep following what it has read."""
        self.publish(draft, is_last=False)
        for key in (*draft.writes, *draft.appends):
            if key in draft.seen or key in draft.lent:
                draft.seen[key] = Seen.of(self.committed.read(key, _MISSING))
        draft.writes, draft.appends, draft.deltas = {}, {}, {}

    def publish_early(self, draft: Draft) -> Draft:
        """Publish between ticks. Give the action fields back, which the next tick would reset."""
        self.publish(draft)
        actions = self.schema.actions if self.schema is not None else ()
        again = Draft()
        again.writes = {key: draft.writes[key] for key in actions if key in draft.writes}
        for key in actions:
            if key in draft.appends:
                again.writes[key] = self.committed.values[key]
        return again

    def actions(self) -> dict[str, Any]:
        """The values of the schema's action fields."""
        return {key: self.get(key) for key in self.schema.actions} if self.schema else {}

    def reset_actions(self) -> None:
        """Give the action fields their defaults."""
        if self.schema is not None:
            for key in self.schema.actions:
                self.committed.set(key, self.schema.default(key))

    def _reading(self, key: str, follow: bool) -> Draft | None:
        """The running node's draft, if it has one. A read during a tick or a task is noted."""
        frame, runner = CURRENT.get(), self.runner
        if frame is None or runner is None or frame.runner is not runner:
            return None
        if type(frame) is TaskFrame:
            if follow:
                frame.draft = frame.draft or Draft()
                self._look_at(key, frame.draft)
        elif runner.look_back is not None and type(frame) is Frame:
            runner.look_back.readers.setdefault(key, frame.node)
        return frame.draft

    def _look_at(self, key: str, draft: Draft) -> None:
        """The node sees the committed value, unless a write of its own hides that."""
        if key not in draft.writes and (key not in draft.seen or self._is_overtaken(key, draft)):
            draft.outdate(key, raced=True)
            draft.seen[key] = Seen.of(self.committed.read(key, _MISSING))

    def _is_overtaken(self, key: str, draft: Draft) -> bool:
        return key in draft.seen and not draft.seen[key].is_still(
            self.committed.read(key, _MISSING)
        )

    def _loan_of(self, key: str, draft: Draft) -> Loan | None:
        """The copy of *key* that the node has, if it is still what the key holds."""
        self._look_at(key, draft)
        if (newest := draft.lent[key][-1]).is_current:
            return newest
        self._settle(key, draft)
        return None

    def _draft(self) -> Draft | None:
        frame = CURRENT.get()
        if frame is None or self.runner is None or frame.runner is not self.runner:
            return None
        frame.check()
        if frame.draft is None:
            frame.draft = Draft()
            frame.used = True
        return frame.draft

    def _publish_from_outside(self, draft: Draft) -> None:
        changed = self.publish(draft)
        if self.runner is not None:
            self.runner.agent.mark()
            if changed:
                self.runner.agent.signal()

    def _current(self, key: str, draft: Draft | None) -> Any:
        if draft is not None and key in draft.writes:
            stored = draft.writes[key]
        elif key == HISTORY:
            stored = self._history()
        else:
            stored = self.committed.values.get(key, _MISSING)
        if draft is not None and key in draft.appends:
            return [*(stored if type(stored) is list else ()), *draft.appends[key]]
        return stored

    def _history(self) -> Any:
        """A node that has started again sees its mail arrive when it first did."""
        history = self.committed.read(HISTORY, _MISSING)
        frame = CURRENT.get()
        if frame is None or frame.replay is None or self.runner is None or history is _MISSING:
            return history
        if not (unseen := self.runner.unseen_mail()):
            return history
        return [each for each in history if getattr(each, "seq", 0) not in unseen]

    def _settle(self, key: str, draft: Draft, exactly: bool = True) -> None:
        """Turn the edits of the key's copies into a write."""
        self._look_at(key, draft)
        for loan in draft.lent.get(key, ()):
            what = f"State key {key!r}"
            compared = loan.value if self.schema is None else state_value(loan.value, what)
            if not differs(compared, loan.base, exactly):
                continue
            stored = edited = self._stored(key, loan.value)
            if not (was_current := loan.is_current):
                try:
                    stored = self._stored(key, merged(loan.base, edited, self._current(key, draft)))
                except ValueError:
                    raise _conflict(key, loan.raced) from None
            draft.writes[key] = stored
            draft.appends.pop(key, None)
            draft.deltas.pop(key, None)
            draft.outdate(key)
            loan.is_current = was_current
            loan.rebase(edited)

    def _stored(self, key: str, value: Any) -> Any:
        if type(key) is not str:
            raise UnstorableError(f"State keys are text, not {key!r}.")
        if self.schema is not None:
            value = self.schema.checked(key, value, self.committed.values)
        stored = state_value(value, f"State key {key!r}")
        if self.schema is not None:
            self.schema.check_round_trip(key, stored)
        if key == HISTORY and type(stored) is not list:
            raise UnstorableError("State key 'messages' is the agent's history: it must be a list.")
        return stored

    def _fold(self, key: str, stored: Any, delta: Any) -> Any:
        assert self.schema is not None
        if stored is _MISSING:
            return self._stored(key, delta)
        reducer = self.schema.reducers[key]
        return self._stored(key, reducer(self.schema.typed(key, stored), copy_value(delta)))


def _conflict(key: str, raced: bool) -> StateConflictError:
    who = "another branch or the calling program" if raced else "the node itself"
    return StateConflictError(
        f"State key {key!r} was changed by {who} after this node had read it, so one of the two "
        "writes would be lost. Read it again just before writing, or use append or a reducer.",
        raced,
    )
