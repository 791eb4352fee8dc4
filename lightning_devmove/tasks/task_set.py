"""A model's tasks, laid out so that every sum and count fits in one vector."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.paths import Parts, literal, nearest, show
from ..batches.walk import paths_in
from .task import Task
from .tensors import index_on


class TaskSet:
    """A *slot* is a position in that vector: a task without columns, or one column."""

    def __init__(self, tasks: Iterable[Task] | Task) -> None:
        self.tasks = [tasks] if isinstance(tasks, Task) else list(tasks or ())
        if not self.tasks:
            raise ValueError("At least one task is needed. Found none.")
        self.starts, self.has_slices = [0], False
        for task in self.tasks:
            if not isinstance(task, Task):
                raise TypeError(f"Tasks must be given as a list of Task objects. Found {task!r}.")
            self.starts.append(self.starts[-1] + len(task.names))
            if task.slices or task.where:
                self.has_slices = True
        if len(self.tasks) > 1:  # a task has checked its own columns
            names = [task.name for task in self.tasks]
            names += [name for task in self.tasks if task.columns for name in task.names]
            if len(set(names)) < len(names):
                repeated = Counter(names).most_common(1)[0][0]
                raise ValueError(f"Task names must be unique. Found duplicate {repeated!r}.")

    def __len__(self) -> int:
        return self.starts[-1]

    @cached_property
    def names(self) -> list[str]:
        return list(chain.from_iterable(task.names for task in self.tasks))

    def slots(self, number: int) -> slice:
        return slice(self.starts[number], self.starts[number + 1])

    def slots_of(self, numbers: list[int]) -> np.ndarray:
        """Of one task, or of a stack's tasks, which have one each."""
        if len(numbers) == 1:
            return np.arange(self.starts[numbers[0]], self.starts[numbers[0] + 1])
        return np.array([self.starts[number] for number in numbers])

    def weights(self) -> np.ndarray | float:
        """By slot, or one number for all."""
        given = [task.weight for task in self.tasks]
        if isinstance(given[0], float) and given.count(given[0]) == len(given):
            return given[0]
        weights = np.empty(len(self))
        for number, task in enumerate(self.tasks):
            weights[self.slots(number)] = task.weight
        return weights

    def sum_by_task(self, by_slot: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_slot, self.starts[:-1])

    def task_of_slot(self, device: torch.device) -> Tensor:
        return index_on(self._task_numbers, device)

    def find(self, name: str) -> tuple[int, int | None]:
        """The number of the task called `name`, and of the column if it names one."""
        if name not in self.by_name:
            known = [(known,) for known in self.by_name]
            hint = nearest((name,), known).replace("paths", "names")
            raise KeyError(f"There is no task named {name!r}. {hint}")
        return self.by_name[name]

    def exact_paths(self) -> tuple[Parts, ...]:
        """The paths that no cast may narrow."""
        paths = chain.from_iterable((t.label, t.sample_weight, t.uid) for t in self.tasks)
        return tuple(literal(parts) for parts in paths if parts is not None)

    def missing_labels(self, batch: Any) -> str:
        """What to say of a batch that has nothing at any task's label path."""
        wanted = ", ".join(f"{show(task.label)} (task {task.name!r})" for task in self.tasks[:5])
        more = ", ..." if len(self.tasks) > 5 else ""
        return (
            f"has no task's label. Looked for {wanted}{more}. "
            f"{nearest(self.tasks[0].label, paths_in(batch))} Set label= to the right path."
        )

    @cached_property
    def _task_numbers(self) -> tuple[int, ...]:
        return tuple(number for number, task in enumerate(self.tasks) for _ in task.names)

    @cached_property
    def by_name(self) -> dict[str, tuple[int, int | None]]:
        by_name: dict[str, tuple[int, int | None]] = {}
        for number, task in enumerate(self.tasks):
            by_name.update({name: (number, column) for column, name in enumerate(task.names)})
            by_name[task.name] = (number, None)
        return by_name
