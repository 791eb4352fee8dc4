"""Turning the rows' values at one path into one padded tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

# One tensor for each row, or None where a row has no value.
Column = Sequence[Tensor | None]


def as_tensor(value: Any, python_float: torch.dtype) -> Tensor | None:
    """A number, an array or nested lists of them as a tensor. None for anything else.

    Raises:
        ValueError: If nested lists differ in length.
    """
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        # The copy is writable and has no negative strides, as torch requires.
        return torch.from_numpy(np.array(value)) if value.dtype.kind in "biufc" else None
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        is_regular = all(isinstance(v, Tensor) and v.shape == value[0].shape for v in value)
        return torch.stack(list(value)) if is_regular else None
    if not isinstance(first_leaf(value), (int, float, np.number, np.bool_, np.ndarray)):
        return None
    array = np.array(value)
    if array.dtype.kind not in "biufc":
        return None
    tensor = torch.from_numpy(array)
    if not array.size:
        return tensor.bool()  # an empty list has no type, and bool gives way to every other
    return tensor.to(python_float) if tensor.dtype is torch.float64 else tensor


def first_leaf(value: Any) -> Any:
    while isinstance(value, (list, tuple)):
        value = value[0] if value else 0
    return value


def without_none(value: Any, missing: float) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [without_none(item, missing) for item in value]
    return missing if value is None else value


def common_dtype(column: Column) -> torch.dtype:
    dtype, *others = {tensor.dtype for tensor in column if tensor is not None}
    for other in others:
        dtype = torch.promote_types(dtype, other)
    return dtype


def can_hold(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return True
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return float(value).is_integer() and low <= value <= high


def largest_shape(column: Column) -> list[int]:
    """Raises ValueError if the rows differ in their number of dimensions."""
    shapes = {tuple(tensor.shape) for tensor in column if tensor is not None}
    most = max(map(len, shapes))
    # An empty list stands for no entries of any shape.
    if odd := [shape for shape in shapes if len(shape) < most and shape != (0,)]:
        full = next(shape for shape in shapes if len(shape) == most)
        raise ValueError(
            "every row's value must have the same number of dimensions. "
            f"Found shapes {list(odd[0])} and {list(full)}."
        )
    return [max(sizes) for sizes in zip(*(shape for shape in shapes if len(shape) == most))]


def stack(column: Column, shape: Sequence[int], dtype: torch.dtype, fill: float) -> Tensor:
    """`[rows, *shape]`, with each row's values at the start of every dimension."""
    shape = tuple(shape)
    if all(t is not None and t.shape == shape and t.dtype is dtype for t in column):
        return default_collate(list(column))  # in a worker, straight into shared memory
    stacked = torch.full((len(column), *shape), fill, dtype=dtype, device="cpu")
    for row, tensor in enumerate(column):
        if tensor is not None and tensor.numel():
            stacked[row][tuple(map(slice, tensor.shape))] = tensor
    return stacked


def mask_of(column: Column, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    """True where a row has values, along `dims` only."""
    mask = np.zeros((len(column), *(shape[dim] for dim in dims)), dtype=bool)
    for row, tensor in enumerate(column):
        if tensor is not None and tensor.numel():
            place: Any = (row, *(slice(tensor.shape[dim]) for dim in dims))
            mask[place] = True
    return torch.from_numpy(mask)
