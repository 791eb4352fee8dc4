"""Many batches' entries of one task, joined so that metrics are updated seldom."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tasks.labels import columns_of, order_by_column
from ..tasks.task import Task, is_built_in
from ..tasks.tensors import to_host_array, untied_sigmoid
from .batch_scores import Entries
from .metric_kinds import Form

_ENLARGEMENT = 2.0**40  # a power of two, so that no digit changes


@dataclass(eq=False)
class Chunk:
    """Entries of one shape. Each field is a tensor or, for a task by row, may be a list.

    Attributes:
        values: The outputs if the task has logits, and otherwise what it reports of them.
        golds: As metrics see them.
        keywords: The extras and sample weights that metrics name.
        columns: Each entry's column; None if the task has only one.
    """

    task: Task
    values: Any
    golds: Any
    keywords: dict[str, Any]
    columns: np.ndarray | None
    _inputs: dict[Form, tuple[Any, Any]] = field(default_factory=dict)

    @classmethod
    def join(cls, task: Task, batches: Sequence[Entries]) -> Chunk:
        first, width = batches[0], len(task.names)
        # Hundreds of small updates are quicker on the host than as kernels with syncs between.
        is_for_host = width > 1 or getattr(first.values, "is_mps", False)  # which has no float64

        def joined(parts: list[Any]) -> Any:
            if not isinstance(parts[0], Tensor):
                return [item for part in parts for item in part]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts)
            return whole.cpu() if is_for_host else whole

        columns = None
        if width > 1:
            columns = columns_of(np.concatenate([entries.places() for entries in batches]), width)
        return cls(
            task,
            joined([entries.values for entries in batches]),
            task._golds_for_metrics(joined([entries.golds for entries in batches])),
            {key: joined([entries.keywords[key] for entries in batches]) for key in first.keywords},
            columns,
        )

    def __len__(self) -> int:
        return len(self.golds)

    def take(self, index: np.ndarray) -> Chunk:
        return Chunk(
            self.task,
            take_items(self.values, index),
            take_items(self.golds, index),
            {key: take_items(items, index) for key, items in self.keywords.items()},
            None if self.columns is None else self.columns[index],
        )

    def inputs(self, form: Form) -> tuple[Any, Any]:
        """What a metric's `update` is given, bar its keywords."""
        if form not in self._inputs:
            self._inputs[form] = self._make_inputs(form)
        return self._inputs[form]

    def by_column(self, *fields: Any) -> Iterator[tuple[int, list[Any]]]:
        """Each column that has entries, with its part of each of `fields`."""
        if self.columns is None:
            yield 0, list(fields)
            return
        order, sizes = self._order
        parts = [take_items(tensor, order).split(sizes) for tensor in fields]
        for column in np.flatnonzero(sizes).tolist():
            yield column, [split[column] for split in parts]

    def columns_where(self, is_marked: Tensor) -> set[int]:
        """The columns of the entries that have any True."""
        marked = to_host_array(is_marked.reshape(len(self), -1).any(1))
        if self.columns is None:
            return {0} if marked.any() else set()
        return set(np.unique(self.columns[marked]).tolist())

    @cached_property
    def _order(self) -> tuple[np.ndarray, list[int]]:
        assert self.columns is not None
        return order_by_column(self.columns)

    def _predict(self, probabilities: Tensor) -> Tensor:
        """A user's `predictions` gets the columns side by side, as it does from the collector."""
        if self.columns is None or is_built_in(type(self.task).predictions):
            return self.task.predictions(probabilities)
        order, sizes = self._order
        rows = np.empty_like(order)
        rows[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        places = torch.from_numpy(rows), torch.from_numpy(self.columns)
        grid = probabilities.new_zeros(max(sizes), len(self.task.names), *probabilities.shape[1:])
        grid[places] = probabilities
        return self.task.predictions(grid)[places]

    def _make_inputs(self, form: Form) -> tuple[Any, Any]:
        task, values, golds = self.task, self.values, self.golds
        if form is Form.ORDER and task._has_logits:
            return values, golds
        if form is Form.SQUASHED:
            return untied_sigmoid(values), golds
        if form is Form.SEQUENCE_LOGITS:
            return (values if task._has_logits else values.log()), golds
        if form is Form.UNTIED and task._has_logits:
            return task._untied_probabilities(values), golds
        if form is Form.RELEVANCE:
            scores = values if task._has_logits else task._values_for_metrics(values, self._predict)
            return torch.where(scores >= 0, 1 + scores, 1 / (1 - scores)), golds
        probabilities = task.probabilities(values) if task._has_logits else values
        if form is Form.PREDICTIONS:
            return self._predict(probabilities).long(), golds
        preds = task._values_for_metrics(probabilities, self._predict)
        if form is Form.ENLARGED:
            return preds.double() * _ENLARGEMENT, golds.double() * _ENLARGEMENT
        return preds, golds


def take_items(items: Any, index: np.ndarray) -> Any:
    if isinstance(items, Tensor):
        return items.index_select(0, torch.from_numpy(index).to(items.device))
    return items[index] if isinstance(items, np.ndarray) else [items[i] for i in index.tolist()]
