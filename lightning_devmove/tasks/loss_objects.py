"""What a `loss=` is made of: torch's own losses, buffers and parameters."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def is_one_of(loss: Any, *kinds: Any) -> bool:
    """Whether it is one of these functions, or an object of exactly one of these classes."""
    while isinstance(loss, partial):
        loss = loss.func
    return any(loss is kind or type(loss) is kind for kind in kinds)


def place_buffers(loss: nn.Module, output: Tensor) -> None:
    """A task is no submodule, so a loss's class weights do not follow the model unaided."""
    wanted = output.device, output.dtype
    if any(b.is_floating_point() and (b.device, b.dtype) != wanted for b in loss.buffers()):
        with torch.inference_mode(False):
            for module in loss.modules():
                for name, buffer in list(module.named_buffers(recurse=False)):
                    if buffer.is_floating_point():
                        setattr(module, name, buffer.to(*wanted))


def stray_parameter(loss: Any, model: nn.Module) -> str | None:
    """The name of a trainable parameter of `loss` that `model` lacks, and so would not train."""
    trainable = [
        (name, parameter)
        for holder in _holders_in(loss)
        for name, parameter in _named_parameters(holder)
        if parameter.requires_grad
    ]
    if not trainable:
        return None
    known = {id(parameter) for parameter in model.parameters()}
    return next((name for name, parameter in trainable if id(parameter) not in known), None)


def _holders_in(loss: Any) -> Iterable[Any]:
    """The loss itself or the object whose method it is, and the arguments of a partial."""
    if isinstance(loss, partial):
        return [*_holders_in(loss.func), *loss.args, *loss.keywords.values()]
    return [getattr(loss, "__self__", loss)]


def _named_parameters(holder: Any) -> Iterable[tuple[str, Tensor]]:
    if isinstance(holder, nn.Module):
        return holder.named_parameters(type(holder).__name__)
    return [("a Parameter", holder)] if isinstance(holder, nn.Parameter) else []
