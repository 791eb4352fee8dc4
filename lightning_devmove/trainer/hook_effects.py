"""What a hook keeps on `self` for its step, when it runs ahead of that step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import is_not
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import _private

_UNSET: Any = object()
# A larger dict or list is data, and too slow to compare for every batch.
_MOST_WATCHED_ITEMS = 1000


class Assignment(NamedTuple):
    table: dict[Any, Any]
    key: Any
    before: Any
    after: Any

    def undo(self) -> None:
        _assign(self.table, self.key, self.before)

    def redo(self) -> None:
        found = self.table.get(self.key, _UNSET)
        # A step may clear what it has used. Any other value, the hook might have wanted to read.
        is_cleared = (found is None or found is _UNSET) and self.after is not self.before
        if found is not self.before and not is_cleared:
            raise _cannot_replay(f"it and the step both assign {self.key!r}")
        _assign(self.table, self.key, self.after)


class Appending(NamedTuple):
    target: list[Any]
    items: list[Any]

    def undo(self) -> None:
        del self.target[-len(self.items) :]

    def redo(self) -> None:
        self.target.extend(self.items)


Effect = Assignment | Appending


class HookWatch:
    """Tells what each call of a hook did to the attributes of its `owners`."""

    def __init__(self, owners: Sequence[Any]) -> None:
        self._owners = owners
        self._before: _Attributes | None = None
        self._assigned: dict[tuple[int, Any], dict[Any, Any]] = {}

    def before_call(self) -> None:
        self._before = _Attributes(self._owners) if self._owners else None

    def after_call(self) -> list[Effect]:
        before, self._before = self._before, None
        effects = [] if before is None else before.effects_since()
        changed = {(id(e.table), e.key): e.table for e in effects if isinstance(e, Assignment)}
        # Assigning the value that is there leaves no trace, but matters if a step then changes it.
        for (table_id, key), table in self._assigned.items():
            if (table_id, key) not in changed:
                value = table.get(key, _UNSET)
                effects.append(Assignment(table, key, value, value))
        if len(self._assigned) < _MOST_WATCHED_ITEMS:
            self._assigned |= changed
        return effects


class _Attributes:
    """The attributes of some objects at one moment, with those of their submodules, and the
    contents of the dicts, lists and namespaces among them."""

    def __init__(self, owners: Sequence[Any]) -> None:
        tables = {id(table): table for owner in owners for table in _tables_of(owner)}
        self._tables = [(table, dict(table)) for table in tables.values()]
        own = [item for owner in owners for table in _own_tables(owner) for item in table.items()]
        self._lists = [
            (key, v, len(v), v[-_MOST_WATCHED_ITEMS:]) for key, v in own if type(v) is list
        ]
        self._tensors = [
            (key, value, _private.version_of(value))
            for key, value in own
            if isinstance(value, Tensor) and not value.is_inference()
        ]

    def effects_since(self) -> list[Effect]:
        for key, tensor, version in self._tensors:
            if _private.version_of(tensor) != version:
                raise _cannot_replay(f"it changes the tensor {key!r} in place")
        effects: list[Effect] = []
        for table, old in self._tables:
            if len(table) != len(old) or any(map(is_not, table.values(), old.values())):
                changes = ((k, old.get(k, _UNSET), table.get(k, _UNSET)) for k in {**old, **table})
                effects += [Assignment(table, k, a, b) for k, a, b in changes if a is not b]
        for key, items, length, last in self._lists:
            if len(items) < length or any(map(is_not, items[length - len(last) : length], last)):
                raise _cannot_replay(f"it changes the list {key!r} other than by appending")
            if len(items) > length:
                effects.append(Appending(items, items[length:]))
        return effects


def _tables_of(owner: Any) -> Iterator[dict[Any, Any]]:
    for part in owner.modules() if isinstance(owner, nn.Module) else [owner]:
        yield from _own_tables(part)
    for value in vars(owner).values():
        is_record = isinstance(value, SimpleNamespace) or hasattr(
            type(value), "__dataclass_fields__"
        )
        table = getattr(value, "__dict__", None) if is_record else value
        if isinstance(table, dict) and len(table) <= _MOST_WATCHED_ITEMS:
            yield table


def _own_tables(owner: Any) -> list[dict[Any, Any]]:
    return (
        [vars(owner), _private.tensor_tables(owner)[1]]
        if isinstance(owner, nn.Module)
        else [vars(owner)]
    )


def _assign(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _UNSET:
        table.pop(key, None)
    else:
        table[key] = value


def _cannot_replay(cause: str) -> RuntimeError:
    return RuntimeError(
        "With accumulate_grad_batches > 1, on_before_batch_transfer runs for all of a step's "
        "batches before the first is trained on, and what it keeps on `self` is put back for each "
        f"in its turn. That cannot be done here, since {cause}. Keep the value in the batch, or "
        "move that code to on_after_batch_transfer."
    )
