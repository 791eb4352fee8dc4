"""Feeding one task's metrics, many batches at a time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tasks.labels import columns_of
from ..tasks.task import Task
from ..tasks.tensors import to_host_array
from .batch_scores import Entries
from .metric_states import ColumnMetrics, State, classes_needed, needs_a_positive

_MOST_LOGGED_VALUES = 1024


class Diverged:
    """The value of a metric whose column had NaN for an output at a labelled position."""


class FeedState(NamedTuple):
    """One process's part of an epoch.

    Attributes:
        seen: By column, enough of its labels to tell whether a metric is defined.
        diverged: The columns that had an output of NaN.
        infinite: The columns that had an infinite one.
        states: By metric and column.
        dtype: Of what the metrics were fed; None if they were not.
    """

    seen: dict[int, set[float]]
    diverged: set[int]
    infinite: set[int]
    states: dict[str, dict[int, State]]
    dtype: torch.dtype | None


class MetricFeed:
    """The metrics of one task, or of one slice of it, over an epoch."""

    def __init__(self, task: Task, slice_name: str | None) -> None:
        self._task, self._slice_name = task, slice_name
        self._metrics: dict[str, ColumnMetrics] = {}
        self._dtype: torch.dtype | None = None
        self._device: torch.device | None = None
        self.reset()

    @torch.inference_mode()
    def reset(self) -> None:
        self._pending: list[Entries] = []
        self._seen: dict[int, set[float]] = {}
        self._diverged: set[int] = set()
        self._infinite: set[int] = set()
        for metric in self._metrics.values():
            metric.reset()

    def add(self, entries: Entries) -> None:
        self._pending.append(entries)

    @torch.inference_mode()
    def flush(self) -> None:
        if not self._pending:
            return
        pending, self._pending = self._pending, []
        probs, golds = self._task._for_metrics(
            _joined([entries.probs for entries in pending]),
            self._joined_golds([entries.golds for entries in pending]),
        )
        if len(self._task.names) > 1:
            # Hundreds of small updates are quicker on the host than as kernels with syncs between.
            probs, golds = probs.cpu(), golds.cpu()
        order, sizes = self._by_column(pending)
        if order is not None:
            index = torch.from_numpy(order).to(probs.device)
            probs, golds = probs.index_select(0, index), golds.index_select(0, index)
        if self._device != probs.device:  # they are on the host if only other ranks had labels
            self._make_metrics(probs)
        is_finite = bool(probs.sum().isfinite())
        host_golds = np.split(to_host_array(golds), np.cumsum(sizes)[:-1])
        for column, parts in enumerate(zip(probs.split(sizes), golds.split(sizes), host_golds)):
            column_probs, column_golds, seen = parts
            if not is_finite and column_probs.isnan().any():
                self._diverged.add(column)
            elif seen.size:
                if not is_finite and column_probs.isinf().any():
                    self._infinite.add(column)
                self._note(column, seen)
                self._update(column, column_probs, column_golds)

    @torch.inference_mode()
    def export(self) -> FeedState:
        self.flush()
        states = {name: metric.export(self._seen) for name, metric in self._metrics.items()}
        return FeedState(self._seen, self._diverged, self._infinite, states, self._dtype)

    @torch.inference_mode()
    def compute(self, by_rank: Sequence[FeedState] | None = None) -> dict[str, list[Any]]:
        """Each metric's value for each column: None where it is not defined, or `Diverged`."""
        self.flush()
        seen, diverged, infinite = self._seen, self._diverged, self._infinite
        if by_rank is not None:
            seen, diverged, infinite = {}, set(), set()
            for rank in by_rank:
                diverged |= rank.diverged
                infinite |= rank.infinite
                for column, labels in rank.seen.items():
                    seen.setdefault(column, set()).update(labels)
                if rank.seen and not self._metrics:
                    self._make_metrics(torch.empty(0, dtype=rank.dtype, device="cpu"))
        values: dict[str, list[Any]] = {}
        for name, template in self._task.metrics.items():
            needed, positive = classes_needed(template), needs_a_positive(template)
            by_column: list[Any] = [None] * len(self._task.names)
            for column, labels in seen.items():
                if (
                    column not in diverged
                    and len(labels) >= needed
                    and (1 in labels or not positive)
                ):
                    by_column[column] = self._value(name, column, by_rank)
            for column in diverged | {c for c in infinite if _is_nan(name, by_column[c])}:
                by_column[column] = Diverged
            values[name] = by_column
        return values

    def _by_column(self, pending: list[Entries]) -> tuple[np.ndarray | None, list[int]]:
        """The slice's entries in the order of their columns, and how many each column has."""
        width, name = len(self._task.names), self._slice_name
        if width == 1 and name is None:
            return None, [sum(len(entries.golds) for entries in pending)]
        places = [entries.places() for entries in pending]
        joined = np.concatenate(places)
        chosen = np.arange(len(joined))
        if name is not None:
            in_slice = [e.slice_masks[name][p // e.row_length] for e, p in zip(pending, places)]
            chosen = np.flatnonzero(np.concatenate(in_slice))
            joined = joined[chosen]
        columns = columns_of(joined, width)
        narrow = columns.astype(np.min_scalar_type(width))  # which NumPy sorts by radix
        return chosen[np.argsort(narrow, kind="stable")], np.bincount(columns, minlength=1).tolist()

    def _value(self, name: str, column: int, by_rank: Sequence[FeedState] | None) -> Any:
        states = None
        if by_rank is not None:
            states = [rank.states[name][column] for rank in by_rank if column in rank.seen]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what is undefined is reported once
            return self._metrics[name].compute(column, states)

    def _make_metrics(self, like: Tensor) -> None:
        self._dtype, self._device = like.dtype, like.device
        self._metrics = {name: ColumnMetrics(m, like) for name, m in self._task.metrics.items()}

    def _note(self, column: int, golds: np.ndarray) -> None:
        seen = self._seen.setdefault(column, set())
        seen.update((golds.min().item(), golds.max().item()))
        if golds.dtype.kind == "f":
            self._seen[column] = {min(seen), max(seen)}
        elif max(seen) - min(seen) > 1:
            seen.update(np.unique(golds).tolist())

    def _update(self, column: int, probs: Tensor, golds: Tensor) -> None:
        for name, metric in self._metrics.items():
            try:
                metric.update(column, probs, golds)
            except torch.OutOfMemoryError:
                raise
            except (ValueError, RuntimeError, IndexError, TypeError) as error:
                raise self._task.error(
                    f"metric {name!r} must accept probabilities {list(probs.shape)} and labels "
                    f"{list(golds.shape)}, one column's labelled entries. It raised: {error}"
                ) from error

    def _joined_golds(self, golds: Sequence[Tensor]) -> Tensor:
        if len({gold.ndim for gold in golds}) > 1:  # mixup makes only some batches soft
            golds = [gold if gold.ndim == 1 else gold.argmax(-1) for gold in golds]
        return _joined(golds)


def flatten_value(name: str, value: Any) -> dict[str, float]:
    """A metric's value as numbers by key. Curves and large tables give none."""
    if isinstance(value, dict):
        parts = [flatten_value(f"{name}/{key}", item) for key, item in value.items()]
        return {key: number for part in parts for key, number in part.items()}
    if isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1):
        return {name: float(value)}
    if isinstance(value, Tensor) and math.prod(value.shape) <= _MOST_LOGGED_VALUES:
        keys = ("/".join(map(str, (name, *index))) for index in np.ndindex(*value.shape))
        return dict(zip(keys, value.reshape(-1).tolist()))
    return {}


def _is_nan(name: str, value: Any) -> bool:
    return any(map(math.isnan, flatten_value(name, value).values()))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
