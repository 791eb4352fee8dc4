"""Where one task's labels are in one batch, worked out and checked on the host."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .binary import BinaryTask
from .multiclass import MulticlassTask
from .regression import RegressionTask
from .shipped import Shipped
from .task import Shape, Task, same_bar_trailing_one

BULKY_POSITIONS = 1 << 16


def find_present(task: Task, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        if task.ignore_index is None:
            return np.ones(values.shape, dtype=bool)
        return values != task.ignore_index
    present = values == values
    if task.ignore_index is not None:
        present &= values != task.ignore_index
    return present


class Labels:
    """A *position* holds one label, or none; an *entry* is a position that has one.

    Attributes:
        mask: True at each entry. It has the label's shape, less the classes of a soft label.
        is_bulky: Whether listing the entries would cost the host more than masking costs a device.
        found: The number of entries, by column.
        counts: What each column's summed loss is divided by.
    """

    def __init__(
        self,
        task: Task,
        values: np.ndarray,
        sample_weights: np.ndarray | None = None,
        rows: np.ndarray | None = None,
        soft: bool | None = None,
        first_slot: int = 0,
    ) -> None:
        self.task = task
        self.soft = False
        if values.ndim == 0:
            values = values.reshape(1)
        mask = find_present(task, values)
        if isinstance(task, MulticlassTask) and values.dtype.kind == "f":
            self.soft = task.looks_soft(values, mask) if soft is None else soft
            if self.soft:
                mask, values = (
                    np.asarray(mask.any(task.class_dim)),
                    np.moveaxis(values, task.class_dim, -1),
                )
        self._check_columns(mask.shape)
        if rows is not None:
            if len(rows) != len(mask):
                raise task.error(f"{len(mask)} rows must be marked. Found {len(rows)} marks.")
            mask = mask & _along_rows(rows, mask.ndim)
        self.mask = mask
        self.shape: Shape = mask.shape
        self.count = int(np.count_nonzero(mask))

        self._first_slot = first_slot
        self.is_bulky = mask.size >= BULKY_POSITIONS and self._has_plain_loss(
            values, sample_weights
        )
        if self.is_bulky:
            # Zero is a valid label, and the extremes are all that the checks need.
            kept = values * mask
            entries = np.array([np.fmin.reduce(kept, None), np.fmax.reduce(kept, None)])
        else:
            entries = values.reshape(mask.size, *values.shape[mask.ndim :])
            entries = entries if self.index is None else entries.take(self.index.host, axis=0)
        self.highest_class = 0
        if self.count:
            task.check_labels(entries)
            if isinstance(task, MulticlassTask) and not self.soft:
                self.highest_class = int(entries.max())

        self.found = self._by_column(None)
        self.sample_weights = None if sample_weights is None else self._per_entry(sample_weights)
        self.counts = self._denominators(entries)

        # Set once a model has looked, after which it may return outputs for the entries alone.
        self.consulted = False
        self._selections: dict[int, tuple[Shipped | None, Shipped | None, Shape]] = {}

    @cached_property
    def index(self) -> Shipped | None:
        """The entries' places in the flattened mask; None if every position is an entry."""
        return None if self.count == self.mask.size else Shipped(self.mask.ravel().nonzero()[0])

    @cached_property
    def columns(self) -> np.ndarray | None:
        """Each entry's column; None with fewer than two."""
        if (width := len(self.task.names)) == 1:
            return None
        places = self.places()
        return places - places // width * width  # several times faster than `%`

    @cached_property
    def column_slots(self) -> Shipped:
        return Shipped(np.arange(self._first_slot, self._first_slot + len(self.task.names)))

    @cached_property
    def slots(self) -> Shipped:
        """Each entry's slot, or the one slot of them all."""
        return (
            self.column_slots if self.columns is None else Shipped(self.columns + self._first_slot)
        )

    @cached_property
    def shipped_mask(self) -> Shipped:
        return Shipped(self.mask)

    def places(self) -> np.ndarray:
        return np.arange(self.mask.size) if self.index is None else self.index.host

    def mask_on(self, device: torch.device) -> Tensor:
        """From whichever of the mask and the index has been sent there."""
        if self.is_bulky:
            return self.shipped_mask.on(device).clone()
        mask = torch.full((self.mask.size,), self.index is None, dtype=torch.bool, device=device)
        if self.index is not None:
            mask.index_fill_(0, self.index.on(device), True)
        return mask.view(self.shape)

    def of_column(self, column: int | None) -> np.ndarray:
        return self.mask if column is None or self.mask.ndim == 1 else self.mask[..., column]

    def active_rows(self, column: int | None = None) -> np.ndarray:
        return any_below(self.of_column(column), 1)

    def pick(self, tensor: Tensor) -> Tensor:
        """The entries of a tensor whose leading dimensions are the positions."""
        return take(tensor, len(self.shape), self.index)

    def pick_label(self, label: Tensor) -> Tensor:
        return self.pick(self.by_position(label))

    def by_position(self, label: Tensor) -> Tensor:
        if isinstance(self.task, MulticlassTask) and self.soft:
            return label.movedim(self.task.class_dim, -1)
        return label if label.ndim else label.reshape(1)

    def spread(self, weights: Tensor) -> Tensor:
        """Broadcast `weights` against the label."""
        try:
            return weights.broadcast_to(self.shape)
        except RuntimeError:
            raise self.task.error(
                f"weights must broadcast to the label's shape, {list(self.shape)}. "
                f"Found {list(weights.shape)}."
            ) from None

    def selection(self, dims: int) -> tuple[Shipped | None, Shipped | None, Shape]:
        """Select along the first `dims` dimensions wherever a label lies below.

        Returns the index that does so, the entries' index in the result, and its shape.
        """
        if dims not in self._selections:
            rest = self.shape[dims:]
            if math.prod(rest) == 1:
                self._selections[dims] = self.index, None, (self.count, *rest)
            else:
                grid = self.mask.reshape(-1, math.prod(rest))
                chosen = any_below(grid, 1)
                inner = grid[chosen]
                self._selections[dims] = index_of(chosen), index_of(inner), (len(inner), *rest)
        return self._selections[dims]

    def _has_plain_loss(self, values: np.ndarray, sample_weights: np.ndarray | None) -> bool:
        """Whether the loss may be computed at every position, and masked afterwards."""
        task = self.task
        if task.loss is not None or sample_weights is not None:
            return False
        if type(task) is MulticlassTask:
            return (
                task.class_dim == 1
                and values.ndim > 1
                and values.dtype.kind != "f"
                and not task.class_weight
            )
        return type(task) in (BinaryTask, RegressionTask)

    def _check_columns(self, shape: Shape) -> None:
        width = len(self.task.names)
        if width > 1 and (len(shape) < 2 or shape[-1] != width):
            raise self.task.error(
                f"the label must have shape [rows, ..., {width}], one entry for each column. "
                f"Found {list(shape)}."
            )
        if width == 1 and self.task.columns is not None and len(shape) > 1 and shape[-1] != 1:
            raise self.task.error(f"the label must have 1 column. Found shape {list(shape)}.")

    def _by_column(self, weights: np.ndarray | None) -> np.ndarray:
        if self.is_bulky and weights is None and (width := len(self.task.names)) > 1:
            return self.mask.reshape(-1, width).sum(axis=0, dtype=np.int32)
        if self.columns is not None:
            return np.bincount(self.columns, weights, len(self.task.names))
        return np.array([self.count if weights is None else weights.sum()])

    def _per_entry(self, weights: np.ndarray) -> Shipped:
        if same_bar_trailing_one(weights.shape, self.shape):
            weights = weights.reshape(self.shape)
        elif weights.shape in (self.shape[:1], (self.shape[0], 1)):
            weights = np.broadcast_to(_along_rows(weights, self.mask.ndim), self.shape)
        else:
            raise self.task.error(
                f"sample_weight must have one value for each row, [{self.shape[0]}], or for each "
                f"label, {list(self.shape)}. Found shape {list(weights.shape)}."
            )
        weights = weights[self.mask].astype(np.float64)
        if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
            raise self.task.error(
                f"sample_weight must be finite and not negative. Found {weights[bad][0]:g}."
            )
        return Shipped(weights)

    def _denominators(self, entries: np.ndarray) -> np.ndarray:
        task = self.task
        weights = None if self.sample_weights is None else self.sample_weights.host
        # As in torch, class weights enter the divisor only when the labels are classes.
        if isinstance(task, MulticlassTask) and task.class_weight is not None and not self.soft:
            task.check_classes(self.highest_class, len(task.class_weight.host))
            by_class = task.class_weight.host.numpy()[entries.astype(np.intp)]
            weights = by_class if weights is None else weights * by_class
        if task.average_over == "rows" and self.count:
            # Each entry counts for its share of its row, so that a row counts once.
            grid = self.mask.reshape(self.shape[0], -1, len(task.names))
            if weights is None:
                return grid.any(axis=1).sum(axis=0)
            in_row = np.broadcast_to(grid.sum(axis=1, keepdims=True), grid.shape)[grid]
            weights = weights / in_row
        return self.found if weights is None else self._by_column(weights)


def any_below(mask: np.ndarray, dims: int) -> np.ndarray:
    return np.asarray(mask.any(axis=tuple(range(dims, mask.ndim))))


def index_of(mask: np.ndarray) -> Shipped | None:
    return None if mask.all() else Shipped(np.flatnonzero(mask))


def take(tensor: Tensor, dims: int, index: Shipped | None) -> Tensor:
    """Flatten the first `dims` dimensions and keep the places in `index`."""
    if dims > 1:
        tensor = tensor.flatten(0, dims - 1)
    return tensor if index is None else torch.index_select(tensor, 0, index.on(tensor.device))


def _along_rows(values: np.ndarray, ndim: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (ndim - 1))
