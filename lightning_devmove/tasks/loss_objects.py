"""What a `loss=` is made of: torch's own losses, buffers and parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def is_one_of(loss: Any, *kinds: Any) -> bool:
    """Whether it is one of these functions, or an object of exactly one of these classes."""
    while isinstance(loss, partial):
        loss = loss.func
    return any(loss is kind or type(loss) is kind for kind in kinds)


def as_wide_as(loss: nn.Module, output: Tensor) -> Callable[..., Tensor]:
    """The loss, ready for an output that is float32 or wider in a model that may not be."""
    _place_beside(loss, output)
    widened = {
        name: parameter.to(output.dtype)
        for name, parameter in loss.named_parameters()
        if parameter.is_floating_point() and parameter.itemsize < output.itemsize
    }
    if not widened:
        return loss
    return lambda *tensors, **extras: torch.func.functional_call(loss, widened, tensors, extras)


def _place_beside(loss: nn.Module, output: Tensor) -> None:
    """A task is no submodule, so a loss's class weights do not follow the model unaided."""
    device, dtype = output.device, output.dtype
    with torch.inference_mode(False):
        for module in loss.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                wanted = device, dtype if buffer.is_floating_point() else buffer.dtype
                if (buffer.device, buffer.dtype) != wanted:
                    setattr(module, name, buffer.to(*wanted))
        if any(p.device != device and not p.requires_grad for p in loss.parameters()):
            loss.to(device)


def stray_parameter(holders: Iterable[Any], model: nn.Module) -> str | None:
    """The name of a trainable parameter within `holders` that `model` lacks."""
    trainable = [
        (name, parameter)
        for holder in holders
        for name, parameter in _named_parameters(holder)
        if parameter.requires_grad
    ]
    if not trainable:
        return None
    known = {id(parameter) for parameter in model.parameters()}
    return next((name for name, parameter in trainable if id(parameter) not in known), None)


def held_by(loss: Any) -> list[Any]:
    """A loss, or the object whose method it is, and what a partial or a function refers to."""
    if isinstance(loss, partial):
        return [*held_by(loss.func), *loss.args, *loss.keywords.values()]
    if not inspect.isfunction(loss):
        return [getattr(loss, "__self__", loss)]
    outside = inspect.getclosurevars(loss)
    return [*outside.nonlocals.values(), *outside.globals.values()]


def _named_parameters(holder: Any) -> Iterable[tuple[str, Tensor]]:
    if isinstance(holder, nn.Module):
        return holder.named_parameters(type(holder).__name__)
    return [("a Parameter", holder)] if isinstance(holder, nn.Parameter) else []
