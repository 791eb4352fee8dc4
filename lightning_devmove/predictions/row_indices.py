"""Which rows of its data set each batch holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from .. import _private
from ..data.source import samplers_of, splits_by_rank
from ..trainer.adapter import loops
from .collate_check import checked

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


def watched_copy(loader: Any, module: LightningModule, checks_order: bool) -> Any:
    """A copy, so that the user's own loader may be used elsewhere at the same time."""
    if not isinstance(loader, DataLoader):
        return loader
    changes = _recording(loader, module) if _has_indices(loader) else {}
    collate_fn = checked(loader) if checks_order else loader.collate_fn
    if collate_fn is not loader.collate_fn:
        changes["collate_fn"] = collate_fn
    return _private.unstarted_copy(loader, **changes) if changes else loader


def _recording(loader: DataLoader[Any], module: LightningModule) -> dict[str, Any]:
    sampler = getattr(loader, name := _sampler_name(loader))
    if isinstance(sampler, _Recorder):
        sampler = sampler.recorded
    if hasattr(sampler, "seen_batch_indices"):
        return {}  # in predict, Lightning keeps a record of its own
    # The user's code runs in hooks, and the loop outside them, bar one that began the whole run.
    outside = None, loops.running_hook(module)
    recorder = _Recorder(
        sampler, loader.persistent_workers, lambda: loops.running_hook(module) in outside
    )
    return {name: recorder}


def shares_rows_with_other_ranks(loader: Any) -> bool:
    """Whether an index means the same row on every rank, as it does for a distributed sampler."""
    return any(map(splits_by_rank, samplers_of(loader)))


def drawn_indices(loader: Any, batch_index: int) -> np.ndarray | None:
    """The indices of a batch's rows, or the one index of a ready batch, or else None.

    Earlier batches' are forgotten.
    """
    if not _has_indices(loader):
        return None
    sampler = getattr(loader, _sampler_name(loader))
    if hasattr(sampler, "seen_batch_indices"):
        drawn = sampler.seen_batch_indices[batch_index]
    elif isinstance(sampler, _Recorder) and batch_index in sampler.drawn:
        drawn = sampler.drawn[batch_index]
        sampler.drawn.pop(batch_index - 1, None)
    else:
        raise RuntimeError(
            "PredictionCollector has lost track of a loader's rows. A loader with persistent "
            "workers has one iterator, so it must not be iterated while its loop runs."
        )
    is_rows = isinstance(drawn, (list, range)) or bool(getattr(drawn, "ndim", 0))
    is_rows = is_rows or (isinstance(drawn, tuple) and loader.batch_sampler is not None)
    if any(
        isinstance(index, (list, tuple)) or np.ndim(index)
        for index in (drawn[:1] if is_rows else [drawn])
    ):
        return None
    indices = np.asarray(drawn)
    return indices.astype(np.int64) if indices.dtype.kind in "iu" else None


def _has_indices(loader: Any) -> bool:
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return is_indexed and (getattr(loader, "in_order", True) or loader.num_workers < 2)


def _sampler_name(loader: DataLoader[Any]) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"
