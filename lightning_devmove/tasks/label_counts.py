"""Finding, checking and counting the labels of all tasks in one batch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, strided

from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, is_below, show
from .counting import count_stack, count_task, stacked
from .extras import required
from .labels import Labels
from .layout import LabelFields, by_position
from .slice_masks import SliceMasks, slice_masks
from .task import Task
from .task_set import TaskSet
from .tensors import to_device

FEWEST_STACKED = 3

# By task number and label rank: whether float labels are vectors, as an output has shown.
KnownVectors = Mapping[tuple[int, int], bool]


@dataclass(eq=False)
class LabelCounts:
    """What is known on the host of one batch's labels. Each array has a value for each slot.

    Attributes:
        sources: What the batch holds at each task's label path, or `ABSENT`.
        groups: The labels of the tasks that have some tensor there, alone or in stacks.
        fields: By task number, for a task with sample weights or a mask: those and its label.
        explicit: By task number, what each task's `count` gives, if the batch has it.
        divisors: What the summed loss is divided by.
        padded: The numbers of the tasks whose labels are a sampler's padding.
        real_rows: How many rows count, if a sampler's repeat follows them.
        other_divisors: By task number, where only an output can tell whether a float label holds
            classes or probabilities: its divisors if it is not as `groups` takes it to be.
    """

    tasks: TaskSet
    sources: list[Any]
    groups: list[Labels]
    fields: dict[int, LabelFields]
    explicit: dict[int, float]
    divisors: np.ndarray
    slice_masks: SliceMasks
    padded: Collection[int]
    real_rows: int | None
    other_divisors: dict[int, np.ndarray]

    @cached_property
    def found(self) -> np.ndarray:
        """The number of labels, or for a task without any, its count."""
        found = _by_slot(self.tasks, self.groups, [group.found for group in self.groups])
        return _with_counts(self.tasks, found, self.of_computed_losses) if self.explicit else found

    @property
    def positions(self) -> np.ndarray:
        """The number of places that could have held a label."""
        groups = [group for group in self.groups if group.numbers[0] not in self.padded]
        sizes = [group.counted_mask[: self.real_rows].numel() for group in groups]
        each = [np.full(len(g.found), size // len(g.found)) for g, size in zip(groups, sizes)]
        return _with_counts(self.tasks, _by_slot(self.tasks, groups, each), self.of_computed_losses)

    @property
    def of_computed_losses(self) -> dict[int, float]:
        """The part of `explicit` for the tasks whose loss `forward` computes."""
        return {
            n: count for n, count in self.explicit.items() if not self.tasks.tasks[n]._has_labels
        }

    @property
    def uncounted_sums(self) -> list[int]:
        """The tasks that may have a loss though they count 0, as a detector has on empty images."""
        return [
            number
            for number, count in self.of_computed_losses.items()
            if not count and self.tasks.tasks[number]._is_summed and number not in self.padded
        ]

    @property
    def awaited(self) -> list[int]:
        """The tasks that have a count in this batch, and whose labels are yet to come."""
        return [
            number
            for number, count in self.explicit.items()
            if count and self.tasks.tasks[number]._has_labels and number not in self._places
        ]

    @property
    def needed(self) -> np.ndarray:
        """Whether an output is needed."""
        if not self.explicit:
            return self.found > 0
        without_labels = dict.fromkeys([*self.awaited, *self.uncounted_sums], 1.0)
        return _with_counts(self.tasks, self.found, without_labels) > 0

    @property
    def has_label_path(self) -> bool:
        if self.groups or self.of_computed_losses:
            return True
        return any(source is not ABSENT for source in self.sources)

    def of(self, number: int) -> Labels | None:
        """One task's labels by themselves; None if the batch has nothing at its path."""
        group, place = self._places.get(number, (None, 0))
        if group is None or len(group.numbers) == 1:
            return group
        return group.member(place, self.tasks.tasks[number], self.sources[number])

    def agrees_with(self, vectors: KnownVectors) -> bool:
        """Whether the labels were read as `vectors` says that they are."""
        for (number, _), is_vector in vectors.items():
            if self._places[number][0].is_vector != is_vector:
                return False
        return True

    def vector_slots(self) -> np.ndarray:
        is_vector = np.zeros(len(self.tasks), dtype=bool)
        for group in self.groups:
            is_vector[self.tasks.slots(group.numbers[0])] = group.is_vector
        return is_vector

    def divisors_both_ways(self) -> np.ndarray:
        """Row 0 takes the labels that are in doubt for classes, and row 1 for vectors."""
        both = np.array([self.divisors, self.divisors])
        for group in self.groups:
            if (other := self.other_divisors.get(number := group.numbers[0])) is not None:
                both[0 if group.is_vector else 1, self.tasks.slots(number)] = other
        return both

    def moved(self, batch: Any) -> LabelCounts:
        """The same counts for `batch`, which is the counted one after its transfer."""
        tasks = self.tasks.tasks
        sources = [_arrived(t, t.label, old, batch) for t, old in zip(tasks, self.sources)]
        fields = {
            number: LabelFields(
                sources[number],
                _arrived(tasks[number], tasks[number].sample_weight, old.sample_weight, batch),
                _arrived(tasks[number], tasks[number].mask, old.mask, batch),
            )
            for number, old in self.fields.items()
        }
        moved, groups = replace(self, sources=sources, fields=fields), []
        for group in self.groups:
            number = group.numbers[0]
            is_in_place = sources[number] is self.sources[number]
            is_stack = len(group.numbers) > 1  # which is left to `renewed`
            groups.append(group if is_in_place or is_stack else moved._laid_out(group))
        moved.groups = groups
        return moved

    def renewed(self) -> LabelCounts:
        """The same, with each label that is a copy made anew if it is on a device.

        There an edit may leave no trace, so a copy is made when it is due.
        """
        groups = list(self.groups)
        for place, group in enumerate(groups):
            labels = [self.sources[number] for number in group.numbers]
            device = next((label.device for label in labels if not label.is_cpu), None)
            if device is None:
                continue
            if len(labels) > 1:
                labels = [to_device(label, device) for label in labels]
                groups[place] = group.with_tensors(stacked(labels), None)
            elif group.task._shift or group.numbers[0] in self.fields:
                groups[place] = self._laid_out(group)
        return self if groups == self.groups else replace(self, groups=groups)

    def _laid_out(self, group: Labels) -> Labels:
        """One task's counted labels, in the tensors that `sources` and `fields` now hold."""
        task, number = group.task, group.numbers[0]
        label, _ = task._label_and_rows(self.sources[number], self.slice_masks)
        fields = self.fields.get(number) or LabelFields(label)
        return group.with_tensors(*by_position(task, fields, group.is_vector))

    @cached_property
    def _places(self) -> dict[int, tuple[Labels, int]]:
        """By task number, its group and its place in that."""
        return {n: (group, place) for group in self.groups for place, n in enumerate(group.numbers)}


