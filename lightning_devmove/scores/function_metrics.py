"""A plain function as a metric, such as scikit-learn's. It needs all of an epoch's entries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..batches.walk import apply_to_sample
from ..tasks.keywords import keywords_of
from ..tasks.labels import order_by_column
from ..tasks.task import Task
from ..tasks.tensors import to_host_array
from .chunk import Chunk, take_items
from .metric_kinds import Form, unsuited_metric


class HostChunk(NamedTuple):
    """One chunk on the host. Each field is an array or a list, with an item for each entry."""

    golds: Any
    probs: Any
    keywords: dict[str, Any]
    columns: np.ndarray | None


class FunctionMetrics:
    """Calls `function(golds, probs)` for each column, on NumPy arrays."""

    def __init__(self, task: Task, name: str) -> None:
        self._task, self._name, self._function = task, name, task.metrics[name]
        self._keywords = keywords_of(self._function)
        self._kept: list[HostChunk] = []

    def update(self, chunk: Chunk) -> None:
        probs, golds = chunk.inputs(Form.UNTIED)
        keywords = {
            k: _on_host(items) for k, items in chunk.keywords.items() if k in self._keywords
        }
        self._kept.append(HostChunk(_on_host(golds), _on_host(probs), keywords, chunk.columns))

    def export(self) -> list[HostChunk]:
        return self._kept

    def compute(
        self, columns: Sequence[int], by_rank: Sequence[list[HostChunk]] | None
    ) -> list[Any]:
        if not columns:
            return []
        kept = self._kept if by_rank is None else [one for rank in by_rank for one in rank]
        golds, probs = self._joined([k.golds for k in kept]), self._joined([k.probs for k in kept])
        keywords = {key: self._joined([k.keywords[key] for k in kept]) for key in kept[0].keywords}
        if kept[0].columns is None:
            return [self._call(golds, probs, keywords)]
        order, sizes = order_by_column(self._joined([one.columns for one in kept]))
        places = np.split(order, np.cumsum(sizes)[:-1])
        return [
            self._call(golds[own], probs[own], {k: take_items(v, own) for k, v in keywords.items()})
            for own in (places[column] for column in columns)
        ]

    def reset(self) -> None:
        self._kept = []

    def _joined(self, parts: list[Any]) -> Any:
        """One array if the entries are alike in shape, or else a list."""
        are_arrays = all(isinstance(part, np.ndarray) for part in parts)
        if are_arrays and len({part.shape[1:] for part in parts}) == 1:
            return np.concatenate(parts)
        if are_arrays and not self._task._is_always_vectors:  # the number of classes varies
            width = max(part.shape[-1] for part in parts)
            return np.concatenate([np.pad(p, [(0, 0), (0, width - p.shape[-1])]) for p in parts])
        return [item for part in parts for item in part]

    def _call(self, golds: Any, probs: Any, keywords: dict[str, Any]) -> Any:
        try:
            return self._function(golds, probs, **keywords)
        except (ValueError, TypeError, IndexError) as error:
            is_constant = isinstance(golds, np.ndarray) and (golds == golds[0]).all()
            if is_constant and isinstance(error, ValueError):  # as for an AUROC of one class
                return None
            raise unsuited_metric(self._task, self._name, probs, golds, keywords, error) from error


def _on_host(items: Any) -> Any:
    return (
        to_host_array(items) if isinstance(items, Tensor) else apply_to_sample(to_host_array, items)
    )
