"""Noticing a loader that overwrites a batch while it waits for its turn."""

from __future__ import annotations

import ctypes
import zlib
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
_ALWAYS_WHOLE_BYTES = 1 << 17
_CHUNK_BYTES = 1 << 20
_SCALARS = (str, int, float)


class Mark(NamedTuple):
    """What one of a batch's arrays was like when the batch began to wait.

    Attributes:
        span: The host addresses from its first byte to its last.
        is_whole: Whether the checksum is of all its values, and not of a sample.
        version: A tensor's count of torch's writes to it, or to another view of its memory.
    """

    span: range
    is_whole: bool
    checksum: Any
    version: object


Fingerprint = dict[Parts, Mark]


class OverwriteWatch:
    """Reads an array whole if it is small, or if its path is new or has had memory in other use.

    Any other is sampled. Should that prove to be in other use too, it must be clear without its
    old values that nothing wrote to it.
    """

    def __init__(self) -> None:
        self._known: set[Parts] = set()
        self._reused: set[Parts] = set()
        self._overlapping: set[range] = set()

    def fingerprint(self, batch: Any) -> Fingerprint:
        marks = {}
        for path, array in _arrays_in(batch):
            is_small = isinstance(array, list) or array.nbytes <= _ALWAYS_WHOLE_BYTES
            is_whole = is_small or path in self._reused or path not in self._known
            checksum = checksum_of(array, is_whole)
            marks[path] = Mark(_span_of(array), is_whole, checksum, _version_of(array))
        return marks

    def note_sharing(self, waiting: Sequence[Fingerprint]) -> None:
        """Given batches that are all alive, so that equal addresses are the same memory."""
        spans = sorted(
            (mark.span.start, number, mark.span.stop)
            for number, marks in enumerate(waiting)
            for mark in marks.values()
            if mark.span
        )
        self._overlapping = set()
        reaching: list[tuple[range, int]] = []
        for start, number, stop in spans:
            span = range(start, stop)
            reaching = [(other, owner) for other, owner in reaching if other.stop > start]
            if others := [other for other, owner in reaching if owner != number]:
                self._overlapping.update(others, [span])
            reaching.append((span, number))
        for marks in waiting:
            self._known.update(marks)
            self._reused.update(p for p, mark in marks.items() if mark.span in self._overlapping)

    def require_unchanged(self, batch: Any, before: Fingerprint) -> None:
        for path, array in _arrays_in(batch):
            mark = before.get(path)
            if (
                not mark
                or _span_of(array) != mark.span
                or checksum_of(array, mark.is_whole) != mark.checksum
            ):
                raise _overwritten(path, "was overwritten while it waited")
            if mark.is_whole or not mark.span:
                continue
            is_shared = mark.span in self._overlapping
            if _version_of(array) != mark.version:
                self._reused.add(path)
                # Otherwise the write may have gone to another slice of one tensor.
                if is_shared or len(mark.span) == array.untyped_storage().nbytes():
                    raise _overwritten(path, "was overwritten while it waited")
            elif is_shared and _hides_writes(array):
                raise _overwritten(
                    path,
                    "may have been overwritten while it waited, since another batch has the same "
                    "memory, to which NumPy or a worker can write",
                )


def _overwritten(path: Parts, finding: str) -> RuntimeError:
    return RuntimeError(
        "With accumulate_grad_batches > 1, a step's batches are fetched ahead to count their "
        f"labels, so each must have memory of its own. Found that {show(path)} {finding}: have the "
        "loader, or on_before_batch_transfer, make a new batch each time, with a clone of whatever "
        "is changed in place."
    )


def _span_of(array: Any) -> range:
    if isinstance(array, np.ndarray) and array.size:
        reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
        start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
        return range(start, start + sum(map(abs, reaches)) + array.itemsize)
    if not isinstance(array, Tensor) or not array.is_cpu or not array.numel():
        return range(0)
    start = array.data_ptr()
    if array.is_contiguous():
        return range(start, start + array.nbytes)
    reach = sum((size - 1) * stride for size, stride in zip(array.shape, array.stride()))
    return range(start, start + (reach + 1) * array.element_size())


def _version_of(array: Any) -> object:
    has_version = isinstance(array, Tensor) and not array.is_inference()
    return _private.version_of(array) if has_version else None


def _hides_writes(array: Tensor | np.ndarray) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable or (array.base is not None and _is_writable(array.base))
    # torch pins the size of a storage that it shares with NumPy.
    return array.is_inference() or array.is_shared() or not array.untyped_storage().resizable()


def _is_writable(base: Any) -> bool:
    if isinstance(base, (Tensor, np.ndarray)):
        return isinstance(base, Tensor) or _hides_writes(base)
    try:
        return not memoryview(base).readonly
    except TypeError:
        return True


def is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def _arrays_in(node: Any, path: Parts = ()) -> Iterator[tuple[Parts, Any]]:
    """Unlike the transfer's walk, this finds NumPy's arrays and lists of ids too."""
    if isinstance(node, Tensor):
        if is_dense(node):
            yield path, node
    elif isinstance(node, np.ndarray) or (
        type(node) is list
        and node
        and all(isinstance(end, _SCALARS) for end in (node[0], node[-1]))
    ):
        yield path, node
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
        return array.data_ptr(), _version_of(array)
    if stride == 1:
        values = array.contiguous()
    elif array.is_contiguous():
        values = array.detach().view(-1)[::stride].contiguous()
    else:  # flattening would copy it all
        values = array.detach().take(torch.arange(0, size, stride, device="cpu"))
    starts = range(0, values.nbytes, _CHUNK_BYTES)
    chunks = ((values.data_ptr() + at, min(_CHUNK_BYTES, values.nbytes - at)) for at in starts)
    return [zlib.crc32(ctypes.string_at(*chunk)) for chunk in chunks]
