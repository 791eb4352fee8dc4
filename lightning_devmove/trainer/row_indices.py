"""Which rows of its data set each batch holds."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ..patches import Patches


class _Recorder:
    """Stands in for a sampler, since drawing from a shuffled one again gives other rows."""

    def __init__(self, sampler: Any) -> None:
        self.recorded = sampler
        self.drawn: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        drawn: deque[Any] = deque()
        self.drawn = drawn
        for indices in self.recorded:
            drawn.append(indices)
            yield indices

    def __len__(self) -> int:
        return len(self.recorded)

    def __getattr__(self, name: str) -> Any:
        if name == "recorded":  # while being unpickled
            raise AttributeError(name)
        return getattr(self.recorded, name)


def record_indices(trainer: Any, patches: Patches) -> None:
    process = trainer.strategy.process_dataloader

    def process_dataloader(loader: Any) -> Any:
        processed = process(loader)
        if not trainer.training and _has_indices(loader):
            sampler = getattr(loader, name := _sampler_name(loader))
            # In predict, Lightning keeps a record of its own.
            if not isinstance(sampler, _Recorder) and not hasattr(sampler, "seen_batch_indices"):
                patches.set(loader, name, _Recorder(sampler))
        return processed

    patches.set(trainer.strategy, "process_dataloader", process_dataloader)


def drawn_indices(loader: Any, batch_index: int) -> np.ndarray | None:
    """The indices of a loader's next batch, or None if it has none. Call it once a batch."""
    if not _has_indices(loader):
        return None
    sampler = getattr(loader, _sampler_name(loader))
    is_ours = isinstance(sampler, _Recorder)
    drawn = sampler.drawn.popleft() if is_ours else sampler.seen_batch_indices[batch_index]
    if not isinstance(drawn, (list, range, np.ndarray)) and not getattr(drawn, "ndim", 0):
        return None  # the data set's items are whole batches
    indices = np.asarray(drawn) if all(np.ndim(i) == 0 for i in drawn[:1]) else None
    return indices if indices is not None and indices.dtype.kind in "iu" else None


def _has_indices(loader: Any) -> bool:
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return is_indexed and getattr(loader, "in_order", True)


def _sampler_name(loader: DataLoader[Any]) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"
