"""Large tensors from pageable memory to a CUDA device, by way of pinned memory.

The driver's own copy from pageable memory uses one thread, and makes the host wait for all the
work that is queued on the stream. Here torch's threads fill one pinned chunk while the device
fetches the one before.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import threading
from collections import deque

import torch
from torch import Tensor

from .devices import has_many_threads

LARGE_BYTES = 1 << 20
CHUNK_BYTES = 8 << 20
# A host that runs far ahead of the device would otherwise pin memory without bound.
MOST_BYTES_UNDER_WAY = 512 << 20


class _Throttle:
    """The chunks whose copies may not have finished, oldest first."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[torch.cuda.Event, int]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, event: torch.cuda.Event, size: int) -> None:
        with self._lock:
            self._chunks.append((event, size))
            self._bytes += size
            while self._bytes > MOST_BYTES_UNDER_WAY:
                oldest, size = self._chunks.popleft()
                self._bytes -= size
                if not oldest.query():  # asking first keeps torch's sync checker quiet
                    oldest.synchronize()


_throttle = _Throttle()


def should_pin(tensor: Tensor, must_not_wait: bool) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.requires_grad or tensor.is_quantized)
        and tensor.nbytes >= LARGE_BYTES
        and (must_not_wait or _are_threads_quicker())
        and not tensor.is_pinned()
    )


def send_pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """What `tensor.to(device, non_blocking=True)` gives."""
    moved = torch.empty_like(tensor, device=device)
    # In the order in which the copy lies in memory, so that each chunk of it is contiguous.
    order = sorted(range(moved.ndim), key=moved.stride, reverse=True)
    source = tensor.resolve_conj().resolve_neg().permute(order).contiguous().view(-1)
    target = moved.permute(order).view(-1)
    stream, step = torch.cuda.current_stream(device), CHUNK_BYTES // tensor.itemsize
    fill = Tensor.copy_ if _are_threads_quicker() else _copy_on_one_thread
    for part, place in zip(source.split(step), target.split(step)):
        pinned = torch.empty(len(part), dtype=part.dtype, device="cpu", pin_memory=True)
        fill(pinned, part)
        place.copy_(pinned, non_blocking=True)
        _throttle.add(stream.record_event(), part.nbytes)
    return moved


def _are_threads_quicker() -> bool:
    """Not beside a loader's workers, since at each chunk all wait for any that has lost its core.

    With 16 threads and 8 workers on 16 cores, pinning on torch's threads doubled a ResNet's step.
    """
    return has_many_threads() and not multiprocessing.active_children()


def _copy_on_one_thread(target: Tensor, source: Tensor) -> None:
    """Both are contiguous, and of one dtype and size."""
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
