"""One torchmetrics metric, run over many columns and ranks."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification, regression

from .. import _private
from ..batches.move import move_to_device

# What a column's metric has seen: for each metric within it, its states by name.
State = list[dict[str, Any]]

_NEEDS_EVERY_CLASS = (
    classification.BinaryAUROC,
    classification.MulticlassAUROC,
    classification.MulticlassAveragePrecision,
)
_NEEDS_SPREAD = (
    regression.R2Score,
    regression.PearsonCorrCoef,
    regression.SpearmanCorrCoef,
    regression.KendallRankCorrCoef,
    regression.ExplainedVariance,
    regression.RelativeSquaredError,
)


class SharedMetric:
    """Lends one copy of a metric to each column in turn, since copies are slow to make.

    It is no submodule of the model, so half precision and DDP's buffer sync never reach it.
    """

    def __init__(self, metric: Metric, like: Tensor) -> None:
        self._metric = copy.deepcopy(metric)
        self._metric.reset()
        self._metric.set_dtype(like.dtype if like.is_floating_point() else torch.float32)
        self._metric.to(like.device)
        self._device = like.device
        self._parts = [part for part in self._metric.modules() if isinstance(part, Metric)]
        for part in self._parts:
            _private.never_sync(part)
        self._blank = [dict(vars(part)) for part in self._parts]
        self._state_names = [list(part.metric_state) for part in self._parts]
        self._columns: dict[int, list[dict[str, Any]]] = {}
        self._is_checked = False

    def update(self, column: int, probabilities: Tensor, golds: Tensor) -> None:
        self._lend(column)
        self._metric.update(probabilities, golds)
        self._columns[column] = [dict(vars(part)) for part in self._parts]
        if not self._is_checked:
            # One checked update shows that the metric suits the task. Labels are checked anyway.
            self._is_checked = True
            for attributes in (*self._blank, *self._columns[column]):
                if "validate_args" in attributes:
                    attributes["validate_args"] = False

    def export(self) -> dict[int, State]:
        states = {
            column: [{n: held[n] for n in names} for held, names in zip(parts, self._state_names)]
            for column, parts in self._columns.items()
        }
        return move_to_device(states, "cpu")

    def compute(self, column: int, by_rank: Sequence[State] | None = None) -> Any:
        """The value for a column, from this process's updates or from every rank's states."""
        self._lend(column if by_rank is None else None)
        for part, states in zip(self._parts, zip(*move_to_device(by_rank or [], self._device))):
            _private.set_merged_states(part, states)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # undefined values are reported by the caller, once
            # The class's method: the instance's wraps it in syncing and caching, at some cost.
            return type(self._metric).compute(self._metric)

    def _lend(self, column: int | None) -> None:
        saved = self._columns.get(column) if column is not None else None
        for number, part in enumerate(self._parts):
            vars(part).update((saved or self._blank)[number])
            if saved is None:
                for name in self._state_names[number]:
                    blank = self._blank[number][name]
                    vars(part)[name] = blank.clone() if isinstance(blank, Tensor) else []


def classes_needed(metric: Metric) -> int:
    """How many different labels a column needs for the metric to be defined.

    torchmetrics scores an AUROC without one of its classes as 0, which would drag means down.
    """
    needed = 1
    for part in metric.modules():
        if isinstance(part, _NEEDS_EVERY_CLASS) and getattr(part, "average", None) != "weighted":
            needed = max(needed, getattr(part, "num_classes", 2))
        elif isinstance(part, (*_NEEDS_EVERY_CLASS, *_NEEDS_SPREAD)):
            needed = max(needed, 2)
    return needed


def needs_a_positive(metric: Metric) -> bool:
    return any(isinstance(p, classification.BinaryAveragePrecision) for p in metric.modules())
