"""Heads without labels, and unused parameters: keeping DDP from waiting, and them from moving."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from .. import _private
from .adapter import loops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class _Reach(torch.autograd.Function):
    """Passes a loss through, and makes backward visit tensors without giving them gradients.

    torch's own steps of backward hand on that there is none. One that is written in Python, as
    those with a collective are, runs on zeros.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *tensors: Tensor) -> Tensor:
        ctx.count = len(tensors)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (gradients[0], *[None] * ctx.count)


def reach(loss: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    return _Reach.apply(loss, *tensors) if tensors else loss


def zero_loss(trainer: Trainer) -> Tensor:
    """One whose backward reaches nothing."""
    device = trainer.strategy.root_device
    return torch.zeros((), dtype=torch.float32, device=device, requires_grad=True).clone()


def backward_nodes(loss: Tensor, stops_at: Callable[[Any], bool] | None = None) -> set[Any]:
    """Every step of autograd's way back from `loss`."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if stops_at is None or not stops_at(node):
                waiting += [following for following, _ in node.next_functions]
    return seen


def keep_zero_gradient_zero(mean: Tensor, loss: Tensor) -> None:
    """Backward from a `mean` over nothing divides 0 by 0. What `loss` shares is left alone."""

    def cleaned(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if one is None else one.masked_fill(one.isnan(), 0) for one in gradients)

    for node in backward_nodes(mean) - backward_nodes(loss):
        is_fused = isinstance(node, BackwardCFunction)
        if is_fused or node.name().startswith(("DivBackward", "MulBackward")):
            node.register_hook(cleaned)


class IdleHeads:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._stand_in: nn.Parameter | None = None
        self._parameters: list[nn.Parameter] = []
        self._sparse_weights: list[Tensor] = []
        self._has_reentrant_checkpoint: bool | None = None

    def list_parameters(self) -> None:
        """Call it between steps: within one, half-precision copies may stand in."""
        self._parameters = list(self._module.parameters())
        self._sparse_weights = [
            part.weight
            for part in self._module.modules()
            if isinstance(part, (nn.Embedding, nn.EmbeddingBag)) and part.sparse
        ]

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    def is_wrapped(self) -> bool:
        """DDP and FSDP wait for every parameter, even on a single rank."""
        return self._trainer.world_size > 1 or self._trainer.strategy.model is not self._module

    def averages_gradients(self) -> bool:
        """Whether DDP does so in the running batch's backward."""
        model = self._trainer.strategy.model
        return isinstance(model, DistributedDataParallel) and model.require_backward_grad_sync

    @cached_property
    def sync_batch_norms(self) -> list[nn.Module]:
        """By name, since apex and detectron2 have classes of their own. None on a single rank."""
        return [
            part
            for part in (self._module.modules() if self._trainer.world_size > 1 else ())
            if any("SyncBatchNorm" in cls.__name__ for cls in type(part).__mro__)
        ]

    def require_no_graph_is_needed(self, way_out: str) -> None:
        """For a step whose loss has no way back to the model."""
        if loops.is_sharded(self._trainer):
            who = "FSDP"
        elif loops.has_static_graph(self._trainer):
            who = "static_graph=True"
        elif any(part.training for part in self.sync_batch_norms):
            who = "SyncBatchNorm"
        else:
            return
        raise RuntimeError(
            f"With {who}, every rank must go back through the model, so training_step cannot "
            f"return None or a constant here. To leave a batch out, {way_out}."
        )

    def reach_parameters(self, loss: Tensor) -> Tensor:
        """DDP waits until backward has visited every parameter, though it be never used."""
        if not self.averages_gradients() or loops.has_static_graph(self._trainer):
            return loss
        if self._is_checkpointed_reentrantly(loss):
            return loss  # that visits them in a backward of its own, and DDP refuses a second visit
        for weight in self._sparse_weights:
            if weight.requires_grad:  # DDP fills in a dense gradient that is missing, but no other
                no_rows = torch.zeros(0, dtype=torch.long, device=weight.device)
                loss = loss + nn.functional.embedding(no_rows, weight, sparse=True).sum().to(loss)
        return reach(loss, self.trainable())

    def used_parameters(self) -> np.ndarray:
        """Call it once this rank's gradients are there, and before DDP fills in the others."""
        gradients = [parameter.grad for parameter in self._parameters]
        return np.array([g is not None and _private.has_entries(g) for g in gradients], dtype=float)

    def drop_unused_gradients(self, ranks_using: np.ndarray) -> None:
        """For DDP's zeros, an optimizer would still apply decay and momentum."""
        for position in np.flatnonzero(ranks_using == 0).tolist():
            self._parameters[position].grad = None

    def add_stand_in(self) -> None:
        """GradScaler fails on a step with no gradient at all, so show it one for a moment."""
        if self._trainer.scaler is None or not self._module.automatic_optimization:
            return
        groups = self._trainer.optimizers[0].param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        if all(parameter.grad is None for parameter in parameters):
            self._stand_in = min(parameters, key=torch.numel)
            self._stand_in.grad = torch.zeros_like(self._stand_in)

    def remove_stand_in(self, optimizer: Any) -> None:
        """Once the scaler has looked, and before the optimizer does."""
        if self._stand_in is None:
            return
        scaler: Any = self._trainer.scaler
        # Lightning leaves that to a fused optimizer.
        if _private.is_yet_to_unscale(scaler, optimizer):
            scaler.unscale_(optimizer)
        self._stand_in.grad, self._stand_in = None, None

    def forget_stand_in(self) -> None:
        """No hook removes it while the Tuner has the callbacks away, and none may do so later."""
        self._stand_in = None

    def _is_checkpointed_reentrantly(self, loss: Tensor) -> bool:
        if self._has_reentrant_checkpoint is False:
            return False
        nodes = backward_nodes(loss)
        is_found = any(node.name() == "CheckpointFunctionBackward" for node in nodes)
        # The first graph that holds a parameter tells of the model. A loss of zero has none.
        parameters = set(map(id, self._parameters))
        if is_found or any(id(getattr(node, "variable", None)) in parameters for node in nodes):
            self._has_reentrant_checkpoint = self._has_reentrant_checkpoint or is_found
        return is_found
