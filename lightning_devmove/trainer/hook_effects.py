"""What a hook keeps on `self` for its step, when it runs ahead of that step.

Each call of the hook finds what the call before it left, and each step what its own call left.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from .. import _private
from .overwrites import checksum_of, is_dense

_UNSET: Any = object()
# A larger dict is data, and too slow to compare for every batch.
_MOST_ITEMS_IN_WATCHED_DICT = 1000
_MOST_COMPARED_LIST_ITEMS = 1000
_MOST_RESTORED_PLACES = 1000

# An attribute or an item: the id of the dict that holds it, and its key.
Place = tuple[int, Any]


class Kept(NamedTuple):
    """What one call of the hook left.

    Attributes:
        values: At every place that the hook is known to assign.
        assigned: The places that this call gave another value.
        appended: Lists, each with what this call added to it.
    """

    values: dict[Place, Any]
    assigned: set[Place]
    appended: list[tuple[Any, list[Any]]]


class HookWatch:
    """Follows what a hook does to the attributes of its `owners`."""

    def __init__(self, owners: Sequence[Any]) -> None:
        self._owners = owners
        self._before: _Snapshot | None = None
        self._tables: dict[Place, dict[Any, Any]] = {}
        # By place: the value before the hook first assigned it, after its latest call, and now.
        self._original: dict[Place, Any] = {}
        self._latest: dict[Place, Any] = {}
        self._shown: dict[Place, Any] = {}

    def before_call(self) -> None:
        if self._owners:
            self.show_latest()
            self._before = _Snapshot(self._owners, self._submodules)

    def after_call(self, is_ahead: bool) -> Kept | None:
        before, self._before = self._before, None
        if before is None:
            return None
        if is_ahead:
            before.refuse_changes_in_place()
        assigned = set()
        for table, key, old in before.assignments():
            assigned.add(place := (id(table), key))
            # Only a cache gets new keys without end, and its entries may as well stay.
            if len(self._tables) < _MOST_RESTORED_PLACES:
                self._tables[place] = table
                self._original.setdefault(place, old)
        self._latest = self._shown = {place: self._read(place) for place in self._tables}
        return Kept(self._latest, assigned, before.appended() if is_ahead else [])

    def take_back(self, calls: Sequence[Kept]) -> None:
        """Hide what calls that ran ahead have appended, until `show` is given each."""
        for kept in reversed(calls):
            for target, items in kept.appended:
                for _ in items:
                    target.pop()

    def show(self, kept: Kept) -> None:
        """Put back what one call left, for its step."""
        values = self._original | kept.values
        for place, value in values.items():
            found = self._read(place)
            # A step may clear what it has used. Any other value, the hook might have read.
            is_cleared = (found is None or found is _UNSET) and place in kept.assigned
            if found is not self._shown[place] and not is_cleared:
                raise _cannot_put_back(f"other code has assigned {place[1]!r} in the meantime")
            self._write(place, value)
        self._shown = values
        for target, items in kept.appended:
            target.extend(items)

    def show_latest(self) -> None:
        for place, value in self._latest.items():
            if self._read(place) is self._shown[place]:  # and not what other code has put there
                self._write(place, value)
        self._shown = self._latest

    @cached_property
    def _submodules(self) -> list[nn.Module]:
        return [m for one in self._owners if isinstance(one, nn.Module) for m in one.modules()]

    def _read(self, place: Place) -> Any:
        return self._tables[place].get(place[1], _UNSET)

    def _write(self, place: Place, value: Any) -> None:
        if value is _UNSET:
            self._tables[place].pop(place[1], None)
        else:
            self._tables[place][place[1]] = value


class _List(NamedTuple):
    key: Any
    target: Any
    length: int
    tail: list[Any]


class _Array(NamedTuple):
    key: Any
    target: Any
    contents: Any


class _Snapshot:
    """The attributes of some objects at one moment, and the contents of those attributes."""

    def __init__(self, owners: Sequence[Any], submodules: list[nn.Module]) -> None:
        near = [table for owner in owners for table in _tables_in(owner)]
        buffers = [table for module in submodules if (table := _private.tensor_tables(module)[1])]
        tables = [*near, *map(vars, submodules), *buffers]
        self._tables = {id(table): (table, dict(table)) for table in tables}
        items = {id(value): (key, value) for table in near for key, value in table.items()}.values()
        self._lists = [
            _List(key, value, len(value), _tail(value, len(value)))
            for key, value in items
            if type(value) in (list, deque)
        ]
        self._arrays = [
            _Array(key, value, _contents(value))
            for key, value in items
            if isinstance(value, np.ndarray) or is_dense(value)
        ]
        # Too many to read, but an edit raises the version, as batch norm does of its counter.
        self._buffers = [
            _Array(key, value, _private.version_of(value))
            for table in buffers
            for key, value in table.items()
            if is_dense(value) and not value.is_inference()
        ]

    def assignments(self) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
        """Each table and key that now has another value, with the old one."""
        for table, old in self._tables.values():
            if len(table) != len(old) or any(map(is_not, table.values(), old.values())):
                for key in {**old, **table}:
                    if old.get(key, _UNSET) is not table.get(key, _UNSET):
                        yield table, key, old.get(key, _UNSET)

    def appended(self) -> list[tuple[Any, list[Any]]]:
        return [
            (target, [target[index] for index in range(length, len(target))])
            for _, target, length, _ in self._lists
            if len(target) > length
        ]

    def refuse_changes_in_place(self) -> None:
        for key, array, contents in self._arrays:
            if _contents(array) != contents:
                raise _cannot_put_back(f"it changes the array {key!r} in place")
        for key, buffer, version in self._buffers:
            if _private.version_of(buffer) != version:
                raise _cannot_put_back(f"it changes the buffer {key!r} in place")
        for key, target, length, tail in self._lists:
            if len(target) < length or any(map(is_not, _tail(target, length), tail)):
                raise _cannot_put_back(f"it changes the list {key!r} other than by appending")


def _tables_in(value: Any, depth: int = 2) -> Iterator[dict[Any, Any]]:
    """The dict of an object's attributes, or a dict itself, and those of what that holds."""
    table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(table, dict) or len(table) > _MOST_ITEMS_IN_WATCHED_DICT:
        return
    yield table
    for key, child in table.items() if depth else ():
        is_lightnings_or_ours = str(key).lstrip("_").startswith(("trainer", "fabric", "devmove"))
        if not is_lightnings_or_ours and not isinstance(child, (nn.Module, Tensor)):
            yield from _tables_in(child, depth - 1)


def _contents(array: Tensor | np.ndarray) -> Any:
    has_version = isinstance(array, Tensor) and not array.is_inference()
    version = _private.version_of(array) if has_version else None  # type: ignore[arg-type]
    return version, checksum_of(array, is_whole=False)


def _tail(items: Any, length: int) -> list[Any]:
    start = max(0, length - _MOST_COMPARED_LIST_ITEMS)
    return items[start:length] if type(items) is list else list(items)[start:length]


def _cannot_put_back(cause: str) -> RuntimeError:
    return RuntimeError(
        "With accumulate_grad_batches > 1, on_before_batch_transfer runs for all of a step's "
        "batches before the first is trained on, and what it keeps on `self` is put back for each "
        f"in its turn. That cannot be done here, since {cause}. Keep the value in the batch, or "
        "move that code to on_after_batch_transfer."
    )
