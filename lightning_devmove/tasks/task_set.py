"""A model's tasks, laid out so that every sum and count fits in one vector."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..batches.paths import Parts, literal, nearest, show
from ..batches.walk import paths_in
from .count import Count
from .loss_objects import held_by, stray_parameter
from .task import Task
from .tensors import index_on


class TaskSet:
    """A *slot* is a position in that vector: a task without columns, or one column."""

    def __init__(self, tasks: Iterable[Task] | Task) -> None:
        self.tasks = [tasks] if isinstance(tasks, Task) else list(tasks or ())
        if not self.tasks:
            raise ValueError("At least one task is needed. Found none.")
        self.starts, self.has_slices = [0], False
        # By task number, for each task whose divisor is not its labels' count.
        self.explicit_counts: dict[int, Count] = {}
        for number, task in enumerate(self.tasks):
            if not isinstance(task, Task):
                raise TypeError(f"Tasks must be given as a list of Task objects. Found {task!r}.")
            self.starts.append(self.starts[-1] + len(task.names))
            if task._is_sliced or task.where:
                self.has_slices = True
            if task.count is not None:
                self.explicit_counts[number] = task.count
        if len(self.tasks) > 1:  # a task has checked its own columns
            names = [task.name for task in self.tasks]
            names += [name for task in self.tasks if task.columns for name in task.names]
            if len(set(names)) < len(names):
                repeated = Counter(names).most_common(1)[0][0]
                raise ValueError(f"Task names must be unique. Found duplicate {repeated!r}.")
        # A weight may be changed in training. Scores keep these, so that epochs can be compared.
        self.first_weights = [task.weight for task in self.tasks]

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

    def weights(self, *, as_at_first: bool = False) -> np.ndarray | float:
        """By slot, or one number for all."""
        given = self.first_weights if as_at_first else [task.weight for task in self.tasks]
        if isinstance(given[0], float) and given.count(given[0]) == len(given):
            return given[0]
        weights = np.empty(len(self))
        for number, weight in enumerate(given):
            weights[self.slots(number)] = weight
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
        return tuple(literal(path) for task in self.tasks for path in task._exact_paths())

    def label_paths(self) -> list[tuple[Parts, Task]]:
        return [(task.label, task) for task in self.tasks if task.label is not None]

    def missing_labels(self, batch: Any) -> str:
        """What to say of a batch that has nothing at any task's label path."""
        if not (paths := self.label_paths()):
            return "has no task's count: each function returned None."
        wanted = ", ".join(f"{show(path)} (task {task.name!r})" for path, task in paths[:5])
        more = ", ..." if len(paths) > 5 else ""
        argument = "label" if paths[0][1]._has_labels else "count"
        return (
            f"has no task's label. Looked for {wanted}{more}. "
            f"{nearest(paths[0][0], paths_in(batch))} Set {argument}= to the right path."
        )

    def require_losses_within(self, model: nn.Module) -> None:
        """Only a model's own parameters are moved, averaged over ranks, trained and saved."""
        for task in self.tasks:
            own = [value for value in vars(task).values() if value is not task.decode]
            if (name := stray_parameter([*held_by(task.loss), *own], model)) is not None:
                raise task.error(
                    f"its loss has a parameter, {name}, that is not the module's, and so would be "
                    "neither trained nor saved. Make the loss in __init__, keep it as an attribute "
                    "and pass that: `loss=self.crf`. Or freeze it with `requires_grad_(False)`."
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
