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
    for key, child in children_of(node):
        if not is_list or not _is_plain(child):
            fields |= fields_of(child, (*path, key))
    return fields


def is_reordered(given: Fields, rotated: Fields, alike: Callable[[], Fields], rows: int) -> bool:
    """Whether a collate function reorders rows, from three of its batches.

    Each field has a say by its size, since a sorted batch may hold a small field in the first
    order, such as the way back, and an unsorted one a small sorted field, such as the lengths.

    Args:
        given: The batch of some rows.
        rotated: That of the same rows, with the first moved to the end.
        alike: Makes that of the first row repeated. It shows what does not depend on the rows.
        rows: How many there are.
    """
    kept, moved = 0, []
    for path in given.keys() & rotated.keys():
        one, other = given[path], rotated[path]
        axes = [n for n, size in enumerate(one.shape) if size == rows and one.shape == other.shape]
        if any(_same(np.roll(one, -1, axis), other) for axis in axes):
            kept += 0 if _same(one, other) else one.size
        elif any(_has_same_rows(one, other, axis) for axis in axes):
            moved.append(path)
    if not moved and not kept and all(_same(given[p], rotated.get(p)) for p in given):
        moved = list(given)  # rows laid end to end, in an order that is not the one given
    if not moved or sum(given[path].size for path in moved) < kept:
        return False
    constants = alike()
    size = sum(given[path].size for path in moved if not _same(given[path], constants.get(path)))
    return size > 0 and size >= kept


class RowSample(NamedTuple):
    """Some values of each row of a batch's largest tensor, by which to know the rows later."""

    shape: torch.Size
    values: Tensor

    @classmethod
    def of(cls, batch: Any) -> RowSample | None:
        tensors = [t for t, _ in tensors_in(batch) if is_dense(t) and t.ndim and t.numel()]
        if not tensors:
            return None
        largest = max(tensors, key=Tensor.numel).detach()
        flat = largest.reshape(len(largest), -1)
        step = -(-flat.shape[1] // _SAMPLED_VALUES)
        return cls(largest.shape, flat[:, ::step].to("cpu", copy=True))

    def is_reordered_in(self, batch: Any) -> bool:
        later = RowSample.of(batch)
        if later is None or later.shape != self.shape:
            return False
        before, after = numbers_of(self.values.to(later.values.dtype)), numbers_of(later.values)
        return not _same(before, after) and _has_same_rows(before, after, 0)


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


def _has_same_rows(one: np.ndarray, other: np.ndarray, axis: int) -> bool:
    """In any order."""
    ones, others = (sorted(row.tobytes() for row in np.moveaxis(a, axis, 0)) for a in (one, other))
    return ones == others
