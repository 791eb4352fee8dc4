"""An epoch's figures, under their logged keys and as a table."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..batches.move import move_to_cpu
from ..tasks.task_set import TaskSet
from .mean_losses import mean_losses
from .metric_feed import Diverged, flatten_value
from .views import plot_scores, summarise

if TYPE_CHECKING:
    import pandas as pd

NAN = float("nan")


class Scores:
    """The scores of one epoch of one stage.

    Attributes:
        figures: Every number by its logged key, less the stage.
        rows: By task, each column as one: its labels, coverage, loss and metrics.
        unlogged: Values that are not a few numbers, such as curves, by key.
        undefined: The keys of the metrics that lack labels or a class. Means leave them out.
        diverged: The keys of those that met outputs of NaN. They make their means NaN too.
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
        self.figures = _loss_figures(tasks, sums, counts)
        self.unlogged: dict[str, Any] = {}
        self.undefined: list[str] = []
        self.diverged: list[str] = []
        coverage = (found / np.maximum(positions, 1)).tolist()
        self.rows: dict[str, dict[str, float]] = {
            name: {"labels": int(labels), "coverage": share, "loss": self.figures[f"{name}/loss"]}
            for name, labels, share in zip(tasks.names, found.tolist(), coverage)
        }
        self._diverged_headings = {"loss"} if np.isnan(sums).any() else set()
        across_tasks: dict[str, list[float]] = {}
        for (number, slice_name), by_metric in values.items():
            task, infix = tasks.tasks[number], "" if slice_name is None else f"{slice_name}/"
            for metric, by_column in by_metric.items():
                has_diverged = any(value is Diverged for value in by_column)
                for key, numbers in self._numbers(task.names, infix + metric, by_column).items():
                    heading = f"{key} metric" if key in ("labels", "coverage") else key
                    for name, value in zip(task.names, numbers):
                        self.figures[f"{name}/{key}"] = self.rows[name][heading] = value
                    counted = [n for n in numbers if has_diverged or not math.isnan(n)]
                    self.figures[f"{task.name}/{key}"] = _mean(counted)
                    if has_diverged:
                        self._diverged_headings.add(heading)
                    if slice_name is None and key == metric:
                        across_tasks.setdefault(key, []).extend(counted)
        for key, numbers in across_tasks.items():
            self.figures[key] = _mean(numbers)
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
        return summarise(self.rows, self._diverged_headings)

    def _numbers(self, names: Iterable[str], key: str, values: list[Any]) -> dict[str, list[float]]:
        by_column = [flatten_value(key, value) for value in values]
        for name, value, numbers in zip(names, values, by_column):
            if value is Diverged:
                self.diverged.append(f"{name}/{key}")
            elif value is not None and not numbers:
                self.unlogged[f"{name}/{key}"] = move_to_cpu(value)
            elif all(map(math.isnan, numbers.values())):
                self.undefined.append(f"{name}/{key}")
        keys = dict.fromkeys(key for numbers in by_column for key in numbers)
        if all(value is None or value is Diverged for value in values):
            keys = {key: None}
        return {key: [numbers.get(key, NAN) for numbers in by_column] for key in keys}


def _loss_figures(tasks: TaskSet, sums: np.ndarray, divisors: np.ndarray) -> dict[str, float]:
    """The total loss, each task's and each column's. What has no labels is NaN."""
    total, *by_task = mean_losses(tasks, torch.from_numpy(sums), divisors).tolist()
    by_slot = (sums / np.where(divisors > 0, divisors, NAN)).tolist()
    figures = {"loss": total if divisors.any() else NAN}
    for number, task in enumerate(tasks.tasks):
        slots = tasks.slots(number)
        figures[f"{task.name}/loss"] = by_task[number] if divisors[slots].any() else NAN
        if task.columns is not None:
            figures.update(zip((f"{name}/loss" for name in task.names), by_slot[slots]))
    return figures


def _mean(numbers: list[float]) -> float:
    return sum(numbers) / len(numbers) if numbers else NAN
