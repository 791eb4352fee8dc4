"""Each task's gradient, added up over a step's batches and ranks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..trainer.ranks import Meeting, Ranks

MOST_VALUES = 1 << 31


class Jacobian:
    """A row for each of `slots`, and in it the parameters one after the other."""

    def __init__(self, parameters: Sequence[Tensor], slots: list[int]) -> None:
        self._parameters, self._slots = parameters, slots
        self._sizes = [parameter.numel() for parameter in parameters]
        is_double = any(parameter.dtype is torch.float64 for parameter in parameters)
        dtype = torch.float64 if is_double else torch.float32
        # A row is written by its first batch, which spares a pass over all that memory.
        self._matrix = parameters[0].new_empty(len(slots), sum(self._sizes), dtype=dtype)
        self._is_written = np.zeros((len(slots), len(parameters)), dtype=bool)
        self._is_used = np.zeros(len(parameters), dtype=bool)
        self._is_sparse = np.zeros(len(parameters), dtype=bool)

    def add(self, shares: Tensor, factor: Tensor, skipped: np.ndarray) -> None:
        """One backward for each row whose slot is not `skipped`."""
        for row, slot in enumerate(self._slots):
            if skipped[slot]:
                continue
            start = torch.zeros_like(shares)
            start[slot] = factor
            gradients = torch.autograd.grad(
                shares, self._parameters, start, retain_graph=True, allow_unused=True
            )
            parts = self._matrix[row].split_with_sizes(self._sizes)
            for number, (part, gradient) in enumerate(zip(parts, gradients)):
                if gradient is not None:
                    write = Tensor.add_ if self._is_written[row, number] else Tensor.copy_
                    write(part.view(gradient.shape), gradient.to_dense().to(part.device))
                    self._is_written[row, number] = True
                    self._is_sparse[number] = gradient.is_sparse

    def sum_over(self, ranks: Ranks) -> Tensor:
        for row, is_written in zip(self._matrix, self._is_written):
            if not is_written.all():
                for part in compress(row.split_with_sizes(self._sizes), ~is_written):
                    part.zero_()
        flags = np.concatenate([self._is_written.any(0), self._is_sparse])
        self._is_used, self._is_sparse = np.split(ranks.sum(Meeting.AGGREGATION, flags) > 0, 2)
        if ranks.count > 1:
            dist.all_reduce(self._matrix)
        return self._matrix

    def add_to_gradients(self, vector: Tensor) -> None:
        """A parameter that no task has reached keeps none, so the optimizer leaves it alone."""
        parts = zip(self._parameters, vector.split(self._sizes), self._is_sparse)
        for parameter, part, is_sparse in compress(parts, self._is_used):
            gradient, added = part.view(parameter.shape).to(parameter), parameter.grad
            if is_sparse and (added is None or added.is_sparse):
                gradient = gradient.to_sparse(1)
            elif not parameter.is_contiguous():  # fused optimizers want the parameter's strides
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if added is None else gradient + added


def has_reentrant_checkpoint(tensor: Tensor) -> bool:
    """Such a node hides its parameters from `autograd.grad`, which may say nothing of it."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if "Checkpoint" in type(node).__name__:
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def norms_and_mean_cosine(matrix: Tensor) -> tuple[list[float], float | None]:
    """The cosine is over the pairs of rows that are not zero. None if there is no such pair."""
    gramian = (matrix @ matrix.T).cpu().double()
    norms = gramian.diagonal().sqrt()
    kept = norms.nonzero()[:, 0]
    cosines, count = (gramian / norms / norms[:, None])[kept[:, None], kept], len(kept)
    mean = (cosines.sum().item() - count) / (count * (count - 1)) if count > 1 else None
    return norms.tolist(), mean
