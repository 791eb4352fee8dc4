"""The row that a distributed sampler repeats to give every rank as many as the others."""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, default_collate

from ..patches import Patches

WHOLE_BATCH = sys.maxsize
_PADDING_AT_THE_END = (
    "DistributedSampler.__iter__",
    "DistributedSamplerWrapper.__iter__",
    "StatefulDistributedSampler.__iter__",
)


def set_aside_repeats(loader: Any, patches: Patches) -> int:
    """How many rows at the end of this rank's last batch are repeats, and must not count.

    A rank gets one at most, as its last row. A custom collate function may move that row, so
    there the sampler is made to leave it out. The number of batches never changes.
    """
    if not isinstance(loader, DataLoader):
        return 0
    batches: Any = loader.batch_sampler
    sampler = getattr(batches, "sampler", loader.sampler)
    if not isinstance(sampler, DistributedSampler):
        return 0
    rows = len(sampler.dataset)  # type: ignore[arg-type]
    own_rows = len(range(sampler.rank, rows, sampler.num_replicas))
    if len(sampler) <= own_rows or type(sampler).__iter__.__qualname__ not in _PADDING_AT_THE_END:
        return 0
    if batches is None or own_rows == 0:
        return WHOLE_BATCH
    batch_count = len(batches)
    shorter = Patches()
    shorter.set(sampler, "total_size", rows)
    shorter.set(sampler, "num_samples", own_rows)
    drops_last = getattr(batches, "drop_last", False)
    if drops_last and len(batches) == batch_count:  # the repeat is in the batch that is dropped
        shorter.undo()
        return 0
    if drops_last:
        shorter.set(batches, "drop_last", False)
    is_alone = len(batches) < batch_count
    if is_alone or (loader.collate_fn is default_collate and _keeps_order(batches)):
        shorter.undo()
        return WHOLE_BATCH if is_alone else 1
    patches.on_undo(shorter.undo)
    return 0


def _keeps_order(batches: Any) -> bool:
    return type(batches).__iter__.__qualname__ == "BatchSampler.__iter__"
