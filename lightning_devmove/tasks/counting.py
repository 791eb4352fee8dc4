"""Checking and counting one task's labels, or those of a stack of alike tasks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..batches.devices import has_many_threads
from .labels import Labels, columns_of, find_entries, sum_by_column
from .layout import LabelFields, by_position, shape_of_positions
from .shapes import Shape
from .task import Task
from .tensors import comparable, plain, to_host_array, widest_float

# From this size on, a label's entries are not listed unless its task needs more than their range.
LARGE_LABEL = 1 << 16

# The mask, each column's entries, and the least and greatest label.
Summary = tuple[Tensor, np.ndarray, np.ndarray]


def count_task(
    task: Task,
    number: int,
    fields: LabelFields,
    rows: np.ndarray | None = None,
    is_vector: bool = False,
) -> Labels:
    """Raises if a label is bad. A label on a device costs one read-back."""
    label, weights = by_position(task, fields, is_vector)
    shape = shape_of_positions(task, label, is_vector)
    width = 1 if task.columns is None else _checked_width(task, shape)
    if rows is not None and len(rows) != shape[0]:
        raise task.error(f"{shape[0]} rows must be marked. Found {len(rows)} marks.")
    is_large = label.numel() >= LARGE_LABEL
    if is_large and weights is None and not is_vector and task._is_counted_by_extremes(label):
        return _count_large(task, number, label, rows, width)
    values = to_host_array(label)
    mask = find_entries(task, values, is_vector, rows)
    index = mask.ravel().nonzero()[0]
    columns = None if width == 1 else columns_of(index, width)
    found = np.array([len(index)]) if columns is None else np.bincount(columns, minlength=width)
    divisors, highest, by_entry = found, 0.0, None
    if len(index):
        entries = values.reshape(mask.size, -1).take(index, 0) if is_vector else values.take(index)
        task.check_labels(entries)
        highest = task._highest(entries)
        entry_weights = _entry_weights(task, mask, entries, weights)
        if entry_weights is not None or task._is_sliced:
            by_entry = _entry_divisors(task, mask, entry_weights)
        if entry_weights is not None and by_entry is not None:
            divisors = (
                by_entry.sum(keepdims=True)
                if columns is None
                else np.bincount(columns, by_entry, width)
            )
        elif task.average_over == "rows":
            divisors = mask.reshape(len(mask), -1, width).any(axis=1).sum(axis=0)
    return Labels(
        task,
        [number],
        label,
        counted_mask=torch.from_numpy(mask),
        found=found,
        divisors=divisors,
        highest=[highest],
        entry_count=len(index),
        is_vector=is_vector,
        weights=weights,
        rows=rows,
        entry_divisors=by_entry,
        _host_index=index,
        _columns=columns,
    )


def count_stack(tasks: Sequence[Task], numbers: list[int], labels: list[Tensor]) -> Labels:
    """Count alike tasks with one label a row together, as if they were columns."""
    first, label = tasks[0], stacked(labels)
    values = to_host_array(label)
    mask = find_entries(first, values, False, None)
    index = mask.ravel().nonzero()[0]
    if len(index):
        try:
            first.check_labels(values.take(index))
        except ValueError:
            for task, number, own in zip(tasks, numbers, labels):
                count_task(task, number, LabelFields(own))  # raises in the right task's name
            raise
    found = np.bincount(index // mask.shape[1], minlength=len(numbers))
    highest = np.fmax.reduce(values * mask, 1, initial=0).tolist()
    counted_mask = torch.from_numpy(mask)
    return Labels(
        first,
        numbers,
        label,
        counted_mask,
        found,
        divisors=found,
        highest=highest,
        entry_count=len(index),
        _host_index=index,
    )


def stacked(labels: list[Tensor]) -> Tensor:
    if type(labels[0]) is not Tensor:
        labels = list(map(plain, labels))
    return torch.cat(labels).view(len(labels), len(labels[0]))


def _count_large(
    task: Task, number: int, label: Tensor, rows: np.ndarray | None, width: int
) -> Labels:
    """Zero is a valid label wherever the range is check enough, so it stands in for holes."""
    is_numpy_quicker = label.is_cpu and not has_many_threads()
    summarise = _summarise_in_numpy if is_numpy_quicker else _summarise_in_torch
    mask, found, extremes = summarise(task, label.detach(), rows, width)
    task.check_labels(extremes)
    highest, count = [task._highest(extremes)], int(found.sum())
    return Labels(
        task,
        [number],
        label,
        mask,
        found,
        divisors=found,
        highest=highest,
        entry_count=count,
        rows=rows,
    )


def _summarise_in_torch(task: Task, label: Tensor, rows: np.ndarray | None, width: int) -> Summary:
    """Where the label lies, with one small read-back."""
    mask = find_entries(task, label, False, rows)
    extremes = torch.stack(comparable(label).where(mask, 0).aminmax())
    found = sum_by_column(mask, width, False, dtype=torch.int32)
    summary = to_host_array(torch.cat([found.to(widest_float(label.device)), extremes]))
    return mask, summary[:-2].astype(np.int64), summary[-2:]


def _summarise_in_numpy(task: Task, label: Tensor, rows: np.ndarray | None, width: int) -> Summary:
    values = to_host_array(label)
    mask = find_entries(task, values, False, rows)
    low, high = _extremes(values)
    if rows is not None or (task.ignore_index is not None and low <= task.ignore_index <= high):
        if values.dtype.kind == "f":
            values = np.where(mask, values, 0)
        else:  # most classes fit a byte or two, which is much less to multiply
            values = values.astype(np.result_type(*map(np.min_scalar_type, (low, high)))) * mask
        low, high = _extremes(values)
    if width == 1:
        found = np.array([np.count_nonzero(mask)])
    else:
        found = sum_by_column(mask, width, False, dtype=np.int32)
    return torch.from_numpy(mask), found, np.array([low, high])


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """These pass over NaN."""
    low, high = np.fmin.reduce(values, None, initial=0), np.fmax.reduce(values, None, initial=0)
    return low.item(), high.item()


def _entry_weights(
    task: Task, mask: np.ndarray, entries: np.ndarray, weights: Tensor | None
) -> np.ndarray | None:
    """None if nothing is weighted."""
    by_entry = task._entry_weights(entries)
    if weights is None:
        return by_entry
    sample_weights = _checked_weights(task, weights, mask)
    return sample_weights if by_entry is None else by_entry * sample_weights


def _entry_divisors(task: Task, mask: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
    """What each entry adds to its divisor; None if all add 1."""
    if task.average_over == "labels":
        return weights
    # Each entry counts for its share of its row, so that a row counts once.
    grid = mask.reshape(len(mask), -1, len(task.names))
    in_row = np.broadcast_to(grid.sum(axis=1, keepdims=True), grid.shape)[grid]
    return (1.0 if weights is None else weights) / in_row


def _checked_weights(task: Task, weights: Tensor, mask: np.ndarray) -> np.ndarray:
    by_entry = np.broadcast_to(to_host_array(weights), mask.shape)[mask].astype(np.float64)
    if (bad := ~(np.isfinite(by_entry) & (by_entry >= 0))).any():
        raise task.error(
            f"sample_weight must be finite and not negative. Found {by_entry[bad][0]:g}."
        )
    return by_entry


def _checked_width(task: Task, shape: Shape) -> int:
    width = len(task.names)
    if width > 1 and (len(shape) < 2 or shape[-1] != width):
        is_first = len(shape) > 2 and shape[1] == width
        hint = " Put the columns last, in the output too: `movedim(1, -1)`." if is_first else ""
        raise task.error(
            f"the label must have shape [rows, ..., {width}], one entry for each column. "
            f"Found {list(shape)}.{hint}"
        )
    if width == 1 and len(shape) > 1 and shape[-1] != 1:
        raise task.error(f"the label must have 1 column. Found shape {list(shape)}.")
    return width
