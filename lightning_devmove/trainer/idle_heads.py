"""Heads without labels: keeping DDP from waiting for them, and the optimizer from moving them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _private
from .ranks import Ranks

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class _Reach(torch.autograd.Function):
    """Passes a loss through, and makes backward visit parameters without giving them gradients."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (gradients[0], *[None] * ctx.count)


def backward_nodes(loss: Tensor) -> set[Any]:
    """Every step of autograd's way back from `loss`."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def keep_zero_gradient_zero(mean: Tensor, loss: Tensor) -> None:
    """Backward from a `mean` over nothing divides 0 by 0. What `loss` shares is left alone."""

    def cleaned(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if one is None else one.masked_fill(one.isnan(), 0) for one in gradients)

    for node in backward_nodes(mean) - backward_nodes(loss):
        if node.name().startswith(("DivBackward", "MulBackward")):
            node.register_hook(cleaned)


class IdleHeads:
    def __init__(self, trainer: Trainer, ranks: Ranks, is_sharded: bool) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._ranks, self._is_sharded = ranks, is_sharded
        self._watched: tuple[list[nn.Parameter], np.ndarray, list[Any]] | None = None
        self._stand_in: nn.Parameter | None = None
        self._parameters: list[nn.Parameter] = []

    def list_parameters(self) -> None:
        """Call it before the first step: within one, half-precision copies may stand in."""
        self._parameters = self._parameters or list(self._module.parameters())

    def is_wrapped(self) -> bool:
        """DDP and FSDP wait for every parameter, even on a single rank."""
        return self._ranks.count > 1 or self._trainer.strategy.model is not self._module

    def reach_all(self, loss: Tensor) -> Tensor:
        """DDP waits until backward has visited every parameter."""
        return _Reach.apply(loss, *self.trainable())

    def watch_backward(self) -> None:
        if self._is_sharded or not self.is_wrapped():
            return
        parameters = self.trainable()
        is_used = np.array([parameter.grad is not None for parameter in parameters], dtype=np.int32)

        def note(position: int, gradient: Tensor | None) -> None:
            is_used[position] |= gradient is not None

        unused = np.flatnonzero(is_used == 0).tolist()
        hooks = [parameters[position].register_hook(partial(note, position)) for position in unused]
        self._watched = parameters, is_used, hooks

    def drop_unused_gradients(self) -> None:
        """DDP fills in zeros, for which an optimizer would still apply decay and momentum."""
        if self._watched is None:
            return
        (parameters, is_used, hooks), self._watched = self._watched, None
        for hook in hooks:
            hook.remove()
        for position in np.flatnonzero(self._ranks.sum(is_used) == 0).tolist():
            parameters[position].grad = None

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
        if _private.is_yet_to_unscale(
            scaler, optimizer
        ):  # Lightning leaves it to a fused optimizer
            scaler.unscale_(optimizer)
        self._stand_in.grad, self._stand_in = None, None

    def forget_stand_in(self) -> None:
        """No hook removes it while the Tuner has the callbacks away, and none may do so later."""
        self._stand_in = None

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._parameters if parameter.requires_grad]
