"""AUROC and average precision of all columns from one sort, on logits, which never saturate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torchmetrics.classification import BinaryAUROC

from ..tasks.task import Task
from ..tasks.tensors import to_host_array
from .chunk import Chunk
from .metric_kinds import Form


class Scored(NamedTuple):
    scores: np.ndarray
    is_positive: np.ndarray
    columns: np.ndarray


class RankingMetrics:
    """Stands in for a `BinaryAUROC` or `BinaryAveragePrecision` on each column."""

    def __init__(self, task: Task, name: str) -> None:
        self._width = len(task.names)
        self._measure = auroc if type(task.metrics[name]) is BinaryAUROC else average_precision
        self._kept: list[Scored] = []

    def update(self, chunk: Chunk) -> None:
        scores, golds = map(to_host_array, chunk.inputs(Form.ORDER))
        columns = np.zeros(len(chunk)) if chunk.columns is None else chunk.columns
        self._kept.append(
            Scored(scores, golds == 1, columns.astype(np.min_scalar_type(self._width)))
        )

    def export(self) -> list[Scored]:
        return self._kept

    def compute(
        self, columns: Sequence[int], by_rank: Sequence[list[Scored]] | None
    ) -> list[float]:
        if not columns:
            return []
        kept = self._kept if by_rank is None else [one for rank in by_rank for one in rank]
        ranking = Ranking.of(Scored(*map(np.concatenate, zip(*kept))), self._width)
        return self._measure(ranking)[list(columns)].tolist()

    def reset(self) -> None:
        self._kept = []


class Ranking(NamedTuple):
    """The positives' and the negatives' keys, which sort by column and then by score.

    Attributes:
        columns: Each positive's column.
        positive_starts: Where each column begins in `positives`, and last where that ends.
    """

    positives: np.ndarray
    negatives: np.ndarray
    columns: np.ndarray
    positive_starts: np.ndarray
    negative_starts: np.ndarray

    @classmethod
    def of(cls, scored: Scored, width: int) -> Ranking:
        keys = scored.columns.astype(np.int64) << 32
        keys += _in_32_bits(scored.scores)
        positives, negatives = keys[scored.is_positive], keys[~scored.is_positive]
        positives.sort()
        negatives.sort()
        firsts = np.arange(width + 1, dtype=np.int64) << 32
        starts = positives.searchsorted(firsts), negatives.searchsorted(firsts)
        return cls(positives, negatives, positives >> 32, *starts)

    def mean_over_positives(self, values: np.ndarray) -> np.ndarray:
        counts = np.diff(self.positive_starts)
        return np.bincount(self.columns, values, len(counts)) / np.maximum(counts, 1)


def auroc(ranking: Ranking) -> np.ndarray:
    """The share of its column's negatives that a positive beats, with half for a tie."""
    positives, negatives, columns, _, negative_starts = ranking
    places = (negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")) / 2
    beaten = ranking.mean_over_positives(places - negative_starts[columns])
    return beaten / np.maximum(np.diff(negative_starts), 1)


def average_precision(ranking: Ranking) -> np.ndarray:
    """The precision among all that score at least as high as a positive."""
    positives, negatives, columns, positive_starts, negative_starts = ranking
    hits = positive_starts[columns + 1] - positives.searchsorted(positives)
    misses = negative_starts[columns + 1] - negatives.searchsorted(positives)
    return ranking.mean_over_positives(hits / (hits + misses))


def _in_32_bits(scores: np.ndarray) -> np.ndarray:
    """Unsigned integers with the scores' order and ties."""
    if scores.dtype != np.float32:
        return np.unique(scores, return_inverse=True)[1]
    bits = (scores + np.float32(0)).view(np.int32)  # the sum makes -0.0 equal to 0.0
    # A negative float's bits grow as it falls, so they are flipped; a positive one's sign is set.
    return (bits ^ ((bits >> 31) | np.int32(-(2**31)))).view(np.uint32)
