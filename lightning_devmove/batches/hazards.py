"""What in a batch would come to harm without a word."""

from __future__ import annotations

from collections.abc import Iterator, ValuesView
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .containers import Container, container_of
from .overflow import stored_values
from .paths import Trail
from .walk import children_of, tensors_in

_SEARCH_DEPTH = 3
# A list of strings or numbers may be long, and its items are alike.
_MOST_SEARCHED = 256


def holds_nan(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() and not tensor.is_meta
    return is_float and bool(stored_values(tensor).isnan().any())


def merged_whole_number(tensor: Tensor, dtype: torch.dtype) -> float | None:
    """Of a tensor of whole numbers, one that `dtype` would make equal to its neighbour."""
    if tensor.is_meta or dtype.itemsize >= tensor.itemsize:
        return None
    values = stored_values(tensor).flatten()
    if not (_are_whole(values[:_MOST_SEARCHED]) and _are_whole(values)):
        return None
    # Large negative numbers are masks, and every float is whole from some size on.
    values = values[(values > 0) & (values < 2 / torch.finfo(values.dtype).eps)]
    changed = values[values.to(dtype).to(values.dtype) != values]
    return changed[0].item() if len(changed) else None


def stuck_tensors(node: Any, depth: int = _SEARCH_DEPTH) -> list[str]:
    """The attributes of an object that the walk does not enter, under which there are tensors."""
    is_plain = isinstance(node, (type, str, bytes, int, float, Tensor))
    if depth == 0 or is_plain or container_of(type(node)):
        return []
    if isinstance(node, ValuesView) or (isinstance(node, np.ndarray) and node.dtype == object):
        items = list(node.flat if isinstance(node, np.ndarray) else node)
        return [f"[{trail.parts[0]}]" for _, trail in tensors_in(items)]
    container = Container(type(node))
    opened, values = container.open(node)
    return [
        f".{getattr(key, 'names', [key])[-1]}"
        for key, value in zip(container.keys(opened), values)
        if _holds_tensors(value, depth - 1)
    ]


def leaves_in(node: Any, trail: Trail) -> Iterator[tuple[Any, Trail]]:
    """The tensors and the objects that are not entered, of a batch that the walk has accepted."""
    if container_of(type(node)) is None:
        yield node, trail
    for key, child in children_of(node)[:_MOST_SEARCHED]:
        yield from leaves_in(child, trail[key])


def _holds_tensors(value: Any, depth: int) -> bool:
    try:
        if tensors_in(value):
            return True
    except ValueError:  # what is not entered may well contain itself
        return False
    children = [child for _, child in children_of(value)[:_MOST_SEARCHED]]
    return any(stuck_tensors(one, depth) for one in (value, *children))


def _are_whole(values: Tensor) -> bool:
    return not values.frac().nan_to_num().any()
