"""Running the functions of `slices` and `where`, which mark a batch's rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from .task import RowMarker, Task
from .task_set import TaskSet
from .tensors import to_host_array
from .unrounded import RoundedInput

SliceMasks = dict[RowMarker, np.ndarray]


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
    return masks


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
