"""Gathering the tasks' losses into one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..batches.paths import Path, parse
from .alignment import outputs_by_key, vectors_shown_by
from .label_counts import LabelCounts, count_labels
from .labels import any_below, index_of, of_column
from .losses import TaskLosses, compute_losses
from .task import Task
from .task_set import TaskSet
from .tensors import floats_like, index_on, widest_float
from .uids import read_uids

Value = TypeVar("Value")


@dataclass(frozen=True)
class LossShares:
    """One batch's part in an optimizer step, as `MultiTaskMixin.combine_losses` is given it.

    It holds each task that has a loss in the batch and a weight other than 0. Under FSDP it also
    holds the step's other tasks, with shares of 0.

    Attributes:
        names: The names of the `n` tasks, with each column as one.
        losses: A differentiable tensor `[n]`. Summed over the step's batches and ranks, it gives
            each task's weighted loss.
        fractions: A tensor `[n]` with this batch's fraction of each task's count in the step.
            Summed likewise, it gives 1 for each.
    """

    names: list[str]
    losses: Tensor
    fractions: Tensor


Combine = Callable[[LossShares], Tensor]


def gather_losses(
    tasks: Iterable[Task],
    outputs: Any,
    batch: Any,
    *,
    uid: Path | None = None,
    combine: Combine | None = None,
) -> Gathered:
    """Compute the tasks' losses on the labels that one batch has, with no Trainer.

    The counts are those of this batch alone. Within a step, use `MultiTaskMixin.gather_losses`.

    Args:
        tasks: What to learn.
        outputs: Raw logits or values by output key. With one task, a bare tensor will do.
        batch: Any nested batch. Labels on a device cost a sync, to read their counts.
        uid: The path of the rows' ids.
        combine: Turns `LossShares` into the loss, in place of their sum.

    Returns:
        The loss to back-propagate, with each task's own loss, count and active rows.

    Example:
        >>> import torch
        >>> from lightning_devmove import RegressionTask, gather_losses
        >>> batch = {"logp": torch.tensor([1.0, torch.nan, 3.0])}
        >>> gathered = gather_losses([RegressionTask("logp")], torch.zeros(3), batch)
        >>> gathered.loss, gathered.counts, gathered.uids
        (tensor(5.), {'logp': 2}, {'logp': [0, 2]})
    """
    task_set = TaskSet(tasks)
    counts = count_labels(task_set, batch, {})
    if not counts.has_label_path:
        raise ValueError(f"The batch {task_set.missing_labels(batch)}")
    by_key = outputs_by_key(task_set, outputs)
    vectors = vectors_shown_by(by_key, counts, {})
    if not counts.agrees_with(vectors):
        counts = count_labels(task_set, batch, vectors, explicit_before=counts.explicit)
    losses = compute_losses(counts, by_key, {}, batch)
    loss = weigh(losses, counts.divisors, 1.0, combine)
    if loss is None:
        # A mean over nothing may have a gradient of NaN, whatever it is multiplied by.
        means = {task.output for task in task_set.tasks if not task._has_labels}
        loss = zero_through(output for key, output in by_key.items() if key not in means)
    return Gathered(loss, losses, uid)


def shares_of(numerators: np.ndarray | float, totals: np.ndarray) -> np.ndarray:
    """`numerators / totals`, and 0 for a slot without labels."""
    return numerators / (
        totals if np.count_nonzero(totals) == len(totals) else np.where(totals, totals, np.inf)
    )


def weigh(
    losses: TaskLosses,
    totals: np.ndarray,
    scale: float,
    combine: Combine | None,
    device: torch.device | None = None,
    shown: np.ndarray | None = None,
) -> Tensor | None:
    """This batch's part of the loss of a step whose divisors are `totals`, times `scale`.

    With the step's `device`, a batch that has a count but no labels still gives its fraction.
    `shown` is not 0 for the slots that `combine` gets; by default those that count in this batch.
    """
    counts = losses.counts
    if combine is None:
        return losses.weighted_sum(shares_of(losses.weights * scale, totals))
    if shown is None:
        shown = (counts.divisors + losses.has_loss) * losses.weights
    slots = np.flatnonzero(shown)
    if not slots.size:
        return None
    if losses.trained is None and device is None:  # only a count, with no labels yet
        return None
    by_slot = weighted_shares(losses, totals, device)
    shares = LossShares(
        [counts.tasks.names[slot] for slot in slots],
        by_slot.index_select(0, index_on(tuple(slots.tolist()), by_slot.device)),
        floats_like(shares_of(counts.divisors[slots], totals[slots]), by_slot),
    )
    return combine(shares) * scale


def weighted_shares(losses: TaskLosses, totals: np.ndarray, device: torch.device | None) -> Tensor:
    """By slot, this batch's part of the weighted loss of a step whose divisors are `totals`."""
    if (sums := losses.sums(only_trained=True)) is None:
        assert device is not None
        sums = torch.zeros(len(totals), dtype=widest_float(device), device=device)
        sums.requires_grad_()
    return sums * floats_like(shares_of(losses.weights, totals), sums)


