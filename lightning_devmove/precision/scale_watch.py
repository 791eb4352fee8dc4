"""Following a GradScaler from the host, without stalling the device."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.streams import HostCopy
from .collapse import Losses, collapse_error, losses_of_backward

DEFAULT_MIN_SCALE = 1e-4
_STATE_VERSION = 1
_MOST_SUSPECTS = 1024


class _Reading(HostCopy):
    """The scale after one step, on its way to the host."""

    def __init__(self, scaler: Any, device: torch.device, losses: list[Losses]) -> None:
        super().__init__(scaler.scale(torch.ones((), dtype=torch.float32, device=device)))
        self.losses = losses


class ScaleWatch:
    """On CUDA it is one step behind: always one, so that all ranks stop at the same step.

    Attributes:
        scale: The latest scale to reach the host.
        skipped_steps: How often it has fallen, which it does once for each skipped step.
    """

    def __init__(self, min_scale: float) -> None:
        self.min_scale = min_scale
        self.scale = math.nan
        self.skipped_steps = 0
        self._losses: list[Losses] = []
        self._in_flight: _Reading | None = None
        # The losses of the steps skipped since the scale last grew.
        self._suspects: deque[Losses] = deque(maxlen=_MOST_SUSPECTS)

    def reset_to(self, scaler: Any) -> None:
        """Take up a scaler that is new or was restored, and let go of all device tensors."""
        self.catch_up()
        # Until its first use the scaler holds a double, whose rounding would pass for a skip.
        self.scale = float(np.float32(scaler.get_scale()))
        self._losses.clear()
        self._suspects.clear()

    def note_backward(self, trainer: Any, loss: Tensor) -> None:
        self._losses.append(losses_of_backward(trainer, loss))

    def note_step(self, trainer: Any, scaler: Any) -> None:
        """Call this after each `scaler.update()`. It raises if the scale has collapsed."""
        reading = _Reading(scaler, trainer.strategy.root_device, self._losses)
        self._losses = []
        self.catch_up()
        self._in_flight = reading
        if reading.event is None:
            self.catch_up()
        self.check(trainer)

    def catch_up(self) -> None:
        reading, self._in_flight = self._in_flight, None
        if reading is None:
            return
        previous, self.scale = self.scale, reading.value()
        if self.scale < previous:
            self.skipped_steps += 1
            self._suspects.extend(reading.losses)
        elif self.scale > previous:
            self._suspects.clear()

    @property
    def has_collapsed(self) -> bool:
        return self.scale < self.min_scale

    def check(self, trainer: Any) -> None:
        if self.has_collapsed:
            raise collapse_error(trainer, self.scale, self.min_scale, self._suspects)

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return {"version": _STATE_VERSION, "skipped_steps": self.skipped_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"The checkpoint's loss-scale state must have format version {_STATE_VERSION}. "
                f"Found {state.get('version')!r}: upgrade lightning_devmove."
            )
        self.catch_up()
        self.skipped_steps = state["skipped_steps"]


def positive_number(name: str, value: Any) -> float:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not is_number or not 0 < value <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be a positive, finite number. Found {value!r}.")
    return float(value)
