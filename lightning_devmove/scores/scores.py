"""An epoch's figures, under their logged keys and as a table."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..batches.move import move_to_cpu
from ..tasks.task import Task
from ..tasks.task_set import TaskSet
from .mean_losses import mean_losses
from .metric_feed import SliceScores, TaskScores
from .metric_kinds import dims_of_classes
from .metric_values import Diverged, flatten_value
from .views import MOST_LISTED_TASKS, Rows, plot_scores, summarise

if TYPE_CHECKING:
    import pandas as pd

NAN = float("nan")
_MOST_PRINTED_VALUES = 4


class Scores:
    """The losses and metrics of one epoch of one stage, as `task_scores[stage]` gives them.

    It prints as a table, with a line for each task and slice.

    Attributes:
        figures: Every number by its logged key, less the stage, such as `"tox/AR/auroc"`.
        rows: A dict for each task, column and slice, with its "labels", "coverage", "loss" and
            metrics. Coverage is the share of positions that are labelled.
        unlogged: Values that are not a few numbers, such as curves, by key.
        undefined: The keys of the metrics that lack labels or a class. Means leave them out.
        diverged: The keys of the metrics that met outputs of NaN. They make their means NaN too.
    """

    def __init__(
        self,
        tasks: TaskSet,
        sums: np.ndarray,
        tallies: np.ndarray,
        by_task: Mapping[int, TaskScores],
        is_double: bool,
        is_empty: bool,
    ) -> None:
        counts, found, positions = tallies
        self.is_double, self.is_empty = is_double, is_empty
        # A task with a `count` whose labels never came has no loss, rather than one of 0.
        self.figures = _loss_figures(tasks, sums, np.where(positions > 0, counts, 0))
        self.unlogged: dict[str, Any] = {}
        self.undefined: list[str] = []
        self.diverged: list[str] = []
        self.rows: dict[str, dict[str, float]] = {}
        self._add_rows(tasks.names, found, positions)
        self._task_names = tasks.names
        self._slice_names: list[str] = []
        self._diverged_headings = {"loss"} if np.isnan(sums).any() else set()
        # By heading, the metric that it is one of many values of.
        self._unprinted: dict[str, str] = {}
        across_tasks: dict[str, list[float]] = {}
        for number, by_slice in by_task.items():
            task = tasks.tasks[number]
            for name, scores in by_slice.items():
                if name is not None:
                    self._add_slice(task, name, scores)
                for metric, by_column in scores.values.items():
                    counted = self._add_metric(task, name, metric, by_column)
                    if name is None and metric in counted:
                        across_tasks.setdefault(metric, []).extend(counted[metric])
        for key, numbers in across_tasks.items():
            self.figures[key] = _mean(numbers)
        self.headline_keys = ["loss", *across_tasks]

    @property
    def is_long(self) -> bool:
        """Whether it has too many figures to be printed one to a line."""
        return len(self.rows) > MOST_LISTED_TASKS or bool(self._unprinted)

    def to_pandas(self) -> pd.DataFrame:
        """Return `rows` as a table, indexed by task. This needs pandas."""
        import pandas as pd

        return pd.DataFrame.from_dict(self.rows, orient="index").rename_axis("task")

    def plot(self, val: str | None = None, ax: Any = None) -> tuple[Any, Any]:
        """Plot one figure for each task and slice. This needs matplotlib.

        Args:
            val: The name of a metric, or "loss". By default the first metric, if there is one.
            ax: The axes to draw on. By default, those of a new figure.

        Returns:
            matplotlib's figure and axes.
        """
        default = self.headline_keys[1] if len(self.headline_keys) > 1 else "loss"
        return plot_scores(*self._printed_rows(), val or default, ax)

    def __repr__(self) -> str:
        return summarise(*self._printed_rows(), self._diverged_headings, self._unprinted)

    def _printed_rows(self) -> tuple[Rows, Rows]:
        """The tasks', and the slices' over all of their task's columns."""
        tasks, slices = self._task_names, self._slice_names
        return {name: self.rows[name] for name in tasks}, {name: self.rows[name] for name in slices}

    def _add_rows(self, names: list[str], found: np.ndarray, positions: np.ndarray) -> None:
        coverage = (found / np.maximum(positions, 1)).tolist()
        for name, labels, share in zip(names, found.tolist(), coverage):
            loss = self.figures[f"{name}/loss"]
            self.rows[name] = {"labels": int(labels), "coverage": share, "loss": loss}

    def _add_slice(self, task: Task, slice_name: str, scores: SliceScores) -> None:
        sums, divisors, found, positions = scores.tallies
        losses = (sums / np.where(divisors > 0, divisors, NAN)).tolist()
        names, whole = [f"{name}/{slice_name}" for name in task.names], f"{task.name}/{slice_name}"
        if task.columns is not None:
            labelled = [loss for loss, divisor in zip(losses, divisors) if divisor]
            names, losses = [whole, *names], [_mean(labelled), *losses]
            found, positions = np.r_[found.sum(), found], np.r_[positions.sum(), positions]
        for name, loss, count in zip(names, losses, found.tolist()):
            if f"{name}/loss" in self.figures:
                raise task.error(
                    f"its slice {slice_name!r} would be logged as {name!r}, which is the name of a "
                    "column, a task or another slice. Rename one of them."
                )
            self.figures[f"{name}/loss"], self.figures[f"{name}/count"] = loss, count
        self._add_rows(names, found, positions)
        self._slice_names.append(whole)

    def _add_metric(
        self, task: Task, slice_name: str | None, metric: str, by_column: list[Any]
    ) -> dict[str, list[float]]:
        """Returns, for each of the metric's keys, the columns' values that count in its mean."""
        suffix = "" if slice_name is None else f"/{slice_name}"
        names, whole = [name + suffix for name in task.names], task.name + suffix
        has_diverged = any(value is Diverged for value in by_column)
        by_key, counted = self._numbers(task, names, metric, by_column), {}
        for key, numbers in by_key.items():
            heading = f"{key} metric" if key in ("labels", "coverage") else key
            for name, value in zip(names, numbers):
                self.figures[f"{name}/{key}"] = self.rows[name][heading] = value
            counted[key] = [n for n in numbers if has_diverged or not math.isnan(n)]
            self.figures[f"{whole}/{key}"] = _mean(counted[key])
            if whole in self.rows:
                self.rows[whole][heading] = self.figures[f"{whole}/{key}"]
            if has_diverged:
                self._diverged_headings.add(heading)
            if len(by_key) > _MOST_PRINTED_VALUES:
                self._unprinted[heading] = metric
        return counted

    def _numbers(
        self, task: Task, names: list[str], metric: str, values: list[Any]
    ) -> dict[str, list[float]]:
        classes, class_dims = task.classes or (), dims_of_classes(task.metrics[metric])
        by_column = [flatten_value(metric, value, classes, class_dims) for value in values]
        for name, value, numbers in zip(names, values, by_column):
            if value is Diverged:
                self.diverged.append(f"{name}/{metric}")
            elif value is not None and not numbers:
                self.unlogged[f"{name}/{metric}"] = move_to_cpu(value)
            elif all(map(math.isnan, numbers.values())):
                self.undefined.append(f"{name}/{metric}")
        keys = dict.fromkeys(key for numbers in by_column for key in numbers)
        if all(value is None or value is Diverged for value in values):
            keys = {metric: None}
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
