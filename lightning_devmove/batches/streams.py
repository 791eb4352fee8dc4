"""Copies on a side stream. All the code that only CUDA can run is here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class SideStream:
    """On devices without streams, work is simply done in order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[[], Result]) -> tuple[Result, Any]:
        """The result of `work`, and the event to wait for before using it.

        Call it before queueing the step that `work` is to overlap.
        """
        if self._stream is None:
            return work(), None
        # The allocator hands this stream the memory of earlier batches, which queued steps may
        # still have to read. Waiting for them, unlike `record_stream`, also covers tensors that
        # the walk cannot see, and sources that are themselves being computed on the device.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            return work(), self._stream.record_event()

    def wait_for(self, event: Any) -> None:
        if event is not None:
            torch.cuda.current_stream(self._device).wait_event(event)
