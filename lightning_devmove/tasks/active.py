"""What `forward` can know of the labels, so as to compute no more than the loss needs.

torch.compile traces all that is not marked as disabled, so `if self.active[name]` breaks no graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from .alignment import Shown
from .current_batch import CurrentBatch
from .labels import Labels, of_column
from .task import Task
from .task_set import TaskSet
from .tensors import plain


class Active:
    """One task's labels in the current batch, as `self.active[name]` gives them in the mixin.

    It is truthy when the task's output is needed. In predict and outside a step everything is
    needed: `count` and `mask` are None, and `select` and `select_rows` return their argument.

    Example:
        >>> import lightning as L, torch
        >>> from lightning_devmove import MultiTaskMixin, RegressionTask
        >>> class Net(MultiTaskMixin, L.LightningModule):
        ...     def configure_tasks(self):
        ...         return [RegressionTask("y")]
        ...     def forward(self, batch):
        ...         active = self.active["y"]
        ...         print(active.count, active.mask, active.select(batch["x"]))
        ...         return active.select(batch["x"])
        >>> batch = {"x": torch.tensor([[1.0], [2.0]]), "y": torch.tensor([torch.nan, 5.0])}
        >>> loader = torch.utils.data.DataLoader([batch], batch_size=None)
        >>> _ = L.Trainer(accelerator="cpu", barebones=True).test(Net(), loader, verbose=False)
        1 tensor([False,  True]) tensor([[2.]])
    """

    def __init__(
        self,
        current: CurrentBatch | None = None,
        number: int = 0,
        column: int | None = None,
        always: bool = False,
    ) -> None:
        self._current, self._number, self._column, self._always = current, number, column, always

    def __bool__(self) -> bool:
        current = self._current
        if current is None or self._always:
            return True
        if self._column is None:
            return current.needed_tasks[self._number]
        return current.needed_slots[current.tasks.starts[self._number] + self._column]

    @property
    def count(self) -> int | None:
        """The number of labels present, known on the host."""
        return None if self._current is None else self._count(self._current)

    @property
    def mask(self) -> Tensor | None:
        """True where a label is present, on the label's device. None if the batch has no label."""
        return None if self._current is None else self._mask(self._current)

    def select(self, tensor: Tensor) -> Tensor:
        """Pick the labelled part of a tensor, with no host-device sync.

        Args:
            tensor: Its last dimension is taken for features. Those before it must be the label's,
                columns aside.

        Returns:
            The labelled entries along one dimension. With labels `[B, T]`, `[B, T, H]` gives
            `[count, H]`, and `[B, H]` gives the active rows whatever `H` is.
        """
        return tensor if self._current is None else self._select(self._current, tensor)

    def select_rows(self, tensor: Tensor) -> Tensor:
        """Pick the rows that have any label, with no host-device sync.

        Args:
            tensor: A tensor `[B, ...]` with the label's rows first.

        Returns:
            Those rows, with the other dimensions as they were.
        """
        if self._current is None:
            return tensor
        return self._select(self._current, tensor, by_row=True)

    def __repr__(self) -> str:
        return f"Active(count={self.count})"

    @torch.compiler.disable
    def _count(self, current: CurrentBatch) -> int:
        counts = current.recount_if_changed(current.batch, self._number)
        found = counts.found[counts.tasks.slots(self._number)]
        return int(found.sum() if self._column is None else found[self._column])

    @torch.compiler.disable
    def _mask(self, current: CurrentBatch) -> Tensor | None:
        if (labels := self._labels(current)) is None:
            return None
        self._note_shown(current, Shown(labels.counted_mask))
        return of_column(labels.mask, self._column).clone()

    @torch.compiler.disable
    def _select(self, current: CurrentBatch, tensor: Tensor, by_row: bool = False) -> Tensor:
        labels = self._labels(current)
        if labels is None:  # with a count, the labels may be yet to come
            return tensor if current.needed_tasks[self._number] else tensor[:0]
        shape = labels.shape[:-1] if labels.task.columns and len(labels.shape) > 1 else labels.shape
        # By rank alone, since sizes may agree by chance.
        dims = 1 if by_row else max(1, min(len(shape), tensor.ndim - 1))
        while dims > 1 and shape[dims - 1] == 1 and tensor.shape[dims - 1] != 1:
            dims -= 1  # a label [B, 1] is one for each row
        if tensor.shape[:dims] != shape[:dims]:
            raise labels.task.error(
                f"select needs a tensor that starts like the label's shape, {list(shape[:dims])}. "
                f"Found {list(tensor.shape)}. For the rows that have any label, use select_rows."
            )
        self._note_shown(current, Shown(labels.counted_mask, dims))
        return labels.select(plain(tensor), dims, self._column)

    def _labels(self, current: CurrentBatch) -> Labels | None:
        return current.recount_if_changed(current.batch, self._number).of(self._number)

    def _note_shown(self, current: CurrentBatch, shown: Shown) -> None:
        if self._column is None:
            current.shown[self._number] = shown


class ActiveTasks(Mapping[str, Active]):
    """`Active` by task or column name.

    Outside a step the tasks are asked for only to list their names, since that builds them anew.
    """

    def __init__(
        self,
        configure_tasks: Callable[[], Iterable[Task]],
        current: CurrentBatch | None = None,
        always: bool = False,
    ) -> None:
        self._configure_tasks, self._current, self._always = configure_tasks, current, always

    def __getitem__(self, name: str) -> Active:
        current = self._current
        if current is None:
            return Active()
        number, column = current.tasks.find(name)
        if not torch.compiler.is_compiling():  # there, the call of the module has done this
            current.recount_if_changed(current.batch, number)
        return Active(current, number, column, self._always)

    def __iter__(self) -> Iterator[str]:
        return (task.name for task in self._tasks().tasks)

    def __len__(self) -> int:
        return len(self._tasks().tasks)

    def _tasks(self) -> TaskSet:
        return TaskSet(self._configure_tasks()) if self._current is None else self._current.tasks