def zero_through(outputs: Iterable[Any]) -> Tensor:
    """A zero that depends on `outputs` without reading them, so that NaN cannot leak in."""
    tensors = [o for o in outputs if isinstance(o, Tensor) and o.is_floating_point()]
    if not any(tensor.requires_grad for tensor in tensors):
        device = tensors[0].device if tensors else None
        return torch.zeros((), dtype=torch.float32, device=device, requires_grad=True).clone()
    return torch.stack([tensor.reshape(-1)[:0].float().sum() for tensor in tensors]).sum()


class Gathered:
    """The losses of one batch, as `gather_losses` returns them.

    Each member but `loss` is a mapping by task name, with each column as one task, and holds only
    the tasks with a label in the batch. A task's active rows are those with any label. A `LossTask`
    has no rows, and so no `uids`, `probs` or `golds`.

    Attributes:
        loss: The tensor to back-propagate. Terms may be added to it.
    """

    def __init__(self, loss: Tensor, losses: TaskLosses, uid: Path | None) -> None:
        self.loss = loss
        self._losses, self._uid = losses, uid
        self._counts: LabelCounts = losses.counts
        self._rows: dict[int, dict[str, Tensor]] = {}

    @cached_property
    def losses(self) -> dict[str, Tensor]:
        """Each task's mean loss in this batch, unweighted and differentiable."""
        if (sums := self._losses.sums()) is None:
            return {}
        means = (sums * floats_like(shares_of(1.0, self._counts.divisors), sums)).unbind()
        return {name: means[slot] for name, slot in self._slots.items()}

    @cached_property
    def counts(self) -> dict[str, float]:
        """What each mean was divided by, which is labels, rows, or the sum of their weights."""
        counts = [int(c) if c == int(c) else c for c in self._counts.divisors.tolist()]
        return {name: counts[slot] for name, slot in self._slots.items()}

    @property
    def uids(self) -> Mapping[str, list[Any]]:
        """The ids of the active rows. Without `uid`, their places in the batch."""
        return _OnDemand(self._labelled, self._uids_of)

    @property
    def probs(self) -> Mapping[str, Tensor]:
        """The active rows' probabilities, or values for regression, detached."""
        return _OnDemand(self._labelled, lambda name: self._on_active_rows(name, "probs"))

    @property
    def golds(self) -> Mapping[str, Tensor]:
        """The active rows' labels."""
        return _OnDemand(self._labelled, lambda name: self._on_active_rows(name, "golds"))

    def __repr__(self) -> str:
        return f"Gathered(loss={self.loss!r}, tasks={list(self._slots)})"

    @cached_property
    def _slots(self) -> dict[str, int]:
        names = self._counts.tasks.names
        return {names[slot]: slot for slot in np.flatnonzero(self._counts.found).tolist()}

    @cached_property
    def _labelled(self) -> dict[str, int]:
        """Less the tasks whose loss `forward` computed, which have no rows."""
        tasks = self._counts.tasks.tasks
        without = {tasks[number].name for number in self._counts.of_computed_losses}
        return {name: slot for name, slot in self._slots.items() if name not in without}

    def _on_active_rows(self, name: str, field: str) -> Tensor:
        number, column = self._counts.tasks.find(name)
        labels = self._counts.of(number)
        assert labels is not None
        if number not in self._rows:
            output, golds = self._losses.align(labels).on_active_rows()
            self._rows[number] = {"probs": labels.task._reported(output), "golds": golds}
        values = self._rows[number][field]
        if column is None or len(labels.shape) == 1:
            return values
        labels = labels.on(values)
        has_column = any_below(of_column(labels.select(labels.mask, 1), column), 1)
        index = index_of(has_column, labels.selected_count(1, column))
        return values.select(len(labels.shape) - 1, column).index_select(0, index)

    def _uids_of(self, name: str) -> list[Any]:
        number, column = self._counts.tasks.find(name)
        labels = self._counts.of(number)
        assert labels is not None
        rows = np.flatnonzero(any_below(labels.host_mask(column), 1)).tolist()
        path = labels.task.uid or self._uid
        if path is None:
            return rows
        uids = read_uids(self._losses.batch, parse(path), labels.shape[0])
        return [uids[row] for row in rows]


class _OnDemand(Mapping[str, Value]):
    def __init__(self, names: Mapping[str, Any], make: Callable[[str], Value]) -> None:
        self._names, self._make = names, make

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))
