"""The private names of torch and Lightning that half precision needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def tensor_tables(module: nn.Module) -> tuple[Any, Any]:
    """The mappings behind a module's own parameters and buffers. They take any tensor."""
    return module._parameters, module._buffers


def set_reported_dtype(module: Any, dtype: Any) -> None:
    """Change what a LightningModule's `dtype` says, and none of its tensors."""
    module._dtype = dtype


def watch_for_writes(tensor: Tensor) -> None:
    """Mark a dense tensor's storage as copy-on-write. As its only owner, it is never copied."""
    torch._lazy_clone(tensor)


def may_have_been_written(tensor: Tensor) -> bool:
    """Unlike the version counter, this sees edits through `.data` and by batch norm's kernel."""
    return not torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def run_backward_early(tensor: Tensor) -> None:
    """Have autograd go through `tensor` as soon as it can, and not after all that is newer."""
    tensor.grad_fn._set_sequence_nr(2**62)  # type: ignore[union-attr]


def overflow_flags(scaler: Any, optimizer: Any) -> Iterable[Tensor]:
    """After `unscale_`: the tensors, 0 or 1, by which the scaler will skip the step or not."""
    return scaler._found_inf_per_device(optimizer).values()


def call_hooks_and_clip(plugin: Any, module: Any, optimizer: Any) -> None:
    """Call `on_before_optimizer_step`, then `configure_gradient_clipping`."""
    plugin._after_closure(module, optimizer)