def count_labels(
    tasks: TaskSet,
    batch: Any,
    known_vectors: KnownVectors,
    padding: Sequence[Parts] = (),
    slicing: Callable[[], AbstractContextManager[Any]] = nullcontext,
    masks: SliceMasks | None = None,
    explicit_before: Mapping[int, float] | None = None,
    real_rows: int | None = None,
) -> LabelCounts:
    """Count the labels of `batch`. A bad label is an error that names its task.

    Args:
        tasks: Whose labels to count.
        batch: Any nested batch. Labels on a device cost a sync.
        known_vectors: What outputs have shown so far.
        padding: The paths below which labels do not count, since they are a sampler's padding.
        slicing: The context in which the functions of `slices` and `where` run.
        masks: What those functions gave, if they have already run on this batch.
        explicit_before: What each task's `count` gave, if the batch has been counted on the host.
        real_rows: If given, the rows after so many do not count, since a sampler repeats them.
    """
    sources, labels = [], {}
    for number, task in enumerate(tasks.tasks):
        sources.append(source := ABSENT if task.label is None else lookup(batch, task.label))
        if source is not ABSENT and source is not None and task._has_labels:
            labels[number] = _checked(task, "label", task.label, source)
    if masks is None:
        masks = slice_masks(tasks, batch, labels, slicing) if tasks.has_slices else {}
    groups, padded, other_divisors, with_fields = [], [], {}, {}
    may_stack = len(labels) >= FEWEST_STACKED and not padding and real_rows is None
    stacks = _stacks(tasks, labels) if may_stack else []
    for numbers in stacks:
        alike = [tasks.tasks[number] for number in numbers]
        groups.append(count_stack(alike, numbers, [labels.pop(number) for number in numbers]))
    for number, source in labels.items():
        task = tasks.tasks[number]
        label, rows = task._label_and_rows(source, masks)
        if padding and is_below(task.label or (), padding):
            padded.append(number)
            rows = np.zeros(label.shape[:1] or 1, dtype=bool)
        elif real_rows is not None:
            is_real = np.arange(len(label)) < real_rows
            rows = is_real if rows is None else rows & is_real
        if task.sample_weight is None and task.mask is None:
            fields = LabelFields(label)
        else:
            fields = with_fields[number] = _fields(task, label, batch)
        if task._may_be_vectors(label):
            is_vector = known_vectors.get((number, label.ndim))
            group, *others = _readings(task, number, fields, rows, is_vector)
            if others and task.count is None:
                other_divisors[number] = others[0].divisors
        else:
            group = count_task(task, number, fields, rows, task._is_always_vectors)
        groups.append(group)
    divisors, explicit = _by_slot(tasks, groups, [group.divisors for group in groups]), {}
    if tasks.explicit_counts:
        explicit = _read_explicit_counts(tasks, batch, labels, padding, explicit_before or {})
        divisors = _with_counts(tasks, divisors, explicit)
        unlabelled = (number for number in explicit if number not in labels)
        padded += [n for n in unlabelled if is_below(tasks.tasks[n].label or (), padding)]
    return LabelCounts(
        tasks,
        sources,
        groups,
        with_fields,
        explicit,
        divisors,
        masks,
        padded,
        real_rows,
        other_divisors,
    )


