"""Many small host tensors in one copy."""

from __future__ import annotations

from ctypes import memmove

import torch
from torch import Tensor

from .. import _private

SMALL_BYTES = 256 * 1024
# Below this size, copying a pinned tensor on the host is cheaper than submitting its own copy.
TINY_BYTES = 32 * 1024
# The most device memory that keeping a smaller tensor can hold on to.
BLOCK_BYTES = 64 * 1024
ALIGNMENT = 16

_PLAIN_DTYPES = frozenset(
    {
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    }
)


def is_packable(tensor: Tensor) -> bool:
    """Whether `tensor` is small, on the host, and nothing more than its bytes."""
    if not _private.is_plain_host_tensor(tensor) or tensor.dtype not in _PLAIN_DTYPES:
        return False
    size = tensor.nbytes
    if not 0 < size <= SMALL_BYTES or (size > TINY_BYTES and tensor.is_pinned()):
        return False
    return tensor.is_contiguous() or tensor.ndim < 4  # channels_last must keep its strides


def send_packed(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Copy packable tensors to `device` in one transfer.

    The bytes land in one buffer, which one kernel then cuts into blocks of a single dtype. Views
    of the buffer itself would keep all of it alive, and `torch.save` refuses storage that is
    viewed as several dtypes.
    """
    alike: dict[torch.dtype, dict[torch.Size, list[int]]] = {}
    for position, tensor in enumerate(tensors):
        alike.setdefault(tensor.dtype, {}).setdefault(tensor.shape, []).append(position)

    blocks: list[tuple[torch.dtype, list[tuple[torch.Size, int, int, list[int]]]]] = []
    sizes: list[int] = []
    for dtype, by_shape in alike.items():
        room = 0
        for shape, positions in by_shape.items():
            pitch = -(-shape.numel() * dtype.itemsize // ALIGNMENT) * ALIGNMENT
            most = max(1, BLOCK_BYTES // pitch)
            for start in range(0, len(positions), most):
                run = positions[start : start + most]
                if pitch * len(run) > room:
                    blocks.append((dtype, []))
                    sizes.append(0)
                blocks[-1][1].append((shape, sizes[-1], pitch, run))
                sizes[-1] += pitch * len(run)
                room = BLOCK_BYTES - sizes[-1]

    # A new buffer each time: the pinned allocator reuses one only once its copy has finished.
    is_cuda = device.type == "cuda"
    staging = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    address = staging.data_ptr()
    for _, runs in blocks:
        for _, _, pitch, run in runs:
            for position in run:
                source = tensors[position].contiguous()
                memmove(address, source.data_ptr(), source.nbytes)
                address += pitch

    buffer = staging.to(device, non_blocking=is_cuda)
    pieces = [buffer] if len(sizes) == 1 else _private.clone_all(buffer.split_with_sizes(sizes))
    moved = list(tensors)
    for piece, (dtype, runs) in zip(pieces, blocks):
        block, width = piece.view(dtype), dtype.itemsize
        for shape, offset, pitch, run in runs:
            strides = _contiguous_strides(shape)
            if len(run) == 1:
                views: tuple[Tensor, ...] = (block.as_strided(shape, strides, offset // width),)
            else:
                stacked = (len(run), *shape), (pitch // width, *strides)
                views = block.as_strided(*stacked, offset // width).unbind()
            for position, view in zip(run, views):
                # `.data` has its own version counter, so that changing one tensor in place
                # does not make autograd distrust its neighbours.
                moved[position] = view.data
    return moved


def _contiguous_strides(shape: torch.Size) -> list[int]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return strides
