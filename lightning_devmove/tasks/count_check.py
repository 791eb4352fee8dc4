"""Noticing labels that changed on a device without a trace, as through `.data`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .label_counts import LabelCounts
from .task_set import TaskSet
from .tensors import to_host_array

_MOST_PENDING = 64


class CountCheck:
    """Counts the masks on their device too, and compares when the host next waits for it anyway."""

    def __init__(self, tasks: TaskSet) -> None:
        self._tasks = tasks
        # By the numbers of a group's tasks: what the host counted, and what the device has.
        self._on_host: dict[tuple[int, ...], np.ndarray] = {}
        self._on_device: dict[tuple[int, ...], list[Tensor]] = {}

    def add(self, counts: LabelCounts) -> None:
        for labels in counts.groups:
            if labels.label.device == labels.counted_mask.device:
                continue
            key = tuple(labels.numbers)
            self._on_host[key] = self._on_host.get(key, 0) + labels.found.astype(np.int64)
            pending = self._on_device.setdefault(key, [])
            pending.append(labels.sum_by_column(labels.mask))
            if len(pending) > _MOST_PENDING:
                pending[:] = [torch.stack(pending).sum(0)]

    def verify(self) -> None:
        on_host, on_device, self._on_host, self._on_device = self._on_host, self._on_device, {}, {}
        for numbers, expected in on_host.items():
            found = to_host_array(torch.stack(on_device[numbers]).sum(0))
            if (changed := np.flatnonzero(found != expected)).size:
                place = changed[0]
                raise RuntimeError(
                    f"Task {self._tasks.tasks[numbers[place if len(numbers) > 1 else 0]].name!r}: "
                    f"recent batches had {expected[place]} labels on the host and {found[place]} "
                    "in the step, but nothing showed the edit, so their losses were divided by the "
                    "wrong count. Edit the label tensor itself or make a new one; an edit through "
                    "`.data` or another library's view of device memory leaves no trace."
                )
