"""Finding, checking and counting the labels of all tasks in one batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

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

FEWEST_STACKED = 3

# By task number and label rank: whether float labels are vectors, as an output has shown.
KnownVectors = Mapping[tuple[int, int], bool]


class LabelCounts(NamedTuple):
    """What is known on the host of one batch's labels. Each array has a value for each slot.

    Attributes:
        sources: What the batch holds at each task's label path, or `ABSENT`.
        groups: The labels of the tasks that have some tensor there, alone or in stacks.
        places: By task number, its group and its place in that.
        found: The number of labels.
        divisors: What the summed loss is divided by.
        positions: The number of places that could have held a label.
        other_divisors: By task number, where only an output can tell whether a float label holds
            classes or probabilities: its divisors if it is not as `groups` takes it to be.
    """

    tasks: TaskSet
    sources: list[Any]
    groups: list[Labels]
    places: dict[int, tuple[Labels, int]]
    found: np.ndarray
    divisors: np.ndarray
    positions: np.ndarray
    slice_masks: SliceMasks
    other_divisors: dict[int, np.ndarray]

    @property
    def has_label_path(self) -> bool:
        return any(source is not ABSENT for source in self.sources)

    def of(self, number: int) -> Labels | None:
        """One task's labels by themselves; None if the batch has nothing at its path."""
        group, place = self.places.get(number, (None, 0))
        if group is None or len(group.numbers) == 1:
            return group
        return group.member(place, self.tasks.tasks[number], self.sources[number])

    def agrees_with(self, vectors: KnownVectors) -> bool:
        """Whether the labels were read as `vectors` says that they are."""
        return all(
            self.places[n][0].is_vector == is_vector for (n, _), is_vector in vectors.items()
        )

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
            if weights is group.weights and all(sources[n] is self.sources[n] for n in numbers):
                groups.append(group)
            elif len(numbers) > 1:
                groups.append(group.with_tensors(stacked([sources[n] for n in numbers]), None))
            else:
                label, _ = task._label_and_rows(sources[numbers[0]], self.slice_masks)
                groups.append(
                    group.with_tensors(by_position(task, label, group.is_vector), weights)
                )
        return self._replace(sources=sources, groups=groups, places=_places(groups))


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
    sources = [lookup(batch, task.label) for task in tasks.tasks]
    labels = [_tensor(task, "label", task.label, s) for task, s in zip(tasks.tasks, sources)]
    if masks is None:
        masks = slice_masks(tasks, batch, labels, slicing)
    found, divisors, positions = np.zeros((3, len(tasks)))
    groups, other_divisors = [], {}
    may_stack = len(labels) >= FEWEST_STACKED and not padding
    for numbers in _group(tasks, labels, may_stack):
        task, is_padding = tasks.tasks[numbers[0]], False
        slots: Any = tasks.slots(numbers[0])
        if len(numbers) > 1:
            group = count_stack(
                [tasks.tasks[n] for n in numbers], numbers, [sources[n] for n in numbers]
            )
            slots = [tasks.starts[number] for number in numbers]
        else:
            label, rows = task._label_and_rows(sources[numbers[0]], masks)
            if is_padding := any(_is_below(task.label, path) for path in padding):
                rows = np.zeros(label.shape[:1] or 1, dtype=bool)
            weights = None if task.sample_weight is None else _sample_weights(task, batch)
            group, *others = _readings(task, numbers[0], label, weights, rows, known_vectors)
            if others:
                other_divisors[numbers[0]] = others[0].divisors
        groups.append(group)
        found[slots], divisors[slots] = group.found, group.divisors
        positions[slots] = 0 if is_padding else group.counted_mask.numel() // len(group.found)
    arrays = found, divisors, positions
    return LabelCounts(tasks, sources, groups, _places(groups), *arrays, masks, other_divisors)


def _places(groups: list[Labels]) -> dict[int, tuple[Labels, int]]:
    return {n: (group, place) for group in groups for place, n in enumerate(group.numbers)}


def _group(tasks: TaskSet, labels: list[Tensor | None], may_stack: bool) -> list[list[int]]:
    """The numbers of the tasks that have a label, with those that can be stacked together."""
    if not may_stack:
        return [[number] for number, label in enumerate(labels) if label is not None]
    alike: dict[Hashable, list[int]] = {}
    for number, (task, label) in enumerate(zip(tasks.tasks, labels)):
        if label is not None:
            alike.setdefault(task._stack_key(label) or number, []).append(number)
    stacks = [numbers for numbers in alike.values() if len(numbers) >= FEWEST_STACKED]
    alone = [[n] for numbers in alike.values() if len(numbers) < FEWEST_STACKED for n in numbers]
    return sorted(stacks + alone)


def _readings(
    task: Task,
    number: int,
    label: Tensor,
    weights: Tensor | None,
    rows: np.ndarray | None,
    known_vectors: KnownVectors,
) -> list[Labels]:
    """The label counted in each way that it can be read, the likelier first."""
    if not task._may_be_vectors(label):
        return [count_task(task, number, label, weights, rows)]
    if (is_vector := known_vectors.get((number, label.ndim))) is not None:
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
    weights = _tensor(task, "sample_weight", path, lookup(batch, path))
    if weights is None:
        raise task.error(
            f"the batch has its label but no sample_weight at {show(path)}. "
            + nearest(path, paths_in(batch))
        )
    return weights


def _tensor(task: Task, role: str, path: Parts, value: Any) -> Tensor | None:
    if value is ABSENT or value is None:
        return None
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
