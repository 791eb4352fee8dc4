"""The callback that moves and casts the batches of any module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..batches.move import make_policy
from ..batches.policy import OnOverflow
from .adapter.namespaces import Callback
from .pipeline import Pipeline, Settings

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

PathList = str | Sequence[str | int | tuple[str | int, ...]]


class BatchTransfer(Callback):
    """Move and cast every batch as `move_to_device` does, in all four loops.

    Args:
        dtype: What float32 tensors are cast to. A `*-true` precision casts without it.
        keep_on_host: Paths that are not moved.
        keep_dtype: Paths that are never narrowed. Without it or tasks, the usual places of labels:
            whatever is called label, labels, target, targets or y, and the second item of a pair.
        on_overflow: What to do with a finite value that float16 cannot hold.
        prefetch: How many batches to copy ahead, on a side stream. By default, none.
    """

    def __init__(
        self,
        dtype: torch.dtype | str | None = None,
        keep_on_host: PathList = (),
        keep_dtype: PathList | None = None,
        on_overflow: OnOverflow = "error",
        prefetch: int | None = None,
    ) -> None:
        if prefetch is not None and (not isinstance(prefetch, int) or prefetch < 0):
            raise ValueError(f"prefetch must be a whole number from 0 up. Found {prefetch!r}.")
        policy = make_policy(dtype, keep_on_host, keep_dtype, on_overflow)
        self._settings = Settings(policy, prefetch)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        count = sum(isinstance(callback, BatchTransfer) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        if count > 1:
            raise ValueError(
                f"A Trainer takes one BatchTransfer. Found {count}: merge their paths."
            )
        Pipeline.join(trainer, "callback", self._settings)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        Pipeline.leave(trainer, "callback")
