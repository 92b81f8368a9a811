"""An agent's state, as its nodes see it."""

from __future__ import annotations

import marshal
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.codec import from_json, to_json
from jianmu_core.contracts.errors import UnstorableError
from jianmu_core.contracts.values import MUTABLE_TYPES, copy_value, state_value
from jianmu_core.tree.draft import Draft
from jianmu_core.tree.frame import CURRENT, EffectFrame, Frame
from jianmu_core.tree.schema import Schema, schema_of
from jianmu_core.tree.values import HISTORY, StateValues

if TYPE_CHECKING:
    from jianmu_core.tree.runner import ReactiveRunner

_MISSING: Any = object()


class StateManager:
    """One agent's keys and values, with an optional pydantic schema.

    Inside a node, writes are private until the node returns, and are dropped if it raises.
    Outside, a write takes effect at once and commits with the next batch.
    """

    __slots__ = ("committed", "runner", "runtime", "schema")

    def __init__(self, schema: Any = None, initial: Mapping[str, Any] | None = None) -> None:
        self.committed = StateValues({})
        self.runner: ReactiveRunner | None = None
        self.runtime: Any = None
        self.schema: Schema | None = None
        if schema is not None:
            self.use_schema(schema)
        if initial:
            self.initialize(initial)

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
        draft = self._reading(key)
        if draft is not None and key in draft.lent:
            return draft.lent[key][0]
        stored = self._current(key, draft)
        if stored is _MISSING:
            return self.runtime if key == "runtime" and self.runtime is not None else default
        if type(stored) not in MUTABLE_TYPES:
            return stored if self.schema is None else self.schema.typed(key, stored)
        value = copy_value(stored) if self.schema is None else self.schema.typed(key, stored)
        if type(CURRENT.get()) is not EffectFrame and (draft := self._draft()) is not None:
            # An appended list grows in place, so the comparison needs its own.
            draft.lent[key] = (value, stored.copy() if type(stored) is list else stored)
        return value

    def view(self, key: str, default: Any = None) -> Any:
        """The stored value itself, at no cost whatever its size. Never change it."""
        draft = self._reading(key)
        if draft is not None and key in draft.lent:
            return draft.lent[key][0]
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
                checked.append((key, self._fold(key, self._current(key, draft), delta), delta))
            else:
                checked.append((key, self._stored(key, value), _MISSING))
        for key, stored, delta in checked:
            replaced = key in draft.appends or (key in draft.writes and key not in draft.deltas)
            if delta is not _MISSING and not replaced:
                draft.deltas.setdefault(key, []).append(delta)
            draft.writes[key] = stored
            draft.appends.pop(key, None)
            draft.lent.pop(key, None)
        if own is None:
            self._publish_from_outside(draft)

    def append(self, key: str, item: Any) -> None:
        """Add *item* to the list at *key*, at a cost that does not grow with the list."""
        own = self._draft()
        draft = own or Draft()
        if key in draft.lent:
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

    def publish(self, draft: Draft) -> bool:
        """Apply a node's writes, all or none, and say whether there were any."""
        if not (draft.writes or draft.lent or draft.appends):
            return False
        if draft.lent:
            for key in [key for key in draft.lent if type(key) is str]:
                self._settle(key, draft)
        committed = self.committed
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
        if changed and (runner := self.runner) is not None:
            runner.progressed = runner.state_changed = True
            for key in changed if runner.look_back is not None else ():
                runner.look_back.changed(key, getattr(CURRENT.get(), "node", None))  # type: ignore[union-attr]
        return bool(changed)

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

    def _reading(self, key: str) -> Draft | None:
        """The running node's draft, if it has one. A read during a tick is noted."""
        frame, runner = CURRENT.get(), self.runner
        if frame is None or runner is None or frame.runner is not runner:
            return None
        if runner.look_back is not None and type(frame) is Frame:
            runner.look_back.readers.setdefault(key, frame.node)
        return frame.draft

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
            self.runner.agent.touch()
            if changed:
                self.runner.agent.signal()

    def _current(self, key: str, draft: Draft | None) -> Any:
        if draft is None:
            if key == HISTORY:
                return self.committed.read(key, _MISSING)
            return self.committed.values.get(key, _MISSING)
        stored = draft.writes[key] if key in draft.writes else self.committed.read(key, _MISSING)
        if key in draft.appends:
            return [*(stored if type(stored) is list else ()), *draft.appends[key]]
        return stored

    def _settle(self, key: str, draft: Draft) -> None:
        """Take a lent copy back, and keep it as a write if it was edited."""
        if key not in draft.lent:
            return
        value, original = draft.lent[key]
        compared = value if self.schema is None else state_value(value, f"State key {key!r}")
        if _differs(compared, original):
            draft.writes[key] = self._stored(key, value)
            draft.appends.pop(key, None)
            draft.deltas.pop(key, None)
        del draft.lent[key]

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


def _differs(edited: Any, original: Any) -> bool:
    try:
        if edited != original:
            return True
    except (ValueError, TypeError, RecursionError):
        # An array or a cycle was put in, and checking it for storage will name the key.
        return True
    try:
        # `==` sees neither a new order of keys nor 1 turning into True. Version 2 writes equal
        # data alike, whichever objects it shares.
        return marshal.dumps(edited, 2) != marshal.dumps(original, 2)
    except ValueError:
        return False
