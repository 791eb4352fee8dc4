"""One torchmetrics metric, run over many columns and ranks."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchmetrics import Metric

from .. import _private
from ..batches.move import move_to_device
from ..batches.walk import apply_to_sample
from ..tasks.keywords import keywords_of
from ..tasks.task import Task
from .chunk import Chunk
from .metric_kinds import (
    Form,
    classes_to_pad_to,
    form_for,
    is_torchmetrics_own,
    parts_of,
    unsuited_metric,
)

# What a column's metric has seen: for each metric within it, its states by name.
State = list[dict[str, Any]]
# The dtype of what a process's metrics were fed, and by column their states.
Export = tuple[torch.dtype | None, dict[int, State]]


class ColumnMetrics:
    """A metric for each column. None is a submodule, so casts and DDP's buffer sync miss them.

    Copies are slow to make, so one of torchmetrics' own is lent to each column in turn, with that
    column's attributes. A wrapper or a user's metric may keep things anywhere, and is copied.
    """

    def __init__(self, task: Task, name: str) -> None:
        self._task, self._name, self._template = task, name, task.metrics[name]
        self._form = form_for(self._template, task)
        self._keywords = keywords_of(self._template)
        self._is_lent = len(parts_of(self._template)) == 1 and is_torchmetrics_own(self._template)
        self._dtype: torch.dtype | None = None
        self._device: torch.device | None = None
        self._updated: set[int] = set()
        self._attributes: dict[int, dict[str, Any]] = {}
        self._copies: dict[int, Metric] = {}

    def update(self, chunk: Chunk) -> None:
        preds, golds = chunk.inputs(self._form)
        if self._task._is_by_row and is_torchmetrics_own(self._template):
            self._require_no_holes(golds)
        like = next((one for one in (preds, golds) if isinstance(one, Tensor)), torch.empty(0))
        if self._device != like.device:  # it is on the host if only other ranks had labels
            self._make(like.dtype if like.is_floating_point() else torch.float32, like.device)
        keywords = {key: items for key, items in chunk.keywords.items() if key in self._keywords}
        for column, fields in chunk.by_column(self._padded(preds), golds, *keywords.values()):
            self._update(column, fields[0], fields[1], dict(zip(keywords, fields[2:])))

    def export(self) -> Export:
        if self._copies:  # they are alike, so one stands for all
            self._require_all_in_states(next(iter(self._copies.values())))
        states = {c: [part.metric_state for part in parts_of(self._of(c))] for c in self._updated}
        # Copies: a state may be a view of all columns' entries, which pickling would send whole.
        return self._dtype, apply_to_sample(lambda state: state.to("cpu", copy=True), states)

    def compute(self, columns: Sequence[int], by_rank: Sequence[Export] | None) -> list[Any]:
        """From this process's updates, or from every rank's states."""
        for dtype, _ in by_rank or ():
            if self._device is None and dtype is not None:
                self._make(dtype, torch.device("cpu"))
        return [self._compute(column, by_rank) for column in columns]

    def reset(self) -> None:
        self._attributes, self._updated = {}, set()
        if len(parts_of(self._template)) == 1:  # only a wrapper, such as MinMaxMetric, spans epochs
            self._copies = {}
        for metric in self._copies.values():
            metric.reset()

    def _make(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device, self._copies = dtype, device, {}
        self._metric = copy.deepcopy(self._template)
        self._metric.reset()
        self._metric.set_dtype(dtype)
        self._metric.to(device)
        for part in parts_of(self._metric):
            _private.never_sync(part)
        self._blank, self._state_names = dict(vars(self._metric)), list(self._metric.metric_state)

    def _require_all_in_states(self, metric: Metric) -> None:
        for part, blank in zip(parts_of(metric), parts_of(self._metric)):
            for name, value in vars(part).items():
                is_plain_list = type(value) is list and name not in part.metric_state
                if is_plain_list and len(value) > len(vars(blank).get(name) or ()):
                    raise self._task.error(
                        f"metric {self._name!r} gathers values in its attribute {name!r}, so it "
                        "would score one rank's rows alone. Register that with `add_state`, or "
                        "pass a function."
                    )

    def _require_no_holes(self, golds: Any) -> None:
        if isinstance(golds, Tensor) and golds.is_floating_point() and golds.isnan().any():
            raise self._task.error(
                f"metric {self._name!r} cannot pass over the NaN in a labelled row. Pass a "
                "function that does, or a gold= without holes, or score those labels by a "
                "RegressionTask of weight 0."
            )

    def _padded(self, preds: Any) -> Any:
        """A batch may have fewer classes than the metric, as in extractive question answering."""
        if self._task._is_always_vectors or preds.ndim != 2 or not preds.is_floating_point():
            return preds
        classes = 0 if self._task.classes else classes_to_pad_to(self._template)
        return pad(preds, (0, classes - preds.shape[1])) if classes > preds.shape[1] else preds

    def _update(self, column: int, preds: Any, golds: Any, keywords: dict[str, Any]) -> None:
        metric = self._of(column)
        if self._form is Form.SEQUENCE_LOGITS:
            preds, golds = preds.unsqueeze(0), golds.unsqueeze(0)
        try:
            metric.update(preds, golds, **keywords)
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError, IndexError, TypeError, AttributeError) as error:
            raise unsuited_metric(self._task, self._name, preds, golds, keywords, error) from error
        self._updated.add(column)
        if self._is_lent:
            # One checked update shows that the metric suits the task, whose labels are checked.
            if getattr(metric, "validate_args", False) and len(self._task.names) > 1:
                self._blank["validate_args"] = vars(metric)["validate_args"] = False
            self._attributes[column] = dict(vars(metric))

    def _compute(self, column: int, by_rank: Sequence[Export] | None) -> Any:
        metric = self._of(column)
        if by_rank is not None:
            assert self._device is not None
            states = [by_column[column] for _, by_column in by_rank if column in by_column]
            for part, own in zip(parts_of(metric), zip(*move_to_device(states, self._device))):
                _private.set_merged_states(part, own)
        # The class's method: the instance's wraps it in syncing and caching, at some cost.
        return type(metric).compute(metric)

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
