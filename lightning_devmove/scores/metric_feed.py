"""Feeding one task's metrics and slices, many batches at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ..tasks.slice_masks import require_few_values
from ..tasks.task import Task
from .batch_scores import Entries
from .chunk import Chunk
from .column_metrics import ColumnMetrics
from .function_metrics import FunctionMetrics
from .metric_kinds import ranks_all_columns_at_once, why_unsuited
from .metric_values import Diverged, is_nan
from .ranking import RankingMetrics
from .seen_labels import Seen
from .slice_entries import split_into_slices


class MetricRunner(Protocol):
    """One of a task's metrics, over all of its columns."""

    def update(self, chunk: Chunk) -> None: ...
    def export(self) -> Any: ...
    def compute(self, columns: Sequence[int], by_rank: Sequence[Any] | None) -> list[Any]: ...
    def reset(self) -> None: ...


class SliceState(NamedTuple):
    """One process's part of an epoch, for one slice or for all rows."""

    seen: Seen
    tallies: np.ndarray
    metrics: dict[str, Any]


class SliceScores(NamedTuple):
    """The scores of one slice, or of all rows.

    Attributes:
        tallies: For a slice, each column's summed loss, divisor, labels and positions.
        values: Each metric's value for each column: None where it is not defined, or `Diverged`.
    """

    tallies: np.ndarray
    values: dict[str, list[Any]]


# By the slice's name, with None for all rows.
FeedState = dict[str | None, SliceState]
TaskScores = dict[str | None, SliceScores]


class MetricFeed:
    """The metrics and slices of one task over an epoch."""

    def __init__(self, task: Task, with_metrics: bool = True) -> None:
        self._task, self._metric_names = task, list(task.metrics) if with_metrics else []
        self._slices: dict[str | None, _Slice] = {}
        self._checked_shapes: set[tuple[bool, ...]] = set()
        self.reset()

    @torch.inference_mode()
    def reset(self) -> None:
        self._pending: list[Entries] = []
        self._slices = {
            n: one for n, one in self._slices.items() if n in (None, *self._task.slices)
        }
        for name in (None, *self._task.slices):
            self._slice(name).reset()

    def add(self, entries: Entries) -> None:
        is_single = tuple(size == 1 for size in entries.shape)
        if is_single not in self._checked_shapes:
            self._checked_shapes.add(is_single)
            for name in self._metric_names:
                if reason := why_unsuited(self._task.metrics[name], self._task, entries.shape):
                    raise self._task.error(f"metric {name!r} would be wrong: {reason}.")
        self._pending.append(entries)

    @torch.inference_mode()
    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for batches in self._alike(pending):
            chunk = None if batches[0].values is None else Chunk.join(self._task, batches)
            row_losses = self._row_losses(batches) if chunk is not None else None
            if chunk is not None:
                self._slice(None).update(chunk, row_losses)
            if not self._task._is_sliced:
                continue
            for name, index, tallies in split_into_slices(batches, len(self._task.names)):
                self._slice(name).tallies += tallies
                if chunk is not None and len(index):
                    own_losses = None if row_losses is None else row_losses[index]
                    self._slice(name).update(chunk.take(index), own_losses)

    @torch.inference_mode()
    def export(self) -> FeedState:
        self.flush()
        return {name: one.export() for name, one in self._slices.items()}

    @torch.inference_mode()
    def compute(self, by_rank: Sequence[FeedState] | None = None) -> TaskScores:
        self.flush()
        fixed = [None, *self._task.slices]
        found = set(self._slices).union(*by_rank or ()).difference(fixed)
        scores = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what is undefined is reported once
            for name in [*fixed, *sorted(found, key=_numbers_first)]:
                states = None if by_rank is None else [r[name] for r in by_rank if name in r]
                scores[name] = self._slice(name).compute(states)
        return scores

    def _slice(self, name: str | None) -> _Slice:
        if name not in self._slices:
            require_few_values(self._task, len(self._slices) - len(self._task.slices))
            self._slices[name] = _Slice(self._task, self._metric_names)
        return self._slices[name]

    def _row_losses(self, batches: list[Entries]) -> Tensor | None:
        """A row's prediction may hide a NaN, as argmax does, but its loss shows it."""
        if not self._task._is_by_row:
            return None
        return torch.cat([one.losses for one in batches if one.losses is not None]).cpu()

    def _alike(self, pending: list[Entries]) -> Iterable[list[Entries]]:
        """Those that can be joined. Lengths and class counts vary, and mixup makes labels soft.

        Batches without entries, whose fields are None, form a group of their own.
        """
        groups: dict[tuple[Any, ...], list[Entries]] = {}
        for entries in pending:
            fields = entries.values, entries.golds, *entries.keywords.values()
            key = tuple(
                (f.shape[1:], f.dtype) if isinstance(f, Tensor) else type(f) for f in fields
            )
            groups.setdefault(key, []).append(entries)
        return groups.values()


class _Slice:
    def __init__(self, task: Task, metric_names: list[str]) -> None:
        self._task = task
        self._metrics = {name: _runner(task, name) for name in metric_names}
        self.reset()

    def reset(self) -> None:
        self._seen, self.tallies = Seen(self._task), np.zeros((4, len(self._task.names)))
        for metric in self._metrics.values():
            metric.reset()

    def update(self, chunk: Chunk, row_losses: Tensor | None) -> None:
        self._seen.add(chunk)
        if row_losses is not None and row_losses.isnan().any():
            self._seen.diverged.add(0)
        if row_losses is not None and row_losses.isinf().any():
            self._seen.infinite.add(0)
        if self._seen.diverged:  # some metrics raise at NaN
            columns = np.zeros(len(chunk)) if chunk.columns is None else chunk.columns
            chunk = chunk.take(np.flatnonzero(~np.isin(columns, list(self._seen.diverged))))
        if len(chunk):
            for metric in self._metrics.values():
                metric.update(chunk)

    def export(self) -> SliceState:
        states = {name: metric.export() for name, metric in self._metrics.items()}
        return SliceState(self._seen, self.tallies, states)

    def compute(self, by_rank: Sequence[SliceState] | None) -> SliceScores:
        seen, tallies, values = self._seen, self.tallies, {}
        if by_rank is not None:
            seen = Seen(self._task).merge(rank.seen for rank in by_rank)
            tallies = np.sum([rank.tallies for rank in by_rank], axis=0)
        for name, metric in self._metrics.items():
            columns = seen.defined_columns(self._task.metrics[name])
            states = None if by_rank is None else [rank.metrics[name] for rank in by_rank]
            found = dict(zip(columns, metric.compute(columns, states)))
            for column in seen.diverged | {c for c in seen.infinite if is_nan(found.get(c))}:
                found[column] = Diverged
            values[name] = [found.get(column) for column in range(len(self._task.names))]
        return SliceScores(tallies, values)


def _runner(task: Task, name: str) -> MetricRunner:
    metric = task.metrics[name]
    if not isinstance(metric, Metric):
        return FunctionMetrics(task, name)
    if ranks_all_columns_at_once(metric, task):
        return RankingMetrics(task, name)
    return ColumnMetrics(task, name)


def _numbers_first(name: str | None) -> tuple[float, str | None]:
    return (int(name) if name and name.removeprefix("-").isdecimal() else np.inf), name
