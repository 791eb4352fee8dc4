"""From outputs and labels to each slot's summed loss."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .alignment import (
    AlignedOutput,
    Outputs,
    ShownMasks,
    align_members,
    align_stack,
    checked_alignment,
    output_of,
)
from .counting import LARGE_LABEL
from .extras import at_entries, extras_for
from .label_counts import LabelCounts
from .labels import Labels, along_rows
from .own_loss import call_loss
from .task_set import TaskSet
from .tensors import (
    at_least_float32,
    default_dtype,
    floats_like,
    index_on,
    to_device,
    widest_float,
)

# Below this many values, a device gains more from fewer kernels than from fewer entries.
SMALL_OUTPUT = 1 << 22
_MOST_ENTRIES_FOR_DOT = 4096


class Part(NamedTuple):
    """Losses in float32 or wider, with the slot that each belongs to."""

    losses: Tensor
    slots: np.ndarray
    entry_losses: Tensor | None = None


@dataclass(eq=False, slots=True)
class TaskLosses:
    """One batch's losses.

    Attributes:
        weights: The tasks' weights by slot, or one number for all.
        joined: The losses of all tasks; None if the batch has no label at all.
        trained: The same without what backward must not enter: what has weight 0, and `uncounted`.
        uncounted: The sums whose count is 0. They are trained only if their step has a count.
        entry_losses: By task number, each entry's loss, detached, for a task by row or with slices.
        kept_slots: Those of the sums that `with_step_totals` has added to `trained`.
    """

    counts: LabelCounts
    outputs: Outputs
    shown: ShownMasks
    batch: Any
    weights: np.ndarray | float
    joined: Part | None
    trained: Part | None
    uncounted: list[Part]
    entry_losses: dict[int, Tensor]
    kept_slots: tuple[int, ...] = ()
    _decoded: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def has_loss(self) -> np.ndarray:
        """By slot."""
        has_loss = self.counts.found != 0
        has_loss[list(self.kept_slots)] = True
        return has_loss

    def with_step_totals(self, totals: np.ndarray) -> TaskLosses:
        """These losses as part of an optimizer step whose divisors are `totals`."""
        kept = [
            part
            for part in self.uncounted
            if part.losses.requires_grad and (totals * self.weights)[part.slots[0]]
        ]
        if not kept:
            return self
        trained = _joined(kept if self.trained is None else [self.trained, *kept])
        return replace(self, trained=trained, kept_slots=tuple(part.slots[0] for part in kept))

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
        return checked_alignment(labels, self.outputs, self.shown)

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
            alignments.append(checked_alignment(labels, outputs, shown))
        elif is_trained is None or is_trained[tasks.slots_of(labels.numbers)].all():
            alignments += align_stack(counts, labels, outputs, shown)
        else:
            alignments += align_members(counts, labels, outputs, shown)
    parts = [_part(tasks, aligned, batch) for aligned in alignments]
    entry_losses = {
        aligned.labels.numbers[0]: part.entry_losses
        for aligned, part in zip(alignments, parts)
        if part.entry_losses is not None
    }
    uncounted = []
    if counts.explicit:
        computed = counts.of_computed_losses.items()
        parts += [_computed_part(tasks, n, count, outputs) for n, count in computed if count]
        uncounted = list(_uncounted_parts(counts, outputs))
    joined = trained = _joined(parts)
    if is_trained is not None:
        # By slot, whether none of its task's columns has weight 0.
        is_whole = (tasks.sum_by_task(~is_trained) == 0).repeat(np.diff(tasks.starts))
        whole = [part for part in parts if is_whole[part.slots[0]]]
        trained = _joined([*whole, *_partly_trained(tasks, alignments, batch, is_trained)])
    if uncounted:
        joined = _joined([*parts, *uncounted])
    return TaskLosses(
        counts, outputs, shown, batch, weights, joined, trained, uncounted, entry_losses
    )


def _partly_trained(
    tasks: TaskSet, alignments: list[AlignedOutput], batch: Any, is_trained: np.ndarray
) -> Iterator[Part]:
    """The tasks of which only some columns have weight 0, computed again without those."""
    for aligned in alignments:
        by_column = is_trained[tasks.slots(aligned.labels.numbers[0])]
        if by_column.any() and not by_column.all():
            yield _part(tasks, aligned, batch, by_column)


def _joined(parts: list[Part]) -> Part | None:
    if len(parts) <= 1:
        return parts[0] if parts else None
    losses = torch.cat([part.losses.to(parts[0].losses.device) for part in parts])
    return Part(losses, np.concatenate([part.slots for part in parts]))


def _computed_part(tasks: TaskSet, number: int, count: float, outputs: Outputs) -> Part:
    """The loss that `forward` has computed for a task without labels."""
    task = tasks.tasks[number]
    summed = task._summed_loss(at_least_float32(output_of(task, outputs)), count)
    return Part(summed.unsqueeze(0), tasks.slots_of([number]))


def _uncounted_parts(counts: LabelCounts, outputs: Outputs) -> Iterator[Part]:
    """A sum over nothing may be left out, or be Python's 0, or NaN as a mean times 0 is."""
    for number in counts.uncounted_sums:
        output = outputs.get(counts.tasks.tasks[number].output)
        if isinstance(output, Tensor) or output not in (None, 0):
            summed, slots, _ = _computed_part(counts.tasks, number, 0, outputs)
            yield Part(summed.masked_fill(summed.isnan(), 0), slots)


def _part(
    tasks: TaskSet, aligned: AlignedOutput, batch: Any, only_columns: np.ndarray | None = None
) -> Part:
    """The losses of one task or stack: summed by column, or on the host one for each entry."""
    labels = aligned.labels
    slots = tasks.slots_of(labels.numbers)
    keeps_entries = labels.task._is_sliced or labels.task._is_by_row
    if only_columns is None and _prefers_masking(aligned):
        losses = _masked_losses(aligned, needs_each=keeps_entries)
        entry_losses = labels.pick(losses.detach()) if keeps_entries else None
        return Part(labels.sum_by_column(losses), slots, entry_losses)
    losses = _picked_losses(aligned, batch, only_columns)
    entry_losses = losses.detach() if keeps_entries else None
    if len(slots) == 1:
        return Part(losses.sum(0, keepdim=True), slots, entry_losses)
    if losses.is_cpu:
        return Part(losses, slots.take(labels.columns()), entry_losses)
    return Part(labels.sum_by_column(labels.scatter(losses)), slots, entry_losses)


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
    losses = labels.task._masked_losses(
        output, labels.label, mask, labels.spread, may_sum, labels.rows is not None
    )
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
    call = partial(call_loss, labels, extras)
    # A `*-true` precision makes half the default, which would round the loss's own constants.
    is_half_by_default = torch.get_default_dtype().itemsize < 4
    with default_dtype(torch.float32) if is_half_by_default else nullcontext():
        losses = task._losses(output, label, labels.pick_weights, call)
    if only_columns is not None:
        losses = losses.where(is_kept, 0)
    if (weights := labels.weight_by_position()) is not None:
        losses = losses * labels.pick(weights).to(losses.dtype)
    return losses
