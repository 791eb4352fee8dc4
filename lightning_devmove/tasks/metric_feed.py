"""Feeding one task's metrics, many batches at a time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .metric_states import ColumnMetrics, classes_needed, needs_a_positive
from .task import Task

_MOST_LOGGED_VALUES = 1024


class MetricFeed:
    """The metrics of one task, or of one slice of it, over an epoch."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._pending: list[tuple[Tensor, Tensor, np.ndarray | None, np.ndarray | None]] = []
        self._metrics: dict[str, ColumnMetrics] = {}
        self._like: Tensor | None = None
        # By column, enough of the labels seen to tell whether a metric is defined.
        self._seen: dict[int, set[float]] = {}

    def add(
        self, probs: Tensor, golds: Tensor, columns: np.ndarray | None, keep: np.ndarray | None
    ) -> None:
        self._pending.append((probs, golds, columns, keep))

    @torch.inference_mode()
    def flush(self) -> None:
        if not self._pending:
            return
        all_probs, all_golds, columns, keep = zip(*self._pending)
        self._pending = []
        probs, golds = self._task._for_metrics(_joined(all_probs), self._joined_golds(all_golds))
        chosen = np.arange(len(golds)) if keep[0] is None else np.flatnonzero(np.concatenate(keep))
        sizes = [len(chosen)]
        if columns[0] is not None:
            # Hundreds of small updates are quicker on the host than as kernels with syncs between.
            probs, golds = probs.cpu(), golds.cpu()
            of_entry = np.concatenate(columns)[chosen]
            small = of_entry.astype(np.min_scalar_type(len(self._task.names)))  # for radix sort
            chosen = chosen[np.argsort(small, kind="stable")]
            sizes = np.bincount(of_entry).tolist()
        if columns[0] is not None or keep[0] is not None:
            index = torch.from_numpy(chosen).to(probs.device)
            probs, golds = probs.index_select(0, index), golds.index_select(0, index)
        self._prepare(probs.new_empty(0))
        host_golds = np.split(golds.numpy(force=True), np.cumsum(sizes)[:-1])
        for column, (p, g, seen) in enumerate(
            zip(probs.split(sizes), golds.split(sizes), host_golds)
        ):
            if seen.size:
                self._note(column, seen)
                self._update(column, p, g)

    @torch.inference_mode()
    def export(self) -> Any:
        """What another process needs in order to count this one's updates."""
        self.flush()
        states = {name: metric.export(self._seen) for name, metric in self._metrics.items()}
        return self._seen, states, None if self._like is None else self._like.dtype

    @torch.inference_mode()
    def compute(self, by_rank: Sequence[Any] | None = None) -> dict[str, list[Any]]:
        """Each metric's value for each column; None where it is not defined."""
        self.flush()
        seen = self._seen
        if by_rank is not None:
            seen = {}
            for rank_seen, _, dtype in by_rank:
                for column, labels in rank_seen.items():
                    seen.setdefault(column, set()).update(labels)
                    self._prepare(torch.empty(0, dtype=dtype, device="cpu"))
        values: dict[str, list[Any]] = {}
        for name, template in self._task.metrics.items():
            needed, positive = classes_needed(template), needs_a_positive(template)
            values[name] = [None] * len(self._task.names)
            for column, labels in seen.items():
                if len(labels) >= needed and (1 in labels or not positive):
                    states = by_rank and [s[name][column] for c, s, _ in by_rank if column in c]
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # what is undefined is reported once
                        values[name][column] = self._metrics[name].compute(column, states)
        return values

    @torch.inference_mode()
    def reset(self) -> None:
        self._pending, self._seen = [], {}
        for metric in self._metrics.values():
            metric.reset()

    def _prepare(self, like: Tensor) -> None:
        if self._like is None:
            self._like = like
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


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
