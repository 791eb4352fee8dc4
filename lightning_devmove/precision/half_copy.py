"""One tensor's half-precision copy, and the way back for what a step writes to it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _private


class _CastWithSparseGradient(torch.autograd.Function):
    """The backward of `Tensor.to` refuses the sparse gradient of an embedding."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = master.dtype
        return master.to(dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0].to(ctx.dtype), None


class HalfCopy:
    """`tensor` is the copy. Autograd links it to `master`."""

    __slots__ = ("_alias", "_dtype", "_version", "master", "may_have_changed", "tensor")

    def __init__(self, master: Tensor, dtype: torch.dtype, has_sparse_gradient: bool) -> None:
        cast: Any = _CastWithSparseGradient.apply if has_sparse_gradient else Tensor.to
        copy: Tensor = cast(master, dtype)
        self.master, self.tensor, self._dtype = master, copy, dtype
        vars(copy).update(vars(master))
        if copy.requires_grad:
            # Or DDP could reduce nothing, and no half gradient be freed, until backward had ended.
            _private.run_backward_early(copy)
        self.may_have_changed = False
        self._version = _private.version_of(copy)
        self._alias = copy.detach() if type(copy) is Tensor and _is_dense(copy) else None
        if self._alias is not None:
            _private.watch_for_writes(self._alias)

    def keep_edits(self) -> None:
        """Carry changes to the copy over to the master, without waiting for the device."""
        self.may_have_changed = self._is_touched()
        if not self.may_have_changed:
            return
        master, copy = self.master, self.tensor
        with torch.inference_mode(master.is_inference()), torch.no_grad():
            if copy.shape != master.shape or not _is_dense(copy):
                master.data = copy.to(master.dtype)
                return
            # Entries that the step left alone keep their low bits.
            master.copy_(torch.where(copy == master.to(self._dtype), master, copy))

    def has_surely_changed(self) -> bool:
        """Unlike `may_have_changed`, this is never true of a kernel that only reads."""
        is_rebound = self._alias is not None and not self._alias.is_set_to(self.tensor)
        return is_rebound or _private.version_of(self.tensor) != self._version

    def _is_touched(self) -> bool:
        if self._alias is None:  # it has no plain storage to watch
            return _private.version_of(self.tensor) != self._version
        is_written = _private.may_have_been_written(self._alias)
        return is_written or not self._alias.is_set_to(self.tensor)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
