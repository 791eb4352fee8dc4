"""What one batch adds to its epoch's scores."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..tasks.losses import AlignedOutput, TaskLosses
from ..tasks.tensors import to_host_array


class Entries(NamedTuple):
    """A task's labelled entries, as its metrics will see them.

    Attributes:
        flat_index: Their flat places among the positions, if columns or slices need those and some
            position has no label.
        row_length: The positions in a row.
        slice_masks: By slice name, its rows.
    """

    probs: Tensor
    golds: Tensor
    flat_index: Tensor | None
    row_length: int
    slice_masks: dict[str, np.ndarray]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self[:3] if isinstance(tensor, Tensor))

    def places(self) -> np.ndarray:
        index = self.flat_index
        return np.arange(len(self.golds)) if index is None else to_host_array(index)


class BatchScores(NamedTuple):
    """One batch's part of the scores. Without outputs or a graph, it costs backward no memory.

    Attributes:
        sums: Each slot's summed loss; None if the batch has no label.
        tallies: Each slot's divisor, labels and positions, as three rows.
        entries: By the number of each task that has metrics.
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
    for number, task in enumerate(counts.tasks.tasks if with_metrics else ()):
        if task.metrics and (labels := counts.of(number)) is not None and labels.entry_count:
            masks = {name: counts.slice_masks[marker] for name, marker in task.slices.items()}
            entries[number] = _entries(losses.align(labels), masks)
    sums = losses.sums(detached=True)
    return BatchScores(sums, np.array([counts.divisors, counts.found, counts.positions]), entries)


def _entries(aligned: AlignedOutput, slice_masks: dict[str, np.ndarray]) -> Entries:
    labels = aligned.labels
    output, golds = aligned._replace(output=aligned.output.detach()).entries()
    probs, golds = labels.task.probabilities(output).detach(), golds.detach()
    if labels.is_dense or aligned.selected_dims:
        # Picking has made no copies, and the model or the loader may use the memory again.
        probs, golds = probs.clone(), golds.clone()
    index = labels.index if len(labels.found) > 1 or slice_masks else None
    return Entries(probs, golds, index, labels.shape[1:].numel(), slice_masks)
