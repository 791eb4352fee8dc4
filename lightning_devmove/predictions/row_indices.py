"""Which rows of its data set each batch holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from .. import _private
from ..data.source import samplers_of, splits_by_rank
from ..trainer.adapter import loops

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


class _Recorder:
    """Stands in for a sampler, since drawing from a shuffled one again gives other rows.

    Attributes:
        drawn: The indices by batch number, in the loop's own pass and no one else's.
    """

    def __init__(
        self, sampler: Any, shares_one_pass: bool, is_the_loop: Callable[[], bool]
    ) -> None:
        self._is_the_loop = is_the_loop
        self.recorded, self._shares_one_pass = sampler, shares_one_pass
        self.drawn: dict[int, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        if self._is_the_loop():
            self.drawn = {}
            return self._recording(self.drawn)
        if self._shares_one_pass:  # persistent workers: the loop's pass has just been restarted
            self.drawn = {}
        return iter(self.recorded)

    def __len__(self) -> int:
        return len(self.recorded)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_is_the_loop": bool}  # a copy serves no loop

    def __getattr__(self, name: str) -> Any:
        if name == "recorded":  # while being unpickled
            raise AttributeError(name)
        return getattr(self.recorded, name)

    def _recording(self, drawn: dict[int, Any]) -> Iterator[Any]:
        for number, indices in enumerate(self.recorded):
            drawn[number] = list(indices) if type(indices) is list else indices
            yield indices


def recording_copy(loader: Any, module: LightningModule) -> Any:
    """A copy, so that the user's own loader may be used elsewhere at the same time."""
    if not _has_indices(loader):
        return loader
    sampler = getattr(loader, name := _sampler_name(loader))
    if isinstance(sampler, _Recorder):
        sampler = sampler.recorded
    if hasattr(sampler, "seen_batch_indices"):
        return loader  # in predict, Lightning keeps a record of its own
    # The user's code runs in hooks, and the loop outside them, bar one that began the whole run.
    outside = None, loops.running_hook(module)
    recorder = _Recorder(
        sampler, loader.persistent_workers, lambda: loops.running_hook(module) in outside
    )
    return _private.unstarted_copy(loader, **{name: recorder})


def shares_rows_with_other_ranks(loader: Any) -> bool:
    """Whether an index means the same row on every rank, as it does for a distributed sampler."""
    return any(map(splits_by_rank, samplers_of(loader)))


def drawn_indices(loader: Any, batch_index: int) -> np.ndarray | None:
    """The indices of a batch, or None if its loader has none. Earlier batches' are forgotten."""
    if not _has_indices(loader):
        return None
    sampler = getattr(loader, _sampler_name(loader))
    if not isinstance(sampler, _Recorder):
        drawn = sampler.seen_batch_indices[batch_index]
    elif batch_index in sampler.drawn:
        drawn = sampler.drawn[batch_index]
        sampler.drawn.pop(batch_index - 1, None)
    else:
        raise RuntimeError(
            "PredictionCollector has lost track of a loader's rows. A loader with persistent "
            "workers has one iterator, so it must not be iterated while its loop runs."
        )
    if not isinstance(drawn, (list, range, np.ndarray)) and not getattr(drawn, "ndim", 0):
        return None  # the data set's items are whole batches
    indices = np.asarray(drawn) if all(np.ndim(i) == 0 for i in drawn[:1]) else None
    return indices if indices is not None and indices.dtype.kind in "iu" else None


def _has_indices(loader: Any) -> bool:
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return is_indexed and getattr(loader, "in_order", True)


def _sampler_name(loader: DataLoader[Any]) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"
