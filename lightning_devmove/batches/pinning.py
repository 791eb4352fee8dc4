"""Large tensors from pageable memory to a CUDA device, by way of pinned memory.

The driver's own copy from pageable memory uses one thread, and makes the host wait for all the
work that is queued on the stream. Here a few threads fill one pinned chunk while the device
fetches the one before.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .devices import has_many_threads

LARGE_BYTES = 1 << 20
CHUNK_BYTES = 16 << 20
# Less than this is not worth waking threads for.
THREADED_BYTES = 4 << 20
THREADS = 4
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
# Not torch's own threads. Those spin while they wait for each other, so that with a loader's
# workers on the same cores, a copy takes several times as long as on one thread.
_threads = ThreadPoolExecutor(THREADS, thread_name_prefix="devmove-pinning")


def should_pin(tensor: Tensor, must_not_wait: bool) -> bool:
    """For a tensor on the host."""
    size = tensor.numel() * tensor.itemsize
    return (
        size >= LARGE_BYTES
        and (must_not_wait or _is_threaded(size))
        and type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.requires_grad or tensor.is_quantized)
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
    for part, place in zip(source.split(step), target.split(step)):
        pinned = torch.empty(len(part), dtype=part.dtype, device="cpu", pin_memory=True)
        _fill(pinned, part)
        place.copy_(pinned, non_blocking=True)
        _throttle.add(stream.record_event(), part.nbytes)
    return moved


def _fill(target: Tensor, source: Tensor) -> None:
    """Both are contiguous and of one size. `memmove` lets go of the GIL."""
    size = source.nbytes

    def copy(start: int, stop: int) -> None:
        ctypes.memmove(target.data_ptr() + start, source.data_ptr() + start, stop - start)

    if _is_threaded(size) and threading.main_thread().is_alive():  # the pool ends with that
        bounds = [size * thread // THREADS for thread in range(THREADS + 1)]
        list(_threads.map(copy, bounds[:-1], bounds[1:]))
    else:
        copy(0, size)


def _is_threaded(size: int) -> bool:
    """torch's number of threads says how many cores this process may take."""
    return size >= THREADED_BYTES and has_many_threads()
