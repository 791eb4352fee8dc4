"""The setups in which no count can make a gradient exact."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import torch

from .adapter import loops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def refuse_unsupported(trainer: Trainer, who: str, *, has_idle_heads: bool) -> None:
    if (reason := _reason(trainer, has_idle_heads)) is not None:
        raise ValueError(f"{who} cannot give exact results in this setup: {reason}.")


def _reason(trainer: Trainer, has_idle_heads: bool) -> str | None:
    strategy = type(trainer.strategy).__name__
    steps = filter(None, (getattr(trainer.lightning_module, name) for name in _STEPS))
    if any("dataloader_iter" in inspect.signature(step).parameters for step in steps):
        return (
            "a step that takes dataloader_iter fetches batches whose labels we cannot count. "
            "Have it take a batch"
        )
    if trainer.strategy.handles_gradient_accumulation:
        return f"{strategy} accumulates and scales gradients in its own way. Use DDP or FSDP"
    if has_idle_heads and loops.has_static_graph(trainer):
        return (
            "with static_graph=True, DDP stops averaging a head that is idle in the first step. "
            "Leave that option out"
        )
    if trainer.world_size == 1:
        return None
    if not torch.distributed.is_initialized():
        return f"{strategy} does not use torch.distributed, which adds up counts. Use DDP or FSDP"
    shares = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
    if shares != trainer.world_size:
        return "under tensor parallelism several ranks see the same rows. Set its size to 1"
    return None
