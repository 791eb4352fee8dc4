"""Small conversions between host arrays and tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches.devices import kind_of

_NARROW_FLOATS = frozenset({torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2})
_WIDE_ENOUGH = frozenset({torch.float32, torch.float64})
_TAIL_START = 23.0


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def operation_name(func: Callable[..., Any]) -> str:
    """The name of what `__torch_function__` is given. A property arrives as its `__get__`."""
    named = getattr(func, "__self__", func) if func.__name__ == "__get__" else func
    return getattr(named, "__name__", "")


def plain(tensor: Tensor) -> Tensor:
    """Without a subclass's metadata, such as MONAI keeps by row, which picking would upset."""
    if type(tensor) is Tensor or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor  # a subclass that runs its own kernels has no plain values
    return tensor.as_subclass(Tensor)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """torch's default is the whole process's, so other threads see it too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _WIDE_ENOUGH else tensor.float()


def comparable(label: Tensor) -> Tensor:
    """In a narrower dtype, torch would wrap or round `ignore_index` before comparing."""
    return at_least_float32(label) if label.is_floating_point() else label.long()


def is_present(label: Any, ignore_index: float | None) -> Any:
    """True at each value of a host array, or of a tensor, that does not mean "missing"."""
    if type(label) is np.ndarray:
        is_float = label.dtype.kind == "f"
    else:
        label, is_float = comparable(label), label.is_floating_point()
    if ignore_index is None:
        return label == label
    present = label != ignore_index
    if is_float:
        present &= label == label
    return present


def untied_sigmoid(logits: Tensor) -> Tensor:
    """The sigmoid in float64, to within 1e-10, but never so flat that large logits tie."""
    logits = logits.double()
    slower_tail = 1 - math.exp(-_TAIL_START) * _TAIL_START / logits
    return slower_tail.where(logits > _TAIL_START, logits.sigmoid())


def to_host_array(tensor: Tensor) -> np.ndarray:
    """A tensor on a device costs a sync here."""
    if tensor.dtype in _NARROW_FLOATS:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """`values` on `device`, with no sync. CUDA may hold the host up for a large, pageable one."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if tensor.device == device:
        return tensor
    if tensor.dtype is torch.float64:
        tensor = tensor.to(widest_float(device))
    return tensor.to(device, non_blocking=kind_of(device) == "cuda")


def floats_like(values: np.ndarray, tensor: Tensor) -> Tensor:
    """`values` with the device and dtype of a float32 or float64 `tensor`."""
    dtype = np.float64 if tensor.dtype is torch.float64 else np.float32
    floats = torch.from_numpy(values.astype(dtype, copy=False))
    return floats if tensor.is_cpu else to_device(floats, tensor.device)


@functools.lru_cache(maxsize=64)
def index_on(index: tuple[int, ...], device: torch.device) -> Tensor:
    """An index that batch after batch needs, and so is copied only once."""
    with torch.inference_mode(False):
        return to_device(np.array(index, dtype=np.int64), device)


class Constant:
    """Fixed numbers, such as class weights, that follow the outputs' device and dtype."""

    def __init__(self, values: Any) -> None:
        with torch.inference_mode(False):
            self.host = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach().clone()
        self._placed: Tensor | None = None

    def like(self, output: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # a traced tensor must not outlive its trace
            return self.host.to(output.device, output.dtype)
        placed = self._placed
        if placed is None or placed.dtype is not output.dtype or placed.device != output.device:
            # Made in inference mode, as in `Trainer.validate`, it could not be used in training.
            with torch.inference_mode(False):
                placed = to_device(self.host.to(output.dtype), output.device)
            self._placed = placed
        return placed

    def __getstate__(self) -> dict[str, Any]:
        return {"host": self.host, "_placed": None}
