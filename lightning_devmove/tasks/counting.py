"""Checking and counting one task's labels, or those of a stack of alike tasks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .labels import Labels, find_entries, spread_sample_weights, sum_by_column
from .task import Shape, Task
from .tensors import at_least_float32, to_host_array, widest_float

# From this size on, a label is counted where it lies, if that is a device or torch has threads.
LARGE_LABEL = 1 << 16
_FEWEST_THREADS = 4


def count_task(
    task: Task,
    number: int,
    label: Tensor,
    weights: Tensor | None = None,
    rows: np.ndarray | None = None,
    is_vector: bool = False,
) -> Labels:
    """Raises if a label is bad. A label on a device costs one read-back."""
    label = by_position(task, label, is_vector)
    shape = label.shape[:-1] if is_vector else label.shape
    width = _checked_width(task, shape)
    if rows is not None and len(rows) != shape[0]:
        raise task.error(f"{shape[0]} rows must be marked. Found {len(rows)} marks.")
    if weights is None and task._is_counted_by_extremes(label):
        mask, found, extremes = _summarise(task, label, rows, width)
        divisors = found
        if entry_count := int(found.sum()):
            task.check_labels(extremes)
        highest = extremes[1]
    else:
        values = to_host_array(label)
        host_mask = find_entries(task, values, is_vector, rows)
        index = np.flatnonzero(host_mask)
        entries = values.reshape(host_mask.size, *values.shape[len(shape) :]).take(index, axis=0)
        if entry_count := len(index):
            task.check_labels(entries)
        mask, found = torch.from_numpy(host_mask), _count_by_column(host_mask, width)
        highest = entries.max() if entry_count and not is_vector else 0
        divisors = _divisors(task, host_mask, index, entries, weights) if entry_count else found
    counts = found, entry_count, divisors, [highest]
    return Labels(task, [number], label, is_vector, weights, rows, mask, *counts)


def count_stack(tasks: Sequence[Task], numbers: list[int], labels: list[Tensor]) -> Labels:
    """Count alike tasks with one label a row together, as if they were columns."""
    first, label = tasks[0], stacked(labels)
    values = to_host_array(label)
    mask = find_entries(first, values, False, None)
    found = mask.sum(1)
    if entry_count := int(found.sum()):
        try:
            first.check_labels(values[mask])
        except ValueError:
            for task, number, own in zip(tasks, numbers, labels):
                count_task(task, number, own)  # raises in the right task's name
            raise
    highest = np.where(mask, values, 0).max(1, initial=0).tolist()
    counts = found, entry_count, found, highest
    return Labels(first, numbers, label, False, None, None, torch.from_numpy(mask), *counts)


def by_position(task: Task, label: Tensor, is_vector: bool) -> Tensor:
    if is_vector:
        return label.movedim(task._vector_dim, -1)
    return label if label.ndim else label.reshape(1)


def stacked(labels: list[Tensor]) -> Tensor:
    return torch.cat(labels).view(len(labels), len(labels[0]))


def _summarise(
    task: Task, label: Tensor, rows: np.ndarray | None, width: int
) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """The mask, each column's entries, and the least and greatest label.

    Zero is a valid label wherever the extremes are check enough, so it stands in for holes.
    """
    has_threads = not label.is_cpu or torch.get_num_threads() >= _FEWEST_THREADS
    if has_threads and label.numel() >= LARGE_LABEL:
        label = label.detach()
        mask = find_entries(task, label, False, rows)
        kept = (at_least_float32(label) if label.is_floating_point() else label.long()).where(
            mask, 0
        )
        parts = sum_by_column(mask, width, False, dtype=torch.int32), torch.stack(kept.aminmax())
        summary = to_host_array(torch.cat([part.to(widest_float(label.device)) for part in parts]))
        return mask, summary[:-2].astype(np.int64), summary[-2:]
    values = to_host_array(label)
    host_mask = find_entries(task, values, False, rows)
    low, high = _extremes(values)
    if rows is not None or (task.ignore_index is not None and low <= task.ignore_index <= high):
        is_float = values.dtype.kind == "f"
        low, high = _extremes(np.where(host_mask, values, 0) if is_float else values * host_mask)
    return torch.from_numpy(host_mask), _count_by_column(host_mask, width), np.array([low, high])


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """These pass over NaN."""
    low, high = np.fmin.reduce(values, None, initial=0), np.fmax.reduce(values, None, initial=0)
    return low.item(), high.item()


def _count_by_column(mask: np.ndarray, width: int) -> np.ndarray:
    if width == 1:
        return np.array([np.count_nonzero(mask)])
    return sum_by_column(mask, width, False, dtype=np.int32)


def _divisors(
    task: Task, mask: np.ndarray, index: np.ndarray, entries: np.ndarray, weights: Tensor | None
) -> np.ndarray:
    width = len(task.names)
    by_entry = task._entry_weights(entries)
    if weights is not None:
        sample_weights = _checked_weights(task, weights, mask)
        by_entry = sample_weights if by_entry is None else by_entry * sample_weights
    if task.average_over == "rows":
        # Each entry counts for its share of its row, so that a row counts once.
        grid = mask.reshape(len(mask), -1, width)
        if by_entry is None:
            return grid.any(axis=1).sum(axis=0)
        by_entry = by_entry / np.broadcast_to(grid.sum(axis=1, keepdims=True), grid.shape)[grid]
    if by_entry is None:
        return _count_by_column(mask, width)
    return np.array([by_entry.sum()]) if width == 1 else np.bincount(index % width, by_entry, width)


def _checked_weights(task: Task, weights: Tensor, mask: np.ndarray) -> np.ndarray:
    spread = spread_sample_weights(task, to_host_array(weights), mask.shape)
    by_entry = np.broadcast_to(spread, mask.shape)[mask].astype(np.float64)
    if (bad := ~(np.isfinite(by_entry) & (by_entry >= 0))).any():
        raise task.error(
            f"sample_weight must be finite and not negative. Found {by_entry[bad][0]:g}."
        )
    return by_entry


def _checked_width(task: Task, shape: Shape) -> int:
    width = len(task.names)
    if width > 1 and (len(shape) < 2 or shape[-1] != width):
        raise task.error(
            f"the label must have shape [rows, ..., {width}], one entry for each column. "
            f"Found {list(shape)}."
        )
    if width == 1 and task.columns is not None and len(shape) > 1 and shape[-1] != 1:
        raise task.error(f"the label must have 1 column. Found shape {list(shape)}.")
    return width
