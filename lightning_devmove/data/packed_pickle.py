"""Pickling a batch for another process, with its small tensors as bytes.

torch gives each tensor a shared-memory file of its own. Handing one over takes a connection
between the processes and leaves a file descriptor open, which costs more than copying a small one.
"""

from __future__ import annotations

import ctypes
import io
import pickle
from collections.abc import Iterator
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage

# Above this size, a trip through the pipe costs more than a file of its own.
MOST_PIPED_BYTES = 256 * 1024

# A tensor's number, its block and offset in that, its bytes, dtype, shape and strides.
_Layout = tuple[int, int, int, int, torch.dtype, tuple[int, ...], tuple[int, ...]]


class PackedBatch:
    """Unpickles as the batch that it was given, so the receiver never sees a wrapper."""

    def __init__(self, batch: Any) -> None:
        # Here, an error reaches the loader's user. In the queue's thread it would hang the loader.
        stream = io.BytesIO()
        pickler = _StructurePickler(stream)
        pickler.dump(batch)
        self._structure, self._tensors = stream.getvalue(), pickler.tensors

    def __reduce__(self) -> tuple[Any, ...]:
        # Memory is read only now, in the queue's thread, since that thread also moves it to files.
        blocks: list[bytes] = []
        layouts: list[_Layout] = []
        shared: dict[int, Tensor] = {}
        for start, stop, members in _overlapping(self._tensors):
            if stop - start > MOST_PIPED_BYTES:
                shared |= {number: self._tensors[number] for _, _, number in members}
                continue
            for address, size, number in members:
                tensor = self._tensors[number]
                form = tensor.dtype, tuple(tensor.shape), tensor.stride()
                layouts.append((number, len(blocks), address - start, size, *form))
            blocks.append(ctypes.string_at(start, stop - start))
        return _unpack, (self._structure, blocks, layouts, shared)


class _StructurePickler(ForkingPickler):
    """Writes a number in place of each host tensor, and collects the tensors."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and _is_plain(value):
            self.tensors.append(value.resolve_conj().resolve_neg())  # flags that bytes lack
            return _tensor_numbered, (len(self.tensors) - 1,)
        # torch takes any other tensor apart itself, down to its storage.
        if type(value) is UntypedStorage and value.device.type == "cpu":
            as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value)
            return _storage_of, (as_bytes,)
        return NotImplemented


class _StructureUnpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, tensors: dict[int, Tensor]) -> None:
        super().__init__(io.BytesIO(structure))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == _tensor_numbered.__name__:
            return self._tensors.__getitem__
        return super().find_class(module, name)


def _tensor_numbered(number: int) -> Tensor:
    """Only a name in the pickle: `_StructureUnpickler` puts its own look-up in its place."""
    raise pickle.UnpicklingError("A packed batch's structure cannot be read without its tensors.")


def _storage_of(tensor: Tensor) -> UntypedStorage:
    return tensor.untyped_storage()


def _is_plain(tensor: Tensor) -> bool:
    """Whether its values, dtype, shape and strides are all that there is to it."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


def _overlapping(tensors: list[Tensor]) -> Iterator[tuple[int, int, list[tuple[int, int, int]]]]:
    """Ranges of memory, each with the address, bytes and number of the tensors that share it.

    Such tensors must still share memory on arrival. And a small view of a large data set takes
    only its own range along.
    """
    members: list[tuple[int, int, int]] = []
    start = stop = 0
    for member in sorted(zip(map(Tensor.data_ptr, tensors), map(_span, tensors), count())):
        address, size, _ = member
        if address < stop:
            members.append(member)
            stop = max(stop, address + size)
            continue
        if members:
            yield start, stop, members
        start, stop, members = address, address + size, [member]
    if members:
        yield start, stop, members


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first entry to the end of its last."""
    if tensor.is_contiguous():  # which every empty tensor is
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize


def _unpack(
    structure: bytes, blocks: list[bytes], layouts: list[_Layout], shared: dict[int, Tensor]
) -> Any:
    tensors, writable = dict(shared), list(map(bytearray, blocks))
    for number, block, offset, size, dtype, shape, strides in layouts:
        if size:
            entries = size // dtype.itemsize
            tensor = torch.frombuffer(writable[block], dtype=dtype, count=entries, offset=offset)
        else:
            tensor = torch.empty(0, dtype=dtype, device="cpu")
        is_as_made = strides == (1,)
        # In place, since autograd restricts what may be done with a view.
        tensors[number] = tensor if is_as_made else tensor.as_strided_(shape, strides)
    return _StructureUnpickler(structure, tensors).load()
