"""What `forward` can know of the labels, so as to compute no more than the loss needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from .labels import Labels, any_below, index_of, take
from .survey import Survey
from .task_set import TaskSet


class Active:
    """One task's labels in the current batch. Truthy when the task's output is needed.

    In predict and outside a Trainer everything is needed: `count` and `mask` are None, and
    `select` returns its argument.
    """

    def __init__(
        self,
        survey: Survey | None = None,
        number: int = 0,
        column: int | None = None,
        always: bool = False,
    ) -> None:
        self._survey, self._number, self._column, self._always = survey, number, column, always

    def __bool__(self) -> bool:
        return self._always or self.count != 0

    @property
    def count(self) -> int | None:
        """The number of labels present, known on the host."""
        if self._survey is None:
            return None
        found = self._survey.found[self._survey.tasks.slots(self._number)]
        return int(found.sum() if self._column is None else found[self._column])

    @property
    @torch.compiler.disable
    def mask(self) -> Tensor | None:
        """True where a label is present, on the label's device. None if the batch has no label."""
        labels = self._labels()
        if labels is None or self._survey is None:
            return None
        label = self._survey.labels[self._number]
        assert label is not None
        mask = labels.mask_on(label.device)
        return mask if self._column is None or mask.ndim == 1 else mask[..., self._column]

    @torch.compiler.disable
    def select(self, tensor: Tensor) -> Tensor:
        """The labelled part of `tensor`, with no host-device sync.

        The leading dimensions that `tensor` shares with the label, columns aside, become one.
        With labels `[B, T]`, features `[B, T, H]` give `[count, H]`, and `[B, H]` the active rows.
        """
        if self._survey is None:
            return tensor
        labels = self._labels()
        if labels is None:
            return tensor[:0]
        shape = labels.shape[:-1] if labels.task.columns and labels.mask.ndim > 1 else labels.shape
        dims = next((d for d in range(len(shape), 0, -1) if tensor.shape[:d] == shape[:d]), 0)
        if dims == 0:
            raise labels.task.error(
                f"select needs a tensor that starts like the label's shape, {list(shape)}. "
                f"Found {list(tensor.shape)}."
            )
        if self._column is None:
            return take(tensor, dims, labels.selection(dims)[0])
        chosen = np.ravel(any_below(labels.of_column(self._column), dims))
        return take(tensor, dims, index_of(chosen))

    def __repr__(self) -> str:
        return f"Active(count={self.count})"

    def _labels(self) -> Labels | None:
        labels = None if self._survey is None else self._survey.of(self._number)
        if labels is not None and self._column is None:
            labels.consulted = True
        return labels


class ActiveTasks(Mapping[str, Active]):
    """`Active` by task name.

    `current(number)` gives a survey that is up to date for that task. Without it the tasks are not
    even asked for, since outside a Trainer that means building them again.
    """

    def __init__(
        self,
        tasks: Callable[[], TaskSet],
        current: Callable[[int], Survey | None] | None,
        always: bool = False,
    ) -> None:
        self._tasks, self._current, self._always = tasks, current, always

    @torch.compiler.disable
    def __getitem__(self, name: str) -> Active:
        if self._current is None:
            return Active()
        number, column = self._tasks().find(name)
        return Active(self._current(number), number, column, self._always)

    def __iter__(self) -> Iterator[str]:
        return (task.name for task in self._tasks().tasks)

    def __len__(self) -> int:
        return len(self._tasks().tasks)
