"""Separate tasks that are alike, checked and computed together as columns are."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .binary import BinaryTask
from .labels import Labels, find_present
from .multiclass import MulticlassTask
from .regression import RegressionTask
from .shipped import Shipped, ShippedPart, at_least_float32
from .task import Task

FEWEST_TASKS = 3
# Past this many padded logits a task, the arithmetic outweighs the overhead that joining saves.
_MOST_PADDED_LOGITS = 16384


def likeness(task: Task, label: Tensor) -> tuple[Any, ...] | None:
    """What tasks must share to be joined; None for one that stays alone."""
    if task.loss or task.columns or task.sample_weight or task.where or task.slices:
        return None
    if type(task) is MulticlassTask:
        is_plain = task.class_weight is None and not task.label_smoothing
    else:
        is_plain = type(task) is RegressionTask or (
            type(task) is BinaryTask and not task.pos_weight
        )
    shape = label.shape
    if not is_plain or not (len(shape) == 1 or shape[1:] == (1,)):
        return None
    return type(task), task.ignore_index, shape, label.dtype, label.device


class JointLabels:
    """The labels of several tasks with one label a row. Entries are in order of task."""

    def __init__(self, tasks: list[Task], values: np.ndarray) -> None:
        self.tasks, self._values = tasks, values
        values = values.reshape(values.shape[:2])
        mask = find_present(tasks[0], values)
        self.row_count = mask.shape[1]
        index = mask.reshape(-1).nonzero()[0]
        members = index // max(1, self.row_count)
        self.index, self.members = Shipped(index), members
        self.rows = Shipped(index - members * self.row_count)
        self.found = np.bincount(members, minlength=len(tasks))
        self.bounds = [0, *self.found.cumsum().tolist()]
        self._entries = values.take(index)
        if index.size:
            try:
                tasks[0].check_labels(self._entries)
            except ValueError:
                for member in range(len(tasks)):
                    self.member(member)  # raises in the right task's name
                raise

    def part(self, member: int) -> slice:
        return slice(self.bounds[member], self.bounds[member + 1])

    def member(self, member: int) -> Labels:
        labels = Labels(self.tasks[member], self._values[member], soft=False)
        if labels.index is not None:
            labels.index = ShippedPart(self.rows, self.part(member))
        return labels

    def pick_labels(self, labels: Sequence[Any], device: torch.device) -> Tensor:
        stacked = torch.cat(list(labels)).view(-1)
        return stacked.index_select(0, self.index.on(stacked.device)).to(device)

    def pick_outputs(self, outputs: Sequence[Tensor | None]) -> Tensor | None:
        """All entries' outputs, or None unless each has the plain shape. Idle tasks give None."""
        given = [output for output in outputs if output is not None]
        first = given[0]
        dtype, device = first.dtype, first.device
        if any(output.dtype is not dtype or output.device != device for output in given):
            return None
        if isinstance(self.tasks[0], MulticlassTask):
            return self._pick_logits(outputs, given)
        shape = first.shape
        if shape not in ((self.row_count,), (self.row_count, 1)):
            return None
        if any(output.shape != shape for output in given):
            return None
        if len(given) < len(outputs):
            filler = first.new_zeros(shape)
            given = [filler if output is None else output for output in outputs]
        return at_least_float32(torch.cat(given).view(-1).index_select(0, self.index.on(device)))

    def _pick_logits(self, outputs: Sequence[Tensor | None], given: list[Tensor]) -> Tensor | None:
        """Heads of different widths are padded with a class of probability zero."""
        shapes = [None if output is None else output.shape for output in outputs]
        if any(
            s is not None and (len(s) != 2 or s[0] != self.row_count or s[1] < 2) for s in shapes
        ):
            return None
        widths = tuple([0 if shape is None else shape[1] for shape in shapes])
        if max(widths) * self.row_count > _MOST_PADDED_LOGITS:
            return None
        if (self._entries >= np.array(widths).take(self.members)).any():
            return None  # the task at fault will report it
        device = given[0].device
        side_by_side = torch.cat([*given, given[0].new_full((self.row_count, 1), -torch.inf)], 1)
        grid = _logit_places(widths, self.row_count, device)
        places = grid.index_select(0, self.index.on(device))
        return at_least_float32(
            side_by_side.view(-1).index_select(0, places.view(-1)).view_as(places)
        )


@functools.lru_cache(maxsize=4)
def _logit_places(widths: tuple[int, ...], rows: int, device: torch.device) -> Tensor:
    """By task and row, each class's place once the heads stand side by side before the padding."""
    sizes = np.array(widths)[:, None]
    classes = np.arange(max(widths))
    columns = np.where(classes < sizes, sizes.cumsum(axis=0) - sizes + classes, sum(widths))
    with torch.inference_mode(False):
        starts = torch.arange(rows, device=device).unsqueeze(1) * (sum(widths) + 1)
        return (Shipped(columns).on(device).unsqueeze(1) + starts).flatten(0, 1)
