"""The last row of a batch, where the collate function is one that keeps it last."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..batches.containers import container_of
from .collator import TaskCollator
from .packed_collate import PackedCollate


def keeps_row_order(loader: DataLoader[Any]) -> bool:
    collate = _collate_of(loader)
    return collate is default_collate or type(collate) is TaskCollator


def without_last_row(batch: Any, loader: DataLoader[Any]) -> Any:
    """For a batch of a loader that `keeps_row_order`."""
    is_torchs = _collate_of(loader) is default_collate
    return _cut_parts(batch, _is_torchs_column if is_torchs else _is_our_column)


def _cut_parts(node: Any, is_column: Callable[[Any], bool]) -> Any:
    if (container := container_of(type(node))) is None:
        return node[:-1] if isinstance(node, Tensor) else node
    opened, parts = container.open(node)
    cut = [part[:-1] if is_column(part) else _cut_parts(part, is_column) for part in parts]
    return container.rebuild(opened, cut)


def _is_torchs_column(part: Any) -> bool:
    """It stacks all but strings, and any other list holds a row's fields."""
    return type(part) in (list, tuple) and bool(part) and isinstance(part[0], (str, bytes))


def _is_our_column(part: Any) -> bool:
    """A list holds fields only if a label lies in it."""
    return type(part) is list and not any(isinstance(one, (Tensor, Mapping)) for one in part)


def _collate_of(loader: DataLoader[Any]) -> Any:
    collate: Any = loader.collate_fn
    return collate.collate_fn if isinstance(collate, PackedCollate) else collate
