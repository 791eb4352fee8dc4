"""Noticing a loader that overwrites a batch while it waits for its turn."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _private
from ..batches.walk import MAX_DEPTH, children_of

# For each array of a batch, its address and, if it may be overwritten, a mark of its contents.
Fingerprint = list[tuple[int, Any]]


class OverwriteWatch:
    """Only memory that two batches share can be overwritten, so only that is read.

    The first batches are read whole, since it is not yet known what they share.
    """

    def __init__(self) -> None:
        self._shared: set[int] | None = None

    def fingerprint(self, batch: Any) -> Fingerprint:
        shared = self._shared
        return [
            (address, _contents(array) if shared is None or address in shared else None)
            for address, array in _arrays_in(batch)
        ]

    def note_sharing(self, waiting: Sequence[Fingerprint]) -> None:
        """Given batches that are all alive, so that equal addresses are the same memory."""
        uses = Counter(address for batch in waiting for address in dict(batch))
        self._shared = (self._shared or set()) | {a for a, count in uses.items() if count > 1}

    def verify(self, batch: Any, fingerprint: Fingerprint) -> None:
        arrays = list(_arrays_in(batch))
        if len(arrays) != len(fingerprint) or any(
            address != old_address or (contents is not None and contents != _contents(array))
            for (address, array), (old_address, contents) in zip(arrays, fingerprint)
        ):
            raise RuntimeError(
                "With accumulate_grad_batches > 1, a step's batches are fetched ahead to count "
                "their labels, so each must have memory of its own. Found a batch that was "
                "overwritten while it waited: have the loader, or on_before_batch_transfer, make "
                "a new batch each time, with a clone of any buffer that it refills."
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


def _contents(array: Tensor | np.ndarray) -> Any:
    if isinstance(array, Tensor):
        if not array.is_cpu:  # reading it would cost a sync
            return None if array.is_inference() else _private.version_of(array)
        dense = array.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        array = dense.as_strided(dense.shape, (1,)).view(torch.uint8).numpy()
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
