"""Talking to the other processes on the host, so that the device is never waited for."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .. import _private
from ..patches import Patches

_ERROR_KEY = "lightning_devmove/error"
_LOST_PEER = re.compile("Connection (closed|reset)|Broken pipe|NCCL")


@functools.cache
def _host_group(world: Any) -> tuple[Any, Iterator[int]]:
    """One gloo group, and a count of its runs, for as long as the job lasts.

    Destroying a group can deadlock: it holds the GIL and waits for a thread that needs it.
    """
    return dist.new_group(backend="gloo"), itertools.count()


class Ranks:
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self.count, self.own = trainer.world_size, trainer.global_rank
        if self.count > 1:
            self._group, runs = _host_group(dist.group.WORLD)
            self._error_key = f"{_ERROR_KEY}/{next(runs)}"
            _private.wrap_run(trainer, patches, self._sharing_errors)

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return values
        total = torch.from_numpy(values.copy())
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

    def _sharing_errors(self, run: Callable[[], Any]) -> Callable[[], Any]:
        """A rank that loses its peer sees only a closed socket. Tell it what went wrong there."""

        def run_and_share() -> Any:
            try:
                return run()
            except Exception as error:
                if cause := self._exchange(error):
                    raise RuntimeError(cause) from error
                raise

        return run_and_share

    def _exchange(self, error: Exception) -> str | None:
        """Post `error` for the others or, if it is only an echo, fetch the one that caused it."""
        store = _private.default_store()
        with contextlib.suppress(RuntimeError):  # the store's host may be the one that is gone
            if not _LOST_PEER.search(str(error)):
                store.set(
                    self._error_key, f"Rank {self.own} failed: {type(error).__name__}: {error}"
                )
            elif store.check([self._error_key]):
                return store.get(self._error_key).decode()
        return None
