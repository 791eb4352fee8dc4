"""The functions that move a batch."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .devices import CPU, Device, resolve_device
from .paths import Paths, parse_all
from .policy import OnOverflow, Policy, floating_dtype
from .transfer import Sent, Transfer
from .walk import Batch, NotOnHost, apply_to_sample, walk

_PLAIN = Policy()


def move_to_device(
    batch: Batch,
    device: Device,
    *,
    dtype: torch.dtype | str | None = None,
    keep_on_host: Paths = (),
    keep_dtype: Paths | None = None,
    on_overflow: OnOverflow = "error",
) -> Batch:
    """Move every tensor of a nested batch, and return the same structure.

    Containers keep their types and attributes. Copies to a CUDA device do not block.

    Args:
        batch: Any nesting of containers. It is not changed.
        device: A `torch.device`, a string, a CUDA index, or -1 for the CPU.
        dtype: What float32 tensors are cast to. float32 itself narrows float64 tensors.
        keep_on_host: Paths that are not moved.
        keep_dtype: Paths that are never narrowed. By default, the usual places of labels: whatever
            is called label, labels, target, targets or y, and the second item of a pair.
        on_overflow: What to do with a finite value that float16 cannot hold: raise an `"error"`,
            or `"clamp"` it.

    Example:
        >>> import torch
        >>> from lightning_devmove import move_to_device
        >>> batch = {"x": torch.tensor([1000.3]), "y": torch.tensor([1000.3]), "name": ["one"]}
        >>> move_to_device(batch, "cpu", dtype=torch.bfloat16)
        {'x': tensor([1000.], dtype=torch.bfloat16), 'y': tensor([1000.3000]), 'name': ['one']}
    """
    if dtype is None and not keep_on_host and not keep_dtype and on_overflow == "error":
        policy = _PLAIN
    else:
        policy = make_policy(dtype, keep_on_host, keep_dtype, on_overflow)
    return send(batch, resolve_device(device), policy)[0]


def move_to_cuda(batch: Batch, device: Device | None = None) -> Batch:
    """Move a nested batch to the given CUDA device, or to the current one.

    Args:
        batch: Any nesting of containers. It is not changed.
        device: A CUDA device, its name or its index.

    Example:
        >>> import torch
        >>> from lightning_devmove import move_to_cuda
        >>> move_to_cuda({"ids": torch.tensor([1, 2]), "ntokens": 2})  # doctest: +SKIP
        {'ids': tensor([1, 2], device='cuda:0'), 'ntokens': 2}
    """
    target = resolve_device("cuda" if device is None else device)
    if target.type != "cuda":
        raise ValueError(f"move_to_cuda needs a CUDA device. Found {device!r}.")
    return send(batch, target, _PLAIN)[0]


def move_to_cpu(batch: Batch) -> Batch:
    """Move a nested batch to the host, ready to be read. Half precision becomes float32.

    Args:
        batch: Any nesting of containers. It is not changed.

    Example:
        >>> import torch
        >>> from lightning_devmove import move_to_cpu
        >>> outputs = {"logits": torch.ones(2, dtype=torch.bfloat16)}
        >>> move_to_cpu(outputs)["logits"].numpy()
        array([1., 1.], dtype=float32)
    """
    return apply_to_sample(_widen_half, send(batch, CPU, _PLAIN)[0])


def send(batch: Any, device: torch.device, policy: Policy, ahead: bool = False) -> Sent:
    """Move `batch`, by a short cut where all is on the CPU and stays so."""
    if device is CPU and not policy.casts:
        try:
            return walk(batch, None, None, _give_up), 0
        except NotOnHost:
            pass
    return Transfer(device, policy, ahead).run(batch)


def make_policy(
    dtype: torch.dtype | str | None,
    keep_on_host: Paths,
    keep_dtype: Paths | None,
    on_overflow: OnOverflow,
) -> Policy:
    return _cached_policy(dtype, _hashable(keep_on_host), _hashable(keep_dtype), on_overflow)


@functools.lru_cache(maxsize=256)
def _cached_policy(
    dtype: torch.dtype | str | None,
    keep_on_host: Paths,
    keep_dtype: Paths | None,
    on_overflow: OnOverflow,
) -> Policy:
    paths = parse_all(keep_on_host), parse_all(keep_dtype or ())
    return Policy(floating_dtype(dtype), None, *paths, on_overflow, keep_dtype is None)


def _hashable(paths: Any) -> Any:
    if paths is None or isinstance(paths, str):
        return paths
    return tuple([tuple(path) if type(path) is list else path for path in paths])


def _give_up(*_: Any) -> None:
    raise NotOnHost  # an object with `.to` may hold what the walk cannot see


def _widen_half(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
