"""Finite values that float16 cannot hold."""

from __future__ import annotations

import torch
from torch import Tensor

LARGEST = torch.finfo(torch.float16).max
_ROUNDS_TO_INFINITY = 65520.0


def overflowing_value(tensor: Tensor, cast: Tensor | None = None) -> float | None:
    """A finite value of `tensor` that would become infinite in float16, if there is one.

    Its `cast` to float16, if that is on the host, is half as much to read.
    """
    if tensor.is_meta:
        return None
    values = stored_values(cast if cast is not None and cast.is_cpu else tensor)
    if values.numel() == 0:
        return None
    low, high = torch.aminmax(values)
    if low.item() > -_ROUNDS_TO_INFINITY and high.item() < _ROUNDS_TO_INFINITY:
        return None
    # NaN and true infinities also end up here, and are not overflows.
    worst = stored_values(tensor).nan_to_num(0.0, 0.0, 0.0).abs_().max().item()
    return worst if worst >= _ROUNDS_TO_INFINITY else None


def saturate(tensor: Tensor) -> Tensor:
    """Clamp finite values to float16's range. Infinities, as in attention masks, stay."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        return torch.where(tensor.isinf(), tensor, tensor.clamp(-LARGEST, LARGEST))
    clamped = (tensor.coalesce() if tensor.is_sparse else tensor).clone()
    values = stored_values(clamped)
    values.copy_(saturate(values))
    return clamped


def stored_values(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    if tensor.is_nested or tensor.layout is not torch.strided:
        return tensor.values()
    if tensor.itemsize == 1:  # float8 has no comparisons of its own
        return tensor.float()
    if not tensor.is_contiguous():  # aminmax would copy a permuted tensor before reading it
        return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor
