"""The batch that a step has in hand, and counts that are true of its labels."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _private
from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts
from .alignment import Shown, outputs_by_key, vectors_shown_by
from .label_counts import LabelCounts, count_labels
from .losses import TaskLosses, compute_losses
from .slice_masks import SliceMasks
from .task import Task
from .tensors import to_host_array
from .unrounded import Rounding, Unrounded


class CurrentBatch:
    """The counts made on the host serve for as long as the labels stay as they arrived.

    Attributes:
        batch: The step's batch, or the latest that it has passed to `self(...)` or gathered.
        counts: Of `batch`, when it was last followed.
        shown: By task number, what `self.active` has given to `forward`.
        needed_tasks: Whether each task's output is needed, in a list that torch.compile can read.
        needed_slots: The same for each slot.
        has_had_other_labels: Whether a label has been replaced, and so rows may have moved.
    """

    def __init__(
        self,
        batch: Any,
        counts: LabelCounts,
        known_vectors: dict[tuple[int, int], bool],
        padding: Sequence[Parts],
        rounding: Rounding | None,
        inputs_are_half: bool,
    ) -> None:
        self.tasks = counts.tasks
        self.shown: dict[int, Shown] = {}
        self._known_vectors, self._padding, self._rounding = known_vectors, padding, rounding
        self._inputs_are_half = inputs_are_half
        self.has_had_other_labels = False
        self._needed_elsewhere: np.ndarray | None = None
        self._hold(batch, counts)

    def is_unchanged(self, batch: Any, only: int | None = None) -> bool:
        """Whether `batch` holds the counted labels, masks and sample weights, or one task's."""
        for stamps in self._stamps if only is None else [self._stamps[only]]:
            for path, source, stamp in stamps:
                if lookup(batch, path) is not source or _stamp(source) != stamp:
                    return False
        return True

    def recount_if_changed(self, batch: Any, only: int | None = None) -> LabelCounts:
        """Take `batch` in hand. Other labels are counted again, which on a device syncs."""
        if self.is_unchanged(batch, only):
            self.batch = batch
        else:
            self._note_other_labels(batch)
            self._recount(batch)
        return self.counts

    def need_also(self, slots: np.ndarray) -> None:
        """Have `self.active` ask for these, whether or not they have labels here."""
        self._needed_elsewhere = slots
        self._hold(self.batch, self.counts)

    def note_move(self, batch: Any, moved: Any) -> None:
        """If `batch` has the counted labels, `moved` has them too, and needs no new count."""
        if self.is_unchanged(batch):
            self._hold(moved, self.counts.moved(moved))

    @torch.compiler.disable
    def take_up_if_batch(self, argument: Any) -> None:
        """Follow what `forward` is called with, if it is a batch and not only the inputs."""
        if isinstance(argument, (tuple, list)) and (
            not isinstance(self.batch, (tuple, list))
            or len(argument) != len(self.batch)
            or any(argument is part for part in self.batch)
        ):
            return
        if any(lookup(argument, path) is not ABSENT for path, _ in self.tasks.label_paths()):
            self.recount_if_changed(argument)

    def losses(self, outputs: Any, batch: Any) -> TaskLosses:
        by_key = outputs_by_key(self.tasks, outputs)
        vectors = vectors_shown_by(by_key, self.recount_if_changed(batch), self.shown)
        self._known_vectors.update(vectors)
        if not self.counts.agrees_with(vectors):
            self._recount(batch, self.counts.slice_masks)
        return compute_losses(self.counts.renewed(), by_key, dict(self.shown), batch)

    def _note_other_labels(self, batch: Any) -> None:
        for task, counted in zip(self.tasks.tasks, self.counts.sources):
            label = None if task.label is None else lookup(batch, task.label)
            if not isinstance(label, Tensor) or label is counted:
                continue
            self.has_had_other_labels = True
            if _is_half(label) and self._may_have_been_rounded(task, counted):
                raise task.error(
                    f"its label has become {label.dtype} after the transfer, which rounds it. List "
                    "the tensors that it is made from in keep_dtype, or make it in "
                    "on_before_batch_transfer. If a model has made it, pass it as `.float()`."
                )
            if self.counts.real_rows is not None and not _have_same_values(label, counted):
                raise task.error(
                    "its label was replaced after the transfer, in a batch whose last row only "
                    "repeats another rank's. So that row can no longer be told. Make the label in "
                    "on_before_batch_transfer, or edit it in place."
                )

    def _may_have_been_rounded(self, task: Task, counted: Any) -> bool:
        if not task._has_labels:
            return False
        if isinstance(counted, Tensor) and counted.is_floating_point():
            return not _is_half(counted)
        return self._inputs_are_half

    def _recount(self, batch: Any, masks: SliceMasks | None = None) -> None:
        rounding = self._rounding
        slicing = nullcontext if rounding is None else partial(Unrounded, rounding, batch)
        counts = count_labels(
            self.tasks,
            batch,
            self._known_vectors,
            self._padding,
            slicing,
            masks,
            self.counts.explicit,
            self.counts.real_rows,
        )
        self._hold(batch, counts)

    def _hold(self, batch: Any, counts: LabelCounts) -> None:
        self.batch, self.counts = batch, counts
        needed = counts.needed
        if self._needed_elsewhere is not None:
            needed = needed | self._needed_elsewhere
        self.needed_slots: list[bool] = needed.tolist()
        self.needed_tasks: list[bool] = (self.tasks.sum_by_task(needed) > 0).tolist()
        self._stamps = [
            [] if task.label is None else [(task.label, source, _stamp(source))]
            for task, source in zip(self.tasks.tasks, counts.sources)
        ]
        for number, fields in counts.fields.items():
            task = self.tasks.tasks[number]
            for path, source in (
                (task.sample_weight, fields.sample_weight),
                (task.mask, fields.mask),
            ):
                if path is not None:
                    self._stamps[number].append((path, source, _stamp(source)))


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _have_same_values(label: Tensor, counted: Any) -> bool:
    if not isinstance(counted, Tensor) or label.shape[:1] != counted.shape[:1]:
        return False
    new, old = to_host_array(label).ravel(), to_host_array(counted).ravel()
    return np.array_equal(new, old, equal_nan=True)


def _stamp(source: Any) -> Any:
    """On the host, the bytes: edits through NumPy or `.data` leave no other trace."""
    if not isinstance(source, Tensor):
        return None
    if source.is_cpu:
        return source.shape, to_host_array(source).tobytes()
    return _private.version_of(source)
