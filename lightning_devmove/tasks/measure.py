"""From outputs and a survey to each slot's summed loss."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .joint import JointLabels
from .labels import Labels, take
from .multiclass import MulticlassTask
from .shipped import Shipped, at_least_float32, widest_float
from .survey import Survey
from .task import Task
from .task_set import TaskSet

# The arguments with which `take` finds the entries in an output.
_Fit = tuple[Tensor, int, Shipped | None]
_MOST_DOTTED = 4096


def outputs_by_key(tasks: TaskSet, outputs: Any) -> Mapping[Any, Any]:
    if type(outputs) is dict or isinstance(outputs, Mapping):
        return outputs
    if outputs is None:
        return {}
    if isinstance(outputs, Tensor) and len({task.output for task in tasks.tasks}) == 1:
        return {tasks.tasks[0].output: outputs}
    if isinstance(outputs, (tuple, list)):
        return dict(enumerate(outputs)) | dict(zip(getattr(outputs, "_fields", ()), outputs))
    raise TypeError(
        f"With several tasks, forward must return a dict with keys "
        f"{[task.output for task in tasks.tasks[:5]]}. Found a {type(outputs).__name__}."
    )


def settle_softness(survey: Survey, outputs: Mapping[Any, Any], batch: Any) -> Survey:
    """Let the outputs' shapes say which float labels are soft, and survey again if need be."""
    was_right = True
    for number, labels in survey.alone.items():
        task, label = labels.task, survey.labels[number]
        if not isinstance(task, MulticlassTask) or label is None or not label.is_floating_point():
            continue
        output = outputs.get(task.output)
        if isinstance(output, Tensor) and label.ndim > 1 and labels.count:
            if _fit(labels, output) is not None:
                survey.confirm_softness(number, labels.soft)
            elif labels.soft or output.shape == label.shape:
                was_right &= survey.confirm_softness(number, not labels.soft)
    return survey if was_right else survey.again(batch)


