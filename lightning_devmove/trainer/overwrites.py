"""Noticing a loader that overwrites a batch while it waits for its turn."""

from __future__ import annotations

import ctypes
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _private
from ..batches.lookup import visible_children
from ..batches.paths import Parts, show
from ..batches.walk import MAX_DEPTH

_SAMPLE_SIZE = 4096
_CHUNK_BYTES = 1 << 20
_SCALARS = (str, int, float)


class Mark(NamedTuple):
    """Where one of a batch's arrays is, and a checksum of all its values or of a sample."""

    address: int
    is_whole: bool
    checksum: Any


Fingerprint = dict[Parts, Mark]


class OverwriteWatch:
    """Memory that batches are known to share is read whole, and any other only sampled.

    The first step's batches are read whole too, since it is not yet known what they share.
    """

    def __init__(self) -> None:
        self._shared: set[int] | None = None

    def fingerprint(self, batch: Any) -> Fingerprint:
        marks = {}
        for path, address, array in _arrays_in(batch):
            is_whole = self._shared is None or address in self._shared
            marks[path] = Mark(address, is_whole, checksum_of(array, is_whole))
        return marks

    def note_sharing(self, waiting: Sequence[Fingerprint]) -> None:
        """Given batches that are all alive, so that equal addresses are the same memory."""
        uses = Counter(a for marks in waiting for a in {mark.address for mark in marks.values()})
        self._shared = {address for address, count in uses.items() if count > 1}


def require_unchanged(batch: Any, before: Fingerprint) -> None:
    for path, address, array in _arrays_in(batch):
        mark = before.get(path)
        if (
            not mark
            or address != mark.address
            or checksum_of(array, mark.is_whole) != mark.checksum
        ):
            raise RuntimeError(
                "With accumulate_grad_batches > 1, a step's batches are fetched ahead to count "
                f"their labels, so each must have memory of its own. Found that {show(path)} was "
                "overwritten while it waited: have the loader, or on_before_batch_transfer, make a "
                "new batch each time, with a clone of whatever is changed in place."
            )


def is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def _arrays_in(node: Any, path: Parts = ()) -> Iterator[tuple[Parts, int, Any]]:
    """Unlike the transfer's walk, this finds NumPy's arrays and lists of ids too."""
    if isinstance(node, Tensor):
        if is_dense(node):
            yield path, node.data_ptr(), node
    elif isinstance(node, np.ndarray):
        yield path, node.ctypes.data, node
    elif (
        type(node) is list
        and node
        and all(isinstance(end, _SCALARS) for end in (node[0], node[-1]))
    ):
        yield path, id(node), node
    elif len(path) < MAX_DEPTH:  # the transfer refuses what is deeper
        for key, child in _children(node):
            if not isinstance(child, _SCALARS):
                yield from _arrays_in(child, (*path, key))


def _children(node: Any) -> Any:
    if type(node) is dict:
        return node.items()
    if type(node) in (list, tuple):
        return enumerate(node)
    return [(key, child) for key, (_, child) in visible_children(node).items()]


def checksum_of(array: Any, is_whole: bool) -> Any:
    if isinstance(array, list):
        return list(map(id, array)), array[0], array[-1]
    size = array.size if isinstance(array, np.ndarray) else array.numel()
    stride = 1 if is_whole else size // _SAMPLE_SIZE | 1  # odd, to meet more than one column
    if isinstance(array, np.ndarray):
        return zlib.crc32(array.flat[::stride].tobytes())
    if not array.is_cpu:  # reading it would cost a sync
        return None if array.is_inference() else _private.version_of(array)
    values = (array if stride == 1 else array.detach().flatten()[::stride]).contiguous()
    starts = range(0, values.nbytes, _CHUNK_BYTES)
    chunks = ((values.data_ptr() + at, min(_CHUNK_BYTES, values.nbytes - at)) for at in starts)
    return [zlib.crc32(ctypes.string_at(*chunk)) for chunk in chunks]
