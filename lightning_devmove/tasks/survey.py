"""The masks and counts of all tasks in one batch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _private
from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, nearest, show, text_of
from ..batches.walk import paths_in
from .joint import FEWEST_TASKS, JointLabels, likeness
from .labels import Labels, any_below
from .marks import SliceIndicator, mark_rows
from .shipped import Shipped, to_host_array
from .task import Task
from .task_set import TaskSet

_MOST_COMPARED_BYTES = 1 << 20


class Survey:
    """Finds, checks and counts the labels of a batch, and notices when they change.

    Attributes:
        repeats: The paths below which labels do not count, being a sampler's repeats.
        labels: Each task's label tensor, or None where the batch has none.
        found: The number of labels in each slot.
        counts: What each slot's summed loss is divided by.
        positions: The number of places in each slot that could have held a label.
    """

    def __init__(self, tasks: TaskSet, batch: Any, repeats: Sequence[Parts] = ()) -> None:
        self.tasks, self.repeats = tasks, repeats
        self._soft_seen = len(tasks.known_soft)
        self._stamps: list[Any] = []
        self._sources = [lookup(batch, task.label) for task in tasks.tasks]
        self.labels = [_tensor(t, "label", t.label, s) for t, s in zip(tasks.tasks, self._sources)]
        self.marks = mark_rows(tasks, batch, self.labels)
        self.found = np.zeros(len(tasks), dtype=np.int64)
        self.counts = np.zeros(len(tasks))
        self.positions = np.zeros(len(tasks), dtype=np.int64)
        self.alone: dict[int, Labels] = {}
        self.joined: list[tuple[list[int], JointLabels, Shipped]] = []
        self.factors: Shipped | None = None
        self.members: dict[int, tuple[JointLabels, int]] = {}
        self._views: dict[int, Labels] = {}
        self._weights: dict[int, Tensor] = {}

        alike: dict[Hashable, list[int]] = {}
        may_join = len(tasks.tasks) >= FEWEST_TASKS and not repeats
        for number, (task, label) in enumerate(zip(tasks.tasks, self.labels)):
            if label is not None:
                alike.setdefault(likeness(task, label) if may_join else None, []).append(number)
        for key, numbers in alike.items():
            if key is not None and len(numbers) >= FEWEST_TASKS:
                self._scan_together(numbers)
            else:
                for number in numbers:
                    self._scan_alone(number, batch)

    def paths_found(self) -> list[bool]:
        return [source is not ABSENT for source in self._sources]

    def of(self, number: int) -> Labels | None:
        if number not in self._views and number in self.members:
            joint, member = self.members[number]
            self._views[number] = joint.member(member)
        return self._views.get(number)

    def cargo(self) -> list[Shipped]:
        """What the step will need on the device."""
        cargo = [self.factors]
        for labels in self.alone.values():
            if labels.count and labels.is_bulky:
                cargo += labels.shipped_mask, labels.column_slots
            elif labels.count:
                cargo += labels.index, labels.sample_weights, labels.slots
        for _, joint, slots in self.joined:
            cargo += joint.index, joint.rows, slots
        return [item for item in cargo if item is not None and item.host.size]

    def watch(self) -> Survey:
        """Remember the labels as they are now, for `is_current`."""
        sources = [*self._sources, *self._weights.values()]
        self._stamps = [_stamp(source) for source in sources]
        return self

    def is_current(self, batch: Any, only: int | None = None) -> bool:
        """Whether `batch` holds the watched labels, unchanged."""
        tasks = self.tasks.tasks
        if only is not None:
            return _matches(self._stamps[only], lookup(batch, tasks[only].label))
        paths = [task.label for task in tasks]
        paths += [tasks[number].sample_weight or () for number in self._weights]
        return all(_matches(s, lookup(batch, path)) for s, path in zip(self._stamps, paths))

    def was_overwritten(self, batch: Any) -> bool:
        """Whether the labels' contents have changed, in whichever tensors they now are."""
        stamps = zip(self._stamps, self.tasks.tasks)
        return any(stamp[1] != _stamp(lookup(batch, task.label))[1] for stamp, task in stamps)

    def follow(self, batch: Any) -> Survey:
        """This survey if it still describes `batch`, or else a new one."""
        return self if not self.is_outdated() and self.is_current(batch) else self.again(batch)

    def is_outdated(self) -> bool:
        """Whether more has since been learnt of which labels are soft."""
        return self._soft_seen != len(self.tasks.known_soft)

    def again(self, batch: Any) -> Survey:
        survey = Survey(self.tasks, batch, self.repeats).watch()
        for number, old in self._views.items():
            # An output for the selected entries alone is only valid if they are still the same.
            if old.consulted and (new := survey.of(number)) is not None:
                dims = min(old.mask.ndim, new.mask.ndim)
                new.consulted = np.array_equal(any_below(old.mask, dims), any_below(new.mask, dims))
        return survey

    def confirm_softness(self, number: int, soft: bool) -> bool:
        """Record what an output has shown of a task's labels. False if this survey had it wrong."""
        label, labels = self.labels[number], self.alone[number]
        assert label is not None
        self.tasks.known_soft[number, label.ndim] = soft
        self._soft_seen = len(self.tasks.known_soft)
        return labels.soft == soft

    def arrive(self, moved: Any) -> None:
        """Take `moved`, the batch as it was sent to the device, to be the surveyed one."""
        tasks, changed = self.tasks.tasks, False
        for number, source in enumerate(self._sources):
            if isinstance(source, Tensor):
                arrived = _arrived(tasks[number], tasks[number].label, source, moved)
                changed |= arrived is not source
                self._sources[number] = arrived
                if self.labels[number] is source:
                    self.labels[number] = arrived
        for number, source in self._weights.items():
            arrived = _arrived(tasks[number], tasks[number].sample_weight or (), source, moved)
            changed |= arrived is not source
            self._weights[number] = arrived
        if changed:
            self.watch()

    def _scan_alone(self, number: int, batch: Any) -> None:
        task, label = self.tasks.tasks[number], self.labels[number]
        assert label is not None
        is_repeat = any(_is_below(task.label, path) for path in self.repeats)
        rows = np.zeros(label.shape[:1] or 1, dtype=bool) if is_repeat else None
        if isinstance(task, SliceIndicator):
            label = self.labels[number] = torch.from_numpy(self.marks[task.where])
        elif task.where is not None and not is_repeat:
            rows = self.marks[task.where]
        soft = self.tasks.known_soft.get((number, label.ndim))
        slots, weights = self.tasks.slots(number), self._sample_weights(number, batch)
        labels = Labels(task, to_host_array(label), weights, rows, soft, slots.start)
        self.alone[number] = self._views[number] = labels
        self.found[slots], self.counts[slots] = labels.found, labels.counts
        self.positions[slots] = 0 if is_repeat else labels.mask.size // len(task.names)

    def _scan_together(self, numbers: list[int]) -> None:
        values = to_host_array(torch.stack([self._sources[number] for number in numbers]))
        joint = JointLabels([self.tasks.tasks[number] for number in numbers], values)
        slots = np.array([self.tasks.starts[number] for number in numbers])
        self.joined.append((numbers, joint, Shipped(slots.take(joint.members))))
        self.members.update({number: (joint, member) for member, number in enumerate(numbers)})
        self.found[slots] = self.counts[slots] = joint.found
        self.positions[slots] = joint.row_count

    def _sample_weights(self, number: int, batch: Any) -> np.ndarray | None:
        task = self.tasks.tasks[number]
        if task.sample_weight is None:
            return None
        weights = _tensor(
            task, "sample_weight", task.sample_weight, lookup(batch, task.sample_weight)
        )
        if weights is None:
            raise task.error(
                f"the batch has its label but no sample_weight at {show(task.sample_weight)}. "
                + nearest(task.sample_weight, paths_in(batch))
            )
        self._weights[number] = weights
        return to_host_array(weights)


