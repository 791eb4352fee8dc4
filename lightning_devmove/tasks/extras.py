"""A batch's further fields, picked as a task's labels are."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, nearest, show
from ..batches.walk import paths_in
from .labels import Labels, take
from .layout import align_leading, shifted
from .shapes import same_but_for_ones
from .task import Task
from .tensors import plain, to_device


def extras_for(labels: Labels, batch: Any, keywords: Collection[str]) -> dict[str, Any]:
    """Those of the task's extras that are among `keywords`, at each entry."""
    return {
        keyword: at_entries(labels, batch, f"extra {keyword!r}", path)
        for keyword, path in labels.task.extras.items()
        if keyword in keywords
    }


def whole_extras(task: Task, batch: Any, keywords: Collection[str]) -> dict[str, Any]:
    """The same for all rows, as in predict."""
    return {
        keyword: required(task, batch, f"extra {keyword!r}", path)
        for keyword, path in task.extras.items()
        if keyword in keywords
    }


def required(task: Task, batch: Any, role: str, path: Parts) -> Any:
    """What a batch must hold beside the task's label."""
    value = lookup(batch, path)
    if value is ABSENT or value is None:
        raise task.error(
            f"the batch has no {role} at {show(path)}. {nearest(path, paths_in(batch))}"
        )
    return value


def at_entries(labels: Labels, batch: Any, role: str, path: Parts) -> Any:
    """A tensor, which stays on its device; or with one label a row, a list."""
    task, shape = labels.task, labels.shape
    value = required(task, batch, role, path)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = to_device(torch.tensor(value), labels.label.device)  # no transfer moves an array
    if isinstance(value, Tensor):
        value = _by_position(labels, f"the {role}", plain(value))
        if value.is_cpu and not labels.is_dense:  # the label's own index may be on a device
            return take(value, len(shape), torch.from_numpy(labels.host_index()))
        return labels.pick(value)
    if isinstance(value, str) or not isinstance(value, (Sequence, np.ndarray)) or len(shape) > 1:
        raise task.error(f"the {role} must be a tensor. Found a {type(value).__name__}.")
    if len(value) != shape[0]:
        raise task.error(
            f"the {role} must have one item for each of the {shape[0]} rows. Found {len(value)}. "
            "torch's collate function transposes lists, which TaskCollator does not."
        )
    return [value[row] for row in labels.host_index().tolist()]


def _by_position(labels: Labels, role: str, value: Tensor) -> Tensor:
    """With the labels' positions first, and for one value a position, no further dimension."""
    task, shape = labels.task, labels.shape
    if task._is_by_row:
        return value if value.shape[:1] == shape else align_leading(task, role, value, shape)
    if not same_but_for_ones(value.shape, shape):
        # Its further dimension may be last, or where the task's classes or vectors are.
        moved = value.movedim(task._vector_dim, -1) if value.ndim == len(shape) + 1 else value
        fitting = [one for one in (moved, value) if one.shape[: len(shape)] == shape]
        if len(fitting) == 2 and moved.stride() != value.stride() and not labels.is_vector:
            raise task.error(
                f"{role} has shape {list(value.shape)}, so its further dimension may be the second "
                "or the last. To show that it is the last, give it one more, of size 1."
            )
        if fitting:
            return shifted(task, fitting[0])
    return shifted(task, align_leading(task, role, value, shape)).broadcast_to(shape)
