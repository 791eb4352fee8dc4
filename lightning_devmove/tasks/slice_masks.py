"""Marking a batch's rows, by the functions of `slices` and `where` and the values of `slice_by`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.paths import Parts, show, text_of
from .extras import required
from .task import RowMarker, Task
from .task_set import TaskSet
from .tensors import to_host_array
from .unrounded import RoundedInput

# By function, the rows that it marks; and by the path of a `slice_by`, each row's text or None.
SliceMasks = dict[RowMarker | Parts, np.ndarray]

MOST_SLICE_VALUES = 1000


def slice_masks(
    tasks: TaskSet,
    batch: Any,
    labels: Mapping[int, Tensor],
    context: Callable[[], AbstractContextManager[Any]],
) -> SliceMasks:
    """Call each function once, and only for tasks that this batch has a label for."""
    masks: SliceMasks = {}
    for number, label in labels.items():
        task = tasks.tasks[number]
        for name, marker in (*task.slices.items(), ("where", task.where)):
            if marker is None or marker in masks:
                continue
            try:
                with context():
                    marked = marker(batch)
            except RoundedInput as error:
                raise task.error(f"the function {name!r} {error}") from None
            masks[marker] = _checked(task, name, marked, label)
        if task.slice_by is not None:
            masks[task.slice_by] = _texts(task, task.slice_by, batch, len(torch.atleast_1d(label)))
    return masks


def require_few_values(task: Task, count: int) -> None:
    if count > MOST_SLICE_VALUES:
        raise task.error(
            f"slice_by takes at most {MOST_SLICE_VALUES:,} different values. Found more at "
            f"{show(task.slice_by or ())}. Group them, or for a metric averaged over ids, pass "
            "those to a retrieval metric through extras."
        )


def _texts(task: Task, path: Parts, batch: Any, rows: int) -> np.ndarray:
    values = required(task, batch, "slice_by", path)
    if isinstance(values, (Tensor, np.ndarray)):
        values = (values[:, 0] if values.shape[1:] == (1,) else values).tolist()
    if not isinstance(values, (list, tuple)) or len(values) != rows:
        raise task.error(
            f"slice_by must hold one value for each of the {rows} rows. Found {values!r:.80}."
        )
    texts: dict[Any, str] = {}
    for value in values:
        if isinstance(value, (str, Integral)):
            texts[value] = text_of(value)
        elif isinstance(value, float) and value.is_integer():  # as integers beside a NaN are
            texts[value] = str(int(value))
        elif value is not None and value == value:  # NaN is how pandas marks a missing string
            raise task.error(
                f"slice_by must hold strings or integers, one for each row. Found {value!r:.80}. "
                "To score positions apart, pass it in extras to a function that returns a dict."
            )
    require_few_values(task, len(texts))
    if clash := {*texts.values()} & {*task.slices, *(task.columns or ())}:
        raise task.error(
            f"the values of slice_by must differ from the names of its slices and columns. "
            f"Found {min(clash)!r}."
        )
    return np.array([texts.get(value) for value in values], dtype=object)


def _checked(task: Task, name: str, marked: Any, label: Tensor) -> np.ndarray:
    rows = to_host_array(marked) if isinstance(marked, Tensor) else np.asarray(marked)
    if rows.shape[1:] == (1,):
        rows = rows[:, 0]
    if rows.shape != label.shape[:1] or not ((rows == 0) | (rows == 1)).all():
        raise task.error(
            f"the function {name!r} must return one boolean for each of the {len(label)} "
            f"rows. Found {rows.dtype} values of shape {list(rows.shape)}."
        )
    return rows.astype(bool)
