"""The half-precision model that one step sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _private
from ..patches import Patches
from ..tasks.tensors import default_dtype
from ..trainer.adapter import loops
from .half_copy import HalfCopy
from .narrowing import Narrowing, Slot
from .refusals import not_float32_error
from .wide_buffer import WideBuffer


class HalfModel:
    """Half copies of a model's parameters, and its buffers as `WideBuffer`s, to be put in place.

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
                if slot.keeps_digits:
                    self._swaps.append((slot, master, master.as_subclass(WideBuffer)))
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

    def parameter_copies(self) -> Iterator[tuple[Slot, HalfCopy]]:
        for slot, master, _ in self._swaps:
            if isinstance(master, nn.Parameter) and id(master) in self._copies:
                yield slot, self._copies[id(master)]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        reported, patches = self._model.dtype, Patches()
        try:
            patches.set(self._model, "state_dict", partial(self._masters, self._model.state_dict))
            self._put_in()
            loops.set_reported_dtype(self._model, self._dtype)
            with default_dtype(self._dtype), _private.allow_compiling_subclasses():
                yield
        finally:
            loops.set_reported_dtype(self._model, reported)
            self._take_out()
            patches.undo()

    def _masters(self, state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a checkpoint within a step, as a signal's handler may take one."""
        self._take_out()
        try:
            return state_dict(*args, **kwargs)
        finally:
            self._put_in()

    def _put_in(self) -> None:
        for slot, master, half in self._swaps:
            if slot.get() is master:
                slot.set(half)

    def _take_out(self) -> None:
        self._swaps = [self._put_back(*swap) for swap in self._swaps]

    def _put_back(self, slot: Slot, master: Tensor, half: Tensor) -> tuple[Slot, Tensor, Tensor]:
        found = slot.get()
        if found is half:
            if isinstance(half, WideBuffer):
                half.keep_rebinding(master)
            slot.set(master)
        elif isinstance(found, WideBuffer) or (
            type(found) is Tensor and found.dtype is self._dtype
        ):
            with torch.inference_mode(False):  # the step has replaced a buffer
                master = found.to(master.dtype, copy=True)
                half = master.as_subclass(WideBuffer) if isinstance(half, WideBuffer) else found
            slot.set(master)
        return slot, master, half
