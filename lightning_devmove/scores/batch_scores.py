"""What one batch adds to its epoch's scores."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..batches.walk import apply_to_sample
from ..tasks.extras import extras_for
from ..tasks.labels import Labels
from ..tasks.losses import TaskLosses
from ..tasks.tensors import to_host_array

_BYTES_PER_LISTED_ROW = 256


class SlicedRows(NamedTuple):
    """Which slices a batch's rows are in, and what each entry adds to their losses.

    Attributes:
        masks: By name, the rows that each function of `slices` marks.
        values: Each row's text at `slice_by`, or None.
        divisors: What each entry counts for; None if all count 1.
    """

    masks: dict[str, np.ndarray]
    values: np.ndarray | None
    divisors: np.ndarray | None


class Entries(NamedTuple):
    """A task's labelled entries in one batch. All but `shape` may be None where nothing needs it.

    Attributes:
        shape: Of the positions.
        flat_index: The entries' places among the positions, unless every position is one.
        values: With `golds` and `keywords`, what metrics are made from: see `Chunk`.
        losses: Each entry's loss.
    """

    shape: tuple[int, ...]
    entry_count: int
    flat_index: Tensor | None = None
    values: Any = None
    golds: Any = None
    keywords: dict[str, Any] = {}
    losses: Tensor | None = None
    slices: SlicedRows | None = None

    @property
    def nbytes(self) -> int:
        fields = self.flat_index, self.values, self.golds, self.losses, *self.keywords.values()
        return sum(
            items.nbytes if isinstance(items, Tensor) else len(items) * _BYTES_PER_LISTED_ROW
            for items in fields
            if items is not None
        )

    def places(self) -> np.ndarray:
        index = self.flat_index
        return np.arange(self.entry_count) if index is None else to_host_array(index)


class BatchScores(NamedTuple):
    """One batch's part of the scores. Without outputs or a graph, it costs backward no memory.

    Attributes:
        sums: Each slot's summed loss; None if the batch has no label.
        tallies: Each slot's divisor, labels and positions, as three rows.
        entries: By the number of each task that has metrics or slices.
    """

    sums: Tensor | None
    tallies: np.ndarray
    entries: dict[int, Entries]

    @property
    def label_count(self) -> int:
        _, labels, _ = self.tallies
        return int(labels.sum())


def score_batch(losses: TaskLosses, with_metrics: bool) -> BatchScores:
    counts, entries = losses.counts, {}
    for number, task in enumerate(counts.tasks.tasks):
        has_metrics = with_metrics and bool(task.metrics)
        if not (has_metrics or task._is_sliced) or number in counts.padded:
            continue
        if (labels := counts.of(number)) is not None:
            entries[number] = _entries(losses, labels, has_metrics)
    sums = losses.sums(detached=True)
    return BatchScores(sums, np.array([counts.divisors, counts.found, counts.positions]), entries)


def _entries(losses: TaskLosses, labels: Labels, has_metrics: bool) -> Entries:
    task, slices = labels.task, None
    if task._is_sliced:
        marked = losses.counts.slice_masks
        masks = {name: marked[marker] for name, marker in task.slices.items()}
        values = None if task.slice_by is None else marked[task.slice_by]
        slices = SlicedRows(masks, values, labels.entry_divisors)
    if not labels.entry_count:
        return Entries(labels.shape, 0, slices=slices)
    index = labels.index_nearest_host() if len(labels.found) > 1 or slices else None
    preds, golds, keywords = _for_metrics(losses, labels) if has_metrics else (None, None, {})
    each_loss = losses.entry_losses.get(labels.numbers[0])
    return Entries(
        labels.shape, labels.entry_count, index, preds, golds, keywords, each_loss, slices
    )


def _for_metrics(losses: TaskLosses, labels: Labels) -> tuple[Any, Any, dict[str, Any]]:
    task, aligned = labels.task, losses.align(labels).detached()
    labels = aligned.labels
    if task._is_by_row:
        values, golds = losses.decoded(labels)
    else:
        values, golds = aligned.entries()
        if not task._has_logits:
            values = task._reported(values, labels.pick_weights).detach()
    keywords = extras_for(labels, losses.batch, task._metric_keywords)
    weights = labels.weight_by_position()
    if weights is not None and "sample_weight" in task._metric_keywords:
        keywords["sample_weight"] = labels.pick(weights)
    if labels.is_dense or aligned.selected_dims or keywords or task._is_by_row:
        # Picking may have made no copy, and the model or the loader may use the memory again.
        return apply_to_sample(lambda tensor: tensor.detach().clone(), (values, golds, keywords))
    return values, golds.detach(), keywords
