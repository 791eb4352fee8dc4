"""Many small host tensors in one copy.

A Python step for each tensor would cost as much as the copy it saves. So tensors that differ only
in their first dimension are joined by one `cat` on the host, and parted by one `split` after.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _private

SMALL_BYTES = 256 * 1024
# Below this size, copying a pinned tensor on the host is cheaper than submitting its own copy.
TINY_BYTES = 32 * 1024
# The most device memory that keeping a smaller tensor can hold on to.
BLOCK_BYTES = 64 * 1024
ALIGNMENT = 16
_MOST_FILLER_BYTES = 256

_PLAIN_DTYPES = frozenset(
    {
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex64, torch.complex128),
    }
)


@dataclass(slots=True)
class _Run:
    """Tensors laid end to end along their first dimension, with filler rows for alignment."""

    row_shape: tuple[int, ...]
    row_bytes: int
    parts: list[Tensor] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    fillers: list[Tensor] = field(default_factory=list)
    offset: int = 0


def send_packed(tensors: Sequence[Tensor], device: torch.device) -> dict[int, Tensor]:
    """Copy those tensors that can be packed. Returns the copies by source's id.

    The bytes land in one buffer, which one kernel then cuts into blocks of a single dtype. Views
    of the buffer itself would keep all of it alive, and `torch.save` refuses storage that is
    viewed as several dtypes.
    """
    alike: dict[torch.dtype, dict[tuple[int, ...], list[tuple[int, list[Tensor]]]]] = {}
    scalars: dict[int, Tensor] = {}
    count = 0
    for (dtype, shape), members in _packable(tensors).items():
        if not shape:
            rows = [scalar.unsqueeze(0) for scalar in members]
            scalars.update(zip(map(id, rows), members))
            members, shape = rows, (1,)
        alike.setdefault(dtype, {}).setdefault(tuple(shape)[1:], []).append((shape[0], members))
        count += len(members)
    if count < 2:
        return {}

    blocks: list[tuple[torch.dtype, list[_Run]]] = []
    sizes: list[int] = []
    for dtype, by_row_shape in alike.items():
        room = 0
        for row_shape, groups in by_row_shape.items():
            for run in _runs(row_shape, dtype.itemsize, groups):
                size = -(-sum(run.lengths) * run.row_bytes // ALIGNMENT) * ALIGNMENT
                if size > room:
                    blocks.append((dtype, []))
                    sizes.append(0)
                run.offset = sizes[-1]
                blocks[-1][1].append(run)
                sizes[-1] += size
                room = BLOCK_BYTES - sizes[-1]

    # A new buffer each time: the pinned allocator reuses one only once its copy has finished.
    is_cuda = device.type == "cuda"
    staging = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    start = 0
    for (dtype, runs), size in zip(blocks, sizes):
        typed = staging.view(dtype)
        for run in runs:
            torch.cat(run.parts, out=_view(typed, run, start))
        start += size

    buffer = staging.to(device, non_blocking=is_cuda)
    pieces = [buffer] if len(sizes) == 1 else _private.clone_all(buffer.split_with_sizes(sizes))
    moved: dict[int, Tensor] = {}
    for (dtype, runs), piece in zip(blocks, pieces):
        typed = piece.view(dtype)
        for run in runs:
            # The "unsafe" split gives each part its own version counter, so that changing one in
            # place does not make autograd distrust the others. They do not overlap, so it is safe.
            parts = _view(typed, run, 0).unsafe_split_with_sizes(run.lengths)
            moved.update(zip(map(id, run.parts), parts))
            for filler in run.fillers:  # about to be freed, and their ids reused
                del moved[id(filler)]
    for row, scalar in scalars.items():
        moved[id(scalar)] = moved.pop(row).squeeze_(0)
    return moved


def _packable(tensors: Sequence[Tensor]) -> dict[tuple[torch.dtype, tuple[int, ...]], list[Tensor]]:
    """The small, dense host tensors outside autograd, by dtype and shape."""
    groups: dict[tuple[torch.dtype, tuple[int, ...]], list[Tensor]] = {}
    for tensor in tensors:
        if (
            type(tensor) is Tensor
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not (tensor.requires_grad or tensor.is_nested)
        ):
            groups.setdefault((tensor.dtype, tensor.shape), []).append(tensor)
    for (dtype, shape), members in list(groups.items()):
        size = members[0].nbytes
        if not 0 < size <= SMALL_BYTES or dtype not in _PLAIN_DTYPES:
            members.clear()
        if size > TINY_BYTES:
            members[:] = [tensor for tensor in members if not tensor.is_pinned()]
        if len(shape) >= 4:  # channels_last must keep its strides
            members[:] = [tensor for tensor in members if tensor.is_contiguous()]
        if not members:
            del groups[dtype, shape]
    return groups


def _runs(
    row_shape: tuple[int, ...], itemsize: int, groups: list[tuple[int, list[Tensor]]]
) -> Iterator[_Run]:
    """Split groups of equally long tensors into runs that each fit a block."""
    row_bytes = math.prod(row_shape) * itemsize
    aligned_rows = ALIGNMENT // math.gcd(ALIGNMENT, row_bytes)
    run, room = _Run(row_shape, row_bytes), BLOCK_BYTES
    for length, members in groups:
        spare = -length % aligned_rows
        pitch = (length + spare) * row_bytes
        stands_alone = spare * row_bytes > _MOST_FILLER_BYTES or pitch > BLOCK_BYTES
        start = 0
        while start < len(members):
            if stands_alone:
                yield _Run(row_shape, row_bytes, [members[start]], [length])
                start += 1
                continue
            if pitch > room:
                yield run
                run, room = _Run(row_shape, row_bytes), BLOCK_BYTES
            taken = members[start : start + room // pitch]
            start, room = start + len(taken), room - len(taken) * pitch
            if spare:
                filler = torch.zeros(spare, *row_shape, dtype=taken[0].dtype, device="cpu")
                run.fillers.append(filler)
                run.parts += [part for tensor in taken for part in (tensor, filler)]
                run.lengths += [length, spare] * len(taken)
            else:
                run.parts += taken
                run.lengths += [length] * len(taken)
    if run.parts:
        yield run


def _view(typed: Tensor, run: _Run, start: int) -> Tensor:
    strides = [1]
    for size in reversed(run.row_shape):
        strides.insert(0, strides[0] * size)
    shape = sum(run.lengths), *run.row_shape
    return typed.as_strided(shape, strides, (start + run.offset) // typed.itemsize)
