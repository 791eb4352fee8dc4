"""Many small host tensors in one copy.

A Python step for each tensor would cost as much as the copy it saves. So tensors that differ only
in their first dimension are joined by one `cat` on the host, and parted by one `split` and
one batched clone on the device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _private

# Packing has a fixed cost, which fewer tensors than this do not earn back.
FEWEST_PACKED = 20
SMALL_BYTES = 256 * 1024
# Below this size, copying a pinned tensor on the host is cheaper than submitting its own copy.
TINY_BYTES = 32 * 1024

_PLAIN_DTYPES = frozenset(
    {
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex64, torch.complex128),
    }
)
_WIDEST_ITEM_BYTES = 16


class _Run(NamedTuple):
    """Tensors of one dtype, laid end to end along their first dimension."""

    tensors: list[Tensor]
    lengths: list[int] | None  # None for scalars
    shape: tuple[int, ...]
    offset: int  # in entries

    def view_in(self, buffer: Tensor) -> Tensor:
        strides = [1]
        for size in self.shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return buffer.as_strided(self.shape, strides, self.offset)


def send_packed(tensors: Sequence[Tensor], device: torch.device) -> dict[int, Tensor]:
    """Copy the tensors that can be packed, if there are enough. Returns the copies by source's id.

    The bytes land in one buffer, from which one kernel for each dtype fills tensors that have
    storage of their own. Views of the buffer would keep all of it alive, and `resize_` on one
    would run into its neighbours.
    """
    groups = _packable(tensors)
    if sum(map(len, groups.values())) < FEWEST_PACKED:
        return {}
    runs_by_dtype, size = _lay_out(groups)

    # A new buffer each time: the pinned allocator reuses one only once its copy has finished.
    is_cuda = device.type == "cuda"
    staging = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    for dtype, runs in runs_by_dtype.items():
        typed = staging.view(dtype)
        for run in runs:
            join = torch.stack if run.lengths is None else torch.cat
            join(run.tensors, out=run.view_in(typed))
    arrived = staging.to(device, non_blocking=is_cuda)

    moved: dict[int, Tensor] = {}
    for dtype, runs in runs_by_dtype.items():
        typed = arrived.view(dtype)
        sources: list[Tensor] = []
        parts: list[Tensor] = []
        for run in runs:
            whole = run.view_in(typed)
            sources += run.tensors
            # "Unsafe" only spares autograd's book-keeping, and these parts are never written to.
            parts += (
                whole.unbind()
                if run.lengths is None
                else whole.unsafe_split_with_sizes(run.lengths)
            )
        moved.update(zip(map(id, sources), _private.clone_all(parts)))
    return moved


def _packable(tensors: Sequence[Tensor]) -> dict[tuple[torch.dtype, torch.Size], list[Tensor]]:
    """The small, dense host tensors outside autograd, by dtype and shape."""
    groups: dict[tuple[torch.dtype, torch.Size], list[Tensor]] = {}
    for tensor in tensors:
        if (
            type(tensor) is Tensor
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not (tensor.requires_grad or tensor.is_nested)
            and tensor.is_contiguous()  # any other must keep its strides
        ):
            groups.setdefault((tensor.dtype, tensor.shape), []).append(tensor)
    packable = {}
    for (dtype, shape), members in groups.items():
        size = members[0].nbytes
        if TINY_BYTES < size <= SMALL_BYTES:
            members = [tensor for tensor in members if not tensor.is_pinned()]
        if members and 0 < size <= SMALL_BYTES and dtype in _PLAIN_DTYPES:
            packable[dtype, shape] = members
    return packable


def _lay_out(
    groups: dict[tuple[torch.dtype, torch.Size], list[Tensor]],
) -> tuple[dict[torch.dtype, list[_Run]], int]:
    """Each dtype's runs, and the bytes of the buffer that holds them all."""
    joined: dict[tuple[torch.dtype, tuple[int, ...] | None], tuple[list[Tensor], list[int]]] = {}
    for (dtype, shape), members in groups.items():
        row_shape = tuple(shape)[1:] if shape else None
        tensors, lengths = joined.setdefault((dtype, row_shape), ([], []))
        tensors += members
        lengths += [shape[0] if shape else 1] * len(members)
    runs: dict[torch.dtype, list[_Run]] = {}
    size = 0
    for (dtype, row_shape), (tensors, lengths) in joined.items():
        rows, offset = sum(lengths), size // dtype.itemsize
        if row_shape is None:
            run = _Run(tensors, None, (rows,), offset)
        else:
            run = _Run(tensors, lengths, (rows, *row_shape), offset)
        runs.setdefault(dtype, []).append(run)
        size += tensors[0].nbytes // lengths[0] * rows
        size += -size % _WIDEST_ITEM_BYTES
    return runs, size
