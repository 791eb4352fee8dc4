"""Values that are worked out on the host and used on the device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def to_host_array(tensor: Tensor) -> np.ndarray:
    """A tensor on a device costs a sync here."""
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


class Shipped:
    """An array that rides in the batch's copy where it can, and is sent on demand otherwise."""

    __slots__ = ("host", "moved")

    def __init__(self, host: np.ndarray) -> None:
        self.host = host
        self.moved: Tensor | None = None

    def as_tensor(self, device: torch.device) -> Tensor:
        """A host tensor that `device` can take."""
        tensor = torch.from_numpy(self.host)
        return tensor.to(widest_float(device)) if tensor.dtype is torch.float64 else tensor

    def on(self, device: torch.device) -> Tensor:
        if self.moved is None or self.moved.device != device:
            self.moved = self.as_tensor(device).to(device, non_blocking=device.type == "cuda")
        return self.moved


class ShippedPart(Shipped):
    """A range of another array, which spares it a copy of its own."""

    __slots__ = ("_part", "_whole")

    def __init__(self, whole: Shipped, part: slice) -> None:
        super().__init__(whole.host[part])
        self._whole, self._part = whole, part

    def on(self, device: torch.device) -> Tensor:
        return self._whole.on(device)[self._part]


class Constant:
    """Fixed numbers, such as class weights, that follow the outputs' device and dtype."""

    def __init__(self, values: Any) -> None:
        with torch.inference_mode(False):
            self.host = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach().clone()
        self._placed: Tensor | None = None

    def like(self, output: Tensor) -> Tensor:
        placed = self._placed
        if placed is None or placed.dtype is not output.dtype or placed.device != output.device:
            # Made in inference mode, as in `Trainer.validate`, it could not be used in training.
            with torch.inference_mode(False):
                placed = self.host.to(output.dtype).to(output.device, non_blocking=output.is_cuda)
            self._placed = placed
        return placed

    def __getstate__(self) -> dict[str, Any]:
        return {"host": self.host, "_placed": None}