def _tensor(task: Task, role: str, path: Parts, value: Any) -> Tensor | None:
    if value is ABSENT or value is None:
        return None
    if isinstance(value, Tensor):
        if value.layout is torch.strided and not value.is_nested and not value.is_complex():
            return value
        found = f"a {'nested' if value.is_nested else value.layout} tensor of {value.dtype}"
    else:
        found = f"a value of type {type(value).__name__}: join, pad or convert it when collating"
    raise task.error(f"the {role} at {show(path)} must be a dense, real tensor. Found {found}.")


def _is_below(path: Parts, prefix: Parts) -> bool:
    return all(text_of(a) == text_of(b) for a, b in zip(prefix, path))


def _arrived(task: Task, path: Parts, source: Tensor, moved: Any) -> Tensor:
    arrived = lookup(moved, path)
    if arrived.itemsize < source.itemsize:
        raise task.error(
            f"the value at {show(path)} was narrowed from {source.dtype} to {arrived.dtype}, since "
            "the batch stores it under another name. Give the path where it is stored."
        )
    return arrived


def _stamp(source: Any) -> Any:
    """On the host, the bytes: edits through NumPy or in inference mode leave no other trace."""
    if not isinstance(source, Tensor):
        return source, None
    if source.is_cpu and (source.nbytes <= _MOST_COMPARED_BYTES or source.is_inference()):
        return source, (source.shape, to_host_array(source).tobytes())
    return source, _private.version_of(source)


def _matches(stamp: Any, source: Any) -> bool:
    return stamp[0] is source and stamp[1] == _stamp(source)[1]
