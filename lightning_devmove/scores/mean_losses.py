"""From each slot's summed loss to the losses that are logged."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..tasks.gather import shares_of
from ..tasks.task_set import TaskSet
from ..tasks.tensors import floats_like


def mean_losses(tasks: TaskSet, sums: Tensor, divisors: np.ndarray) -> Tensor:
    """The weighted total, then each task's mean over its labelled columns, without a sync.

    A task without labels gets 0.
    """
    widths = np.diff(tasks.starts)
    labelled_columns = tasks.sum_by_task((divisors > 0).astype(np.int64)).repeat(widths)
    weights = tasks.weights(as_at_first=True)
    factors = shares_of(weights, divisors), shares_of(1.0, divisors * labelled_columns)
    by_factor = floats_like(np.array(factors), sums)
    weighted, means = (sums * by_factor).unbind()
    if not np.all(weights):  # what is only logged may be NaN
        weighted = weighted.where(by_factor[0] != 0, 0)
    if len(tasks) > len(tasks.tasks):
        means = sums.new_zeros(len(tasks.tasks)).index_add_(
            0, tasks.task_of_slot(sums.device), means
        )
    return torch.cat([weighted.sum(0, keepdim=True), means])
