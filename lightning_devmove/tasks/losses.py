"""From outputs and labels to each slot's summed loss."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .counting import LARGE_LABEL
from .extras import at_entries, extras_for
from .label_counts import LabelCounts
from .labels import Labels, along_rows, any_below, index_of, take
from .own_loss import call_loss
from .shapes import kind_that_fits
from .task import Task
from .task_set import TaskSet
from .tensors import (
    at_least_float32,
    floats_like,
    index_on,
    plain,
    to_device,
    to_host_array,
    widest_float,
)

# Below this many values, a device gains more from fewer kernels than from fewer entries.
SMALL_OUTPUT = 1 << 22
_MOST_ENTRIES_FOR_DOT = 4096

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


class Part(NamedTuple):
    """Losses in float32 or wider, with the slot that each belongs to."""

    losses: Tensor
    slots: np.ndarray
    by_entry: Tensor | None = None


@dataclass(eq=False, slots=True)
class TaskLosses:
    """One batch's losses.

    Attributes:
        weights: The tasks' weights by slot, or one number for all.
        joined: The losses of all tasks; None if the batch has no label at all.
        trained: The same without what has weight 0, which backward must not enter.
        by_entry: By task number, each entry's loss, detached, for a task by row or with slices.
    """

    counts: LabelCounts
    outputs: Outputs
    shown: ShownMasks
    batch: Any
    weights: np.ndarray | float
    joined: Part | None
    trained: Part | None
    by_entry: dict[int, Tensor]
    _decoded: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def weighted_sum(self, factors: np.ndarray) -> Tensor | None:
        """The sum of the trained losses, each times its slot's factor."""
        if self.trained is None:
            return None
        losses, slots, _ = self.trained
        if len(slots) == 1:
            return losses.squeeze(0) * factors.item(slots[0])
        by_loss = floats_like(factors.take(slots), losses)
        # `dot` is one step less for autograd, but `sum` keeps its digits over many entries.
        return (
            losses.dot(by_loss) if len(slots) <= _MOST_ENTRIES_FOR_DOT else (losses * by_loss).sum()
        )

    def sums(self, *, detached: bool = False, only_trained: bool = False) -> Tensor | None:
        """Each slot's summed loss."""
        if (part := self.trained if only_trained else self.joined) is None:
            return None
        (losses, slots, _), size = part, len(self.counts.tasks)
        losses = losses.detach() if detached else losses
        if len(slots) == size and (size == 1 or (np.diff(slots) == 1).all()):
            return losses
        # index_add sums in sequence, which in float32 loses digits over many entries.
        wide = losses.to(widest_float(losses.device))
        index = (
            torch.from_numpy(slots) if wide.is_cpu else index_on(tuple(slots.tolist()), wide.device)
        )
        return wide.new_zeros(size).index_add_(0, index, wide).to(losses.dtype)

    def align(self, labels: Labels) -> AlignedOutput:
        return _checked_alignment(labels, self.outputs, self.shown)

    def decoded(self, labels: Labels) -> tuple[Any, Any]:
        """Of a task by row, the active rows' predictions and golds, as tensors or lists."""
        task, number = labels.task, labels.numbers[0]
        if number not in self._decoded:
            output, golds = self.align(labels).detached().entries()
            if task.gold is not None:
                golds = at_entries(labels, self.batch, "gold", task.gold)
            extras = extras_for(labels, self.batch, task._decode_keywords)
            self._decoded[number] = task._decoded(output, extras), golds
        return self._decoded[number]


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


def compute_losses(
    counts: LabelCounts, outputs: Outputs, shown: ShownMasks, batch: Any
) -> TaskLosses:
    tasks = counts.tasks
    weights = tasks.weights()
    has_zero = weights == 0 if isinstance(weights, float) else not weights.all()
    is_trained = np.broadcast_to(weights != 0, len(tasks)) if has_zero else None
    alignments = []
    for labels in counts.groups:
        if not labels.entry_count:
            continue
        if len(labels.numbers) == 1:
            alignments.append(_checked_alignment(labels, outputs, shown))
        elif is_trained is None or is_trained[tasks.slots_of(labels.numbers)].all():
            alignments += _align_stack(counts, labels, outputs, shown)
        else:
            alignments += _align_members(counts, labels, outputs, shown)
    parts = [_part(tasks, aligned, batch) for aligned in alignments]
    if counts.given:
        parts += [_given_part(tasks, n, c, outputs) for n, c in counts.unlabelled.items() if c]
    joined = trained = _joined(parts)
    if is_trained is not None:
        kept = [part for part in parts if is_trained[part.slots].all()]
        for aligned, part in zip(alignments, parts):
            if is_trained[part.slots].any() and not is_trained[part.slots].all():
                by_column = is_trained[tasks.slots(aligned.labels.numbers[0])]
                kept.append(_part(tasks, aligned, batch, by_column))
        trained = _joined(kept)
    by_entry = {
        aligned.labels.numbers[0]: part.by_entry
        for aligned, part in zip(alignments, parts)
        if part.by_entry is not None
    }
    return TaskLosses(counts, outputs, shown, batch, weights, joined, trained, by_entry)


def _joined(parts: list[Part]) -> Part | None:
    if len(parts) <= 1:
        return parts[0] if parts else None
    losses = torch.cat([part.losses.to(parts[0].losses.device) for part in parts])
    return Part(losses, np.concatenate([part.slots for part in parts]))


def _given_part(tasks: TaskSet, number: int, count: float, outputs: Outputs) -> Part:
    """The loss that `forward` has computed for a task without labels."""
    task = tasks.tasks[number]
    summed = task._summed_loss(at_least_float32(_output(task, outputs)), count)
    return Part(summed.unsqueeze(0), tasks.slots_of([number]))


