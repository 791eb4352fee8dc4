"""The loss of a batch that counts for nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..trainer.adapter import loops
from ..trainer.idle_heads import IdleHeads

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def zero_loss(trainer: Trainer) -> Tensor:
    """One whose backward reaches nothing."""
    device = trainer.strategy.root_device
    return torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)


def idle_loss(trainer: Trainer, heads: IdleHeads, loss: Tensor | None, is_sharded: bool) -> Tensor:
    """What to back-propagate for a step that gave None, or `loss` over a count of 0.

    A process on its own goes back through nothing. One of several takes part in every collective.
    """
    if not heads.is_wrapped():
        return zero_loss(trainer) if loss is None else loss.detach().requires_grad_()
    if loss is None or loss.grad_fn is None:
        _require_no_graph_is_needed(trainer, is_sharded)
        loss = zero_loss(trainer) if loss is None else loss.detach()
    if is_sharded or loops.has_static_graph(trainer):
        return loss
    for part in trainer.lightning_module.modules():
        # DDP fills in a dense gradient that is missing, but not a sparse one.
        if isinstance(part, (nn.Embedding, nn.EmbeddingBag)) and part.sparse:
            no_rows = torch.zeros(0, dtype=torch.long, device=part.weight.device)
            loss = loss + nn.functional.embedding(no_rows, part.weight, sparse=True).sum()
    return heads.reach_all(loss)


def _require_no_graph_is_needed(trainer: Trainer, is_sharded: bool) -> None:
    parts = trainer.lightning_module.modules()
    if is_sharded:
        who = "FSDP"
    elif loops.has_static_graph(trainer):
        who = "static_graph=True"
    elif trainer.world_size > 1 and any(
        isinstance(part, nn.SyncBatchNorm) and part.training for part in parts
    ):
        who = "SyncBatchNorm"
    else:
        return
    raise RuntimeError(
        f"ExactLoss: with {who}, every rank must go back through the model, so training_step "
        "cannot return None or a constant. To leave a batch out, compute its loss and return "
        '{"loss": loss, "sample_size": 0}.'
    )
