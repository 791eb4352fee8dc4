"""Slice-based learning (Chen, Wu, Weng, Ratner and Ré, 2019)."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .binary import BinaryTask
from .multiclass import MulticlassTask
from .task import Task
from .tensors import Constant

BASE = "base"


class SliceIndicator(BinaryTask):
    """Its label is whether `where` marks the row, in batches that hold the path `label`."""

    def _label_and_rows(
        self, source: Tensor, slice_masks: Mapping[Any, np.ndarray]
    ) -> tuple[Tensor, None]:
        assert self.where is not None
        return torch.from_numpy(slice_masks[self.where]), None


class SliceAwareHead(nn.Module):
    """A classification head with an expert for each of a task's slices, and one for all rows.

    For each slice, an indicator learns which rows belong to it and an expert learns the task on
    those rows. The prediction attends over the experts' features, by the indicators' belief and
    the experts' confidence, so it needs no slice function.

    Args:
        task: A binary or multiclass task with `slices` and one label a row.
        in_features: The width of the features that the head is given.
        num_classes: For a multiclass task, the number of classes.
        hidden_features: The width of each expert. Defaults to `in_features`.
        class_weights: By slice name, weights for its expert: `class_weight`, or for a binary task
            `pos_weight`.
        auxiliary_weight: The weight of each indicator and expert in the loss.

    Example:
        >>> import torch
        >>> from lightning_devmove import MulticlassTask, SliceAwareHead
        >>> task = MulticlassTask("y", slices={"short": lambda batch: batch["length"] < 5})
        >>> head = SliceAwareHead(task, in_features=16, num_classes=3)
        >>> [task.name for task in head.tasks()]
        ['y', 'y/short:indicator', 'y/base:expert', 'y/short:expert']
        >>> head(torch.rand(4, 16))["y"].shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        task: BinaryTask | MulticlassTask,
        in_features: int,
        num_classes: int | None = None,
        hidden_features: int | None = None,
        class_weights: Mapping[str, float | Sequence[float]] | None = None,
        auxiliary_weight: float = 1.0,
    ) -> None:
        super().__init__()
        if (
            not isinstance(task, (BinaryTask, MulticlassTask))
            or task.columns
            or task.where
            or not task.slices
        ):
            raise task.error(
                "SliceAwareHead needs a classification task with slices, and no columns or where."
            )
        if isinstance(task, MulticlassTask) == (num_classes is None):
            raise task.error(
                f"num_classes is for multiclass tasks, which need it. Found {num_classes}."
            )
        if BASE in task.slices:
            raise task.error(f"no slice may be named {BASE!r}: that is the expert for all rows.")
        if unknown := set(class_weights or ()) - {BASE, *task.slices}:
            raise task.error(f"class_weights must be by slice name. Found {min(unknown)!r}.")
        hidden, experts = hidden_features or in_features, 1 + len(task.slices)
        self.indicators = nn.Linear(in_features, len(task.slices))
        self.experts = nn.ModuleList(nn.Linear(in_features, hidden) for _ in range(experts))
        self.expert_output = nn.Linear(hidden, num_classes or 1)
        self.output = nn.Linear(hidden, num_classes or 1)

        self._main = task
        self._indicator_tasks = [
            SliceIndicator(
                f"{task.name}/{name}:indicator",
                label=task.label,
                where=marker,
                weight=auxiliary_weight,
            )
            for name, marker in task.slices.items()
        ]
        self._expert_tasks = [
            _expert(task, name, auxiliary_weight, (class_weights or {}).get(name))
            for name in (BASE, *task.slices)
        ]

    def tasks(self) -> list[Task]:
        """Return the task with its indicators and experts, for `configure_tasks`."""
        return [self._main, *self._indicator_tasks, *self._expert_tasks]

    def forward(self, features: Tensor) -> dict[str | int, Tensor]:
        """Compute the logits of the task, and of its indicators and experts.

        Args:
            features: A tensor `[rows, in_features]`.

        Returns:
            The outputs of all of `tasks()` by key. An indicator's is `[rows]`. The others are
            `[rows, num_classes]`, or `[rows, 1]` for a binary task.
        """
        membership = self.indicators(features)
        hidden = torch.stack([expert(features) for expert in self.experts], dim=1).relu()
        logits = self.expert_output(hidden)
        if isinstance(self._main, BinaryTask):
            confidence = nn.functional.logsigmoid(logits.squeeze(-1).abs())
        else:
            confidence = logits.log_softmax(-1).amax(-1)
        # Every row is in the base slice, so its log-probability of belonging is zero.
        belonging = nn.functional.pad(nn.functional.logsigmoid(membership), (1, 0))
        # Detached, or the main loss would bend the indicators away from their own labels.
        attention = (belonging + confidence).detach().softmax(1)
        outputs = {self._main.output: self.output((attention.unsqueeze(-1) * hidden).sum(1))}
        outputs.update(zip((task.output for task in self._indicator_tasks), membership.unbind(1)))
        outputs.update(zip((task.output for task in self._expert_tasks), logits.unbind(1)))
        return outputs


def _expert(task: Task, name: str, weight: float, class_weights: object) -> Task:
    expert = copy.copy(task)
    expert.name = expert.output = f"{task.name}/{name}:expert"
    expert.names, expert.weight = (expert.name,), weight
    expert.metrics, expert.slices, expert.slice_by = {}, {}, None
    if name != BASE:
        expert.where, expert._may_have_own_parameters = task.slices[name], False
    if class_weights is not None:
        option = "pos_weight" if isinstance(task, BinaryTask) else "class_weight"
        setattr(expert, option, Constant(class_weights))
    return expert