def _part(
    tasks: TaskSet, aligned: AlignedOutput, batch: Any, only_columns: np.ndarray | None = None
) -> Part:
    """The losses of one task or stack: summed by column, or on the host one for each entry."""
    labels = aligned.labels
    slots = tasks.slots_of(labels.numbers)
    keeps_entries = labels.task._is_sliced or labels.task._is_by_row
    if only_columns is None and _prefers_masking(aligned):
        losses = _masked_losses(aligned, needs_each=keeps_entries)
        by_entry = labels.pick(losses.detach()) if keeps_entries else None
        return Part(labels.sum_by_column(losses), slots, by_entry)
    losses = _picked_losses(aligned, batch, only_columns)
    by_entry = losses.detach() if keeps_entries else None
    if len(slots) == 1:
        return Part(losses.sum(0, keepdim=True), slots, by_entry)
    if losses.is_cpu:
        return Part(losses, slots.take(labels.columns()), by_entry)
    return Part(labels.sum_by_column(labels.scatter(losses)), slots, by_entry)


def _prefers_masking(aligned: AlignedOutput) -> bool:
    labels, output, selected_dims = aligned
    positions, size = labels.counted_mask.numel(), output.numel()
    is_mostly_labelled = 2 * labels.entry_count >= positions
    has_one_value_a_label = size == positions
    if labels.entry_count == positions:
        is_quicker = True
    elif not output.is_cpu:
        is_quicker = is_mostly_labelled or has_one_value_a_label or size <= SMALL_OUTPUT
    elif has_one_value_a_label:
        is_quicker = is_mostly_labelled and size >= LARGE_LABEL
    else:  # picking most of many logits would also take more memory than plain cross-entropy
        is_quicker = is_mostly_labelled
    return is_quicker and not selected_dims and labels.task._can_mask_after_loss


def _masked_losses(aligned: AlignedOutput, needs_each: bool) -> Tensor:
    """The loss at every position, and 0 at the holes."""
    labels, output, _ = aligned
    mask = None if labels.is_dense else labels.mask
    may_sum = len(labels.found) == 1 and labels.weights is None and not needs_each
    output = at_least_float32(output)
    losses = labels.task._masked_losses(output, labels.label, mask, labels.spread, may_sum)
    if (weights := labels.weight_by_position()) is not None:
        losses = losses * (weights if mask is None else weights.where(mask, 0)).to(losses.dtype)
    return losses


def _picked_losses(aligned: AlignedOutput, batch: Any, only_columns: np.ndarray | None) -> Tensor:
    """The loss at each entry; outside `only_columns`, 0 and no gradient, whatever the output."""
    labels, task = aligned.labels, aligned.labels.task
    output, label = aligned.entries()
    if only_columns is not None:
        is_kept = to_device(only_columns[labels.columns()], output.device)
        output = output.where(along_rows(is_kept, output.ndim), output.detach())
    extras = extras_for(labels, batch, task._loss_keywords) if task.extras else {}
    losses = task._losses(output, label, labels.by_entry, partial(call_loss, labels, extras))
    if only_columns is not None:
        losses = losses.where(is_kept, 0)
    if (weights := labels.weight_by_position()) is not None:
        losses = losses * labels.pick(weights).to(losses.dtype)
    return losses


def _align_stack(
    counts: LabelCounts, stack: Labels, outputs: Outputs, shown: ShownMasks
) -> list[AlignedOutput]:
    """The whole stack as one, or if its outputs are not alike, each active task by itself."""
    tasks, found = [counts.tasks.tasks[number] for number in stack.numbers], stack.found.tolist()
    given = [_output(task, outputs) if count else None for task, count in zip(tasks, found)]
    output = stack.task._stack_outputs(given, stack.shape[1], stack.highest)
    if output is not None:
        return [AlignedOutput(stack.on(output), output)]
    return _align_members(counts, stack, outputs, shown)


def _align_members(
    counts: LabelCounts, stack: Labels, outputs: Outputs, shown: ShownMasks
) -> list[AlignedOutput]:
    members = map(counts.of, stack.numbers)
    return [_checked_alignment(one, outputs, shown) for one in members if one and one.entry_count]


def _checked_alignment(labels: Labels, outputs: Outputs, shown: ShownMasks) -> AlignedOutput:
    task = labels.task
    output = _output(task, outputs)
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
    task, shape = labels.task, labels.counted_mask.shape
    if (aligned := task.align(output, shape)) is not None:
        return AlignedOutput(labels, aligned)
    if (seen := shown.get(labels.numbers[0])) is None:
        return None
    # Selected rows `[n, T]` may have the shape of `n` entries with several outputs each.
    by_likelihood = sorted(range(1, len(shape) + 1), reverse=not task._takes_several_outputs)
    for dims in sorted(by_likelihood, key=lambda dims: dims != seen.selected_dims):
        aligned = task.align(output, (labels.selected_count(dims), *shape[dims:]))
        if aligned is not None and _select_alike(seen.mask, labels.counted_mask, dims):
            return AlignedOutput(labels, aligned, dims)
    return None


def _select_alike(shown: Tensor, mask: Tensor, dims: int) -> bool:
    """An output that was cut by another mask would be paired with the wrong labels."""
    if shown is mask:
        return True
    before, now = (any_below(to_host_array(one), dims) for one in (shown, mask))
    return np.array_equal(before, now)


def _output(task: Task, outputs: Outputs) -> Tensor:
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
