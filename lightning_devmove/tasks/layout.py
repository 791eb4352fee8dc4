"""Laying out a label by position, with all that makes it missing written into it.

The rest of the engine then knows one way to be missing, and nothing of masks or shifts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .shapes import Shape, same_but_for_ones
from .task import Task
from .tensors import plain, to_device, widest_float


class LabelFields(NamedTuple):
    """The tensors that decide a task's count, as the batch holds them."""

    label: Tensor
    sample_weight: Tensor | None = None
    mask: Tensor | None = None


def by_position(task: Task, fields: LabelFields, is_vector: bool) -> tuple[Tensor, Tensor | None]:
    """The label with its positions first, and sample weights that broadcast against those."""
    label, weights, mask = plain(fields.label), fields.sample_weight, fields.mask
    if not label.ndim:
        label = label.reshape(1)
    if is_vector:
        if not task._is_by_row:
            _require_vectors(task, label)
        if mask is not None and mask.ndim == label.ndim:
            mask = mask.movedim(task._vector_dim, -1)
        label = label.movedim(task._vector_dim, -1)
    if mask is not None:
        label = _missing_unless(task, label, align_leading(task, "mask", mask, label.shape) != 0)
    if weights is not None:
        shape = shape_of_positions(task, label, is_vector)
        weights = align_leading(task, "sample_weight", weights.detach(), shape)
        label = _missing_unless(task, label, _with_dims(weights != 0, label.ndim))
    if task._shift:
        label = _shifted_label(task, label, is_vector)
        weights = None if weights is None else shifted(task, weights)
    return label, weights


def shape_of_positions(task: Task, label: Tensor, is_vector: bool) -> torch.Size:
    if not is_vector:
        return label.shape
    return label.shape[:1] if task._is_by_row else label.shape[:-1]


def align_leading(task: Task, role: str, values: Tensor, shape: Shape) -> Tensor:
    """`values`, which have `shape` or its leading dimensions, made to broadcast against it."""
    given = tuple(values.shape) or (1,)
    for dims in range(len(shape), 0, -1):
        if same_but_for_ones(given, shape[:dims]):
            return _with_dims(plain(values).reshape(shape[:dims]), len(shape))
    each_label = f", or for each label, {list(shape)}" if len(shape) > 1 else ""
    raise task.error(
        f"{role} must have one value for each row, [{shape[0]}]{each_label}. "
        f"Found shape {list(values.shape)}."
    )


def shifted(task: Task, values: Tensor) -> Tensor:
    """What goes with the labels, moved as they are. What wraps round meets no label."""
    return values.roll(-task._shift, 1) if task._shift else values


def _with_dims(values: Tensor, ndim: int) -> Tensor:
    return values.reshape(*values.shape, *[1] * (ndim - values.ndim))


def _missing_unless(task: Task, label: Tensor, is_kept: Tensor) -> Tensor:
    label, missing = _with_room_for_missing(task, label)
    return label.where(to_device(is_kept, label.device), missing)


def _shifted_label(task: Task, label: Tensor, is_vector: bool) -> Tensor:
    """The label moves and the output stays, since slicing the logits would copy them."""
    if label.ndim - is_vector < 2:
        raise task.error(
            f"shift needs a label of shape [rows, positions]. Found {list(label.shape)}."
        )
    label, missing = _with_room_for_missing(task, label)
    return torch.cat(
        [label[:, task._shift :], torch.full_like(label[:, : task._shift], missing)], 1
    )


def _with_room_for_missing(task: Task, label: Tensor) -> tuple[Tensor, float]:
    """The label in a dtype that can mark a missing one, and the value that does."""
    if label.is_floating_point():
        return label, math.nan
    if task.ignore_index is not None and float(task.ignore_index).is_integer():
        return label.long(), int(task.ignore_index)
    return label.to(widest_float(label.device)), math.nan


def _require_vectors(task: Task, label: Tensor) -> None:
    if not -label.ndim < task._vector_dim < label.ndim:
        raise task.error(
            f"the label must have rows, and vectors along dimension {task._vector_dim}. "
            f"Found shape {list(label.shape)}."
        )
