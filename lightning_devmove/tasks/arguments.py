"""Checking the arguments of a task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import MetricCollection

from ..batches.paths import Parts, has_wildcards, parse


class Checked:
    """Each method returns an argument as a task keeps it, or raises the task's `error`."""

    def __init__(self, error: Callable[[str], ValueError]) -> None:
        self._error = error

    def path(self, argument: str, path: Any) -> Parts | None:
        if path is None:
            return None
        if isinstance(path, bool) or not isinstance(path, (str, int, tuple, list)):
            raise self._error(f"{argument} must be a path in the batch. Found {path!r:.80}.")
        parts = parse(tuple(path) if isinstance(path, list) else path)
        if has_wildcards(path):
            raise self._error(
                f"{argument} must be one path, without wildcards. Found {path!r}. "
                "Join such values in the collate function or on_before_batch_transfer."
            )
        return parts

    def numbers(self, argument: str, values: Any) -> np.ndarray:
        try:
            plain = values.tolist() if isinstance(values, Tensor) else values
            return np.asarray(plain, dtype=np.float64)
        except (ValueError, TypeError):
            raise self._error(
                f"{argument} must be a number or a list of numbers. Found {values!r:.80}."
            ) from None

    def names(self, argument: str, given: Sequence[str]) -> tuple[str, ...]:
        if isinstance(given, (str, int, set)) or len(given) == 0:
            raise self._error(f"{argument} must be a list of names. Found {given!r}.")
        names = tuple(map(str, given))
        if len(set(names)) < len(names):
            repeated = Counter(names).most_common(1)[0][0]
            raise self._error(f"{argument} must have unique names. Found duplicate {repeated!r}.")
        return names

    def slices(self, slices: Any, columns: Sequence[str] | None) -> dict[str, Any]:
        if not isinstance(slices, Mapping) or not all(map(callable, slices.values())):
            raise self._error(
                f"slices must be a dict of functions that mark a batch's rows. Found {slices!r}. "
                "To score each value of a column apart, pass its path as slice_by=."
            )
        if clash := slices.keys() & set(columns or ()):
            raise self._error(f"slices and columns need different names. Found {sorted(clash)}.")
        return dict(slices)

    def extras(self, extras: Any, named: Collection[str]) -> dict[str, Parts]:
        if not isinstance(extras, Mapping):
            raise self._error(f"extras must be a dict of paths by keyword. Found {extras!r}.")
        if unread := [keyword for keyword in extras if keyword not in named]:
            raise self._error(
                f"an extra is passed only to a loss, decode or metric with a parameter of its "
                f"name. None has {unread[0]!r}."
            )
        return {key: self.path("extras", path) or (key,) for key, path in extras.items()}

    def metrics(self, metrics: Any) -> dict[str, Any]:
        if not isinstance(metrics, (Mapping, MetricCollection)):
            raise self._error(f"metrics must be a dict of metrics by name. Found {metrics!r}.")
        for name, metric in metrics.items():
            if name == "loss":
                raise self._error("no metric may be named 'loss': that key holds the task's loss.")
            if isinstance(metric, (type, MetricCollection)) or not callable(metric):
                raise self._error(
                    f"metric {name!r} must be an instance of torchmetrics.Metric, or a function. "
                    f"Found {metric!r}."
                )
            function = metric.func if isinstance(metric, partial) else metric
            if str(getattr(function, "__module__", "")).startswith("torchmetrics.functional"):
                raise self._error(
                    f"metric {name!r} takes predictions first, but a function is called as "
                    "scikit-learn's are, `fn(golds, probs)`. Pass torchmetrics' class instead."
                )
        return dict(metrics.items())
