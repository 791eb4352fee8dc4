"""Batches that leave a loader's worker in one piece."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate, get_worker_info

from .. import _private
from .packed_pickle import MOST_PIPED_BYTES, PackedBatch


class PackedCollate:
    """A collate function whose batches leave a loader's worker in one piece.

    The batch that arrives is the ordinary one, but its small tensors have come through the
    worker's pipe together, and hold no file descriptor. Without workers it only calls
    `collate_fn`. A Trainer with `BatchTransfer` or a mixin does this unasked.

    Args:
        collate_fn: Makes the batch from a list of rows. Defaults to torch's `default_collate`. The
            `PackedCollate` must be the loader's whole collate function, since in a worker its
            result is not yet a batch.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from lightning_devmove import PackedCollate
        >>> list(DataLoader(range(4), batch_size=2, num_workers=1, collate_fn=PackedCollate()))
        [tensor([0, 1]), tensor([2, 3])]
    """

    def __init__(self, collate_fn: Callable[[Any], Any] | None = None) -> None:
        if isinstance(collate_fn, PackedCollate):
            collate_fn = collate_fn.collate_fn
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function or None. Found {collate_fn!r}.")
        self.collate_fn: Callable[[Any], Any] = (
            default_collate if collate_fn is None else collate_fn
        )

    def __call__(self, rows: Any) -> Any:
        if get_worker_info() is None:
            return self.collate_fn(rows)
        with _small_stacks_unshared():
            return PackedBatch(self.collate_fn(rows))

    def __repr__(self) -> str:
        return f"PackedCollate({self.collate_fn!r})"


def has_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.num_workers > 0


@contextmanager
def packing(loader: Any) -> Iterator[None]:
    """Workers that `loader` starts within this context pack their batches."""
    if not has_workers(loader):
        yield
        return
    collate_fn = loader.collate_fn
    loader.collate_fn = PackedCollate(collate_fn)
    try:
        yield
    finally:
        loader.collate_fn = collate_fn


class PackedLoaders:
    """Loaders that pack whenever they start workers, until `release`.

    Between starts, `collate_fn` is the user's own, to read, change or replace. Loaders are held
    weakly, so one that the Trainer has replaced is freed, and its workers with it.
    """

    def __init__(self) -> None:
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, loader: Any) -> None:
        if has_workers(loader) and _private.surround_worker_starts(loader, packing):
            self._loaders[id(loader)] = loader

    def release(self) -> None:
        for loader in self._loaders.values():
            _private.restore_worker_starts(loader)
        self._loaders.clear()


@contextmanager
def _small_stacks_unshared() -> Iterator[None]:
    """In a worker, `default_collate` would make a shared-memory file for each result."""
    by_type = _private.default_collate_functions()
    stack = by_type[Tensor]
    if _private.is_default_stack(stack):
        by_type[Tensor] = partial(_stack, stack)
    try:
        yield
    finally:
        by_type[Tensor] = stack


def _stack(default: Callable[..., Tensor], rows: Sequence[Tensor], **options: Any) -> Tensor:
    first = rows[0]
    is_plain = type(first) is Tensor and first.layout is torch.strided
    if not is_plain or first.is_nested or first.is_quantized:
        return default(rows, **options)
    if first.nbytes * len(rows) > MOST_PIPED_BYTES:
        return default(rows, **options)
    # With `out`, as by default in a worker, the first row's dtype is the batch's.
    return torch.stack(tuple(rows), out=first.new_empty(len(rows), *first.shape))
