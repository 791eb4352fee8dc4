"""Telling from two batches whether rows have changed places."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ..batches.paths import Parts
from ..batches.walk import children_of, tensors_in

Fields = dict[Parts, np.ndarray]
_SAMPLED_VALUES = 256
_SAMPLED_TENSORS = 8
_OTHER_SEEDS = 24


def needs_uid(cause: str) -> ValueError:
    return ValueError(
        f"PredictionCollector cannot tell which of the data set's rows is which: {cause}. Give "
        "each row an id, and set the module's `uid` to its path in the batch, as in uid = 'id'. "
        "PredictionCollector(order='uid') then sorts by it."
    )


def fields_of(node: Any, path: Parts = ()) -> Fields:
    """A batch's contents as arrays of numbers, by path. Strings are hashed."""
    if isinstance(node, PackedSequence):  # sorted within, but it remembers the rows' order
        node = pad_packed_sequence(node, batch_first=True)[0]
    if isinstance(node, Tensor):
        return {path: numbers_of(node)} if is_dense(node) else {}
    if isinstance(node, np.ndarray):
        return fields_of(node.tolist(), path) if node.dtype.hasobject else {path: node}
    if isinstance(node, (Number, str, bytes)):
        return {path: np.array(hash(repr(node)))}
    fields: Fields = {}
    is_list = type(node) in (list, tuple)
    if is_list:  # it may have an item for each row
        fields[path] = np.array([_hash(item) for item in node], dtype=np.int64)
    # The batch itself may be a plain object, which the walk does not enter.
    attributes = {} if path else getattr(node, "__dict__", {})
    for key, child in children_of(node) or attributes.items():
        if not is_list or not _is_plain(child):
            fields |= fields_of(child, (*path, key))
    return fields


def is_reordered(collate: Callable[[list[Any], int], Fields], rows: list[Any], seed: int) -> bool:
    """Whether `collate(rows, seed)` reorders rows: if not, rotating them rotates its fields.

    Each field has a say by its size, since a sorted batch may hold a small field in the first
    order, such as the way back, and an unsorted one a small sorted field, such as the lengths.
    """
    turned, other_seeds = rows[1:] + rows[:1], range(seed + 1, seed + 1 + _OTHER_SEEDS)
    given, rotated = collate(rows, seed), collate(turned, seed)
    followed, moved = _compare(given, rotated, len(rows))
    is_unchanged = _all_same(given, rotated)
    if not moved and not is_unchanged:
        return False
    alike = collate(rows[:1] * len(rows), seed)  # shows what does not depend on the rows
    if is_unchanged and not _all_same(given, alike):  # so it is sorted, bar chance
        return all(_all_same(collate(rows, s), collate(turned, s)) for s in other_seeds)
    moved = {path for path in moved if not _same(given[path], alike.get(path))}
    size_that_followed = max(1, sum(given[path].size for path in followed))
    for other_seed in other_seeds:  # a random field may have looked reordered by chance
        if sum(given[path].size for path in moved) < size_that_followed:
            return False
        again = collate(rows, other_seed)
        moved = {p for p in moved if p in again and _is_rearranged(given[p], again[p], len(rows))}
    return sum(given[path].size for path in moved) >= size_that_followed


class RowSample(NamedTuple):
    """Some values of each row of a batch's largest tensors, by which to know the rows later.

    Attributes:
        by_path: Each tensor's shape and sampled values, the largest first.
    """

    by_path: dict[Parts, tuple[torch.Size, Tensor]]

    @classmethod
    def of(cls, batch: Any) -> RowSample:
        found = [
            (t, trail) for t, trail in tensors_in(batch) if is_dense(t) and t.ndim and t.numel()
        ]
        by_path = {}
        for tensor, trail in sorted(found, key=lambda one: -one[0].numel())[:_SAMPLED_TENSORS]:
            flat = tensor.detach().reshape(len(tensor), -1)
            step = -(-flat.shape[1] // _SAMPLED_VALUES)
            by_path[trail.parts] = tensor.shape, flat[:, ::step].to("cpu", copy=True)
        return cls(by_path)

    def is_reordered_in(self, batch: Any) -> bool:
        """The largest tensor decides that has the same rows as before, and not all alike."""
        later = RowSample.of(batch).by_path
        for path, (shape, values) in self.by_path.items():
            if path not in later or later[path][0] != shape:
                continue
            before, after = numbers_of(values.to(later[path][1].dtype)), numbers_of(later[path][1])
            if len(set(_rows_of(before, 0))) > 1 and _has_same_rows(before, after, 0):
                return not _same(before, after)
        return False


def _compare(given: Fields, rotated: Fields, rows: int) -> tuple[set[Parts], set[Parts]]:
    """The fields that followed a rotation of the rows, and those that took another order."""
    followed, moved, unchanged = set(), set(), set()
    for path in given.keys() & rotated.keys():
        one, other = given[path], rotated[path]
        axes = _axes(one, rows)
        if _same(one, other):
            unchanged.add(path)
        if any(_same(np.roll(one, -1, axis), other) for axis in axes):
            followed.add(path)
        elif one.shape == other.shape and any(
            # As sets, since a function that drops a row may repeat another in its place.
            set(_rows_of(one, axis)) == set(_rows_of(other, axis))
            for axis in axes
        ):
            moved.add(path)
    followed -= unchanged  # all rows are alike in these
    if not followed:
        # Rows may be laid end to end. Then a sort leaves their offsets as they were.
        moved |= {p for p in unchanged if given[p].dtype.kind == "i" and given[p].size > rows}
    # What lies within a list that follows the rows belongs to one row.
    return followed, {p for p in moved if not any(p[:n] in followed for n in range(len(p)))}


def _hash(item: Any) -> int:
    if _is_plain(item):
        return hash(repr(item))
    return hash(tuple(array.tobytes() for array in fields_of(item).values()))


def _is_plain(item: Any) -> bool:
    """A number, a string or a list of them."""
    return isinstance(item[0] if type(item) is list and item else item, (Number, str, bytes))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def numbers_of(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _same(one: np.ndarray, other: np.ndarray | None) -> bool:
    """By their bytes, so that NaN equals NaN."""
    return other is not None and one.shape == other.shape and one.tobytes() == other.tobytes()


def _all_same(one: Fields, other: Fields) -> bool:
    return all(_same(array, other.get(path)) for path, array in one.items())


def _axes(array: np.ndarray, rows: int) -> list[int]:
    """Those along which the rows may lie, since some batches have time first."""
    return [axis for axis, size in enumerate(array.shape) if size == rows]


def _is_rearranged(one: np.ndarray, other: np.ndarray, rows: int) -> bool:
    if one.shape != other.shape:
        return False
    return _same(one, other) or any(_has_same_rows(one, other, axis) for axis in _axes(one, rows))


def _has_same_rows(one: np.ndarray, other: np.ndarray, axis: int) -> bool:
    """In any order."""
    return sorted(_rows_of(one, axis)) == sorted(_rows_of(other, axis))


def _rows_of(array: np.ndarray, axis: int) -> list[bytes]:
    return [row.tobytes() for row in np.moveaxis(array, axis, 0)]
