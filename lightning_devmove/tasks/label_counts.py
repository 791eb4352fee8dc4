"""Finding, checking and counting the labels of all tasks in one batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, strided

from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, nearest, show, text_of
from ..batches.walk import paths_in
from .counting import by_position, count_stack, count_task, stacked
from .labels import Labels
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
        divisors: What the summed loss is divided by.
        padded: The numbers of the tasks whose labels are a sampler's padding.
        other_divisors: By task number, where only an output can tell whether a float label holds
            classes or probabilities: its divisors if it is not as `groups` takes it to be.
    """

    tasks: TaskSet
    sources: list[Any]
    groups: list[Labels]
    divisors: np.ndarray
    slice_masks: SliceMasks
    padded: Collection[int]
    other_divisors: dict[int, np.ndarray]

    @cached_property
    def found(self) -> np.ndarray:
        """The number of labels."""
        return _by_slot(self.tasks, self.groups, [group.found for group in self.groups])

    @property
    def positions(self) -> np.ndarray:
        """The number of places that could have held a label."""
        groups = [group for group in self.groups if group.numbers[0] not in self.padded]
        each = [np.full(len(g.found), g.counted_mask.numel() // len(g.found)) for g in groups]
        return _by_slot(self.tasks, groups, each)

    @property
    def has_label_path(self) -> bool:
        return bool(self.groups) or any(source is not ABSENT for source in self.sources)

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
        groups = []
        for group in self.groups:
            task, numbers = group.task, group.numbers
            weights = _arrived(task, task.sample_weight or (), group.weights, batch)
            is_in_place = (
                weights is group.weights and sources[numbers[0]] is self.sources[numbers[0]]
            )
            if is_in_place or len(numbers) > 1:  # a stack is left to `restacked`
                groups.append(group)
            else:
                label, _ = task._label_and_rows(sources[numbers[0]], self.slice_masks)
                groups.append(
                    group.with_tensors(by_position(task, label, group.is_vector), weights)
                )
        return replace(self, sources=sources, groups=groups)

    def restacked(self) -> LabelCounts:
        """The same, with each stack made anew if its labels are on a device.

        A stack is a copy, and there an edit may leave no trace, so it is made only when it is due.
        """
        groups = list(self.groups)
        for place, group in enumerate(groups):
            labels = [self.sources[number] for number in group.numbers]
            device = next((label.device for label in labels if not label.is_cpu), None)
            if len(labels) > 1 and device is not None:
                labels = [to_device(label, device) for label in labels]
                groups[place] = group.with_tensors(stacked(labels), None)
        return self if groups == self.groups else replace(self, groups=groups)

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
) -> LabelCounts:
    """Count the labels of `batch`. A bad label is an error that names its task.

    Args:
        tasks: Whose labels to count.
        batch: Any nested batch. Labels on a device cost a sync.
        known_vectors: What outputs have shown so far.
        padding: The paths below which labels do not count, since they are a sampler's padding.
        slicing: The context in which the functions of `slices` and `where` run.
        masks: What those functions gave, if they have already run on this batch.
    """
    sources, labels = [], {}
    for number, task in enumerate(tasks.tasks):
        sources.append(source := lookup(batch, task.label))
        if source is not ABSENT and source is not None:
            labels[number] = _checked(task, "label", task.label, source)
    if masks is None:
        masks = slice_masks(tasks, batch, labels, slicing) if tasks.has_slices else {}
    groups, padded, other_divisors = [], [], {}
    may_stack = len(labels) >= FEWEST_STACKED and not padding
    stacks = _stacks(tasks, labels) if may_stack else []
    for numbers in stacks:
        alike = [tasks.tasks[number] for number in numbers]
        groups.append(count_stack(alike, numbers, [labels.pop(number) for number in numbers]))
    for number, source in labels.items():
        task = tasks.tasks[number]
        label, rows = task._label_and_rows(source, masks)
        if padding and any(_is_below(task.label, path) for path in padding):
            padded.append(number)
            rows = np.zeros(label.shape[:1] or 1, dtype=bool)
        weights = None if task.sample_weight is None else _sample_weights(task, batch)
        if task._may_be_vectors(label):
            is_vector = known_vectors.get((number, label.ndim))
            group, *others = _readings(task, number, label, weights, rows, is_vector)
            if others:
                other_divisors[number] = others[0].divisors
        else:
            group = count_task(task, number, label, weights, rows)
        groups.append(group)
    divisors = _by_slot(tasks, groups, [group.divisors for group in groups])
    return LabelCounts(tasks, sources, groups, divisors, masks, padded, other_divisors)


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
    task: Task,
    number: int,
    label: Tensor,
    weights: Tensor | None,
    rows: np.ndarray | None,
    is_vector: bool | None,
) -> list[Labels]:
    """The label counted as `is_vector` says, or in each way that it can be, the likelier first."""
    if is_vector is not None:
        return [count_task(task, number, label, weights, rows, is_vector)]
    likely, readings, errors = task._looks_like_vectors(label), [], []
    for is_vector in (likely, not likely):
        try:
            readings.append(count_task(task, number, label, weights, rows, is_vector))
        except ValueError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    return readings


def _sample_weights(task: Task, batch: Any) -> Tensor:
    path = task.sample_weight or ()
    weights = lookup(batch, path)
    if weights is ABSENT or weights is None:
        raise task.error(
            f"the batch has its label but no sample_weight at {show(path)}. "
            + nearest(path, paths_in(batch))
        )
    return _checked(task, "sample_weight", path, weights)


def _checked(task: Task, role: str, path: Parts, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        if value.layout is strided and not value.is_nested and not value.is_complex():
            return value
        found = f"a {'nested' if value.is_nested else value.layout} tensor of {value.dtype}"
    else:
        found = f"a value of type {type(value).__name__}: join, pad or convert it when collating"
    raise task.error(f"the {role} at {show(path)} must be a dense, real tensor. Found {found}.")


def _is_below(path: Parts, prefix: Parts) -> bool:
    return all(text_of(a) == text_of(b) for a, b in zip(prefix, path))


def _arrived(task: Task, path: Parts, source: Any, moved: Any) -> Any:
    if not isinstance(source, Tensor):
        return source
    arrived = lookup(moved, path)
    if arrived.itemsize < source.itemsize:
        raise task.error(
            f"the value at {show(path)} was narrowed from {source.dtype} to {arrived.dtype}, since "
            "the batch stores it under another name. Give the path where it is stored."
        )
    return arrived
