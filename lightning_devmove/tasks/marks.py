"""Running the functions that mark a slice's rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .binary import BinaryTask
from .shipped import to_host_array
from .task_set import TaskSet


class SliceIndicator(BinaryTask):
    """Its label is whether `where` marks the row, in batches that hold the path `label`."""


def mark_rows(tasks: TaskSet, batch: Any, labels: Sequence[Tensor | None]) -> dict[Any, np.ndarray]:
    """Call each function once, and only for tasks that this batch has a label for."""
    marks: dict[Any, np.ndarray] = {}
    if not tasks.has_markers:
        return marks
    for task, label in zip(tasks.tasks, labels):
        for name, marker in (*task.slices.items(), ("where", task.where)):
            if label is None or marker is None or marker in marks:
                continue
            marked = marker(batch)
            rows = to_host_array(marked) if isinstance(marked, Tensor) else np.asarray(marked)
            if rows.shape[1:] == (1,):
                rows = rows[:, 0]
            if rows.shape != label.shape[:1] or not np.isin(rows, (0, 1)).all():
                raise task.error(
                    f"the function {name!r} must return one boolean for each of the {len(label)} "
                    f"rows. Found {rows.dtype} values of shape {list(rows.shape)}."
                )
            marks[marker] = rows.astype(bool)
    return marks
