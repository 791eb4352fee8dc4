"""Copies that overlap other work on a CUDA device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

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


class HostCopy:
    """A number on its way to the host. On devices without streams it is fetched at once."""

    def __init__(self, number: Tensor) -> None:
        self._copy = number.to("cpu", non_blocking=number.is_cuda)
        self.event = None
        if number.is_cuda:
            self.event = torch.cuda.current_stream(number.device).record_event()

    def has_arrived(self) -> bool:
        return self.event is None or self.event.query()

    def value(self) -> float:
        if self.event is not None:
            self.event.synchronize()
        return self._copy.tolist()  # type: ignore[return-value]
