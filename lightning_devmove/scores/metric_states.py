"""One torchmetrics metric, run over many columns and ranks."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification, regression

from .. import _private
from ..batches.move import move_to_device
from ..batches.walk import apply_to_sample

# What a column's metric has seen: for each metric within it, its states by name.
State = list[dict[str, Any]]

_NEEDS_EVERY_CLASS = (
    classification.BinaryPrecisionRecallCurve,  # the base of AUROC and all else that ranks
    classification.MulticlassPrecisionRecallCurve,
)
_NEEDS_SPREAD = (
    regression.R2Score,
    regression.PearsonCorrCoef,
    regression.SpearmanCorrCoef,
    regression.KendallRankCorrCoef,
    regression.ExplainedVariance,
    regression.RelativeSquaredError,
)


class ColumnMetrics:
    """A metric for each column. None is a submodule, so casts and DDP's buffer sync miss them.

    Copies are slow to make, so a plain metric is lent to each column in turn, with that column's
    attributes. One that wraps others may keep them anywhere, and is copied.
    """

    def __init__(self, metric: Metric, like: Tensor) -> None:
        self._metric = copy.deepcopy(metric)
        self._metric.reset()
        self._metric.set_dtype(like.dtype if like.is_floating_point() else torch.float32)
        self._metric.to(like.device)
        self._device = like.device
        for part in _parts(self._metric):
            _private.never_sync(part)
        self._is_lent = len(_parts(self._metric)) == 1
        self._blank, self._state_names = dict(vars(self._metric)), list(self._metric.metric_state)
        self._attributes: dict[int, dict[str, Any]] = {}
        self._copies: dict[int, Metric] = {}

    def update(self, column: int, probabilities: Tensor, golds: Tensor) -> None:
        metric = self._of(column)
        metric.update(probabilities, golds)
        if self._is_lent:
            # One checked update shows that the metric suits the task. Labels are checked anyway.
            if self._blank.get("validate_args"):
                self._blank["validate_args"] = vars(metric)["validate_args"] = False
            self._attributes[column] = dict(vars(metric))

    def export(self, columns: Iterable[int]) -> dict[int, State]:
        states = {c: [part.metric_state for part in _parts(self._of(c))] for c in columns}
        # Copies: a state may be a view of all columns' entries, which pickling would send whole.
        return apply_to_sample(lambda state: state.to("cpu", copy=True), states)

    def compute(self, column: int, by_rank: Sequence[State] | None = None) -> Any:
        """The value for a column, from this process's updates or from every rank's states."""
        metric = self._of(column)
        if by_rank is not None:
            for part, states in zip(_parts(metric), zip(*move_to_device(by_rank, self._device))):
                _private.set_merged_states(part, states)
        # The class's method: the instance's wraps it in syncing and caching, at some cost.
        return type(metric).compute(metric)

    def reset(self) -> None:
        self._attributes = {}
        for metric in self._copies.values():
            metric.reset()

    def _of(self, column: int) -> Metric:
        if not self._is_lent:
            if column not in self._copies:
                self._copies[column] = copy.deepcopy(self._metric)
            return self._copies[column]
        attributes = vars(self._metric)
        attributes.update(self._attributes.get(column, self._blank))
        if column not in self._attributes:
            for name in self._state_names:
                blank = self._blank[name]
                attributes[name] = blank.clone() if isinstance(blank, Tensor) else []
        return self._metric


def _parts(metric: Metric) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)]


def classes_needed(metric: Metric) -> int:
    """How many different labels a column needs for the metric to be defined.

    torchmetrics scores an AUROC without one of its classes as 0, which would drag means down.
    """
    needed = 1
    for part in metric.modules():
        if isinstance(part, classification.BinaryAveragePrecision):
            continue
        if isinstance(part, _NEEDS_EVERY_CLASS) and getattr(part, "average", None) != "weighted":
            needed = max(needed, getattr(part, "num_classes", 2))
        elif isinstance(part, (*_NEEDS_EVERY_CLASS, *_NEEDS_SPREAD)):
            needed = max(needed, 2)
    return needed


def needs_a_positive(metric: Metric) -> bool:
    return any(isinstance(p, classification.BinaryAveragePrecision) for p in metric.modules())
