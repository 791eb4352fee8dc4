"""Talking to the other processes on the host, so that the device is never waited for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@functools.cache
def _host_group(world: Any) -> Any:
    """One gloo group for as long as the job lasts.

    Destroying a group can deadlock: it holds the GIL and waits for a thread that needs it.
    """
    return dist.new_group(backend="gloo")


class Ranks:
    def __init__(self, trainer: Trainer) -> None:
        self.count, self.own = trainer.world_size, trainer.global_rank
        if self.count > 1:
            self._group = _host_group(dist.group.WORLD)

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return values
        total = torch.from_numpy(values.astype(np.float64))
        dist.all_reduce(total, group=self._group)
        return total.numpy()

    def gather(self, value: Any) -> list[Any] | None:
        """Every rank's value on rank 0, and None on the others."""
        if self.count == 1:
            return [value]
        values = [None] * self.count if self.own == 0 else None
        with torch.inference_mode(False):  # gloo's threads write to the buffers, outside that mode
            dist.gather_object(value, values, dst=0, group=self._group)
        return values

    def from_first(self, make: Callable[[], Any]) -> Any:
        """The result of `make`, run on rank 0 alone, on every rank."""
        box = [make() if self.own == 0 else None]
        if self.count > 1:
            with torch.inference_mode(False):
                dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]
