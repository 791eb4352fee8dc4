"""Finding each task's output, and pairing it with the labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .label_counts import LabelCounts
from .labels import Labels, any_below, index_of, take
from .shapes import kind_that_fits
from .task import Task
from .task_set import TaskSet
from .tensors import (
    at_least_float32,
    plain,
    to_host_array,
)

Outputs = Mapping[Any, Any]


class Shown(NamedTuple):
    """The mask by which `forward` may have cut its output, and the dimensions `select` joined."""

    mask: Tensor
    selected_dims: int = 0


# By task number.
ShownMasks = Mapping[int, Shown]


class AlignedOutput(NamedTuple):
    """An output, aligned with its labels.

    Attributes:
        selected_dims: How many of the label's leading dimensions `select` has made into one.
            0 if the output covers every position.
    """

    labels: Labels
    output: Tensor
    selected_dims: int = 0

    def entries(self) -> tuple[Tensor, Tensor]:
        """The output and the label at each entry."""
        labels, output, dims = self
        if dims == 0:
            picked = labels.pick(output)
        else:
            picked = take(output, len(labels.shape) - dims + 1, self._index_in_selection())
        return at_least_float32(picked), labels.pick(labels.label)

    def detached(self) -> AlignedOutput:
        return self._replace(output=self.output.detach())

    def on_active_rows(self) -> tuple[Tensor, Tensor]:
        """The detached output and label on the rows that have any entry."""
        labels, output, dims = self.labels, self.output.detach(), self.selected_dims
        if dims == 0:
            output = labels.select(output, 1)
        elif dims > 1:
            # Only some positions were computed, so the rest of each row is unknown.
            chosen = any_below(labels.select(labels.mask, 1), dims)
            blank = output.new_full((chosen.numel(), *output.shape[1:]), torch.nan)
            output = blank.index_copy_(0, index_of(chosen, len(output)), output)
            output = output.reshape(*chosen.shape, *output.shape[1:])
        return at_least_float32(output), labels.select(labels.label.detach(), 1)

    def _index_in_selection(self) -> Tensor | None:
        labels, output, dims = self
        if output.shape[: len(labels.shape) - dims + 1].numel() == labels.entry_count:
            return None
        return index_of(labels.select(labels.mask, dims), labels.entry_count)


def outputs_by_key(tasks: TaskSet, outputs: Any) -> Outputs:
    if type(outputs) is dict:
        return outputs
    if isinstance(outputs, Tensor) and len({task.output for task in tasks.tasks}) == 1:
        return {tasks.tasks[0].output: outputs}
    if isinstance(outputs, Mapping):
        return outputs
    if outputs is None:
        return {}
    if isinstance(outputs, (tuple, list)):
        return dict(enumerate(outputs)) | dict(zip(getattr(outputs, "_fields", ()), outputs))
    raise TypeError(
        f"With several tasks, forward must return a dict with keys "
        f"{[task.output for task in tasks.tasks[:5]]}. Found a {type(outputs).__name__}."
    )


def vectors_shown_by(
    outputs: Outputs, counts: LabelCounts, shown: ShownMasks
) -> dict[tuple[int, int], bool]:
    """Which float labels hold vectors, as the outputs' shapes tell. Keyed as `KnownVectors`."""
    found = {}
    for labels in counts.groups:
        number, task = labels.numbers[0], labels.task
        label = counts.sources[number]
        if (
            task._may_be_vectors(label)
            and labels.entry_count
            and isinstance(output := outputs.get(task.output), Tensor)
        ):
            if _align(labels, output, shown) is not None:
                found[number, label.ndim] = labels.is_vector
            elif labels.is_vector or output.shape == label.shape or number in shown:
                found[number, label.ndim] = not labels.is_vector
    return found


def align_stack(
    counts: LabelCounts, stack: Labels, outputs: Outputs, shown: ShownMasks
) -> list[AlignedOutput]:
    """The whole stack as one, or if its outputs are not alike, each active task by itself."""
    tasks, found = [counts.tasks.tasks[number] for number in stack.numbers], stack.found.tolist()
    given = [output_of(task, outputs) if count else None for task, count in zip(tasks, found)]
    output = stack.task._stack_outputs(given, stack.shape[1], stack.highest)
    if output is not None:
        return [AlignedOutput(stack.on(output), output)]
    return align_members(counts, stack, outputs, shown)


def align_members(
    counts: LabelCounts, stack: Labels, outputs: Outputs, shown: ShownMasks
) -> list[AlignedOutput]:
    members = map(counts.of, stack.numbers)
    return [checked_alignment(one, outputs, shown) for one in members if one and one.entry_count]


def checked_alignment(labels: Labels, outputs: Outputs, shown: ShownMasks) -> AlignedOutput:
    task = labels.task
    output = output_of(task, outputs)
    aligned = _align(labels.on(output), output, shown)
    if aligned is None:
        label = labels.label.movedim(-1, task._vector_dim) if labels.is_vector else labels.label
        raise task.error(
            f"the output must have {task._expected_output(labels.shape)}. "
            f"Found {list(output.shape)} for a label of shape {list(label.shape)}. "
            + kind_that_fits(output.shape, label)
        )
    task._check_output(aligned.output, labels.label if labels.is_vector else labels.highest[0])
    return aligned


def _align(labels: Labels, output: Tensor, shown: ShownMasks) -> AlignedOutput | None:
    if output.ndim == 0:  # what `squeeze()` leaves of a batch of one row
        output = output.reshape(1)
    task, shape, seen = labels.task, labels.counted_mask.shape, shown.get(labels.numbers[0])
    for dims in (0,) if seen is None else _likeliest_first(task, len(shape), seen.selected_dims):
        wanted = (labels.selected_count(dims), *shape[dims:]) if dims else shape
        aligned = task.align(output, wanted)
        if aligned is None:
            continue
        if seen is None or not dims or _select_alike(seen.mask, labels.counted_mask, dims):
            return AlignedOutput(labels, aligned, dims)
    return None


def _likeliest_first(task: Task, ndim: int, selected_dims: int) -> list[int]:
    """How many leading dimensions `forward` may have joined, from 0 for none.

    The order matters only for a loss of the user's: `n` entries with several outputs each may have
    the shape of `n` rows.
    """
    if task._has_built_in_loss:
        return [0, *range(ndim, 0, -1)]
    fewest_first = task._takes_several_outputs
    return [selected_dims, 0, *sorted(range(1, ndim + 1), reverse=not fewest_first)]


def _select_alike(shown: Tensor, mask: Tensor, dims: int) -> bool:
    """An output that was cut by another mask would be paired with the wrong labels."""
    if shown is mask:
        return True
    before, now = (any_below(to_host_array(one), dims) for one in (shown, mask))
    return np.array_equal(before, now)


def output_of(task: Task, outputs: Outputs) -> Tensor:
    output = outputs.get(task.output)
    if output is None:
        raise task.error(
            f"the batch has {'labels' if task._has_labels else 'a count'} for it, so the outputs "
            f"must hold {task.output!r}. "
            f"Found {[key for key, value in outputs.items() if value is not None][:20]}."
        )
    if not isinstance(output, Tensor) or not output.is_floating_point():
        found = output.dtype if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise task.error(f"the output must be a floating-point tensor. Found {found}.")
    return plain(output)