class Measurement:
    """The losses of one batch.

    Attributes:
        parts: Losses, with the slot of each. Empty if there is no label at all.
        dtype: float32, or float64 if any loss was computed in it.
    """

    def __init__(self, survey: Survey, outputs: Mapping[Any, Any]) -> None:
        self.survey, self.outputs = survey, outputs
        self.parts: list[tuple[Tensor, Shipped]] = []
        self._entries: dict[int, tuple[Tensor, Tensor]] = {}
        self._joined: dict[JointLabels, tuple[Tensor, Tensor]] = {}
        for number, labels in survey.alone.items():
            if not labels.count:
                continue
            if (sums := self._masked(number, labels)) is not None:
                self.parts.append((sums, labels.column_slots))
            else:
                losses = self._alone(number, labels)
                losses = losses.sum(0, True) if labels.columns is None else losses
                self.parts.append((losses, labels.slots))
        for numbers, joint, slots in survey.joined:
            if slots.host.size:
                self.parts.append((self._together(numbers, joint), slots))
        is_double = any(losses.dtype is torch.float64 for losses, _ in self.parts)
        self.dtype = torch.float64 if is_double else torch.float32

    @cached_property
    def sums(self) -> Tensor | None:
        """Each slot's summed loss, detached; None if there is no label at all."""
        return self._summed([(losses.detach(), slots) for losses, slots in self.parts])

    def sums_with_graph(self) -> Tensor | None:
        return self._summed(self.parts)

    def weighted(self, factors: Shipped) -> Tensor:
        """The sum of all losses, each times its slot's factor."""
        terms = []
        for losses, slots in self.parts:
            if len(factors.host) == 1:
                return losses.squeeze() * factors.host.item()
            device = losses.device
            if losses.is_cpu:
                width = np.float64 if losses.dtype is torch.float64 else np.float32
                by_entry = torch.from_numpy(factors.host.astype(width).take(slots.host))
            else:
                by_entry = factors.on(device).to(losses.dtype).index_select(0, slots.on(device))
            # `dot` is one step less for autograd, but `sum` keeps its digits over many entries.
            is_short = len(slots.host) <= _MOST_DOTTED
            terms.append(losses.dot(by_entry) if is_short else (losses * by_entry).sum())
        return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])

    def entries(self, number: int) -> tuple[Tensor, Tensor] | None:
        """A task's output and label at its labelled entries."""
        survey = self.survey
        if number in self._entries or not survey.found[survey.tasks.slots(number)].any():
            return self._entries.get(number)
        if number in survey.alone:
            labels = survey.alone[number]
            return self._pick(number, labels, self._fitted(number, labels))
        joint, member = survey.members[number]
        outputs, golds = (values[joint.part(member)] for values in self._joined[joint])
        if outputs.ndim == 2:
            outputs = outputs[:, : self._output(joint.tasks[member]).shape[1]]
        return outputs, golds

    def on_active_rows(self, number: int) -> tuple[Tensor, Tensor]:
        """A task's detached output and label on the rows that have any of its labels."""
        labels, label = self.survey.of(number), self.survey.labels[number]
        assert labels is not None and label is not None
        rows, within_rows, shape = labels.selection(1)
        fit = _fit(labels, self._output(labels.task).detach())
        assert fit is not None
        output, dims, index = fit
        if index is labels.index and output.shape[:dims] == labels.shape:
            output = take(output, 1, rows)
        elif output.shape[:dims] != shape:
            # Only the entries were computed, so the rest of each row is unknown.
            output = take(output, dims, index)
            if within_rows is not None:
                blank = output.new_full((torch.Size(shape).numel(), *output.shape[1:]), torch.nan)
                output = blank.index_copy_(0, within_rows.on(output.device), output)
            output = output.reshape(*shape, *output.shape[1:])
        return at_least_float32(output), take(labels.by_position(label.detach()), 1, rows)

    def _fitted(self, number: int, labels: Labels) -> _Fit:
        task, label = labels.task, self.survey.labels[number]
        assert label is not None
        given = self._output(task)
        fit = _fit(labels, given)
        if fit is None:
            raise task.error(
                f"the output must have {task._expected_output(labels.shape)}. "
                f"Found {list(given.shape)} for a label of shape {list(label.shape)}."
            )
        if isinstance(task, MulticlassTask):
            classes = fit[0].shape[-1]
            task.check_classes(labels.highest_class, classes)
            if labels.soft and label.shape[task.class_dim] != classes:
                raise task.error(
                    f"a soft label must have the output's {classes} classes. "
                    f"Found {label.shape[task.class_dim]}."
                )
        return fit

    def _pick(self, number: int, labels: Labels, fit: _Fit) -> tuple[Tensor, Tensor]:
        output, label = at_least_float32(take(*fit)), self.survey.labels[number]
        assert label is not None
        self._entries[number] = output, labels.pick_label(label).to(output.device)
        return self._entries[number]

    def _masked(self, number: int, labels: Labels) -> Tensor | None:
        """Each column's summed loss, computed at every position, unless picking is quicker."""
        task, label = labels.task, self.survey.labels[number]
        output = task.align(self._output(task), labels.shape) if labels.is_bulky else None
        if (
            output is None
            or label is None
            or (output.is_cpu and 2 * labels.count < labels.mask.size)
        ):
            return None
        mask = spread_mask = labels.shipped_mask.on(output.device)
        output, label = at_least_float32(output), label.to(output.device).where(mask, 0)
        if isinstance(task, MulticlassTask):
            task.check_classes(labels.highest_class, output.shape[-1])
            output, spread_mask = output.movedim(-1, 1), mask.unsqueeze(1)
        label = label.long() if isinstance(task, MulticlassTask) else label.to(output.dtype)
        losses = task._losses(output.where(spread_mask, 0), label, labels.spread)
        return (losses * mask).reshape(-1, len(task.names)).sum(0)

    def _alone(self, number: int, labels: Labels) -> Tensor:
        task = labels.task
        output, label = self._pick(number, labels, self._fitted(number, labels))
        label = task._label_for_loss(label, output)
        losses = task._losses(output, label, lambda weights: labels.pick(labels.spread(weights)))
        if not isinstance(losses, Tensor) or losses.shape[:1] != (labels.count,):
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise task.error(
                f"the loss must be unreduced, one value for each of the {labels.count} labels "
                f"(reduction='none'). Found {found}."
            )
        losses = at_least_float32(losses)
        if losses.ndim > 1:
            losses = losses.flatten(1).sum(1)
        if labels.sample_weights is not None:
            losses = losses * labels.sample_weights.on(losses.device).to(losses.dtype)
        return losses

    def _together(self, numbers: list[int], joint: JointLabels) -> Tensor:
        survey, found = self.survey, joint.found.tolist()
        given = [self._output(task) if n else None for task, n in zip(joint.tasks, found)]
        outputs = joint.pick_outputs(given)
        if outputs is None:
            views = [(number, survey.of(number)) for number in numbers]
            return torch.cat([self._alone(number, v) for number, v in views if v and v.count])
        labels = joint.pick_labels([survey.labels[number] for number in numbers], outputs.device)
        self._joined[joint] = outputs, labels
        task = joint.tasks[0]
        return task.default_loss(outputs, task._label_for_loss(labels, outputs))

    def _output(self, task: Task) -> Tensor:
        output = self.outputs.get(task.output)
        if output is None:
            raise task.error(
                f"the batch has labels for it, so the outputs must hold {task.output!r}. "
                f"Found {[key for key, value in self.outputs.items() if value is not None][:20]}."
            )
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise task.error(f"the output must be a floating-point tensor. Found {found}.")
        return output

    def _summed(self, parts: list[tuple[Tensor, Shipped]]) -> Tensor | None:
        size = len(self.survey.tasks)
        if not parts or size == 1:
            return parts[0][0] if parts else None
        # index_add sums in sequence, which in float32 loses digits over many entries.
        device = parts[0][0].device
        sums = torch.zeros(size, dtype=widest_float(device), device=device)
        for losses, slots in parts:
            sums.index_add_(0, slots.on(device), losses.to(device, sums.dtype))
        return sums


def _fit(labels: Labels, output: Tensor) -> _Fit | None:
    if output.ndim == 0:  # what `squeeze()` leaves of a batch of one row
        output = output.reshape(1)
    aligned = labels.task.align(output, labels.shape)
    if aligned is not None:
        return aligned, len(labels.shape), labels.index
    for dims in range(len(labels.shape), 0, -1) if labels.consulted else ():
        _, index, shape = labels.selection(dims)
        aligned = labels.task.align(output, shape)
        if aligned is not None:
            return aligned, len(shape), index
    return None
