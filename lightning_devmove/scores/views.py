"""Scores for people: a compact table and a plot."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..text_table import text_table

Rows = Mapping[str, Mapping[str, float]]

MOST_LISTED_TASKS = 30
_SPREAD = {"min": 0, "lower quartile": 25, "median": 50, "upper quartile": 75, "max": 100}


def summarise(
    tasks: Rows, slices: Rows, diverged: Collection[str], unprinted: Mapping[str, str]
) -> str:
    """A table of the tasks and one of their slices. `unprinted` gives hidden headings' metrics."""
    tables = [
        _table(kind, rows, diverged, unprinted)
        for kind, rows in (("task", tasks), ("slice", slices))
        if rows
    ]
    if hidden := Counter(unprinted.values()):
        names = ", ".join(f"{metric!r} ({count} values)" for metric, count in hidden.items())
        tables.append(f"Only in to_pandas(): {names}")
    return "\n\n".join(tables)


def plot_scores(tasks: Rows, slices: Rows, key: str, axes: Any) -> tuple[Any, Any]:
    import matplotlib.pyplot as plt

    rows = {**tasks, **slices}
    if not any(key in row for row in rows.values()):
        known = sorted({key for row in rows.values() for key in row})
        raise ValueError(f"The figure to plot must be one of {known}. Found {key!r}.")
    values = _defined(rows, key)
    is_listed = len(values) <= MOST_LISTED_TASKS
    if axes is None:
        height = 1.2 + 0.3 * len(values) if is_listed else 4.5
        _, axes = plt.subplots(figsize=(7, height), layout="constrained")
    if is_listed:
        colours = ["C1" if name in slices else "C0" for name in values]
        bars = axes.barh(range(len(values)), list(values.values()), color=colours)
        names = [f"{name} ({rows[name]['coverage']:.0%} labelled)" for name in values]
        axes.set_yticks(range(len(values)), names, parse_math=False)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xlabel(key, parse_math=False)
    else:
        _scatter(axes, tasks, slices, key)
    if len(values) < len(rows):
        kinds = "tasks and slices" if slices else "tasks"
        axes.set_title(f"Defined for {len(values)} of {len(rows)} {kinds}")
    return axes.figure, axes


def _table(kind: str, rows: Rows, diverged: Collection[str], unprinted: Collection[str]) -> str:
    """Each row on a line, or with many, how each figure is spread over them."""
    keys = list(dict.fromkeys(key for row in rows.values() for key in row if key not in unprinted))
    if len(rows) <= MOST_LISTED_TASKS:
        lines = [[name, *(_cell(key, row.get(key)) for key in keys)] for name, row in rows.items()]
        return text_table([kind, *keys], lines)
    defined = {key: _defined(rows, key) for key in keys}
    lines = [["defined for", *(str(len(defined[key])) for key in keys)]]
    for name, percent in {"mean": None, **_SPREAD}.items():
        values = (math.nan if k in diverged else _statistic(defined[k], percent) for k in keys)
        lines.append([name, *map(_cell, keys, values)])
    return text_table([f"{len(rows)} {kind}s", *keys], lines)


def _scatter(axes: Any, tasks: Rows, slices: Rows, key: str) -> None:
    from matplotlib.ticker import PercentFormatter

    for kind, rows in (("tasks", tasks), ("slices", slices)):
        if values := _defined(rows, key):
            coverage = [rows[name]["coverage"] for name in values]
            axes.scatter(coverage, list(values.values()), s=12, alpha=0.6, label=kind)
    if slices:
        axes.legend()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("label coverage")
    axes.set_ylabel(key, parse_math=False)


def _defined(rows: Rows, key: str) -> dict[str, float]:
    return {name: row[key] for name, row in rows.items() if not math.isnan(row.get(key, math.nan))}


def _statistic(values: Mapping[str, float], percent: int | None) -> float | None:
    if not values:
        return None
    numbers = list(values.values())
    return float(np.mean(numbers) if percent is None else np.percentile(numbers, percent))


def _cell(key: str, value: float | None) -> str:
    if value is None:
        return ""
    return format(value, {"labels": ",.0f", "coverage": ".1%"}.get(key, "#.4g"))