def _read_explicit_counts(
    tasks: TaskSet,
    batch: Any,
    labelled: Collection[int],
    padding: Sequence[Parts],
    before: Mapping[int, float],
) -> dict[int, float]:
    explicit = {}
    for number, count in tasks.explicit_counts.items():
        task = tasks.tasks[number]
        # A mean that `forward` has taken is over the labels as they are now.
        follows_labels = not task._has_labels and task.label is not None
        if padding and task.label is None and () not in padding:
            warnings.warn(
                f"Task {task.name!r}: {show(padding[0])} of a combined batch repeats rows, which "
                "count again unless they lie at the task's count path. Give it such a path.",
                stacklevel=2,
            )
        if is_below(task.label or (), padding):
            explicit[number] = 0.0
        elif number in before and not follows_labels:
            explicit[number] = before[number]
        elif (found := count.read(batch)) is not None:
            explicit[number] = float(found)
        elif number in before:  # the step has popped the labels, as before calling a model
            explicit[number] = before[number]
        elif number in labelled:
            where = "from the function" if count.path is None else f"at {show(count.path)}"
            raise task.error(f"the batch has its label but no count {where}.")
    return explicit


def _with_counts(tasks: TaskSet, by_slot: np.ndarray, counts: Mapping[int, float]) -> np.ndarray:
    """`by_slot`, with a count in every slot of each task that has one."""
    by_slot = by_slot.astype(np.float64) if counts else by_slot
    for number, count in counts.items():
        by_slot[tasks.slots(number)] = count
    return by_slot


def _by_slot(tasks: TaskSet, groups: list[Labels], values: list[np.ndarray]) -> np.ndarray:
    if len(groups) == 1 and len(groups[0].numbers) == len(tasks.tasks):
        return values[0]
    by_slot = np.zeros(len(tasks))
    for group, own in zip(groups, values):
        by_slot[tasks.slots_of(group.numbers)] = own
    return by_slot


def _stacks(tasks: TaskSet, labels: dict[int, Tensor]) -> list[list[int]]:
    """The numbers of each set of tasks that are alike enough to be computed as one."""
    alike: dict[Hashable, list[int]] = {}
    for number, label in labels.items():
        alike.setdefault(tasks.tasks[number]._stack_key(label), []).append(number)
    alike.pop(None, None)
    return [numbers for numbers in alike.values() if len(numbers) >= FEWEST_STACKED]


def _readings(
    task: Task, number: int, fields: LabelFields, rows: np.ndarray | None, is_vector: bool | None
) -> list[Labels]:
    """The label counted as `is_vector` says, or in each way that it can be, the likelier first."""
    if is_vector is not None:
        return [count_task(task, number, fields, rows, is_vector)]
    likely, readings, errors = task._looks_like_vectors(fields.label), [], []
    for is_vector in (likely, not likely):
        try:
            readings.append(count_task(task, number, fields, rows, is_vector))
        except ValueError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    return readings


def _fields(task: Task, label: Tensor, batch: Any) -> LabelFields:
    def read(role: str, path: Parts | None) -> Tensor | None:
        return (
            None if path is None else _checked(task, role, path, required(task, batch, role, path))
        )

    return LabelFields(label, read("sample_weight", task.sample_weight), read("mask", task.mask))


def _checked(task: Task, role: str, path: Parts | None, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        if value.layout is strided and not value.is_nested and not value.is_complex():
            return value
        found = f"a {'nested' if value.is_nested else value.layout} tensor of {value.dtype}"
    else:
        found = f"a value of type {type(value).__name__}: join, pad or convert it when collating"
    raise task.error(
        f"the {role} at {show(path or ())} must be a dense, real tensor. Found {found}."
    )


def _arrived(task: Task, path: Parts | None, source: Any, moved: Any) -> Any:
    if path is None or not isinstance(source, Tensor):
        return source
    arrived = lookup(moved, path)
    if arrived.itemsize < source.itemsize:
        raise task.error(
            f"the value at {show(path)} was narrowed from {source.dtype} to {arrived.dtype}, since "
            "the batch stores it under another name. Give the path where it is stored."
        )
    return arrived
