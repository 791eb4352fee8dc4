"""Keeping rounded inputs from the functions of `slices` and `where`.

Those run on the host batch, before any cast. If a step then passes other labels, its rows may be
others too, and they must run again on the step's batch, whose inputs may be in half precision.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..batches.paths import Parts, show
from ..batches.walk import apply_to_sample, tensors_in
from .tensors import operation_name

_READ_NO_VALUES = frozenset({"shape", "device", "dtype", "ndim", "size", "dim", "numel", "__len__"})


class RoundedInput(Exception):
    pass


class Rounding:
    """Which tensors of a host batch its transfer has narrowed, and to what."""

    def __init__(self, host_batch: Any, arrived_batch: Any) -> None:
        self.originals = {trail.parts: tensor for tensor, trail in tensors_in(host_batch)}
        self.narrowed: dict[Parts, Tensor] = {
            trail.parts: tensor
            for tensor, trail in tensors_in(arrived_batch)
            if tensor.itemsize < self.originals.get(trail.parts, tensor).itemsize
        }


class Unrounded(TorchFunctionMode):
    """Within it, reading a narrowed input of `batch` gives its original, or raises."""

    def __init__(self, rounding: Rounding, batch: Any) -> None:
        super().__init__()
        self._rounding, self._tensors = rounding, tensors_in(batch)
        self._paths = {id(tensor): trail.parts for tensor, trail in self._tensors}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation_name(func) not in _READ_NO_VALUES:
            args, kwargs = apply_to_sample(self._exact, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _exact(self, tensor: Tensor) -> Tensor:
        path, rounding = self._paths.get(id(tensor)), self._rounding
        if path is None or not tensor.is_floating_point():
            return tensor
        if path not in rounding.narrowed:
            if path in rounding.originals or tensor.itemsize > 2 or not rounding.narrowed:
                return tensor
        else:
            original, narrowed = rounding.originals[path], rounding.narrowed[path]
            rounded = original.to(narrowed.dtype)
            # Equal values alone would not do: rows that round alike may have been swapped.
            if (tensor is narrowed or self._has_the_same_rows) and _are_equal(tensor, rounded):
                return original.to(tensor.device)
            if _are_equal(original, rounded):
                return tensor
        raise RoundedInput(
            f"must run again, since the labels have changed after the transfer, but {show(path)} "
            "has been rounded to half precision and changed too. List what the function reads in "
            "keep_dtype, or make the changes in on_before_batch_transfer."
        )

    @cached_property
    def _has_the_same_rows(self) -> bool:
        originals, narrowed = self._rounding.originals, self._rounding.narrowed
        return all(
            _are_equal(tensor, originals[path].to(narrowed.get(path, originals[path]).dtype))
            for tensor, trail in self._tensors
            if (path := trail.parts) in originals
        )


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.cpu().to_dense(), second.cpu().to_dense()
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
