"""Scores for people: a compact table and a plot."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..text_table import text_table

Rows = Mapping[str, Mapping[str, float]]

MOST_LISTED_TASKS = 30
_SPREAD = {"min": 0, "lower quartile": 25, "median": 50, "upper quartile": 75, "max": 100}


def summarise(rows: Rows, diverged: Collection[str]) -> str:
    """Each task on a line, or with many tasks, how each figure is spread over them."""
    keys = list(dict.fromkeys(key for row in rows.values() for key in row))
    if len(rows) <= MOST_LISTED_TASKS:
        lines = [[name, *(_cell(key, row.get(key)) for key in keys)] for name, row in rows.items()]
        return text_table(["task", *keys], lines)
    defined = {key: _defined(rows, key) for key in keys}
    lines = [["defined for", *(str(len(defined[key])) for key in keys)]]
    for name, percent in {"mean": None, **_SPREAD}.items():
        values = (math.nan if k in diverged else _statistic(defined[k], percent) for k in keys)
        lines.append([name, *map(_cell, keys, values)])
    return text_table([f"{len(rows)} tasks", *keys], lines)


def plot_scores(rows: Rows, key: str, axes: Any) -> tuple[Any, Any]:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import PercentFormatter

    values = _defined(rows, key)
    if not any(key in row for row in rows.values()):
        known = sorted({key for row in rows.values() for key in row})
        raise ValueError(f"The figure to plot must be one of {known}. Found {key!r}.")
    coverage = [rows[name]["coverage"] for name in values]
    is_listed = len(values) <= MOST_LISTED_TASKS
    if axes is None:
        height = 1.2 + 0.3 * len(values) if is_listed else 4.5
        _, axes = plt.subplots(figsize=(7, height), layout="constrained")
    if is_listed:
        bars = axes.barh(range(len(values)), list(values.values()))
        names = [f"{name} ({share:.0%} labelled)" for name, share in zip(values, coverage)]
        axes.set_yticks(range(len(values)), names, parse_math=False)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xlabel(key, parse_math=False)
    else:
        axes.scatter(coverage, list(values.values()), s=12, alpha=0.6)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("label coverage")
        axes.set_ylabel(key, parse_math=False)
    if len(values) < len(rows):
        axes.set_title(f"Defined for {len(values)} of {len(rows)} tasks")
    return axes.figure, axes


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
