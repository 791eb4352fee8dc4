"""The row that a distributed sampler repeats to give every rank as many as the others."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from ..patches import Patches

_PADDING_AT_THE_END = (
    "DistributedSampler.__iter__",
    "DistributedSamplerWrapper.__iter__",
    "StatefulDistributedSampler.__iter__",
)


def drop_padding(loader: Any, patches: Patches) -> bool:
    """Have the sampler leave out its repeat. True if that is a batch of its own, and so must stay.

    A rank gets one repeat at most, as its last row. Masking it there would not do, since collate
    functions and hooks move rows. All ranks are left with equally many batches.
    """
    if not isinstance(loader, DataLoader):
        return False
    batches: Any = loader.batch_sampler
    sampler = getattr(batches, "sampler", loader.sampler)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return False
    if type(sampler).__iter__.__qualname__ not in _PADDING_AT_THE_END:
        return False
    rows, ranks = len(sampler.dataset), sampler.num_replicas  # type: ignore[arg-type]
    if getattr(batches, "drop_last", False):
        # A step that only a repeat would fill is incomplete, so every rank drops it.
        patches.set(sampler, "drop_last", True)
        patches.set(sampler, "num_samples", rows // ranks)
        patches.set(sampler, "total_size", rows // ranks * ranks)
        return False
    own_rows = len(range(sampler.rank, rows, ranks))
    if len(sampler) <= own_rows:
        return False
    batch_count, shorter = len(loader), Patches()
    shorter.set(sampler, "num_samples", own_rows)
    shorter.set(sampler, "total_size", rows)
    if len(loader) < batch_count:
        shorter.undo()
        return True
    patches.on_undo(shorter.undo)
    return False
