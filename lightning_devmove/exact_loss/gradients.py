"""Rescaling the gradients held so far, and keeping a batch of count 0 out of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import _private
from ..batches.streams import HostCopy
from ..trainer.idle_heads import backward_nodes
from .totals import Number


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Each once, though an optimizer only warns of a parameter that a group has twice."""
    return list({id(p): p for group in optimizer.param_groups for p in group["params"]}.values())


@torch.no_grad()
def rescale(parameters: Iterable[Tensor], factor: Number) -> None:
    """In place, since DDP's buckets and FSDP's flat gradients may share their memory."""
    alike: dict[tuple[torch.device, torch.dtype, type], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            alike[gradient.device, gradient.dtype, type(gradient)].append(gradient)
    for (device, dtype, _), gradients in alike.items():
        own = factor.to(device, dtype) if isinstance(factor, Tensor) else factor
        if device.type == "cpu" and dtype.itemsize >= 4 and not isinstance(own, Tensor):
            own = torch.scalar_tensor(own, dtype=dtype, device=device)  # or each would make its own
        _private.multiply_all(gradients, own)


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors in which a backward from `loss` ends."""
    return [node.variable for node in backward_nodes(loss) if hasattr(node, "variable")]


def custom_nodes_of(loss: Tensor) -> list[Any]:
    """The steps of its backward that are written in Python, as those with a collective are."""
    return [node for node in backward_nodes(loss) if isinstance(node, BackwardCFunction)]


class EmptyBatchGuard:
    """Zeroes what one backward brings to each parameter, if the batch's count is 0.

    Weighing the loss by 0 would not do: its backward may divide by the count, and 0 * inf is NaN.
    Nor can the gradients be mended afterwards, when DDP has sent them and earlier ones are lost.
    What reaches the nodes in `collectives` is zeroed too, or they would send NaN to other ranks.
    """

    def __init__(
        self, count: Number, leaves: Callable[[], Iterable[Tensor]], collectives: list[Any]
    ) -> None:
        self._count, self._leaves, self._collectives = count, leaves, collectives
        self._copy = HostCopy(count) if isinstance(count, Tensor) and count.is_cuda else None
        self._is_counted: Tensor | None = None
        self._hooks: list[Any] = []

    def start(self) -> None:
        """Call it as backward begins."""
        # Hooks cost time only where the device waits for the host, and there the count has arrived.
        if self._hooks or (self._copy and self._copy.has_arrived() and self._copy.value()):
            return
        if isinstance(self._count, Tensor):
            self._is_counted = self._count != 0
        leaves = {id(leaf): leaf for leaf in self._leaves() if leaf.requires_grad}
        self._hooks = [leaf.register_hook(self._filter) for leaf in leaves.values()]
        for node in self._collectives:
            self._hooks.append(node.register_prehook(lambda given: tuple(map(self._filter, given))))

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _filter(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if gradient.is_sparse:
            return _private.map_sparse_values(gradient, self._keep_or_zero)
        return self._keep_or_zero(gradient)

    def _keep_or_zero(self, values: Tensor) -> Tensor:
        if self._is_counted is None:
            return torch.zeros_like(values)
        return torch.where(self._is_counted.to(values.device), values, 0)
