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
from .measure import Measurement, outputs_by_key, settle_softness
from .shipped import Shipped
from .survey import Survey
from .task import Task
from .task_set import TaskSet
from .uids import read_uids

Value = TypeVar("Value")


@dataclass(frozen=True)
class LossShares:
    """One batch's part in an optimizer step, for the tasks that have a label in the batch.

    Attributes:
        names: The tasks, with each column as one.
        losses: Summed over the step's batches and ranks, these give each task's weighted loss.
        fractions: Each task's fraction of the step's labels. Summed likewise, they give 1.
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
    """The loss of `outputs` on the labels that `batch` has, with no Trainer.

    Args:
        tasks: What to learn.
        outputs: Raw logits or values by output key. With one task, a bare tensor will do.
        batch: Any nested batch. Labels on a device are read on the host, which costs a sync.
        uid: The path of the rows' ids.
        combine: Turns `LossShares` into the loss, in place of their sum.
    """
    task_set = TaskSet(tasks)
    survey = Survey(task_set, batch)
    if not any(survey.paths_found()):
        raise task_set.no_label_error(batch)
    by_key = outputs_by_key(task_set, outputs)
    measurement = Measurement(settle_softness(survey, by_key, batch), by_key)
    loss = step_loss(measurement, measurement.survey.counts, 1.0, combine)
    if loss is None:
        loss = zero_through(by_key.values())
    return Gathered(loss, measurement, batch, uid)


def loss_factors(tasks: TaskSet, totals: np.ndarray, scale: float) -> np.ndarray:
    """What each slot's summed loss is multiplied by."""
    return np.divide(tasks.weights() * scale, totals, out=np.zeros(len(totals)), where=totals > 0)


def step_loss(
    measurement: Measurement, totals: np.ndarray, scale: float, combine: Combine | None
) -> Tensor | None:
    """This batch's part of the loss of a step whose counts are `totals`, times `scale`."""
    survey = measurement.survey
    if not measurement.parts:
        return None
    factors = loss_factors(survey.tasks, totals, scale if combine is None else 1.0)
    if survey.factors is None or not np.array_equal(survey.factors.host, factors):
        survey.factors = Shipped(factors)
    if combine is None:
        return measurement.weighted(survey.factors)
    sums = measurement.sums_with_graph()
    assert sums is not None
    losses, slots = sums * survey.factors.on(sums.device), np.flatnonzero(survey.counts)
    shares = LossShares(
        [survey.tasks.names[slot] for slot in slots],
        losses.index_select(0, Shipped(slots).on(sums.device)).to(measurement.dtype),
        Shipped(survey.counts[slots] / totals[slots]).on(sums.device).to(measurement.dtype),
    )
    return combine(shares) * scale


def zero_through(outputs: Iterable[Any]) -> Tensor:
    """A zero that depends on `outputs` without reading them, so that NaN cannot leak in."""
    tensors = [o for o in outputs if isinstance(o, Tensor) and o.is_floating_point()]
    if not any(tensor.requires_grad for tensor in tensors):
        device = tensors[0].device if tensors else None
        return torch.zeros((), dtype=torch.float32, device=device, requires_grad=True).clone()
    return torch.stack([tensor.reshape(-1)[:0].float().sum() for tensor in tensors]).sum()


class Gathered:
    """What one batch gave. The dicts hold only tasks with a label in it, each column as one.

    Attributes:
        loss: The value to back-propagate. Terms may be added to it.
    """

    def __init__(self, loss: Tensor, measurement: Measurement, batch: Any, uid: Path | None):
        self.loss = loss
        self._measurement, self._survey = measurement, measurement.survey
        self._batch, self._uid = batch, uid
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def losses(self) -> dict[str, Tensor]:
        """Each task's mean loss in this batch, unweighted and differentiable."""
        sums, counts = self._measurement.sums_with_graph(), self._survey.counts
        if sums is None:
            return {}
        divisors = Shipped(np.where(counts > 0, counts, np.inf)).on(sums.device)
        means = (sums / divisors).to(self._measurement.dtype).unbind()
        return {name: means[slot] for name, slot in self._slots.items()}

    @cached_property
    def counts(self) -> dict[str, float]:
        """What each mean was divided by: labels, rows, or the sum of their weights."""
        counts = [int(c) if c.is_integer() else c for c in self._survey.counts.tolist()]
        return {name: counts[slot] for name, slot in self._slots.items()}

    @property
    def uids(self) -> Mapping[str, list[Any]]:
        """The ids of the active rows. Without `uid`, their places in the batch."""
        return _OnDemand(self._slots, self._uids_of)

    @property
    def probs(self) -> Mapping[str, Tensor]:
        """The active rows' probabilities, or values for regression, detached."""
        return _OnDemand(self._slots, lambda name: self._active(name, 0))

    @property
    def golds(self) -> Mapping[str, Tensor]:
        """The active rows' labels."""
        return _OnDemand(self._slots, lambda name: self._active(name, 1))

    def __repr__(self) -> str:
        return f"Gathered(loss={self.loss!r}, tasks={list(self._slots)})"

    @cached_property
    def _slots(self) -> dict[str, int]:
        names = self._survey.tasks.names
        return {names[slot]: slot for slot in np.flatnonzero(self._survey.found).tolist()}

    def _active(self, name: str, which: int) -> Tensor:
        number, column = self._survey.tasks.find(name)
        labels = self._survey.of(number)
        assert labels is not None
        if number not in self._rows:
            output, golds = self._measurement.on_active_rows(number)
            self._rows[number] = labels.task.probabilities(output), golds
        values = self._rows[number][which]
        if column is None or labels.mask.ndim == 1:
            return values
        rows = np.flatnonzero(labels.active_rows(column)[labels.active_rows()])
        values = values.select(labels.mask.ndim - 1, column)
        return values.index_select(0, Shipped(rows).on(values.device))

    def _uids_of(self, name: str) -> list[Any]:
        number, column = self._survey.tasks.find(name)
        labels = self._survey.of(number)
        assert labels is not None
        rows = np.flatnonzero(labels.active_rows(column)).tolist()
        path = labels.task.uid or self._uid
        if path is None:
            return rows
        uids = read_uids(self._batch, parse(path), len(labels.mask))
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
