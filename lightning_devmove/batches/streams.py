"""Copies on a side stream. All the code that only CUDA can run is here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .walk import visit

Result = TypeVar("Result")


class SideStream:
    """On devices without streams, work is simply done in order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[[], Result]) -> tuple[Result, Any]:
        """The result of `work`, and the event to pass to `hand_over` before using it."""
        if self._stream is None:
            return work(), None
        with torch.cuda.stream(self._stream):
            return work(), self._stream.record_event()

    def hand_over(self, tensors: Any, event: Any) -> None:
        if event is None:
            return
        current = torch.cuda.current_stream(self._device)
        current.wait_event(event)

        def claim(tensor: Tensor) -> None:
            # Otherwise the allocator gives a freed block straight back to the side stream, which
            # overwrites it while kernels queued on this one still have to read it.
            if tensor.is_cuda:
                tensor.record_stream(current)

        visit(tensors, claim)
