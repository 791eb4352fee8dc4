"""One task's labels in one batch: where they are, and how to pick them without a sync."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .task import Task
from .tensors import is_present, to_device, to_host_array

Array = TypeVar("Array", np.ndarray, Tensor)

_FEW_ENTRIES = 4096


@dataclass(eq=False, slots=True)
class Labels:
    """The labels of one task, or of a stack of alike tasks. Its counts never change.

    A *position* holds one label or none, and an *entry* is a position that has one. The counts
    are known on the host. The mask is made from `label`, on its device.

    Attributes:
        task: The task, or the first of the stack.
        numbers: The places of its tasks in their `TaskSet`.
        label: Positions first. A stack's is `[tasks, rows]`; a vector label's vectors come last.
        counted_mask: The mask as it was when counted, on the device where that was done.
        found: The number of entries in each column, or in each task of a stack.
        divisors: What each column's summed loss is divided by.
        highest: The greatest label of each task, to be held against its output's classes.
        entry_count: The sum of `found`.
        is_vector: Whether each label is a vector, as a soft label is.
        weights: Sample weights, which broadcast against the positions.
        rows: The only rows that may have entries; None for all.
        entry_divisors: What each entry adds to its divisor; None if all add 1.
    """

    task: Task
    numbers: list[int]
    label: Tensor
    counted_mask: Tensor
    found: np.ndarray
    divisors: np.ndarray
    highest: list[float]
    entry_count: int
    is_vector: bool = False
    weights: Tensor | None = None
    rows: np.ndarray | None = None
    entry_divisors: np.ndarray | None = None
    _host_index: np.ndarray | None = None
    _columns: np.ndarray | None = None
    _mask: Tensor | None = None
    _index: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.counted_mask.shape

    @property
    def is_dense(self) -> bool:
        return self.entry_count == self.counted_mask.numel()

    @property
    def mask(self) -> Tensor:
        """True at each entry."""
        if self._mask is None:
            if self.counted_mask.device == self.label.device:
                self._mask = self.counted_mask
            else:
                self._mask = find_entries(self.task, self.label, self.is_vector, self.rows)
        return self._mask

    @property
    def index(self) -> Tensor | None:
        """The entries' places in the flattened mask; None if every position is an entry."""
        if self._index is None and self.entry_count < self.counted_mask.numel():
            if self.label.is_cpu:
                self._index = torch.from_numpy(self.host_index())
            else:
                self._index = index_of(self.mask, self.entry_count)
        return self._index

    def host_index(self) -> np.ndarray:
        if self._host_index is None:
            self._host_index = self.host_mask().ravel().nonzero()[0]
        return self._host_index

    def index_nearest_host(self) -> Tensor | None:
        """`index`, but the host's if counting has listed the entries there."""
        is_listed = self._host_index is not None and not self.is_dense
        return torch.from_numpy(self.host_index()) if is_listed else self.index

    def columns(self) -> np.ndarray:
        """Each entry's column, or its task's place in a stack."""
        if self._columns is None and len(self.numbers) > 1:
            self._columns = self.host_index() // self.shape[1]
        elif self._columns is None:
            self._columns = columns_of(self.host_index(), len(self.found))
        return self._columns

    def with_tensors(self, label: Tensor, weights: Tensor | None) -> Labels:
        """The same labels, in tensors that have been moved or widened."""
        return replace(self, label=label, weights=weights, _mask=None, _index=None)

    def on(self, tensor: Tensor) -> Labels:
        """On `tensor`'s device. Labels may have been kept on the host, or outputs be elsewhere."""
        if (self.label.is_cpu and tensor.is_cpu) or self.label.device == tensor.device:
            return self
        return self.with_tensors(to_device(self.label, tensor.device), self.weights)

    def member(self, place: int, task: Task, label: Tensor) -> Labels:
        """One task of a stack by itself, given its own label."""
        found, mask = self.found[place : place + 1], self.counted_mask[place].view(label.shape)
        highest, count = [self.highest[place]], int(found[0])
        return Labels(
            task,
            [self.numbers[place]],
            label,
            mask,
            found,
            divisors=found,
            highest=highest,
            entry_count=count,
        )

    def sum_by_column(self, values: Tensor) -> Tensor:
        """From a value at each position to one for each column."""
        return sum_by_column(values, len(self.found), len(self.numbers) > 1)

    def pick(self, tensor: Tensor) -> Tensor:
        """The entries of a tensor whose leading dimensions are the positions."""
        return take(tensor, self.counted_mask.ndim, self.index)

    def pick_weights(self, weights: Tensor) -> Tensor:
        """A loss's own weights, which broadcast against the positions, at each entry."""
        return self.pick(self.spread(weights))

    def scatter(self, values: Tensor) -> Tensor:
        """The reverse of `pick`, with 0 at the holes."""
        if self.index is not None:
            values = values.new_zeros(self.shape.numel()).scatter_(0, self.index, values)
        return values.view(self.shape)

    def spread(self, weights: Tensor) -> Tensor:
        """Broadcast a loss's own weights against the positions."""
        try:
            return weights.broadcast_to(self.shape)
        except RuntimeError:
            raise self.task.error(
                f"weights must broadcast to the label's shape, {list(self.shape)}. "
                f"Found {list(weights.shape)}."
            ) from None

    def weight_by_position(self) -> Tensor | None:
        if self.weights is None:
            return None
        return to_device(self.weights, self.label.device).broadcast_to(self.shape)

    def host_mask(self, column: int | None = None) -> np.ndarray:
        return of_column(to_host_array(self.counted_mask), column)

    def selected_count(self, dims: int, column: int | None = None) -> int:
        """How many places along the first `dims` dimensions have an entry below them."""
        if column is None and math.prod(self.shape[dims:]) == 1:
            return self.entry_count
        return int(np.count_nonzero(any_below(self.host_mask(column), dims)))

    def select(self, tensor: Tensor, dims: int, column: int | None = None) -> Tensor:
        """Flatten the first `dims` dimensions, and keep the places that have an entry below."""
        if column is None and math.prod(self.shape[dims:]) == 1:
            return take(tensor, dims, self.index)
        chosen = any_below(of_column(self.mask, column), dims)
        count = self.selected_count(dims, column)
        return take(tensor, dims, None if count == chosen.numel() else index_of(chosen, count))


