"""Enough of each column's labels and outputs to tell whether a metric is defined."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from ..tasks.task import Task
from ..tasks.tensors import is_present, to_host_array
from .chunk import Chunk
from .metric_kinds import Form, classes_needed, needs_a_positive


class Seen:
    """Of one task or slice, over an epoch.

    Attributes:
        diverged: The columns that had an output of NaN.
        infinite: The columns that had an infinite one.
    """

    def __init__(self, task: Task) -> None:
        width, metrics = len(task.names), task.metrics.values()
        most_classes = max(map(classes_needed, metrics), default=1)
        self._needs_range = most_classes > 1 or any(map(needs_a_positive, metrics))
        self._needs_classes = most_classes > 2
        self._counts = np.zeros(width, dtype=np.int64)
        self._lowest, self._highest = np.full(width, np.inf), np.full(width, -np.inf)
        self._classes: set[tuple[int, int]] = set()
        self.diverged: set[int] = set()
        self.infinite: set[int] = set()

    def add(self, chunk: Chunk) -> None:
        if chunk.columns is None:
            self._counts += len(chunk)
        else:
            self._counts += np.bincount(chunk.columns, minlength=len(self._counts))
        if self._needs_range and isinstance(chunk.golds, Tensor):
            self._add_labels(chunk)
        if not chunk.task._is_by_row and not chunk.values.sum().isfinite():
            preds, _ = chunk.inputs(Form.PROBABILITIES)
            self.diverged |= chunk.columns_where(preds.isnan())
            self.infinite |= chunk.columns_where(preds.isinf())

    def merge(self, others: Iterable[Seen]) -> Seen:
        for other in others:
            self._counts += other._counts
            self._lowest = np.minimum(self._lowest, other._lowest)
            self._highest = np.maximum(self._highest, other._highest)
            self._classes |= other._classes
            self.diverged |= other.diverged
            self.infinite |= other.infinite
        return self

    def defined_columns(self, metric: Any) -> list[int]:
        is_defined, needed = self._counts > 0, classes_needed(metric)
        if needed == 2:
            is_defined &= (self._lowest < self._highest) & (self._counts > 1)
        elif needed > 2:
            columns = np.array([column for column, _ in self._classes], dtype=np.intp)
            is_defined &= np.bincount(columns, minlength=len(is_defined)) >= needed
        if needs_a_positive(metric):
            is_defined &= self._highest == 1
        return [c for c in np.flatnonzero(is_defined).tolist() if c not in self.diverged]

    def _add_labels(self, chunk: Chunk) -> None:
        golds, columns = to_host_array(chunk.golds), chunk.columns
        if chunk.task._is_by_row and chunk.task.gold is None:
            golds = golds[is_present(golds, chunk.task.ignore_index)]
        if columns is None:
            self._lowest = np.minimum(self._lowest, golds.min())
            self._highest = np.maximum(self._highest, golds.max())
        elif chunk.task._is_binary:  # counting is several times quicker
            positives = np.bincount(columns, golds, len(self._counts))
            self._lowest[positives < np.bincount(columns, minlength=len(positives))] = 0
            self._highest[positives > 0] = 1
        else:
            np.minimum.at(self._lowest, columns, golds.astype(np.float64))
            np.maximum.at(self._highest, columns, golds.astype(np.float64))
        if self._needs_classes:
            width = len(self._counts)
            pairs = np.unique(golds * width + (0 if columns is None else columns))
            self._classes.update(zip((pairs % width).tolist(), (pairs // width).tolist()))
