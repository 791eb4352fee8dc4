"""Calling a user's loss so that each column is a task of its own.

A loss may look across its entries, as Cox's does, so it gets one call for each column. But a call
for each of hundreds is slow, so one call is tried first, and stands if every operation in it
keeps the entries apart.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .labels import Labels, order_by_column
from .task import Task
from .tensors import at_least_float32, operation_name, to_device

_ELEMENTWISE = frozenset(
    """
    add radd sub rsub subtract mul rmul multiply div rdiv divide truediv rtruediv pow rpow neg
    abs square sqrt rsqrt reciprocal sign exp expm1 log log1p log2 log10 lgamma erf sin cos tanh
    cosh xlogy logaddexp sigmoid log_sigmoid softplus relu clamp clamp_min clamp_max clip maximum
    minimum where masked_fill lerp nan_to_num round eq ne lt le gt ge and or invert logical_not
    to type_as float double long bool detach clone contiguous ones_like zeros_like full_like
    mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss cross_entropy
    binary_cross_entropy binary_cross_entropy_with_logits
    """.split()  # noqa: SIM905
)
_READ_NO_ENTRIES = frozenset({"dtype", "device", "ndim", "dim", "is_floating_point"})


def call_loss(
    labels: Labels, extras: Mapping[str, Any], function: Callable[..., Any], *tensors: Tensor
) -> Tensor:
    """The loss at each entry, given each entry's output and label."""
    task = labels.task
    if not task._has_built_in_loss and tensors[0].shape[1:] == (1,) and tensors[1].ndim == 1:
        function = partial(_without_broadcast, task, function)
    if len(labels.found) == 1 or task._has_built_in_loss:
        return _one_for_each(task, function(*tensors, **extras), labels.entry_count)
    if not task._loss_pools_entries:
        # Copies, since a trial that is broken off may have edited them in place.
        arguments = [tensor.clone() for tensor in tensors]
        keywords = {keyword: tensor.clone() for keyword, tensor in extras.items()}
        try:
            with _OnlyElementwise([*arguments, *keywords.values()]) as watch:
                losses = function(*arguments, **keywords)
            if watch.has_seen(losses):
                return _one_for_each(task, losses, labels.entry_count)
        except _MayPool:
            pass
        task._loss_pools_entries = True
    return _by_column(labels, extras, function, tensors)


def _by_column(
    labels: Labels,
    extras: Mapping[str, Tensor],
    function: Callable[..., Any],
    tensors: tuple[Tensor, ...],
) -> Tensor:
    order, sizes = order_by_column(labels.columns())
    sizes = [size for size in sizes if size]

    def split(tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.index_select(0, to_device(order, tensor.device)).split(sizes)

    arguments = [split(tensor) for tensor in tensors]
    keywords = {keyword: split(tensor) for keyword, tensor in extras.items()}
    losses = []
    for n, size in enumerate(sizes):
        found = function(*(a[n] for a in arguments), **{k: v[n] for k, v in keywords.items()})
        losses.append(_one_for_each(labels.task, found, size))
    joined = torch.cat(losses)
    return joined.index_select(0, to_device(np.argsort(order), joined.device))


def _without_broadcast(
    task: Task, function: Callable[..., Any], *tensors: Tensor, **extras: Any
) -> Any:
    """Arithmetic on an output `[n, 1]` and a label `[n]` pairs every output with every label."""
    losses = function(*tensors, **extras)
    if isinstance(losses, Tensor) and losses.ndim == 2 and losses.size(0) == losses.size(1) > 1:
        raise task.error(
            f"the loss got an output of shape [n, 1] and a label of shape [n], and returned "
            f"{list(losses.shape)}, so it has broadcast one against the other. Squeeze the output."
        )
    return losses


def _one_for_each(task: Task, losses: Any, count: int) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape[:1] != (count,):
        found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
        entries = "rows" if task._is_by_row else "labels"
        raise task.error(
            f"the loss must be unreduced, one value for each of the {count} {entries} "
            f"(reduction='none'). Found {found}."
        )
    losses = at_least_float32(losses)
    return losses.flatten(1).sum(1) if losses.ndim > 1 else losses


class _MayPool(BaseException):
    """Not an Exception, which the user's loss might catch."""


class _OnlyElementwise(TorchFunctionMode):
    """Raises at the first operation through which one entry might affect another."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._count = len(inputs[0])
        self._by_entry = {id(tensor): tensor for tensor in inputs}

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._by_entry

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func).strip("_")
        given = [*args, *kwargs.values()]
        given += [item for value in given if isinstance(value, (list, tuple)) for item in value]
        if name in _READ_NO_ENTRIES or not any(map(self.has_seen, given)):
            return func(*args, **kwargs)
        others = [
            value for value in given if isinstance(value, Tensor) and not self.has_seen(value)
        ]
        if name not in _ELEMENTWISE or any(other.numel() != 1 for other in others):
            raise _MayPool
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.shape[:1] != (self._count,):
            raise _MayPool
        self._by_entry[id(result)] = result
        return result