def find_entries(task: Task, label: Any, is_vector: bool, rows: np.ndarray | None) -> Any:
    """The mask of a host array, or of a tensor on any device."""
    mask = is_present(label, task.ignore_index)
    if is_vector:
        mask = any_below(mask, 1) if task._is_by_row else mask.any(-1)
    if rows is not None:
        kept: Any = to_device(rows, mask.device) if isinstance(mask, Tensor) else rows
        mask &= along_rows(kept, mask.ndim)
    return mask


def sum_by_column(values: Array, width: int, is_stack: bool, **options: Any) -> Array:
    if is_stack:
        return values.sum(1, **options)
    if values.ndim != 2 or values.shape[1] != width:
        values = values.reshape(-1, width)
    return values.sum(0, **options)


def columns_of(index: np.ndarray, width: int) -> np.ndarray:
    return index - index // width * width  # several times faster than `%`


def order_by_column(columns: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The entries in the order of their columns, and how many each column has."""
    sizes = np.bincount(columns)
    narrow = columns.astype(np.min_scalar_type(len(sizes)), copy=False)  # which sorts by radix
    return np.argsort(narrow, kind="stable"), sizes.tolist()


def index_of(mask: Tensor, count: int) -> Tensor:
    """The flat places where `mask` is true. Knowing their `count` spares the sync."""
    if mask.is_cpu:
        return torch.from_numpy(mask.numpy().ravel().nonzero()[0])  # quicker than torch's
    if count == 0:
        return torch.empty(0, dtype=torch.int64, device=mask.device)
    if mask.is_mps:  # which long lacked nonzero_static
        return mask.reshape(-1).nonzero().view(-1)
    return torch.nonzero_static(mask.reshape(-1), size=count, fill_value=0).view(-1)


def take(tensor: Tensor, dims: int, index: Tensor | None) -> Tensor:
    """Flatten the first `dims` dimensions and keep the places in `index`."""
    if index is None:
        return tensor.flatten(0, dims - 1)
    if not (tensor.is_cpu and index.is_cpu):
        index = to_device(index, tensor.device)
    elif dims == tensor.ndim and index.numel() <= _FEW_ENTRIES:
        return tensor.take(index)  # one step less, here and in backward
    return tensor.flatten(0, dims - 1).index_select(0, index)


def any_below(mask: Array, dims: int) -> Array:
    if dims >= mask.ndim:
        return mask
    return mask.reshape(*mask.shape[:dims], math.prod(mask.shape[dims:])).any(-1)  # type: ignore[return-value]


def of_column(mask: Array, column: int | None) -> Array:
    return mask if column is None or mask.ndim == 1 else mask[..., column]


def along_rows(values: Array, ndim: int) -> Array:
    return values.reshape(len(values), *[1] * (ndim - 1))
