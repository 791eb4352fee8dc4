"""Finding out whether a collate function reorders rows, by giving it copies in another order."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, default_collate, default_convert

from ..batches.walk import apply_to_sample
from ..data.collator import TaskCollator
from ..data.packed_collate import PackedCollate
from ..data.randomness import seeded
from .row_moves import Fields, fields_of, is_dense, is_reordered, needs_uid, numbers_of

FIRST_BATCHES = 4
BATCHES_BETWEEN_TRIALS = 64
_PLAIN = frozenset({int, float, bool, str})
_GRAPH_COLLATER = "torch_geometric.loader.dataloader.Collater"


class OrderCheck:
    """A collate function that raises if the one that it wraps does not keep the rows' order.

    A trial takes as long as several batches, so not every batch gets one. Rows that tie hide a
    stable sort, so a batch also gets one if it is the first in which some field differs by row.

    Args:
        gets_rows: False if it gets a data set's item, where a list may be of rows or of fields.
    """

    def __init__(self, collate_fn: Callable[[Any], Any], gets_rows: bool) -> None:
        self.collate_fn, self._gets_rows = collate_fn, gets_rows
        self._batches = 0
        self._seen_to_differ: set[tuple[Any, Callable[[Any], Any]]] = set()

    def __call__(self, rows: Any) -> Any:
        # A data set's `__getitems__` may give a ready batch in place of a list of rows.
        if not isinstance(rows, list) or len(rows) < 2:
            return self.collate_fn(rows)
        number, self._batches = self._batches, self._batches + 1
        is_due = number < FIRST_BATCHES or number % BATCHES_BETWEEN_TRIALS == 0
        may_be_refilled = any(row is None for row in rows)
        if not (self._note_differences(rows) or is_due or may_be_refilled):
            return self.collate_fn(rows)
        copies = _copy(rows)
        batch = self.collate_fn(rows)  # first, so that its own errors come as they are
        try:
            reorders = self._reorders(copies, seed=number)
        except Exception as error:
            if not self._gets_rows:
                return batch
            raise needs_uid(f"the collate function failed on copies of them: {error!r}") from error
        if reorders:
            raise needs_uid("the collate function reorders them")
        return batch

    def __getattr__(self, name: str) -> Any:
        if name == "collate_fn":  # while being unpickled
            raise AttributeError(name)
        return getattr(self.collate_fn, name)

    def _note_differences(self, rows: list[Any]) -> bool:
        """Whether the size or the value of some field differs by row for the first time."""
        before, by_row = len(self._seen_to_differ), [_by_key(row) for row in rows]
        for key in by_row[0]:
            for aspect in (_size, _value):
                if (key, aspect) in self._seen_to_differ:
                    continue
                first, *others = (aspect(fields.get(key)) for fields in by_row)
                if any(other != first for other in others):
                    self._seen_to_differ.add((key, aspect))
        return len(self._seen_to_differ) > before

    def _reorders(self, rows: list[Any], seed: int) -> bool:
        if len(rows) == 2:  # reversing two rows looks the same as rotating them
            rows = [*rows, rows[0]]

        def collate(some: list[Any], seed: int) -> Fields:
            return fields_of(_call_aside(self.collate_fn, _copy(some), seed))

        return is_reordered(collate, rows, seed)


def checked(loader: DataLoader[Any]) -> Any:
    """The loader's collate function within an `OrderCheck`, unless it is known to keep order."""
    collate_fn = loader.collate_fn
    inner = collate_fn.collate_fn if isinstance(collate_fn, PackedCollate) else collate_fn
    kind = type(inner)
    is_for_graphs = f"{kind.__module__}.{kind.__name__}" == _GRAPH_COLLATER
    is_torchs = inner is default_collate or inner is default_convert
    if is_torchs or is_for_graphs or kind in (TaskCollator, OrderCheck):
        return collate_fn
    return OrderCheck(inner, gets_rows=loader.batch_sampler is not None)


def _call_aside(collate_fn: Any, rows: list[Any], seed: int) -> Any:
    """Call it with the same random numbers each time, and leave its generators as they were."""
    if not inspect.isroutine(collate_fn):
        collate_fn = copy.copy(collate_fn)  # it may count its calls
    numpys = np.random.get_state()  # `seeded` forgets the normal number that NumPy has in hand
    try:
        with seeded(seed, _holders_of_generators(collate_fn)):
            return collate_fn(rows)
    finally:
        np.random.set_state(numpys)


def _holders_of_generators(collate_fn: Any) -> Iterator[Any]:
    yield collate_fn
    yield getattr(collate_fn, "__self__", None)
    if isinstance(collate_fn, partial):
        yield SimpleNamespace(**collate_fn.keywords)
        yield from _holders_of_generators(collate_fn.func)
    elif inspect.isfunction(collate_fn):
        with suppress(ValueError):  # a variable of its closure is not set yet
            named = inspect.getclosurevars(collate_fn)
            yield SimpleNamespace(**{**named.globals, **named.nonlocals})


def _copy(node: Any) -> Any:
    """A collate function may edit its rows. `deepcopy` would copy all that a view is cut from."""
    if isinstance(node, Tensor):
        return node.detach().clone()
    if type(node) is dict:
        return {key: _copy(value) for key, value in node.items()}
    if type(node) is list and _PLAIN.issuperset(map(type, node)):
        return list(node)
    if type(node) in (list, tuple):
        return type(node)(map(_copy, node))
    with suppress(TypeError):  # such as an open file, which can only be shared
        return copy.copy(apply_to_sample(_copy, node))
    return node


def _by_key(row: Any) -> Mapping[Any, Any]:
    if isinstance(row, Mapping):
        return row
    if isinstance(row, tuple):
        return dict(enumerate(row))
    return getattr(row, "__dict__", None) or {None: row}


def _size(field: Any) -> Any:
    if isinstance(field, (Tensor, np.ndarray)):
        return field.shape
    if isinstance(field, (str, bytes, list, tuple)):
        return len(field)
    return [_size(value) for value in field.values()] if isinstance(field, Mapping) else None


def _value(field: Any) -> Any:
    if isinstance(field, Tensor):
        return numbers_of(field).tobytes() if is_dense(field) else None
    if isinstance(field, (np.ndarray, np.generic)):
        return field.tobytes()
    if isinstance(field, list):
        return field if _PLAIN.issuperset(map(type, field)) else None
    if isinstance(field, Mapping):
        return [_value(value) for value in field.values()]
    return field if type(field) in _PLAIN else None
