"""How the rows' labels at one path become a tensor in which the holes are marked as missing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..tasks.multiclass import MulticlassTask
from ..tasks.task import Task
from ..tasks.tensors import is_present
from . import arrays
from .arrays import Column


@dataclass(frozen=True)
class LabelRule:
    """What collation needs of a task. It holds no functions or metrics, so it pickles."""

    task: str
    ignore_index: float | None
    columns: tuple[str, ...] | None
    vector_axis: int | None  # of one row's label, if that may hold vectors
    is_always_vectors: bool
    classes: dict[str, int]
    is_only_counted: bool

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> LabelRule:
        """The rule of tasks that share a label. If they disagree, only NaN is missing to all."""
        first = tasks[0]
        agree = all(task.ignore_index == first.ignore_index for task in tasks)
        columns = next((task.columns for task in tasks if task.columns is not None), None)
        may_be_vectors = isinstance(first, MulticlassTask) or first._is_always_vectors
        axis = first._vector_dim - (first._vector_dim > 0)
        names = next((task.classes for task in tasks if task.classes is not None), ())
        return cls(
            first.name,
            first.ignore_index if agree else None,
            columns,
            vector_axis=axis if may_be_vectors and not first._is_by_row else None,
            is_always_vectors=first._is_always_vectors,
            classes={name: number for number, name in enumerate(names)},
            is_only_counted=not any(task._has_labels for task in tasks),
        )

    def read(self, value: Any) -> Tensor | None:
        """One row's label, or None if it is missing as a whole."""
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None
        if isinstance(value, Mapping) and self.columns is not None:
            if unknown := [key for key in value if key not in self.columns]:
                raise ValueError(f"a label's keys must be the task's columns. Found {unknown}.")
            value = [value.get(column) for column in self.columns]
        if self.classes:
            value = self._numbered(value)
        if (label := arrays.as_tensor(value, torch.float64)) is None:
            label = self._with_holes_marked(value)
        if label is None:
            raise ValueError(
                f"a label must be a number, an array of them or None. Found {value!r}."
            )
        if label.dtype in (torch.uint16, torch.uint32, torch.uint64):
            label = label.long()  # torch can neither promote nor compare these
        return label

    def stack(self, column: Column, shape: Sequence[int]) -> Tensor:
        """The dtype is chosen as if there were holes, so that it is the same in every batch."""
        dtype, missing = arrays.common_dtype(column), self.ignore_index
        if dtype is torch.bool and self.is_only_counted:  # of which the True ones count
            missing = False
        elif dtype.is_floating_point:
            missing = math.nan
        elif missing is None or not arrays.can_hold(torch.int64, missing):
            dtype, missing = torch.float64 if dtype.itemsize > 2 else torch.float32, math.nan
        elif dtype is torch.bool or not arrays.can_hold(dtype, missing):
            dtype = torch.int64
        return arrays.stack(column, shape, dtype, missing)

    def shape_of(self, column: Column) -> list[int]:
        shape = arrays.largest_shape(column)
        width = len(self.columns or ())
        if width > 1 and self._vector_axis_in(column, len(shape)) != len(shape) - 1:
            for row, label in enumerate(column):
                if label is not None and label.numel() and label.shape[-1:] != (width,):
                    raise ValueError(
                        f"a label must have one entry for each of the {width} columns, with None "
                        f"or NaN for a missing one. Found shape {list(label.shape)} in row {row}."
                    )
        return shape

    def entry_axes(self, column: Column, dims: int) -> list[int]:
        """The axes of a row's label, less that of its vectors."""
        soft = self._vector_axis_in(column, dims)
        return [axis for axis in range(dims) if axis != soft]

    def position_axes(self, column: Column, dims: int) -> list[int]:
        axes = self.entry_axes(column, dims)
        return axes[:-1] if len(self.columns or ()) > 1 else axes

    def has_entries(self, label: Tensor | None) -> bool:
        return label is not None and bool(is_present(label, self.ignore_index).any())

    def _numbered(self, value: Any) -> Any:
        """With each class's name replaced by its number."""
        if isinstance(value, (list, tuple)):
            return [self._numbered(item) for item in value]
        if isinstance(value, str) and value not in self.classes:
            raise ValueError(f"a label's name must be one of the task's classes. Found {value!r}.")
        return self.classes[value] if isinstance(value, str) else value

    def _with_holes_marked(self, value: Any) -> Tensor | None:
        """Whole numbers stay whole, if `ignore_index` lets them."""
        if self.ignore_index is not None:
            label = arrays.as_tensor(arrays.without_none(value, self.ignore_index), torch.float64)
            if label is None or not label.is_floating_point():
                return label
        return arrays.as_tensor(arrays.without_none(value, math.nan), torch.float64)

    def _vector_axis_in(self, column: Column, dims: int) -> int | None:
        labels = [label for label in column if label is not None and label.numel()]
        if self.vector_axis is None or not dims:
            return None
        axis = self.vector_axis % dims
        if self.is_always_vectors:
            return axis
        if not any(label.is_floating_point() for label in labels):
            return None
        if len({label.shape[axis] for label in labels}) > 1:
            return None
        for label in labels:
            sums = label.double().sum(axis)[is_present(label, self.ignore_index).any(axis)]
            if not ((sums - 1).abs() < 0.01).all():
                return None
        return axis
