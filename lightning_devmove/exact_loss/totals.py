"""A sum of losses with its count, on the host where that costs no sync, or else on the device."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ..tasks.tensors import widest_float
from ..trainer.ranks import Meeting, Ranks

# A float is known on the host. A tensor has no dimensions, and is never read during a step.
Number = float | Tensor


def is_known_to_be(number: Number, value: float) -> bool:
    return not isinstance(number, Tensor) and number == value


def divide(number: Number, divisor: Number) -> Number:
    """A divisor of 0 is taken for 1: nothing was counted, so there is nothing to divide."""
    if isinstance(divisor, Tensor):
        return number / (divisor + (divisor == 0))
    return number / (divisor or 1.0)


@dataclass(frozen=True)
class Totals:
    loss: Number = 0.0
    count: Number = 0.0

    @classmethod
    def of_batch(cls, loss: Number, count: Number, is_mean: bool) -> Totals:
        if is_known_to_be(count, 0):
            return cls()
        if isinstance(loss, Tensor) and loss.is_cpu:
            loss = loss.item()
        elif isinstance(loss, Tensor):
            loss = loss.detach().reshape(()).to(widest_float(loss.device))
        if isinstance(loss, Tensor) and isinstance(count, Tensor):
            count = count.to(loss.device)
        total = loss * count if is_mean else loss
        if isinstance(count, Tensor):  # a mean over nothing is NaN
            total = torch.where(count == 0, count, total)
        return cls(total, count)

    def __add__(self, other: Totals) -> Totals:
        if is_known_to_be(self.count, 0):
            return other
        return Totals(self.loss + other.loss, self.count + other.count)

    def times(self, share: float) -> Totals:
        return self if share == 1 else Totals(self.loss * share, self.count * share)

    def mean(self) -> Number:
        """NaN if nothing was counted."""
        return math.nan if is_known_to_be(self.count, 0) else self.loss / self.count

    def over_ranks(self, ranks: Ranks, device: torch.device) -> Totals:
        """Each rank makes the same calls, wherever its own numbers lie."""
        if ranks.count == 1:
            return self
        if device.type == "cpu":
            own = [float(self.loss), float(self.count)]
            return Totals(*ranks.sum(Meeting.EXACT_LOSS, own).tolist())
        return self._over_devices(ranks, device)

    def _over_devices(self, ranks: Ranks, device: torch.device) -> Totals:
        # If every host knows its count, they all learn the sum, and can pass over an empty step.
        own = math.nan if isinstance(self.count, Tensor) else self.count
        (count,) = ranks.sum(Meeting.EXACT_LOSS, [own]).tolist()
        both = torch.stack([_on(device, self.loss), _on(device, self.count)])
        dist.all_reduce(both)
        return Totals(both[0], both[1] if math.isnan(count) else count)


def _on(device: torch.device, number: Number) -> Tensor:
    if isinstance(number, Tensor):
        return number.to(device)
    return torch.full((), number, dtype=widest_float(device), device=device)
