"""Noticing a loader that overwrites a batch while it waits for its turn."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _private
from ..batches.walk import MAX_DEPTH, children_of

# A refill changes an array throughout, so this many of its values, evenly spread, will show it.
_SAMPLE_SIZE = 4096

Fingerprint = list[tuple[int, Any]]


def fingerprint(batch: Any) -> Fingerprint:
    """The address of each of the batch's arrays, and a sample of its contents."""
    return [(address, _sample(array)) for address, array in _arrays_in(batch)]


def require_unchanged(batch: Any, before: Fingerprint) -> None:
    if fingerprint(batch) != before:
        raise RuntimeError(
            "With accumulate_grad_batches > 1, a step's batches are fetched ahead to count their "
            "labels, so each must have memory of its own. Found a batch that was overwritten while "
            "it waited: have the loader, or on_before_batch_transfer, make a new batch each time, "
            "with a clone of any buffer that it refills."
        )


def _arrays_in(node: Any, depth: int = 0) -> Iterator[tuple[int, Any]]:
    """Unlike the transfer's walk, this finds NumPy's arrays too."""
    if isinstance(node, Tensor):
        if type(node) is Tensor and node.layout is torch.strided and not node.is_nested:
            yield node.data_ptr(), node
    elif isinstance(node, np.ndarray):
        if not node.dtype.hasobject:
            yield node.ctypes.data, node
    elif depth < MAX_DEPTH:  # the transfer refuses what is deeper
        if type(node) is dict:
            children = list(node.values())
        elif type(node) in (list, tuple):
            is_text = bool(node) and isinstance(node[0], str) and isinstance(node[-1], str)
            children = [] if is_text else node
        else:
            children = [child for _, child in children_of(node)]
        for child in children:
            if not isinstance(child, (str, int, float)):
                yield from _arrays_in(child, depth + 1)


def _sample(array: Tensor | np.ndarray) -> Any:
    if isinstance(array, np.ndarray):
        return array.flat[:: _stride(array.size)].tobytes()
    if not array.is_cpu:  # reading it would cost a sync
        return None if array.is_inference() else _private.version_of(array)
    if array.numel() > _SAMPLE_SIZE:
        array = array.detach().flatten()[:: _stride(array.numel())]
    array = array.contiguous()
    return ctypes.string_at(array.data_ptr(), array.nbytes)


def _stride(size: int) -> int:
    return size // _SAMPLE_SIZE | 1  # odd, so as not to meet the same column of every row
