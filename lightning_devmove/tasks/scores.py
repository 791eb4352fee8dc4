"""An epoch's figures, under their logged keys and as a table."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..batches.move import move_to_cpu
from .metric_feed import flatten_value
from .score_views import plot_scores, summarise
from .task_set import TaskSet

if TYPE_CHECKING:
    import pandas as pd

NAN = float("nan")


def loss_figures(
    tasks: TaskSet, sums: np.ndarray, counts: np.ndarray, with_columns: bool = True
) -> dict[str, float]:
    """The total loss and each task's. A task without labels has NaN, and adds nothing."""
    has_labels = counts > 0
    means = sums / np.where(has_labels, counts, NAN)
    total = (means * tasks.weights())[has_labels].sum() if has_labels.any() else NAN
    figures = {"loss": float(total)}
    for number, task in enumerate(tasks.tasks):
        slots = tasks.slots(number)
        if task.columns is not None:
            labelled = means[slots][has_labels[slots]]
            figures[f"{task.name}/loss"] = float(labelled.mean()) if labelled.size else NAN
        if task.columns is None or with_columns:
            figures.update(zip((f"{name}/loss" for name in task.names), means[slots].tolist()))
    return figures


class Scores:
    """The scores of one epoch of one stage.

    Attributes:
        figures: Every number by its logged key, less the stage.
        rows: By task, each column as one: its labels, coverage, loss and metrics.
        unlogged: Values that are not a few numbers, such as curves, by key.
        undefined: The keys of the metrics that could not be computed, and are NaN.
    """

    def __init__(
        self,
        tasks: TaskSet,
        sums: np.ndarray,
        tallies: np.ndarray,
        values: Mapping[tuple[int, str | None], Mapping[str, list[Any]]],
        is_double: bool,
        is_empty: bool,
    ) -> None:
        counts, found, positions = tallies
        self.is_double, self.is_empty = is_double, is_empty
        self.figures = loss_figures(tasks, sums, counts)
        self.unlogged: dict[str, Any] = {}
        self.undefined: list[str] = []
        coverage = (found / np.maximum(positions, 1)).tolist()
        self.rows: dict[str, dict[str, float]] = {
            name: {"labels": int(labels), "coverage": share, "loss": self.figures[f"{name}/loss"]}
            for name, labels, share in zip(tasks.names, found.tolist(), coverage)
        }
        across_tasks: dict[str, list[float]] = {}
        for (number, part), by_metric in values.items():
            task, infix = tasks.tasks[number], "" if part is None else f"{part}/"
            for metric, by_column in by_metric.items():
                for key, numbers in self._numbers(task.names, infix + metric, by_column).items():
                    heading = f"{key} metric" if key in ("labels", "coverage") else key
                    for name, value in zip(task.names, numbers):
                        self.figures[f"{name}/{key}"] = self.rows[name][heading] = value
                    self.figures[f"{task.name}/{key}"] = _mean_of_defined(numbers)
                    if part is None and key == metric:
                        across_tasks.setdefault(key, []).extend(numbers)
        for key, numbers in across_tasks.items():
            self.figures[key] = _mean_of_defined(numbers)
        self.headline_keys = ["loss", *across_tasks]

    def to_pandas(self) -> pd.DataFrame:
        """`rows` as a table."""
        import pandas as pd

        return pd.DataFrame.from_dict(self.rows, orient="index").rename_axis("task")

    def plot(self, val: str | None = None, ax: Any = None) -> tuple[Any, Any]:
        """Plot the metric named `val` for each task, with its coverage. Returns figure and axes."""
        default = self.headline_keys[1] if len(self.headline_keys) > 1 else "loss"
        return plot_scores(self.rows, val or default, ax)

    def __repr__(self) -> str:
        return summarise(self.rows)

    def _numbers(self, names: Iterable[str], key: str, values: list[Any]) -> dict[str, list[float]]:
        by_column = [{} if value is None else flatten_value(key, value) for value in values]
        for name, value, numbers in zip(names, values, by_column):
            if value is not None and not numbers:
                self.unlogged[f"{name}/{key}"] = move_to_cpu(value)
            elif all(map(math.isnan, numbers.values())):
                self.undefined.append(f"{name}/{key}")
        keys = dict.fromkeys(key for numbers in by_column for key in numbers)
        if all(value is None for value in values):
            keys = {key: None}
        return {key: [numbers.get(key, NAN) for numbers in by_column] for key in keys}


def _mean_of_defined(numbers: list[float]) -> float:
    defined = [number for number in numbers if not math.isnan(number)]
    return sum(defined) / len(defined) if defined else NAN
