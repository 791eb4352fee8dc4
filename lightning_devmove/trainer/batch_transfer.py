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
    """A callback that moves and casts every batch as `move_to_device` does, in all four loops.

    It works with any LightningModule. A batch's small tensors also leave a loader's worker in one
    piece, as with `PackedCollate`. A Trainer takes one such callback.

    Args:
        dtype: What float32 tensors are cast to. A `*-true` precision casts without it.
        keep_on_host: Paths that are not moved, such as `"**.lengths"`.
        keep_dtype: Paths that are never narrowed. Without it, and unless tasks name all the labels,
            their usual places are kept: whatever is called label, labels, target, targets or y, and
            the second item of a pair.
        on_overflow: What to do with a finite value that float16 cannot hold. "error" raises a
            ValueError that names its path, and "clamp" makes it ±65,504.
        prefetch: How many batches to copy ahead, on a side stream. By default, none. It does
            nothing on the CPU, or if you override `on_before_batch_transfer` or
            `transfer_batch_to_device`.

    Example:
        >>> import lightning as L, torch
        >>> from lightning_devmove import BatchTransfer
        >>> class Echo(L.LightningModule):
        ...     def predict_step(self, batch):
        ...         return batch
        >>> rows = [{"x": torch.tensor(1000.25), "y": torch.tensor(1000.25)}]
        >>> options = {"accelerator": "cpu", "precision": "bf16-true", "barebones": True}
        >>> trainer = L.Trainer(callbacks=[BatchTransfer()], **options)
        >>> trainer.predict(Echo(), torch.utils.data.DataLoader(rows))
        [{'x': tensor([1000.], dtype=torch.bfloat16), 'y': tensor([1000.2500])}]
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
