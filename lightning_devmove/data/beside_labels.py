"""Collating what goes with a label, and what a row without one may lack."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import arrays
from .arrays import Column
from .label_rule import LabelRule


class CollatedLabel(NamedTuple):
    rule: LabelRule
    rows: Column
    stacked: Tensor | None


def sample_weights(values: list[Any], labels: list[CollatedLabel]) -> Tensor | None:
    """Zero where there is no label to weigh."""
    column = [arrays.as_tensor(value, torch.float64) for value in values]
    for row, (weight, value) in enumerate(zip(column, values)):
        if weight is None and (value is not None or _has_label(labels, row)):
            raise ValueError(f"a row with a label needs a weight. Found {value!r} in row {row}.")
    if all(weight is None for weight in column):
        return None
    if all(weight is None or weight.numel() == 1 for weight in column):
        column = [None if weight is None else weight.reshape(()) for weight in column]
    shape = arrays.largest_shape(column)
    for rule, found, stacked in labels:
        if stacked is None or not shape:
            continue
        axes = rule.entry_axes(found, stacked.ndim - 1)
        for row, (weight, label) in enumerate(zip(column, found)):
            if weight is not None and label is not None and label.numel():
                wanted = [label.shape[axis] for axis in axes]
                if list(weight.shape) != wanted:
                    raise ValueError(
                        f"rows must have one weight each, or one for each label, here {wanted}. "
                        f"Found shape {list(weight.shape)} in row {row}."
                    )
        shape = [max(size, stacked.shape[1 + axis]) for size, axis in zip(shape, axes)]
    return arrays.stack(column, shape, arrays.common_dtype(column), 0)


def field_with_gaps(values: list[Any], labels: list[CollatedLabel]) -> Any:
    """A mask, an extra or a gold that some rows lack: 0 in those, or None in a list of objects."""
    for row, value in enumerate(values):
        if value is None and _has_label(labels, row):
            raise ValueError(f"every row with a label must have it. Found none in row {row}.")
    if all(value is None for value in values):
        return None
    column = [arrays.as_tensor(value, torch.float64) for value in values]
    if any(tensor is None and value is not None for tensor, value in zip(column, values)):
        return values
    shape = arrays.largest_shape(column)
    for _, found, stacked in labels:
        if stacked is None:
            continue
        pairs = [
            (v, label) for v, label in zip(column, found) if v is not None and label is not None
        ]
        for axis, (size, padded) in enumerate(zip(shape, stacked.shape[1:])):
            is_as_long = all(
                v.shape[axis] == label.shape[axis]
                for v, label in pairs
                if v.numel() and label.numel()
            )
            shape[axis] = max(size, padded) if is_as_long else size
    return arrays.stack(column, shape, arrays.common_dtype(column), 0)


def _has_label(labels: list[CollatedLabel], row: int) -> bool:
    return any(label.rule.has_entries(label.rows[row]) for label in labels)
