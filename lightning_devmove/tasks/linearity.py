"""Whether a function of `LossShares` gives one big batch's loss from the sum of its parts."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .gather import Combine, LossShares
from .tensors import floats_like


class LinearityCheck:
    """Tries `combine` on made-up shares, a few times an epoch. Each try waits for the device."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self._most_tasks = 0
        self._has_left_tasks_out = False

    def is_due(self, in_step: np.ndarray, in_batch: np.ndarray) -> bool:
        """Both are masks of slots."""
        return in_step.sum() > self._most_tasks or self._is_first_partial_batch(in_step, in_batch)

    @torch.no_grad()
    def require(
        self,
        combine: Combine,
        names: list[str],
        in_step: np.ndarray,
        in_batch: np.ndarray,
        like: Tensor,
    ) -> None:
        def loss(mask: np.ndarray, losses: np.ndarray, fractions: np.ndarray) -> float:
            chosen = [name for name, is_in in zip(names, mask) if is_in]
            shares = (floats_like(values[mask], like) for values in (losses, fractions))
            with torch.random.fork_rng([like.device] if like.is_cuda else []):
                return float(combine(LossShares(chosen, *shares)))

        # Two batches, in each of which other tasks have the larger share.
        is_odd = np.cumsum(in_step) % 2
        first, second = np.where(is_odd, 2.0, 0.1), np.where(is_odd, 0.2, 3.1)
        fractions = np.where(is_odd, 0.7, 0.3)
        pairs = []
        for size in (0.001, 1, 1000):  # a clamp is linear within its bounds
            parts = loss(in_step, size * first, fractions)
            parts += loss(in_step, size * second, 1 - fractions)
            pairs.append((parts, loss(in_step, size * (first + second), np.ones(len(names)))))
        if self._is_first_partial_batch(in_step, in_batch):
            self._has_left_tasks_out = True
            padded = loss(in_step, first * in_batch, fractions * in_batch)
            pairs.append((loss(in_batch, first, fractions), padded))
        self._most_tasks = max(self._most_tasks, int(in_step.sum()))
        # Loosely, since the function may compute in half precision.
        if any(abs(found - whole) > 0.01 * max(abs(whole), abs(found)) for found, whole in pairs):
            raise ValueError(
                "combine_losses is not linear in shares.losses and shares.fractions, so under "
                "accumulation or on several ranks the sum of its results is not that of one big "
                "batch. Use the GradientAggregation callback, as with TorchJD's GeometricMean() or "
                "Mean(). Multiply a term that has no loss in it by shares.fractions."
            )

    def _is_first_partial_batch(self, in_step: np.ndarray, in_batch: np.ndarray) -> bool:
        return not self._has_left_tasks_out and bool(0 < in_batch.sum() < in_step.sum())
