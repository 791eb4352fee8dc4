"""From outputs and a survey to each slot's summed loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .joint import JointLabels
from .labels import Labels, take
from .multiclass import MulticlassTask
from .shipped import Shipped, at_least_float32, widest_float
from .survey import Survey
from .task import Task
from .task_set import TaskSet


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
    for number, (labels, _) in survey.alone.items():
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
        sums: Each slot's summed loss, with its graph; None if there is no label at all.
        dtype: float32, or float64 if any loss was computed in it.
    """

    def __init__(self, survey: Survey, outputs: Mapping[Any, Any]) -> None:
        self.survey, self.outputs = survey, outputs
        self.sums: Tensor | None = None
        self.dtype = torch.float32
        self._entries: dict[int, tuple[Tensor, Tensor]] = {}
        self._joint_entries: dict[int, tuple[Tensor, Tensor, slice]] = {}
        for number, (labels, slots) in survey.alone.items():
            if labels.count:
                losses = self._alone(number, labels)
                self._add(losses if labels.columns is not None else losses.sum(0, True), slots)
        for numbers, joint, slots in survey.joined:
            if slots.host.size:
                self._add(self._together(numbers, joint), slots)

    def entries(self, number: int) -> tuple[Tensor, Tensor] | None:
        """A task's output and label at its labelled entries."""
        if number not in self._joint_entries:
            return self._entries.get(number)
        outputs, labels, part = self._joint_entries[number]
        if outputs.ndim == 1:
            return outputs[part], labels[part]
        classes = self.outputs[self.survey.tasks.tasks[number].output].shape[1]
        return outputs[part, :classes], labels[part]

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

    def _alone(self, number: int, labels: Labels) -> Tensor:
        task, label = labels.task, self.survey.labels[number]
        assert label is not None
        given = self._output(task)
        fit = _fit(labels, given)
        if fit is None:
            raise task.error(
                f"the output must have {task._expected_output(labels.shape)}. "
                f"Found {list(given.shape)} for a label of shape {list(label.shape)}."
            )
        output = at_least_float32(take(*fit))
        label = labels.pick_label(label).to(output.device)
        if isinstance(task, MulticlassTask):
            task.check_classes(labels.highest_class, output.shape[-1])
            if labels.soft and label.shape != output.shape:
                raise task.error(
                    f"a soft label must have the output's {output.shape[-1]} classes. "
                    f"Found {label.shape[-1]}."
                )
        self._entries[number] = output, label
        losses = task._losses(output, task._label_for_loss(label, output), labels.spread)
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
        for member, number in enumerate(numbers):
            if found[member]:
                self._joint_entries[number] = outputs, labels, joint.part(member)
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

    def _add(self, losses: Tensor, slots: Shipped) -> None:
        if losses.dtype is torch.float64:
            self.dtype = torch.float64
        size = len(self.survey.tasks)
        if size == 1:
            self.sums = losses
            return
        if self.sums is None:
            # index_add sums in sequence, which in float32 loses digits over many entries.
            self.sums = losses.new_zeros(size, dtype=widest_float(losses.device))
        losses = losses.to(self.sums.device, self.sums.dtype)
        self.sums = self.sums.index_add_(0, slots.on(losses.device), losses)


def _fit(labels: Labels, output: Tensor) -> tuple[Tensor, int, Shipped | None] | None:
    """The arguments with which `take` finds the entries in `output`, or None if it cannot."""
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
