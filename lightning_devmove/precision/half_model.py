"""The half-precision model that one step sees."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..trainer.adapter import loops
from .half_copy import HalfCopy
from .narrowing import Narrowing, Slot
from .refusals import not_float32_error


class HalfModel:
    """Half copies of a model's tensors, to be put in their places.

    At all other times the model holds its own float32 parameters. So gradients are accumulated,
    reduced and clipped in float32, and optimizers, checkpoints and callbacks need no adapting.
    """

    def __init__(self, model: Any, narrowing: Narrowing) -> None:
        self._model, self._dtype = model, narrowing.dtype
        self._copies: dict[int, HalfCopy] = {}  # by the master's id, so tied weights stay tied
        self._swaps: list[tuple[Slot, Tensor, Tensor]] = []
        with torch.inference_mode(False), torch.enable_grad():
            for slot, master in narrowing.slots(model):
                if master.requires_grad and master.itemsize == 2 and master.is_leaf:
                    raise not_float32_error(slot.name, master)
                if master.dtype is self._dtype:
                    continue
                if id(master) not in self._copies:
                    self._copies[id(master)] = HalfCopy(master, self._dtype, slot.is_sparse_layer)
                self._swaps.append((slot, master, self._copies[id(master)].tensor))

    @contextmanager
    def in_forward(self) -> Iterator[None]:
        """Put the copies in the model. What is written to them is kept."""
        with self.in_place():
            yield
        for slot, master, half in self._swaps:
            if half.requires_grad and not master.requires_grad and isinstance(master, nn.Parameter):
                raise RuntimeError(
                    "Under MasterWeightsPrecision, parameters must be unfrozen outside the step, "
                    "for example in on_train_batch_start. Found requires_grad switched on for "
                    f"{slot.name!r} within it."
                )
        for copy in self._copies.values():
            copy.keep_edits()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        reported, default = self._model.dtype, torch.get_default_dtype()
        try:
            for slot, master, half in self._swaps:
                if slot.get() is master:
                    slot.set(half)
            loops.set_reported_dtype(self._model, self._dtype)
            torch.set_default_dtype(self._dtype)
            yield
        finally:
            torch.set_default_dtype(default)
            loops.set_reported_dtype(self._model, reported)
            self._swaps = [self._put_back(*swap) for swap in self._swaps]

    def _put_back(self, slot: Slot, master: Tensor, half: Tensor) -> tuple[Slot, Tensor, Tensor]:
        found = slot.get()
        if found is half:
            slot.set(master)
        elif found is not None and found.dtype is self._dtype and type(found) is Tensor:
            with torch.inference_mode(False):  # the step has replaced a buffer
                master, half = found.to(master.dtype), found
            slot.set(master)
        return slot, master, half
